"""How far estimates from logs can be trusted, and how well logs are cloned."""

import pathlib
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
import tree
from absl import app, flags
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, ExploringPolicy, heads, learners, networks, offline, values
from tfpolicies.interop import sb3

_PARTS = flags.DEFINE_list("parts", ["coverage", "obp", "modes"], "Which to run.")
_LOGS = flags.DEFINE_integer("logs", 200, "Simulated logs for each task.")
_EXPERT = flags.DEFINE_string("expert", None, "Also clone this: the zoo's sac-HalfCheetah-v3.zip.")
_PEERS = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", "The peers' interpreter.")

_CHOICES = 5
_MASKED = spaces.Dict(x=spaces.Box(-3, 3, (2,)), action_mask=spaces.MultiBinary(_CHOICES))
_TASTES = np.random.default_rng(0).normal(0, 1.5, (2, _CHOICES))
_GAMMA = 0.9

Rows = dict[str, Any]


def shaken(model: Any, seed: int, spread: float) -> Any:
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, spread, weight.shape))
    return model


def actor(seed: int, recurrent: bool = False) -> ActorPolicy:
    torso = networks.Recurrent(8) if recurrent else networks.MLP((8,), "tanh")
    return shaken(ActorPolicy(_MASKED, spaces.Discrete(_CHOICES), torso), seed, 0.4)


def play(
    policy: tfpolicies.Policy, episodes: int, random: np.random.Generator, longest: int
) -> Rows:
    """Each choice pays 0 or 1 and moves the state; the last choice also ends the episode."""
    x, state = random.uniform(-1, 1, (episodes, 2)), None
    running, steps = np.ones(episodes, bool), []
    for time in range(longest):
        mask = random.random((episodes, _CHOICES)) < 0.7
        mask[np.arange(episodes), random.integers(_CHOICES, size=episodes)] = True
        observation = {"x": x, "action_mask": mask}
        action, log_prob, state, _ = tree.map_structure(
            np.array, policy.act(observation, state, seed=random)
        )
        liking = (x @ _TASTES)[np.arange(episodes), action]
        reward = 1.0 * (random.random(episodes) < 1 / (1 + np.exp(-liking)))
        step = dict(observation=observation, action=action, log_prob=log_prob, reward=reward)
        steps.append(step | {"time": np.full(episodes, time), "running": running})
        x, running = 0.7 * x + 0.3 * np.tanh(_TASTES.T[action]), running & (action < _CHOICES - 1)
    rows = tree.map_structure(lambda *leaves: np.stack(leaves, axis=1), *steps)
    rows = tree.map_structure(lambda leaf: leaf[rows["running"]], rows)
    return rows | {"first": rows["time"] == 0}


def coverage() -> None:
    print(
        "| task | estimator | true value | mean estimate | mean width | covered |\n"
        + "|---" * 6
        + "|"
    )
    logger = ExploringPolicy(actor(0), epsilon=0.5)
    critic = shaken(
        values.DiscreteActionValues(_MASKED, spaces.Discrete(_CHOICES), networks.MLP(())), 3, 0.1
    )
    kinds = {
        "self-normalised": {},
        "plain": {"self_normalized": False},
        "with a poor critic": {"critic": critic},
    }
    tasks = {
        "masked bandit, 1,000 rows": (actor(1), 1000, 1),
        "up to 4 steps, recurrent, 500 episodes": (actor(2, True), 500, 4),
    }
    for task, (policy, episodes, longest) in tasks.items():
        random, gamma = np.random.default_rng(1), _GAMMA if longest > 1 else 1.0
        own = play(policy, 500_000, random, longest)
        truth = np.sum(gamma ** own["time"] * own["reward"]) / own["first"].sum()
        logs = [play(logger, episodes, random, longest) for _ in range(_LOGS.value)]
        for kind, options in kinds.items():
            found = [offline.estimate(policy, each, gamma, **options) for each in logs]
            value, low, high = np.array([(each.value, each.low, each.high) for each in found]).T
            covered = np.mean((low <= truth) & (truth <= high))
            numbers = " | ".join(f"{x:.3f}" for x in (truth, value.mean(), np.mean(high - low)))
            print(f"| {task} | {kind} | {numbers} | {covered:.1%} |")


