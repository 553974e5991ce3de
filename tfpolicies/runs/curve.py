"""The history as `curve.png`."""

from __future__ import annotations

import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfpolicies._system import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Sequence[Mapping[str, float]]

_MOST_LOSSES, _MOST_OF_CALLBACKS = 4, 6
_OF_THE_UPDATE = {"entropy": "entropy", "kl": "KL of an update", "clip_fraction": "clipped share"}
_COUNTERS = ("steps", "seconds", "episodes", "length", "eval_length")


class Labels(NamedTuple):
    """The title, and what the steps count."""

    title: str
    unit: str


class _Panel(NamedTuple):
    title: str
    training: str
    evaluation: str = ""


def draw(history: Rows, path: pathlib.Path, labels: Labels, of_callbacks: Sequence[str]) -> None:
    """Plots the returns, the losses, the size of the updates and the callbacks' metrics."""
    from matplotlib.figure import Figure  # Slow to import, and not always needed.
    from matplotlib.ticker import EngFormatter, MaxNLocator

    panels = _panels(list(dict.fromkeys(name for row in history for name in row)), of_callbacks)
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    size = max(4.0 * columns, 6.4), 2.9 * rows + 0.7
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    figure.suptitle(labels.title, fontweight="bold", parse_math=False)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        _fill(axes, panel, history)
        axes.set_xlim(0, max((row["steps"] for row in history), default=1) * 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if index + columns >= len(panels):
            axes.set_xlabel(labels.unit)
    with files.atomic_path(path) as scratch:
        figure.savefig(scratch)


def _panels(names: Sequence[str], of_callbacks: Sequence[str]) -> list[_Panel]:
    scores = [
        _Panel("mean return", "return", "eval_return"),
        _Panel("success rate", "success_rate", "eval_success_rate"),
    ]
    panels = [each for each in scores if each.training in names or each.evaluation in names]
    own = [name for name in names if name not in _COUNTERS and not name.startswith("info/")]
    shown = [name for name in own if "loss" in name.lower()][:_MOST_LOSSES]
    shown += [name for name in _OF_THE_UPDATE if name in own]
    taken = {*shown, *(each.evaluation for each in scores)}
    added = [name for name in own if name in of_callbacks and name not in taken]
    shown += added[:_MOST_OF_CALLBACKS]
    if not panels and not shown:  # Then the first metric stands in.
        shown = own[:1]
    titles = [_OF_THE_UPDATE.get(name, name.replace("_", " ")) for name in shown]
    return panels + list(map(_Panel, titles, shown)) or scores[:1]


def _fill(axes: Axes, panel: _Panel, history: Rows) -> None:
    axes.set_title(panel.title, fontsize=11, parse_math=False)
    training, evaluation = _points(history, panel.training), _points(history, panel.evaluation)
    if training:
        size = 3 if len(training) < 60 else 0
        axes.plot(list(training), list(training.values()), "C0o-", ms=size, label="training")
    if evaluation:
        axes.plot(list(evaluation), list(evaluation.values()), "C1s-", ms=4, label="evaluation")
        axes.legend(fontsize=9)
    if not training and not evaluation:
        axes.text(0.5, 0.5, "no episode has ended yet", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    values = [*training.values(), *evaluation.values()]
    if panel.training == "success_rate" and all(0 <= each <= 1 for each in values):
        axes.set_ylim(-0.04, 1.04)
    elif not panel.evaluation and 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")  # Else a first large loss would flatten the rest.
    axes.grid(alpha=0.3)


def _points(history: Rows, name: str) -> Mapping[float, float]:
    return {row["steps"]: row[name] for row in history if name in row}
