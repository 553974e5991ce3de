"""Trains every task of the manual's score table, then prints the table and draws the curves.

Each finished run is kept in --out, so an interrupted benchmark goes on where it was.
"""

import functools
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import tfpolicies
from tfpolicies import heads, learners, networks, testing
from tfpolicies.learners import presets

_OUT = flags.DEFINE_string("out", "runs/scores", "Where results and learning.png go.")
_ONLY = flags.DEFINE_multi_string("only", [], "Train only the tasks whose names start with this.")
_SEEDS = flags.DEFINE_list("seeds", [], "In place of each task's own.")

Result = dict[str, Any]


class Task(NamedTuple):
    run: Callable[[int], Result]
    seeds: Sequence[int] = (10, 11, 12)  # No preset was tuned on these.


class CountIllegal(gymnasium.Wrapper):
    """Counts the actions that the last observation's mask forbade."""

    illegal = 0

    def reset(self, **options: Any) -> Any:
        self._observation, info = self.env.reset(**options)
        return self._observation, info

    def step(self, action: Any) -> Any:
        self.illegal += int(not self._observation["action_mask"][action])
        self._observation, *rest = self.env.step(action)
        return self._observation, *rest


def result(learner: learners.Learner, env: Any, episodes: int = 100) -> Result:
    score = learners.evaluate(learner.policy, env, episodes).mean()
    curve = [(row["steps"], row["return"]) for row in learner.history if "return" in row]
    return {"score": score, "curve": curve}


def with_preset(algo: str, env_id: str, seed: int, head: str | None = None) -> Result:
    """What `tfpolicies train --algo ALGO --env ENV_ID --seed SEED` does."""
    steps = presets.find(algo, env_id).get("steps", presets.STEPS)
    learner = learners.for_env(gymnasium.make(env_id), steps, algo, seed, head=head).learn(steps)
    env = learner.collector.env
    if env_id.startswith("Taxi"):
        counted = CountIllegal(env)
        learners.evaluate(learner.policy, counted, deterministic=False)
        return {**result(learner, counted), "illegal actions": counted.illegal}
    return result(learner, env, 20 if "Cheetah" in env_id else 100)


def memory(recurrent: bool, seed: int) -> Result:
    keras.utils.set_random_seed(seed)
    env = testing.MemoryEnv()
    torso = networks.Recurrent(32) if recurrent else networks.MLP((64, 64), "tanh")
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso)
    settings = {"rollout_steps": 768, "batch_size": 192, "learning_rate": 3e-3, "epochs": 4}
    return result(learners.PPO(policy, env, seed, **settings).learn(30_000), testing.MemoryEnv())


def goal_tracking(kl_cost: float, seed: int) -> Result:
    """The decoder sees only its own position, so the goal must pass through the latent."""
    keras.utils.set_random_seed(seed)
    env, latent = testing.GoalTrackingEnv(), gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    observed = env.observation_space
    encoder = tfpolicies.ActorPolicy(
        observed, latent, networks.MLP((32, 32), "tanh"), heads.Gaussian(scale="global")
    )
    decoder = tfpolicies.ActorPolicy(
        {"observation": observed, "latent": latent},
        env.action_space,
        networks.MLP((32, 32), "tanh"),
        heads.Gaussian(scale="global", init_scale=0.6),
        observation_keys=["observation/position", "latent"],
    )
    learner = learners.PPO(
        tfpolicies.LatentPolicy(encoder, decoder), env, seed, kl_cost=kl_cost, gamma=0.9,
        gae_lambda=0.8, learning_rate=2e-3, batch_size=256, sequence_length=1,
        critic=tfpolicies.values.StateValue(observed, networks.MLP((64, 64), "tanh")),
    ).learn(100_000)  # fmt: skip
    return {**result(learner, testing.GoalTrackingEnv()), "KL": learner.history[-1]["latent_kl"]}


def tasks() -> dict[str, Task]:
    partial = functools.partial
    table = {
        f"{algo.upper()}, {env_id}": Task(partial(with_preset, algo, env_id))
        for algo, env_id in [
            *(("ppo", "CartPole-v1"), ("trpo", "CartPole-v1"), ("sac", "CartPole-v1")),
            *(("ppo", "Pendulum-v1"), ("trpo", "Pendulum-v1"), ("sac", "Pendulum-v1")),
            *(("ppo", "Acrobot-v1"), ("ppo", "Taxi-v4"), ("ppo", "HalfCheetah-v5")),
        ]
    }
    table["TRPO, CartPole-v1"] = table["TRPO, CartPole-v1"]._replace(seeds=(20, 21, 22))
    for head in ("flow", "beta"):
        run = partial(with_preset, "sac", "Pendulum-v1", head=head)
        table[f"SAC with {head} head, Pendulum-v1"] = Task(run)
    return table | {
        "recurrent PPO, MemoryEnv": Task(partial(memory, True)),
        "feed-forward PPO, MemoryEnv": Task(partial(memory, False)),
        "latent PPO at KL cost 0.001, GoalTrackingEnv": Task(partial(goal_tracking, 0.001)),
        "latent PPO at KL cost 0.03, GoalTrackingEnv": Task(partial(goal_tracking, 0.03)),
    }


def print_table(results: dict[str, list[Result]]) -> None:
    print("| task | steps | mean | each seed | also |\n|---|---|---|---|---|")
    for name, runs in results.items():
        scores = [run["score"] for run in runs]
        digits = 2 if "Memory" in name else 1
        each = ", ".join(f"{score:.{digits}f}" for score in scores)
        extras = runs[0].keys() - {"score", "curve"}
        also = "; ".join(f"{key} {np.mean([run[key] for run in runs]):.3g}" for key in extras)
        steps = runs[0]["curve"][-1][0]
        print(f"| {name} | {steps / 1000:.0f}k | {np.mean(scores):.{digits}f} | {each} | {also} |")


def draw(results: dict[str, list[Result]], path: pathlib.Path) -> None:
    envs = list(dict.fromkeys(name.rpartition(", ")[2] for name in results))
    figure = Figure(figsize=(13, 3 * -(-len(envs) // 4)), dpi=90, layout="constrained")
    for index, env in enumerate(envs):
        axes = figure.add_subplot(-(-len(envs) // 4), 4, index + 1)
        for number, name in enumerate(name for name in results if name.endswith(env)):
            for seed, run in enumerate(results[name]):
                steps, returns = np.transpose(run["curve"])
                label = None if seed else name.rpartition(", ")[0]
                axes.plot(steps / 1000, returns, f"C{number}", lw=0.9, alpha=0.8, label=label)
        axes.set(title=env, xlabel="thousand steps", ylabel="training return")
        axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    out, results = pathlib.Path(_OUT.value), {}
    out.mkdir(parents=True, exist_ok=True)
    for name, task in tasks().items():
        seeds = list(map(int, _SEEDS.value)) or task.seeds
        paths = [out / f"{name} seed {seed}.json" for seed in seeds]
        for seed, path in zip(seeds, paths, strict=True):
            if not path.exists() and name.startswith(tuple(_ONLY.value or [""])):
                outcome = task.run(seed)
                path.write_text(json.dumps(outcome))
                print(f"{name}, seed {seed}: {outcome['score']:.2f}", flush=True)
        if runs := [json.loads(path.read_text()) for path in paths if path.exists()]:
            results[name] = runs
    print_table(results)
    draw(results, out / "learning.png")


if __name__ == "__main__":
    app.run(main)
