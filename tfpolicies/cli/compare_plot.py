"""The picture that `tfpolicies compare` draws."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import LineStyleType

from tfpolicies.cli import intervals
from tfpolicies.cli.groups import Group

_PANEL_INCHES, _LEGEND_LINE_INCHES = 4.0, 0.22
_LEGEND_CHARACTERS = 125
_FEW_POINTS = 12
_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")  # For when the colours run out.

Line = tuple[np.ndarray, np.ndarray]


def draw(sections: Mapping[str, Sequence[Group]]) -> Figure:
    """For each environment, the returns against steps and against time, and a legend."""
    heights = [_PANEL_INCHES + _LEGEND_LINE_INCHES * _legend(each)[2] for each in sections.values()]
    figure = Figure(figsize=(11, sum(heights)), dpi=120, layout="constrained")
    parts = figure.subfigures(len(sections), squeeze=False, height_ratios=heights)
    for part, (env, groups) in zip(parts[:, 0], sections.items()):
        _section(part, env, groups)
    return figure


def _section(part: SubFigure, env: str, groups: Sequence[Group]) -> None:
    runs = [run for group in groups for run in group.runs]
    evaluated = all(run.evaluations.returns.size for run in runs)
    longest = max(run.seconds for run in runs)
    unit, seconds = (
        ("hours", 3600)
        if longest > 3 * 3600
        else ("minutes", 60)
        if longest > 120
        else ("seconds", 1)
    )
    by_steps, by_time = part.subplots(1, 2, sharey=True)
    styles = itertools.product(_DASHES, matplotlib.color_sequences["tab10"])
    handles = []
    for group, (dashes, color) in zip(groups, itertools.cycle(styles)):
        handle = Line2D([], [], color=color, linestyle=dashes, linewidth=1.8)
        handles.append(handle)
        curves = [run.evaluations if evaluated else run.training for run in group.runs]
        curves = [curve for curve in curves if curve.returns.size]
        if curves:
            _group(by_steps, [(curve.steps, curve.returns) for curve in curves], handle)
            _group(by_time, [(curve.seconds / seconds, curve.returns) for curve in curves], handle)
    shown = "return in evaluations" if evaluated else "return of training episodes, smoothed"
    by_steps.set(xlabel="environment steps", ylabel=shown)
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=unit)
    for axes in (by_steps, by_time):
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    bands = "mean and 95% interval over seeds" if len(runs) > len(groups) else ""
    part.suptitle(": ".join(filter(None, (env, bands))), parse_math=False)
    labels, columns, _ = _legend(groups)
    # Set afterwards: a legend drops labels that start with `_`, and reads `$` as mathematics.
    legend = part.legend(
        handles, ["label"] * len(labels), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=label, parse_math=False)


def _legend(groups: Sequence[Group]) -> tuple[list[str], int, int]:
    """The labels, and the columns and lines that they take."""
    labels = [f"{g.label}, {len(g.runs)} runs" if len(g.runs) > 1 else g.label for g in groups]
    columns = max(1, min(4, _LEGEND_CHARACTERS // (max(map(len, labels)) + 10)))
    labels = [textwrap.fill(label, _LEGEND_CHARACTERS - 10) for label in labels]
    return labels, columns, -(-sum(label.count("\n") + 1 for label in labels) // columns)


def _group(axes: Axes, lines: Sequence[Line], like: Line2D) -> None:
    """The mean and its band where all runs have data, and each run thinly where some have none.

    A mean over whichever runs are left would jump each time that one ends.
    """
    color, dashes = like.get_color(), like.get_linestyle()
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    grid = np.unique(np.concatenate([x for x, _ in lines]))
    grid = grid[(grid >= start) & (grid <= end)]
    for x, y in lines:
        parts = [np.append(x[x < start], start), np.append(end, x[x > end])] if grid.size else [x]
        for part in parts:
            if part.size > 1 or not grid.size:
                marker = "." if part.size == 1 else ""
                values = np.interp(part, x, y)
                axes.plot(part, values, color=color, linewidth=0.7, alpha=0.7, marker=marker)
    if not grid.size:
        return
    mean, margin = intervals.mean_and_margin([np.interp(grid, x, y) for x, y in lines])
    marker = "." if grid.size < _FEW_POINTS else ""
    axes.plot(grid, mean, color=color, linestyle=dashes, linewidth=1.8, marker=marker, zorder=3)
    if len(lines) > 1:
        # The band of two runs is 13 standard errors wide, so the runs set the scale, not it.
        limits = axes.dataLim.frozen()
        axes.fill_between(grid, mean - margin, mean + margin, color=color, alpha=0.15, linewidth=0)
        axes.dataLim.set(limits)
        for line in lines:
            axes.update_datalim(np.column_stack(line))
