"""The per-decision estimators, in NumPy and in log space."""

from __future__ import annotations

import math

import numpy as np

from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array

# Steps that are discounted below this hardly bear on the return.
_LEAST_DISCOUNT = 1e-3
# More episodes are resampled in so many random groups, which are as independent as they are.
_MOST_GROUPS = 4096
# Where a sample has none of some kind, nearly so many may be usual (with 97.5% confidence).
_UNSEEN = 4
_LOG_OF_NOTHING = -1e300  # Finite, so that it can be subtracted from -inf.
_GOES_ON, _ENDS, _IS_CUT = range(3)
_KINDS = np.eye(3)


class Estimator:
    """`sum_t gamma**t * (w[t] * (reward - Q) + w[t - 1] * V)`, averaged over episodes.

    `w[t]` is the product of an episode's ratios up to its step `t`. With Q and V at zero this is
    per-decision importance sampling (Precup et al., 2000), and with a critic it is doubly robust
    (Jiang and Li, 2016). Self-normalised, each step's weights are divided by their mean, to which
    an episode that has ended adds its last weight (Thomas and Brunskill, 2016).

    An unfinished episode counts for the steps that it has. Leaving it out would favour short
    episodes, so those that go on from there stand in for it (Kaplan and Meier, 1958).

    It keeps only sums over groups of episodes, so the logs can pass through a block at a time.

    Args:
        gamma: The discount.
        self_normalized: See above.
        random: Deals the episodes into groups.
        blocks: How often `add` will be called, each time with an even sample of the episodes.

    Attributes:
        groups: How many groups of episodes a bootstrap draws from.
        longest: The most steps in any episode.
    """

    def __init__(
        self, gamma: float, self_normalized: bool, random: np.random.Generator, blocks: int = 1
    ) -> None:
        self._gamma, self._self_normalized, self._random = gamma, self_normalized, random
        self._block_groups, self.groups, self.longest = math.ceil(_MOST_GROUPS / blocks), 0, 0
        self._weights, self._errors, self._next_values = _Sums(), _Sums(), _Sums()  # By step.
        self._ended, self._cut, self._finals, self._first_values = (_Sums() for _ in range(4))
        # By step too, but their groups are the kinds of step that `add` numbers.
        self._steps, self._squares = _Sums(), _Sums()
        self._powers = {power: _Sums() for power in (1, 2, 4)}

    def add(self, logs: Logs, log_ratios: Array, errors: Array, values: Array) -> Array:
        """Takes in a block.

        Args:
            logs: The episodes, each with its start.
            log_ratios: For each row, the new policy's log-prob less the logged one.
            errors: For each row, `reward - Q`.
            values: For each row, `V`.

        Returns:
            Each episode's `log(w)`, at its last step that the discount leaves a say.
        """
        times, lengths, count = logs.times, logs.lengths, len(logs.lengths)
        size = min(count, self._block_groups)
        own = np.arange(count) if count == size else self._random.permutation(count) % size
        groups, rows = self.groups + own, self.groups + own[logs.episodes]
        self.groups, self.longest = self.groups + size, max(self.longest, int(lengths.max()))
        log_weights = np.empty(len(log_ratios))
        for indices, valid in logs.batches():
            log_weights[indices[valid]] = np.cumsum(log_ratios[indices], axis=1)[valid]

        discounts = self._gamma ** np.arange(self.longest)
        # A row's weight is also the `w[t - 1]` of the next row in its episode.
        next_values = self._gamma * np.append(np.where(times[1:] > 0, values[1:], 0.0), 0.0)
        self._weights.add(rows, times, 1.0, log_weights)
        self._errors.add(rows, times, discounts[times] * errors, log_weights)
        self._next_values.add(rows, times, discounts[times] * next_values, log_weights)
        self._ended.add(groups, lengths - 1, 1.0)
        self._cut.add(groups, lengths - 1, ~logs.has_end)
        self._finals.add(groups, lengths - 1, logs.has_end, log_weights[logs.starts + lengths - 1])
        self._first_values.add(groups, 0 * lengths, values[logs.starts])

        lasts = np.minimum(lengths, self._horizon) - 1
        kinds, ends = np.full(len(times), _GOES_ON), logs.starts + lasts
        kinds[ends] = np.where(logs.has_end, _ENDS, _IS_CUT)
        self._steps.add(kinds, times, 1.0)
        self._squares.add(kinds, times, np.exp(2 * np.minimum(log_ratios, 100.0)))
        for power, sums in self._powers.items():
            sums.add(kinds[ends], lasts, 1.0, power * log_weights[ends])
        return log_weights[ends]

    def __call__(self, counts: Array) -> Array:
        """The estimate `[...]` from logs that hold each group so many times, `[..., groups]`."""
        stand_ins, episodes = self._stand_ins(counts), self._ended(counts).sum(-1, keepdims=True)
        sums, shifts = stand_ins * self._errors(counts), self._weights.shifts
        sums[..., :-1] += stand_ins[..., 1:] * self._next_values(counts)[..., :-1]
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            if self._self_normalized:
                log_totals = np.log(stand_ins * self._weights(counts)) + shifts
                ended = np.log(stand_ins * self._finals(counts)) + self._finals.shifts
                ended = np.logaddexp.accumulate(ended, axis=-1)[..., :-1]
                log_totals[..., 1:] = np.logaddexp(log_totals[..., 1:], ended)
            else:
                log_totals = np.log(episodes)
            # A step at which no episode has any weight left adds nothing.
            steps = np.where(sums != 0, sums * np.exp(shifts - log_totals), 0.0)
            return (self._first_values(counts) / episodes)[..., 0] + steps.sum(axis=-1)

    @property
    def effective_size(self) -> float:
        """`sum(w)**2 / sum(w**2)` for the weights that `add` gave, but those cut short."""
        return self._spread(1)

    @property
    def degrees_of_freedom(self) -> float:
        """How many episodes carry the variance: `sum(w**2)**2 / sum(w**4)`."""
        return self._spread(2)

    @property
    def expected_size(self) -> float:
        """`effective_size`, were episodes put together from steps that are drawn independently.

        Long episodes' weights have a heavy tail that most logs lack, so that one is too hopeful.
        """
        every, horizon = np.ones(len(_KINDS)), self._horizon
        steps = self._steps(every)[:horizon]
        going_on = self._squares(every - _KINDS[_ENDS])[:horizon] / steps
        with np.errstate(divide="ignore", over="ignore"):
            reaching = np.append(0.0, np.cumsum(np.log(going_on))[:-1])
            square = np.exp(reaching + np.log(self._ending(self._squares) / steps)).sum()
        return float(steps[0] / max(square, 1.0))

    @property
    def unseen_share(self) -> float:
        """About what share of the return may come after the longest episode's last step.

        Unfinished episodes hide the long ones, and no resample shows that. This is the chance to
        get further, at the most that the logs leave likely, times the steps that would then
        be left, beside an episode's. The lengths' deviation stands for those steps: it is exact
        for a constant chance to end, and for a fixed length.
        """
        every, lengths = np.ones(self.groups), np.arange(1, self.longest + 1)
        stand_ins, cut, ended = self._stand_ins(every), self._cut(every), self._ended(every)
        chance = (stand_ins[-1] * (cut[-1] + _UNSEEN) - _UNSEEN) / ended.sum()
        mean = np.average(lengths, weights=(finished := stand_ins * (ended - cut)))
        deviation = np.sqrt(np.average(np.square(lengths - mean), weights=finished))
        return float(chance * deviation / mean * self._gamma**self.longest)

    @property
    def _horizon(self) -> int:
        return int(np.sum(self._gamma ** np.arange(self.longest) >= _LEAST_DISCOUNT))

    def _ending(self, sums: _Sums) -> Array:
        """By step, for the episodes that end there. At the horizon, all do."""
        found = sums(_KINDS[_ENDS])[: self._horizon]
        found[-1] = sums(np.ones(len(_KINDS)))[self._horizon - 1]
        return found

    def _spread(self, power: int) -> float:
        log_stand_ins = np.log(self._stand_ins(np.ones(self.groups)))[: self._horizon]
        with np.errstate(divide="ignore"):
            low, high = (
                np.logaddexp.reduce(np.log(self._ending(sums)) + sums.shifts + each * log_stand_ins)
                for each, sums in ((x, self._powers[x]) for x in (power, 2 * power))
            )
        return float(np.exp(2 * low - high)) if np.isfinite(high) else 0.0

    def _stand_ins(self, counts: Array) -> Array:
        """For each step, how many episodes one that has this step stands for."""
        ended = self._ended(counts)
        going_on = ended.sum(axis=-1, keepdims=True) - np.cumsum(ended, axis=-1)
        gains = np.roll(1 + self._cut(counts) / np.maximum(going_on, 1), 1, axis=-1)
        gains[..., 0] = 1.0
        return np.cumprod(gains, axis=-1)


