"""The per-decision estimators, in NumPy and in log space."""

from __future__ import annotations

import functools

import numpy as np

from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array

# Steps that are discounted below this hardly bear on the return.
_LEAST_DISCOUNT = 1e-3
# More episodes are resampled in so many random groups, which are as independent as they are.
_MOST_GROUPS = 4096


class Estimator:
    """`sum_t gamma**t * (w[t] * (reward - Q) + w[t - 1] * V)`, averaged over episodes.

    `w[t]` is the product of an episode's ratios up to its step `t`. With Q and V at zero this is
    per-decision importance sampling (Precup et al., 2000), and with a critic it is doubly robust
    (Jiang and Li, 2016). Self-normalised, each step's weights are divided by their mean, to which
    an episode that has ended adds its last weight (Thomas and Brunskill, 2016).

    An unfinished episode counts for the steps that it has. Leaving it out would favour short
    episodes, so those that go on from there stand in for it (Kaplan and Meier, 1958).

    Args:
        logs: The episodes, each with its start.
        log_ratios: For each row, the new policy's log-prob less the logged one.
        errors: For each row, `reward - Q`.
        values: For each row, `V`.
        gamma: The discount.
        self_normalized: See above.
        random: Deals the episodes into groups.

    Attributes:
        groups: How many groups of episodes a bootstrap draws from.
        log_weights: Each episode's `log(w)`, at its last step that the discount leaves a say.
        effective_size: `sum(w)**2 / sum(w**2)` for those, over the episodes that get so far.
        expected_size: The same as each step's ratios predict it. Long episodes' weights have a
            heavy tail that most logs lack, and then `effective_size` is too hopeful.
        degrees_of_freedom: How many episodes carry the variance: `sum(w**2)**2 / sum(w**4)`.
    """

    def __init__(
        self,
        logs: Logs,
        log_ratios: Array,
        errors: Array,
        values: Array,
        gamma: float,
        self_normalized: bool,
        random: np.random.Generator,
    ) -> None:
        times, lengths, count = logs.times, logs.lengths, len(logs.lengths)
        self._self_normalized, self.groups = self_normalized, min(count, _MOST_GROUPS)
        groups = (
            np.arange(count) if count == self.groups else random.permutation(count) % self.groups
        )
        by_time = functools.partial(_Sums, groups[logs.episodes], times)
        by_length = functools.partial(_Sums, groups, lengths)
        log_weights = np.empty(len(log_ratios))
        for indices, valid in logs.blocks():
            log_weights[indices[valid]] = np.cumsum(log_ratios[indices], axis=1)[valid]
        finals = log_weights[logs.starts + logs.lengths - 1]
        # Each weight is held as a share of the largest in its group, whose logarithm is the shift.
        weights, self._shifts = _shifted(log_weights, times)
        finals, self._final_shifts = _shifted(finals, lengths)

        # No episode can stand in for the longest, so those count as they are.
        is_cut = ~logs.has_end & (lengths < lengths.max())
        self._ended, self._cut = by_length(np.ones(count)), by_length(is_cut)
        self._weights, self._finals = by_time(weights), by_length(np.where(is_cut, 0.0, finals))

        discounts = gamma**times
        self._errors = by_time(weights * discounts * errors)
        # A row's weight is also the `w[t - 1]` of the next row in its episode.
        next_values = np.append(np.where(times[1:] > 0, values[1:], 0.0), 0.0)
        self._next_values = by_time(weights * discounts * gamma * next_values)
        self._first_values = by_length(values[logs.starts])

        horizon = times[discounts >= _LEAST_DISCOUNT].max() + 1
        lasts = np.minimum(logs.lengths, horizon) - 1
        self.log_weights = log_weights[logs.starts + lasts]
        counted = self.log_weights + np.log(self._stand_ins(np.ones(self.groups)))[lasts]
        is_early = ~logs.has_end & (logs.lengths < horizon)
        counted[is_early] = -np.inf
        shares, _ = _shifted(counted, np.zeros(len(counted), int))
        self.effective_size = float(shares.sum() ** 2 / max(np.square(shares).sum(), 1.0))
        self.degrees_of_freedom = float(np.sum(shares**2) ** 2 / max(np.sum(shares**4), 1.0))
        is_last = np.zeros(len(log_ratios), bool)
        is_last[logs.starts + lasts] = ~is_early
        square = _mean_square_weight(log_ratios, times, is_last, horizon)
        self.expected_size = len(lasts) / max(square, 1.0)

    def __call__(self, counts: Array) -> float:
        """The estimate from logs that hold each group of episodes this many times."""
        stand_ins, episodes = self._stand_ins(counts), self._ended(counts).sum()
        sums = stand_ins * self._errors(counts)
        sums[:-1] += stand_ins[1:] * self._next_values(counts)[:-1]
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            if self._self_normalized:
                running = np.log(stand_ins * self._weights(counts)) + self._shifts
                ended = np.log(np.append(1.0, stand_ins) * self._finals(counts))
                ended = np.logaddexp.accumulate(ended + self._final_shifts)[:-1]
                log_totals = np.logaddexp(running, ended)
            else:
                log_totals = np.log(episodes)
            # A step at which no episode has any weight left adds nothing.
            steps = np.where(sums != 0, sums * np.exp(self._shifts - log_totals), 0.0)
            return float(self._first_values(counts).sum() / episodes + steps.sum())

    def _stand_ins(self, counts: Array) -> Array:
        """For each step, how many episodes one that has this step stands for."""
        ended = self._ended(counts)
        running = ended.sum() - np.cumsum(ended)[:-1]
        return np.cumprod(1 + self._cut(counts)[:-1] / np.maximum(running, 1))


class _Sums:
    """Sums values by their keys, for any number of copies of each group."""

    def __init__(self, groups: Array, keys: Array, values: Array) -> None:
        self._size, kept = int(keys.max()) + 1, values != 0
        cells, places = np.unique((groups * self._size + keys)[kept], return_inverse=True)
        self._groups, self._keys = np.divmod(cells, self._size)
        self._values = np.bincount(places, values[kept])

    def __call__(self, counts: Array) -> Array:
        return np.bincount(self._keys, counts[self._groups] * self._values, self._size)


def _mean_square_weight(log_ratios: Array, times: Array, is_last: Array, horizon: int) -> float:
    """The mean of `w**2`, were episodes put together from steps that are drawn independently."""
    squares = np.exp(2 * np.minimum(log_ratios, 100.0)) / np.bincount(times)[times]
    with np.errstate(divide="ignore", over="ignore"):
        going_on, ending = (np.log(np.bincount(times, squares * x)) for x in (~is_last, is_last))
        reaching = np.append(0.0, np.cumsum(going_on)[:-1])
        return float(np.exp(reaching + ending)[:horizon].sum())


def _shifted(logs: Array, groups: Array) -> tuple[Array, Array]:
    """`exp(logs - shifts[groups])`, and the shifts: each group's largest, or 0 for `-inf`."""
    shifts = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(shifts, groups, logs)
    shifts[np.isneginf(shifts)] = 0.0
    return np.exp(logs - shifts[groups]), shifts
