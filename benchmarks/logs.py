"""What reading large logs costs, and how well a bandit and a ranking learn from theirs.

The bandit needs TF-Agents, and TF_USE_LEGACY_KERAS=1.
"""

import multiprocessing
import pathlib
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import tensorflow as tf
from absl import app, flags
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, ExploringPolicy, heads, learners, networks, offline, values

_PARTS = flags.DEFINE_list("parts", ["streaming", "bandit", "ranking"], "Which to run.")
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3", "4", "5"], "For the bandit and the ranking.")

_SEEN, _ARMS = spaces.Box(-1, 1, (8,)), spaces.Discrete(5)
_ROUNDS, _ROUND_ROWS, _UPDATES, _BATCH = 10, 500, 100, 256
_EPSILON, _LAYERS, _RATE = 0.05, (50, 50, 50), 1e-3  # Those of TF-Agents' own example.
_ITEMS, _PLACES, _FEATURES = 30, 5, 4

Rows = dict[str, Any]
# Given all the logs so far, it learns, and returns a function from observations to actions.
Agent = Callable[[Rows], Callable[[np.ndarray], Any]]


def _megabytes(entry: str) -> float:
    """From Linux. The peak that `resource` gives would include the parent's."""
    return (
        int(re.findall(rf"{entry}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])
        / 1000
    )


def _cost(job: str, pattern: str) -> tuple[float, float]:
    """CPU seconds on one thread, and the most memory above start-up, in MB."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    policy = ActorPolicy(_SEEN, _ARMS, networks.MLP((64, 64)))
    policy.act(np.zeros(8))
    before, start = _megabytes("VmRSS"), time.process_time()
    if job == "estimate":
        offline.estimate(policy, pattern)
    else:
        learners.Cloning(policy, pattern).learn(2000)
    return time.process_time() - start, _megabytes("VmHWM") - before


def streaming() -> None:
    """One-step rows of 8 observed numbers, in files of a million."""
    random, count = np.random.default_rng(0), 1_000_000
    print("| job | rows | CPU seconds | MB above start-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for index in range(10):
            rows = {f"obs_{n}": random.random(count, np.float32) for n in range(8)}
            rows |= dict(action=random.integers(5, size=count), reward=random.random(count))
            table = pyarrow.table(rows | {"propensity": np.full(count, 0.2)})
            pyarrow.csv.write_csv(table, pathlib.Path(folder, f"{index}.csv"))
            pyarrow.parquet.write_table(table, pathlib.Path(folder, f"{index}.parquet"))
        for job, kind in (("estimate", "csv"), ("estimate", "parquet"), ("clone", "parquet")):
            for name, millions in (("0", 1), ("*", 10)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, size = process.submit(_cost, job, f"{folder}/{name}.{kind}").result()
                print(f"| {job}, {kind} | {millions}M | {seconds:.1f} | {size:.0f} |", flush=True)


def _ours(seed: int) -> Agent:
    critic = values.DiscreteActionValues(_SEEN, _ARMS, networks.MLP(_LAYERS))
    policy = ExploringPolicy(tfpolicies.QPolicy(critic), _EPSILON, temperature=0)
    random = np.random.default_rng(seed)

    def learn(logs: Rows) -> Callable[[np.ndarray], Any]:
        learners.ValueFitting(critic, logs, seed=seed, held_out=0, xla=False).learn(_UPDATES)
        return lambda seen: policy.actions(seen, seed=random)

    return learn


def _theirs(seed: int, replays: bool) -> Agent:
    """With `replays`, on batches like ours. Otherwise on each new row once, as its trainer does."""
    from tf_agents.bandits.agents.neural_epsilon_greedy_agent import NeuralEpsilonGreedyAgent
    from tf_agents.networks.q_network import QNetwork
    from tf_agents.specs import BoundedTensorSpec
    from tf_agents.trajectories import time_step, trajectory
    from tf_agents.utils import common

    observed, arm = tf.TensorSpec(_SEEN.shape), BoundedTensorSpec((), tf.int32, 0, _ARMS.n - 1)
    agent = NeuralEpsilonGreedyAgent(
        time_step.time_step_spec(observed), arm, QNetwork(observed, arm, fc_layer_params=_LAYERS),
        tf.compat.v1.train.AdamOptimizer(_RATE), _EPSILON,
    )  # fmt: skip
    random = np.random.default_rng(seed)

    @common.function
    def train(seen: tf.Tensor, action: tf.Tensor, reward: tf.Tensor) -> None:
        action, info = tf.cast(action, tf.int32), agent.policy.info_spec
        agent.train(trajectory.single_step(seen, action, info, reward, 0 * reward))

    def learn(logs: Rows) -> Callable[[np.ndarray], Any]:
        count = len(logs["reward"])
        fresh = np.arange(count - _ROUND_ROWS, count).reshape(_UPDATES, -1)
        for rows in random.integers(count, size=(_UPDATES, _BATCH)) if replays else fresh:
            train(*(column[rows, None] for column in logs.values()))
        return lambda seen: (
            agent.policy.action(time_step.restart(tf.constant(seen), len(seen))).action
        )

    return learn


def _regret(agent: Agent, seed: int) -> float:
    """The mean loss of pay beside the best arm, after a first round of random arms."""
    random, steps, regrets = np.random.default_rng(seed), [], []
    first, second = random.normal(0, 0.6, (2, 8, _ARMS.n))
    act: Callable[[np.ndarray], Any] = lambda seen: random.integers(_ARMS.n, size=len(seen))
    for _ in range(_ROUNDS + 1):
        if steps:
            act = agent({name: np.concatenate([x[name] for x in steps]) for name in steps[0]})
        seen = random.uniform(-1, 1, (_ROUND_ROWS, 8)).astype(np.float32)
        pay, action = seen @ first + np.cos(2 * seen @ second), np.int64(act(seen))
        earned = pay[np.arange(_ROUND_ROWS), action]
        reward = np.float32(random.normal(earned, 0.3))
        steps.append({"observation": seen, "action": action, "reward": reward})
        regrets.append(np.mean(pay.max(axis=1) - earned))
    return float(np.mean(regrets[1:]))


def bandit() -> None:
    agents = {
        "ours": _ours,
        "TF-Agents, on the same batches": lambda seed: _theirs(seed, replays=True),
        "TF-Agents, on each row once": lambda seed: _theirs(seed, replays=False),
    }
    print("| agent | regret for each seed | mean |\n|---|---|---|")
    for name, make in agents.items():
        regrets = []
        for seed in map(int, _SEEDS.value):
            keras.utils.set_random_seed(seed)
            regrets.append(_regret(make(seed), seed))
        each = "; ".join(f"{x:.3f}" for x in regrets)
        print(f"| {name} | {each} | {np.mean(regrets):.3f} |", flush=True)


def _feed(random: np.random.Generator, count: int) -> tuple[Rows, np.ndarray]:
    """Users with their candidates, and each one's chance of a click in the first place."""
    user = random.uniform(-1, 1, (count, _FEATURES))
    items = random.uniform(-1, 1, (count, _ITEMS, _FEATURES))
    liking = 2 * np.einsum("nf,nif->ni", user, items) + items[..., 0] - 2
    return {
        "user": user,
        "items": {"features": items, "valid": np.ones((count, _ITEMS), bool)},
    }, 1 / (1 + np.exp(-liking))


def _clicks(chances: np.ndarray, ranking: Any) -> np.ndarray:
    """The chance of a click in each place; lower places are looked at less."""
    return np.take_along_axis(chances, np.asarray(ranking), 1) / np.log2(2 + np.arange(_PLACES))


def ranking() -> None:
    """Logs of a random ranker hold only each page's total of clicks. Pages are cloned by that."""
    box = lambda *shape: spaces.Box(-1, 1, (*shape, _FEATURES))
    seen = spaces.Dict(
        user=box(), items=spaces.Dict(features=box(_ITEMS), valid=spaces.MultiBinary(_ITEMS))
    )
    print("| seed | logged | learned | best | share of the way |\n" + "|---" * 5 + "|")
    for seed in map(int, _SEEDS.value):
        keras.utils.set_random_seed(seed)
        random = np.random.default_rng(seed)
        policy = ActorPolicy(
            seen, spaces.MultiDiscrete([_ITEMS] * _PLACES), networks.MLP((32,)),
            heads.Ranking(hidden_size=16),
            preprocessors={"items": networks.SetEncoder(16, num_layers=0)},
        )  # fmt: skip
        observation, chances = _feed(random, 50_000)
        shown = ExploringPolicy(policy, epsilon=1).actions(observation, seed=seed).numpy()
        clicks = np.sum(random.random(shown.shape) < _clicks(chances, shown), axis=1)
        columns = {"user": observation["user"], **observation["items"], "action": shown}
        columns = {name: x.reshape(len(x), -1) for name, x in columns.items()}
        with tempfile.TemporaryDirectory() as folder:
            table = pyarrow.table(
                {name: list(x) for name, x in columns.items()} | {"clicks": clicks}
            )
            pyarrow.parquet.write_table(table, path := pathlib.Path(folder, "pages.parquet"))
            logs = offline.read_logs(
                path,
                {
                    "observation/items": {"features": "features", "valid": "valid"},
                    "weight": "clicks",
                },
            )
            learners.Cloning(policy, logs, seed).learn(3000)
        observation, chances = _feed(random, 20_000)
        rankings = (
            random.random(chances.shape).argsort(1),
            policy.actions(observation, deterministic=True),
            np.argsort(-chances, 1),
        )
        logged, learned, best = (_clicks(chances, x[:, :_PLACES]).sum(1).mean() for x in rankings)
        share = (learned - logged) / (best - logged)
        print(f"| {seed} | {logged:.3f} | {learned:.3f} | {best:.3f} | {share:.1%} |", flush=True)


def main(_: Sequence[str]) -> None:
    parts = {each.__name__: each for each in (streaming, bandit, ranking)}
    for name in _PARTS.value:
        parts[name]()
        print(flush=True)


if __name__ == "__main__":
    app.run(main)
