"""The return that the default SAC gets on MuJoCo's tasks, for its steps and its minutes.

The runs go side by side, each on one core (Linux). Each finished run is kept in --out, so an
interrupted benchmark goes on where it was.
"""

import concurrent.futures
import json
import math
import os
import pathlib
import queue
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

# The best mean at 100,000 steps among CrossQ, SimbaV2, XQC, DR.Q and FlashSAC, on the tasks' v4.
_PUBLISHED = {"HalfCheetah": 9815, "Hopper": 3385, "Walker2d": 4487, "Ant": 3942, "Humanoid": 6138}

_TASKS = flags.DEFINE_list("tasks", [f"{name}-v5" for name in _PUBLISHED], "Continuous tasks.")
_SEEDS = flags.DEFINE_list("seeds", list("12345"), "The defaults were tuned on seeds from 100 on.")
_STEPS = flags.DEFINE_integer("steps", 100_000, "Where runs stop. The preset's schedule stays.")
_CHANGES = flags.DEFINE_spaceseplist(
    "ablate", [], "Also run with each of these changes to the preset, such as recency=0."
)
_OUT = flags.DEFINE_string("out", "runs/returns", "Where results and returns.png go.")

Curve = list[dict[str, float]]


class Run(NamedTuple):
    task: str
    seed: str
    change: str = ""

    @property
    def label(self) -> str:
        return self.change or "default"


def curve_of(run: Run, core: int) -> Curve:
    path = pathlib.Path(_OUT.value, f"{run.task} {run.label} {run.seed} {_STEPS.value}.json")
    if not path.exists():
        python = ["taskset", "-c", str(core), sys.executable]
        words = [run.task, run.seed, str(_STEPS.value), *filter(None, run.change.split(","))]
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


def after_a_minute(curve: Curve) -> float:
    minutes, returns = ([point[name] for point in curve] for name in ("minutes", "return"))
    return float(np.interp(1, minutes, returns))


def print_table(curves: dict[Run, Curve]) -> None:
    print("| task | settings | published | mean | each seed | minutes | after one minute |")
    print("|---" * 7 + "|")
    for task, label in dict.fromkeys((run.task, run.label) for run in curves):
        own = [each for run, each in curves.items() if (run.task, run.label) == (task, label)]
        minutes, mean = (
            np.mean([each[-1][name] for each in own]) for name in ("minutes", "return")
        )
        published = _PUBLISHED.get(task.partition("-")[0], math.nan)
        seeds = "; ".join(f"{each[-1]['return']:,.0f}" for each in own)
        early = np.mean(list(map(after_a_minute, own)))
        print(
            f"| {task} | {label} | {published:,} | {mean:,.0f} | {seeds} | {minutes:.1f} "
            f"| {early:,.0f} |"
        )


def draw(curves: dict[Run, Curve], path: pathlib.Path) -> None:
    tasks = list(dict.fromkeys(run.task for run in curves))
    labels = list(dict.fromkeys(run.label for run in curves))
    figure = Figure(figsize=(2.8 * len(tasks), 3.0), dpi=90, layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    lines = {}
    for run, curve in curves.items():
        points = ([point[name] for point in curve] for name in ("minutes", "return"))
        colour = f"C{labels.index(run.label)}"
        (lines[run.label],) = panels[run.task].plot(*points, colour, marker=".", lw=1)
    for task, axes in panels.items():
        axes.set(title=task, xlabel="minutes of one core", xlim=(0, None))
        if published := _PUBLISHED.get(task.partition("-")[0]):
            lines["best published, v4"] = axes.axhline(published, color="gray", ls="--", lw=1)
    panels[tasks[0]].set(ylabel="greedy return")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=min(len(lines), 4))
    figure.savefig(path)


def main(_: Sequence[str]) -> None:
    out = pathlib.Path(_OUT.value)
    out.mkdir(parents=True, exist_ok=True)
    curves = side_by_side(
        [
            Run(task, seed, change)
            for seed in _SEEDS.value
            for task in _TASKS.value
            for change in ["", *_CHANGES.value]
        ]
    )
    print_table(curves)
    draw(curves, out / "returns.png")


if __name__ == "__main__":
    app.run(main)
