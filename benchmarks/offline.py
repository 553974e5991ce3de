"""How far estimates from logs can be trusted, and how well logs are cloned."""

import contextlib
import itertools
import json
import pathlib
import subprocess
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

_PARTS = flags.DEFINE_list("parts", ["coverage", "unfinished", "obp", "modes"], "Which to run.")
_LOGS = flags.DEFINE_integer("logs", 200, "Simulated logs for each task.")
_EXPERT = flags.DEFINE_string("expert", None, "Also clone this: the zoo's sac-HalfCheetah-v3.zip.")
_PEERS = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", "The peers' interpreter.")

_CHOICES = 5
_MASKED = spaces.Dict(x=spaces.Box(-3, 3, (2,)), action_mask=spaces.MultiBinary(_CHOICES))
_TASTES = np.random.default_rng(0).normal(0, 1.5, (2, _CHOICES))
_GAMMA = 0.9
_CAMPAIGNS = {"all": 80, "men": 34, "women": 46}  # And their items.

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


def unfinished() -> None:
    """Streams are logged for a fixed time. The choice sets the pay and the chance to end."""
    pay, ending, chances = np.array([0.5, 1.5]), np.array([0.12, 0.08]), np.array([0.45, 0.55])
    policy = ActorPolicy(spaces.Discrete(1), spaces.Discrete(2), networks.MLP(()))
    policy.set_weights([np.zeros((1, 2)), np.log(chances)])
    truth, random = (chances @ pay) / (chances @ ending), np.random.default_rng(7)
    print("| streams | steps of each | unfinished | refused | covered |\n" + "|---" * 5 + "|")
    for streams, steps in ((5, 260), (100, 60), (60, 40), (33, 30)):
        covered, episodes = [], []
        for _ in range(_LOGS.value):
            action = random.integers(2, size=(streams, steps))
            done = random.random(action.shape) < ending[action]
            stream, time = np.indices(action.shape)
            rows = dict(obs=0 * action, action=action, reward=pay[action], done=done, t=time)
            rows |= dict(episode=stream, propensity=np.full(action.shape, 0.5))
            episodes.append([np.sum(~done[:, -1]), done[:, :-1].sum() + streams])
            with contextlib.suppress(ValueError):
                found = offline.estimate(policy, {name: x.T.ravel() for name, x in rows.items()})
                covered.append(found.low <= truth <= found.high)
        cut, total = np.mean(episodes, axis=0)
        shares = f"{1 - len(covered) / _LOGS.value:.0%} | {np.mean(covered):.1%}"
        print(f"| {streams} | {steps} | {cut:.0f} of {total:.0f} | {shares} |")


# Its own preprocessing of the contexts, which no estimator here reads, fails on today's pandas.
_IN_OBP = """
import json, sys, numpy
from obp import dataset, ope, policy
dataset.OpenBanditDataset.pre_process = lambda self: None
for line in sys.stdin:
    logger, campaign, values = json.loads(line)
    data = dataset.OpenBanditDataset(logger, campaign)
    size = dict(n_actions=data.n_actions, len_list=3, random_state=0)
    judged = policy.BernoulliTS(is_zozotown_prior=True, campaign=campaign, **size)
    judged = judged if logger == "random" else policy.Random(**size)
    chances = judged.compute_batch_action_dist(n_rounds=data.n_rounds)
    rows = {name: getattr(data, name) for name in ("reward", "action", "position", "pscore")}
    rows["estimated_rewards_by_reg_model"] = numpy.transpose(values) + 0 * chances
    kinds = (ope.InverseProbabilityWeighting, ope.SelfNormalizedInverseProbabilityWeighting,
             ope.DoublyRobust, ope.SelfNormalizedDoublyRobust)
    found = [kind().estimate_policy_value(action_dist=chances, **rows) for kind in kinds]
    print(json.dumps([chances[0].T.tolist(), found]))
"""


def obp() -> None:
    """The Open Bandit Dataset's sample. Each of its policies is judged from the other's logs."""
    ask = [_PEERS.value, "-c", "import obp; print(*obp.__path__)"]
    folder = pathlib.Path(subprocess.check_output(ask, text=True).strip(), "dataset", "obd")
    columns = {"observation": "position", "action": "item_id", "reward": "click"}
    print(
        "| logs | theirs: plain, self-normalised, both doubly robust | largest gap |\n|---|---|---|"
    )
    for logger, (campaign, items) in itertools.product(("random", "bts"), _CAMPAIGNS.items()):
        logs = offline.read_logs(folder / logger / campaign / f"{campaign}.csv", columns)
        given = spaces.Discrete(3, start=1), spaces.Discrete(items)
        critic = values.DiscreteActionValues(*given, networks.MLP(()))
        learners.ValueFitting(critic, logs, xla=False).learn(300)
        asked = json.dumps([logger, campaign, critic([1, 2, 3]).numpy().tolist()])
        said = subprocess.check_output([_PEERS.value, "-c", _IN_OBP], input=asked, text=True)
        chances, theirs = json.loads(said)
        policy = ActorPolicy(*given, networks.MLP(()))
        policy.set_weights([np.log(np.maximum(chances, 1e-30)), np.zeros(items)])
        try:
            ours = [
                offline.estimate(policy, logs, critic=each, self_normalized=normalized).value
                for each, normalized in itertools.product((None, critic), (False, True))
            ]
            gap = f"{np.abs(np.subtract(ours, theirs)).max():.0e}"
        except ValueError as error:
            gap = str(error)
        print(f"| {logger}/{campaign} | {', '.join(f'{x:.6f}' for x in theirs)} | {gap} |")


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
    parts = {each.__name__: each for each in (coverage, unfinished, obp, modes, expert)}
    for name in [*_PARTS.value, *(["expert"] if _EXPERT.value else [])]:
        parts[name]()
        print(flush=True)


if __name__ == "__main__":
    app.run(main)
