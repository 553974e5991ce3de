"""Trains, exports and scores other people's environments, from the command alone.

None of them has a preset. They need `pip install -r benchmarks/environments.txt`. A finished run
is kept in --out, and an interrupted one goes on.
"""

import json
import pathlib
import shlex
import subprocess
import sys

from absl import app, flags

_OUT = flags.DEFINE_string("out", "runs/third-party", "Where the runs go.")
_ONLY = flags.DEFINE_multi_string("only", [], "Train only the tasks with these names.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds.")

TASKS = {
    "minigrid": "--env MiniGrid-Empty-Random-5x5-v0 --observation-keys image,direction",
    "popgym": "--env popgym-RepeatPreviousEasy-v0 --memory gru --steps 300k --num-envs 8",
    "lander": "--env LunarLander-v3 --steps 500k --num-envs 8",
    "pong": "--env ALE/Pong-v5 --env-arg frameskip=1 --wrapper AtariPreprocessing "
    "--wrapper 'FrameStackObservation(4)' --steps 4k --episodes 2",
}


def score(name: str, seed: str) -> float:
    run = pathlib.Path(_OUT.value, f"{name}-{seed}")
    if not (run / "score.json").exists():
        words = ["train", *shlex.split(TASKS[name]), f"--seed={seed}", f"--out={run}", "--resume"]
        subprocess.run([sys.executable, "-m", "tfpolicies", *words], stdout=sys.stderr, check=True)
    return json.loads((run / "score.json").read_text())["mean_return"]


def main(_: list[str]) -> None:
    print("| flags | greedy return of each seed |\n|---|---|")
    for name in _ONLY.value or TASKS:
        scores = ", ".join(f"{score(name, seed):.3g}" for seed in _SEEDS.value)
        print(f"| `{TASKS[name]}` | {scores} |", flush=True)


if __name__ == "__main__":
    app.run(main)
