"""What SAC reaches with mixed actions, memory and hindsight.

The tasks are trained by the command, and scored by the greedy policy over 100 episodes. The maze
needs gymnasium-robotics.
"""

import concurrent.futures
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium
import numpy as np
from absl import app, flags

import tfpolicies


class Task(NamedTuple):
    """`words` go to `train`. `is_success` names an info to average, in place of the return."""

    words: str
    is_success: str | None = None


_HYBRID = "--env tfpolicies.testing:HybridEnv --algo sac --steps 5000"
_PENDULUM = "--env off_policy:hidden_velocity --algo sac --set hidden_sizes=64,64"
_BITS = "--env tfpolicies.testing:BitFlipEnv --steps 10000"
_TASKS = {
    "hybrid": Task(_HYBRID),
    "hybrid by priority": Task(f"{_HYBRID} --set priority_exponent=0.6"),
    "pendulum with memory": Task(f"{_PENDULUM} --memory gru --steps 10000"),
    "pendulum without": Task(f"{_PENDULUM} --steps 50000"),
    "bits with hindsight": Task(_BITS, "is_success"),
    "bits without": Task(f"{_BITS} --set hindsight=none", "is_success"),
    "maze": Task("--env off_policy:maze --steps 20000", "success"),
}
_EPISODES = 100


def hidden_velocity() -> gymnasium.Env:
    """Pendulum, showing its angle alone."""
    angle = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("Pendulum-v1"), lambda observation: observation[:2], angle
    )


def maze() -> gymnasium.Env:
    return gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3")


def train(task: Task, seed: str, folder: pathlib.Path) -> pathlib.Path:
    words = [*task.words.split(), *flags.FLAGS.train_flags, "--seed", seed, "--episodes", "0"]
    paths = [str(pathlib.Path(__file__).parent), *sys.path]
    subprocess.run(
        [sys.executable, "-m", "tfpolicies", "train", "--out", folder, *words],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return folder


def score(task: Task, folder: pathlib.Path) -> float:
    from tfpolicies.cli.run_files import run_json
    from tfpolicies.cli.task import make_env

    env = make_env(run_json.read_task(folder))
    policy = tfpolicies.CompiledPolicy(tfpolicies.load(folder / "policy.keras"))
    scores = np.zeros(_EPISODES)
    for episode in range(_EPISODES):
        observation, state, ended = env.reset(seed=10_000 + episode)[0], None, False
        while not ended:
            action, _, state, _ = policy.act(observation, state, deterministic=True)
            observation, reward, terminated, truncated, info = env.step(action)
            ended = terminated or truncated
            scores[episode] = info[task.is_success] if task.is_success else scores[episode] + reward
    return float(scores.mean())


def main(_: Sequence[str]) -> None:
    print("| task | mean | each seed |\n|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as root,
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        runs = {
            name: [
                pool.submit(train, _TASKS[name], seed, pathlib.Path(root, name, seed))
                for seed in flags.FLAGS.seeds
            ]
            for name in flags.FLAGS.only
        }
        for name, folders in runs.items():
            scores = [score(_TASKS[name], folder.result()) for folder in folders]
            each = "; ".join(f"{value:.2f}" for value in scores)
            print(f"| {name} | {statistics.mean(scores):.2f} | {each} |", flush=True)


if __name__ == "__main__":
    # Not at the top, since making an environment imports this file a second time.
    flags.DEFINE_list("only", list(_TASKS), "The tasks to run.")
    flags.DEFINE_list("seeds", ["1", "2", "3"], "The settings were chosen on 0.")
    flags.DEFINE_spaceseplist("train_flags", [], "More flags for `train`.")
    app.run(main)
