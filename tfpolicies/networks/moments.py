"""Running means and variances that a wild value cannot spoil."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfpolicies.specs import Array

# A value is wild beyond this many deviations of the rest, if it would also make the variance
# ten times as large.
_WILD = 100.0
# Fewer rows than these, like equal ones, say little of the spread, so far more is believed.
_FEW_ROWS, _WILD_WITHOUT_SPREAD = 4, 1e4
# More large values than these in one batch are a signal.
_MOST_WILD = 3
# A deviation below this, or below two steps of float32, is rounding.
_LEAST_DEVIATION = 1e-12
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


class Moments(NamedTuple):
    """The mean and the variance of each column of `count` rows, in float64."""

    count: float  # type: ignore[assignment]  # It hides `tuple.count`.
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, size: int) -> Moments:
        """Those of no rows."""
        return cls(0.0, np.zeros(size), np.zeros(size))

    @property
    def is_constant(self) -> Array:
        """For each column, whether float32 would show no more than rounding in it."""
        return np.sqrt(self.variance) <= _LEAST_DEVIATION + _ROUNDING * np.abs(self.mean)

    def merged(self, rows: Array) -> Moments:
        """With the `tamed` rows `[N, size]` added (Chan et al.), which keeps variances positive."""
        if not len(rows):
            return self
        if self.count == 1:  # Only now can it show that the first row was the wild one.
            return Moments.empty(len(self.mean)).merged(np.vstack([self.mean, rows]))
        rows, count = self.tamed(rows), self.count + len(rows)
        share, gap = len(rows) / count, rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * rows.var(axis=0)
        return Moments(count, self.mean + share * gap, variance)

    def tamed(self, rows: Array) -> Array:
        """The rows `[N, size]`, with the few values that lie far from all others pulled in.

        Such a value still adds half to the variance. So one does no harm, while large values
        that keep coming are soon believed.
        """
        rows = np.asarray(rows, np.float64)
        trusted = len(rows) - min(max(len(rows) // 8, 1), _MOST_WILD)
        count = self.count + trusted
        if count < 1 or not len(rows):
            return rows
        centre = self.mean if self.count else _median_by_size(rows)
        squares = np.square(rows - centre)
        if self.count and np.all(squares <= _WILD**2 * self.variance):  # The usual case, quickly.
            return rows
        ordinary = np.partition(squares, trusted, axis=0)[:trusted].sum(axis=0)
        rest = Moments(count, centre, (self.count * self.variance + ordinary) / count)
        deviation, size = np.sqrt(rest.variance), np.abs(centre)
        factor = _WILD_WITHOUT_SPREAD if count < _FEW_ROWS else max(_WILD, 3 * count**0.5)
        reach = np.where(
            rest.is_constant, _WILD_WITHOUT_SPREAD * np.maximum(size, 1), factor * deviation
        )
        step = np.where(rest.is_constant, np.where(size, size, 1), (count / 2) ** 0.5 * deviation)
        return np.where(squares > reach**2, centre + np.sign(rows - centre) * step, rows)


def _median_by_size(rows: Array) -> Array:
    """Each column's value of the median magnitude; of two values, the smaller."""
    middle = (len(rows) - 1) // 2
    return np.take_along_axis(rows, np.argpartition(np.abs(rows), middle, axis=0), 0)[middle]
