"""The return that the default SAC preset gets for its minutes, beside SBX's SAC and CrossQ.

Our runs go side by side, each on one core (Linux). A peer then has the machine alone. Each finished
run is kept in --out, so an interrupted benchmark goes on where it was.
"""

import concurrent.futures
import json
import os
import pathlib
import queue
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from absl import app, flags
from matplotlib.figure import Figure

_TASKS = flags.DEFINE_list(
    "tasks", ["Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Ant-v5"], "Continuous tasks."
)
_SEEDS = flags.DEFINE_list(
    "seeds", ["1", "2", "3"], "Ours. The preset was tuned on 0, 100 and 101."
)
_STEPS = flags.DEFINE_integer("steps", 100_000, "Where runs stop. The preset's schedule stays.")
_CHANGES = flags.DEFINE_spaceseplist(
    "ablate", [], "Also run with each of these changes to the preset, such as recency=0."
)
_PEER_TASKS = flags.DEFINE_list("peer_tasks", ["HalfCheetah-v5"], "The peers' tasks, at seed 0.")
_PEER_MINUTES = flags.DEFINE_float("peer_minutes", 3, "When a peer stops, if not before.")
_OUT = flags.DEFINE_string("out", "runs/returns", "Where results and returns.png go.")
_PEERS = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", "The peers' interpreter.")

Curve = list[dict[str, float]]


class Run(NamedTuple):
    learner: str
    task: str
    seed: str
    change: str = ""

    @property
    def label(self) -> str:
        return f"ours {self.change}".strip() if self.learner == "ours" else f"SBX's {self.learner}"


def curve_of(run: Run, core: int | None = None) -> Curve:
    path = pathlib.Path(_OUT.value, f"{run.task} {run.label} {run.seed} {_STEPS.value}.json")
    if not path.exists():
        python = (
            ["taskset", "-c", str(core), sys.executable] if core is not None else [_PEERS.value]
        )
        minutes = "inf" if run.learner == "ours" else _PEER_MINUTES.value
        words = [*run[:3], str(_STEPS.value), str(minutes), *filter(None, run.change.split(","))]
        worker = pathlib.Path(__file__).with_name("returns_worker.py")
        said = subprocess.check_output(
            [*python, str(worker), *words], env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
        )
        path.write_bytes(said.splitlines()[-1])
    curve = json.loads(path.read_text())
    print(path.stem, *(f"{point['return']:.0f}" for point in curve), file=sys.stderr)
    return curve


def side_by_side(runs: Sequence[Run]) -> dict[Run, Curve]:
    free: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def on_a_core(run: Run) -> Curve:
        core = free.get()
        try:
            return curve_of(run, core)
        finally:
            free.put(core)

    with concurrent.futures.ThreadPoolExecutor(free.qsize()) as pool:
        return dict(zip(runs, pool.map(on_a_core, runs), strict=True))


def print_table(curves: dict[Run, Curve]) -> None:
    print("| task | learner | steps | minutes | mean return | each seed |\n" + "|---" * 6 + "|")
    for task, label in dict.fromkeys((run.task, run.label) for run in curves):
        ends = [each[-1] for run, each in curves.items() if (run.task, run.label) == (task, label)]
        steps, minutes, mean = (
            statistics.mean(end[name] for end in ends) for name in ("steps", "minutes", "return")
        )
        each = "; ".join(f"{end['return']:,.0f}" for end in ends)
        print(f"| {task} | {label} | {steps / 1000:.0f}k | {minutes:.1f} | {mean:,.0f} | {each} |")


def draw(curves: dict[Run, Curve], path: pathlib.Path) -> None:
    tasks = list(dict.fromkeys(run.task for run in curves))
    labels = list(dict.fromkeys(run.label for run in curves))
    figure = Figure(figsize=(3.3 * len(tasks), 3.2), dpi=90, layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    lines = {}
    for run, curve in curves.items():
        points = ([point[name] for point in curve] for name in ("minutes", "return"))
        colour = f"C{labels.index(run.label)}"
        (lines[run.label],) = panels[run.task].plot(*points, colour, marker=".", lw=1)
    for task, axes in panels.items():
        axes.set(title=task, xlabel="minutes", ylabel="greedy return", xlim=(0, None))
    names = [f"{label}, {'one core' if 'ours' in label else 'all cores'}" for label in lines]
    figure.legend(lines.values(), names, loc="outside lower center", ncols=min(len(lines), 4))
    figure.savefig(path)


def main(_: Sequence[str]) -> None:
    out = pathlib.Path(_OUT.value)
    out.mkdir(parents=True, exist_ok=True)
    curves = side_by_side(
        [
            Run("ours", task, seed, change)
            for seed in _SEEDS.value
            for task in _TASKS.value
            for change in ["", *_CHANGES.value]
        ]
    )
    for run in (Run(name, task, "0") for task in _PEER_TASKS.value for name in ("SAC", "CrossQ")):
        curves[run] = curve_of(run)
    print_table(curves)
    draw(curves, out / "returns.png")


if __name__ == "__main__":
    app.run(main)
