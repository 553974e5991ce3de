"""The per-decision estimators, in NumPy and in log space."""

from __future__ import annotations

import numpy as np

from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array


class Estimator:
    """`sum_t gamma**t * (w[t] * (reward - Q) + w[t - 1] * V)`, averaged over episodes.

    `w[t]` is the product of an episode's ratios up to its step `t`. With Q and V at zero this is
    per-decision importance sampling (Precup et al., 2000), and with a critic it is doubly robust
    (Jiang and Li, 2016). Self-normalised, each step's weights are divided by their mean, to which
    an episode that has ended adds its last weight (Thomas and Brunskill, 2016).

    Args:
        logs: The episodes.
        log_ratios: For each row, the new policy's log-prob less the logged one.
        errors: For each row, `reward - Q`.
        values: For each row, `V`.
        gamma: The discount.
        self_normalized: See above.

    Attributes:
        effective_size: `sum(w)**2 / sum(w**2)` for the weights of whole episodes.
    """

    def __init__(
        self,
        logs: Logs,
        log_ratios: Array,
        errors: Array,
        values: Array,
        gamma: float,
        self_normalized: bool,
    ) -> None:
        self._episodes, self._times, self._lengths = logs.episodes, logs.times, logs.lengths
        self._self_normalized = self_normalized
        log_weights = np.empty(len(log_ratios))
        for indices, valid in logs.blocks():
            log_weights[indices[valid]] = np.cumsum(log_ratios[indices], axis=1)[valid]
        finals = log_weights[logs.starts + logs.lengths - 1]
        # Each weight is held as a share of the largest in its group, whose logarithm is the shift.
        self._weights, self._shifts = _shifted(log_weights, self._times)
        self._finals, self._final_shifts = _shifted(finals, self._lengths)

        # A row's weight is also the `w[t - 1]` of the next row in its episode.
        following = np.where(np.roll(self._times, -1) > 0, np.roll(values, -1), 0.0)
        self._terms = self._weights * gamma**self._times * (errors + gamma * following)
        self._first_values = values[logs.starts]
        shares, _ = _shifted(finals, np.zeros(len(finals), int))
        self.effective_size = float(shares.sum() ** 2 / max(np.square(shares).sum(), 1.0))

    def __call__(self, counts: Array) -> float:
        """The estimate from logs that hold each episode this many times."""
        per_row = counts[self._episodes]
        sums = np.bincount(self._times, per_row * self._terms)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            if self._self_normalized:
                running = np.log(np.bincount(self._times, per_row * self._weights)) + self._shifts
                ended = np.log(np.bincount(self._lengths, counts * self._finals))
                ended = np.logaddexp.accumulate(ended + self._final_shifts)[:-1]
                log_totals = np.logaddexp(running, ended)
            else:
                log_totals = np.log(counts.sum())
            # A step at which no episode has any weight left adds nothing.
            steps = np.where(sums != 0, sums * np.exp(self._shifts - log_totals), 0.0)
            return float(np.average(self._first_values, weights=counts) + steps.sum())


def _shifted(logs: Array, groups: Array) -> tuple[Array, Array]:
    """`exp(logs - shifts[groups])`, and the shifts: each group's largest, or 0 for `-inf`."""
    shifts = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(shifts, groups, logs)
    shifts[np.isneginf(shifts)] = 0.0
    return np.exp(logs - shifts[groups]), shifts
