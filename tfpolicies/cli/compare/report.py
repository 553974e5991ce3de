"""The table and the picture of `tfpolicies compare`, with 95% Student-t intervals."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike

from tfpolicies.cli.compare.results import Group

_HEADER = ("group", "runs", "steps", "minutes", "score", "95% interval", "score from")
_ALIGNMENTS = "<>>>>><"
_PANEL_INCHES, _LEGEND_LINE_INCHES = 4.0, 0.22
_LEGEND_CHARACTERS = 125
_FEW_POINTS = 12
_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")  # For when the colours run out.

Line = tuple[np.ndarray, np.ndarray]


def mean_and_margin(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean over axis 0, and t s / sqrt(n), half the interval's width: NaN for one sample."""
    values = np.asarray(samples, np.float64)
    count, mean = len(values), values.mean(axis=0)
    if count == 1:
        return mean, np.full_like(mean, np.nan)
    return mean, _critical_value(count - 1) * values.std(axis=0, ddof=1) / math.sqrt(count)


@functools.cache
def _critical_value(freedom: int) -> float:
    """The t with P(|T| < t) = 0.95. The angle atan(T / sqrt(n)) has the density cos^(n - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def table(groups: Sequence[Group]) -> str:
    """A line for each group, under a header."""
    rows = [_HEADER, *map(_row, groups)]
    formats = [f"{side}{max(map(len, column))}" for side, column in zip(_ALIGNMENTS, zip(*rows))]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def _row(group: Group) -> tuple[str, ...]:
    least, most = min(run.steps for run in group.runs), max(run.steps for run in group.runs)
    steps = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    minutes = statistics.fmean(run.seconds for run in group.runs) / 60
    finals = [run.final() for run in group.runs]
    counts = collections.Counter(final[1] if final else "no episodes" for final in finals)
    sources = (name if len(counts) == 1 else f"{name} ({n})" for name, n in counts.items())
    score = _score([final[0] for final in finals if final])
    return group.label, str(len(group.runs)), steps, f"{minutes:.1f}", *score, ", ".join(sources)


def _score(scores: Sequence[float]) -> tuple[str, str]:
    """The mean and its interval, with four digits or as many as show the interval's width."""
    if not scores:
        return "-", "-"
    mean, margin = map(float, mean_and_margin(scores))
    if math.isnan(mean):
        return "nan", "-"
    size = max(abs(mean), margin if margin > 0 else 0) or 1
    decimals = max(3 - math.floor(math.log10(size)), 0)
    if margin > 1e-6 * size:
        decimals = max(decimals, -math.floor(math.log10(margin)))
    centre, low, high = (f"{x:,.{decimals}f}" for x in (mean, mean - margin, mean + margin))
    return centre, "-" if math.isnan(margin) else f"{low} to {high}"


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
    unit = "hours" if longest > 3 * 3600 else "minutes" if longest > 120 else "seconds"
    seconds = {"hours": 3600, "minutes": 60, "seconds": 1}[unit]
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
    mean, margin = mean_and_margin([np.interp(grid, x, y) for x, y in lines])
    marker = "." if grid.size < _FEW_POINTS else ""
    axes.plot(grid, mean, color=color, linestyle=dashes, linewidth=1.8, marker=marker, zorder=3)
    if len(lines) > 1:
        # The band of two runs is 13 standard errors wide, so the runs set the scale, not it.
        limits = axes.dataLim.frozen()
        axes.fill_between(grid, mean - margin, mean + margin, color=color, alpha=0.15, linewidth=0)
        axes.dataLim.set(limits)
        for line in lines:
            axes.update_datalim(np.column_stack(line))