class _Sums:
    """Sums `values * exp(logs)` by their keys, for any number of copies of each group.

    They are held in dense tiles, of which each covers twice the keys of the last, but only the
    groups that reach it. So many resamples are one product, and one long episode costs little.

    Attributes:
        shifts: For each key, the largest of its `logs`. Its sums are in units of `exp` of that.
    """

    def __init__(self) -> None:
        self.shifts = np.zeros(0)
        self._tiles: list[tuple[Array, slice, Array]] = []

    def add(
        self, groups: Array, keys: Array, values: Array | float, logs: Array | float = 0.0
    ) -> None:
        size = max(int(keys.max()) + 1, len(self.shifts))
        before = np.append(self.shifts, np.full(size - len(self.shifts), _LOG_OF_NOTHING))
        self.shifts = before.copy()
        np.maximum.at(self.shifts, keys, logs)
        for _, span, tile in self._tiles:
            tile *= np.exp(before[span] - self.shifts[span])
        terms = values * np.exp(logs - self.shifts[keys])
        for start in 2 ** np.arange(size.bit_length()) - 1:
            width = min(start + 1, size - start)
            here = np.flatnonzero((keys >= start) & (keys < start + width) & (terms != 0))
            is_present = np.bincount(groups[here]) > 0
            cells = (np.cumsum(is_present) - 1)[groups[here]] * width + keys[here] - start
            tile = np.bincount(cells, terms[here], is_present.sum() * width).reshape(-1, width)
            if len(here):
                self._tiles.append((np.flatnonzero(is_present), slice(start, start + width), tile))

    def __call__(self, counts: Array) -> Array:
        """`[..., keys]`, for counts `[..., groups]`."""
        sums = np.zeros((*counts.shape[:-1], len(self.shifts)))
        for groups, span, tile in self._tiles:
            sums[..., span] += counts[..., groups] @ tile
        return sums