_IN_OBP = """
import sys, numpy
from obp import ope
rows = dict(numpy.load(sys.argv[1]))
for kind in (ope.InverseProbabilityWeighting, ope.SelfNormalizedInverseProbabilityWeighting,
             ope.DoublyRobust, ope.SelfNormalizedDoublyRobust):
    print(kind.__name__, kind().estimate_policy_value(**rows))
"""


def obp() -> None:
    policy = actor(1)
    critic = shaken(
        values.DiscreteActionValues(_MASKED, policy.action_spec, networks.MLP((8,))), 3, 0.3
    )
    logs = play(ExploringPolicy(actor(0), 0.3, temperature=0), 5000, np.random.default_rng(2), 1)
    chances = policy.distribution(logs["observation"]).probs_parameter()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := pathlib.Path(folder, "rows.npz"), reward=logs["reward"], action=logs["action"],
            position=np.zeros(5000, int), pscore=np.exp(logs["log_prob"], dtype=float),
            action_dist=np.float64(chances)[..., None],
            estimated_rewards_by_reg_model=np.float64(critic(logs["observation"]))[..., None],
        )  # fmt: skip
        said = subprocess.check_output([_PEERS.value, "-c", _IN_OBP, path], text=True)
    print("| obp's estimator | theirs | ours less theirs |\n|---|---|---|")
    options = [(given, normalized) for given in (None, critic) for normalized in (False, True)]
    for line, (given, normalized) in zip(said.splitlines(), options, strict=True):
        name, theirs = line.split()
        ours = offline.estimate(policy, logs, critic=given, self_normalized=normalized).value
        print(f"| {name} | {float(theirs):.8f} | {ours - float(theirs):.0e} |")


def modes() -> None:
    """To pass a post at `x`, steer 0.5 to its left or right; within 0.25 of it is a crash."""
    space = spaces.Box(-1, 1, (1,))
    print("| head | passes when sampling | when greedy |\n|---|---|---|")
    made = {
        "Gaussian": heads.Gaussian,
        "Flow, spline": lambda: heads.Flow(coupling="spline"),
        "Mixture": heads.Mixture,
    }
    for name, head in made.items():
        rates = []
        for seed in (1, 2, 3):
            keras.utils.set_random_seed(seed)
            random = np.random.default_rng(seed)
            x, new = random.uniform(-0.3, 0.3, (2, 5000, 1))
            action = random.normal(x + random.choice([-0.5, 0.5], x.shape), 0.04).clip(-1, 1)
            policy = ActorPolicy(space, space, networks.MLP((32, 32)), head())
            learners.Cloning(policy, {"observation": x, "action": action}, seed).learn(2000)
            taken = policy.actions(new, seed=seed), policy.actions(new, deterministic=True)
            rates.append([np.mean(np.abs(np.abs(each - new) - 0.5) < 0.25) for each in taken])
        print(
            f"| {name} | "
            + " | ".join("; ".join(f"{x:.0%}" for x in each) for each in zip(*rates))
            + " |"
        )


def expert() -> None:
    teacher, env = sb3.load(_EXPERT.value), gymnasium.make("HalfCheetah-v5")
    pool = tfpolicies.ReplayPool.for_transitions(env.observation_space, env.action_space, 50_000)
    pool.add_rollout(learners.Collector(teacher, env, seed=1000).collect(50_000))
    keras.utils.set_random_seed(1)
    pupil = ActorPolicy(env.observation_space, env.action_space, normalize=True)
    learners.Cloning(pupil, pool, 1, decay_steps=20_000).learn(20_000)
    theirs, ours = (learners.evaluate(each, env, 20).mean() for each in (teacher, pupil))
    print(f"From 50 sampled episodes: {ours:,.0f}, which is {ours / theirs:.1%} of {theirs:,.0f}.")


def main(_: Sequence[str]) -> None:
    parts = {each.__name__: each for each in (coverage, obp, modes, expert)}
    for name in [*_PARTS.value, *(["expert"] if _EXPERT.value else [])]:
        parts[name]()
        print(flush=True)


if __name__ == "__main__":
    app.run(main)
