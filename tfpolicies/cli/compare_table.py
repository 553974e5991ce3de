"""The table that `tfpolicies compare` prints."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence

from tfpolicies.cli import intervals
from tfpolicies.cli.groups import Group

_HEADER = ("group", "runs", "steps", "minutes", "score", "95% interval", "score from")
_ALIGNMENTS = "<>>>>><"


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
    mean, margin = map(float, intervals.mean_and_margin(scores))
    if math.isnan(mean):
        return "nan", "-"
    size = max(abs(mean), margin if margin > 0 else 0) or 1
    decimals = max(3 - math.floor(math.log10(size)), 0)
    if margin > 1e-6 * size:
        decimals = max(decimals, -math.floor(math.log10(margin)))
    centre, low, high = (f"{x:,.{decimals}f}" for x in (mean, mean - margin, mean + margin))
    return centre, "-" if math.isnan(margin) else f"{low} to {high}"
