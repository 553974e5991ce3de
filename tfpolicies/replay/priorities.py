"""Draws rows in proportion to their priorities (Schaul et al., 2016)."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from tfpolicies._core.layout import as_array
from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array, Spec

# Sums of priorities must stay finite.
_LARGEST_PRIORITY = 1e100


def read_priorities(
    row_ids: npt.ArrayLike, values: npt.ArrayLike, written: int
) -> tuple[Array, Array]:
    """The ids of rows among the `written` ones and their priorities, as two flat arrays."""
    ids, given = np.asarray(row_ids), as_array(values, Spec((), np.float64), "priorities")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"row_ids must be integers, got {ids.dtype}.")
    if given.shape not in (ids.shape, ()):
        raise ValueError(f"priorities: expected the row_ids' shape {ids.shape}, got {given.shape}.")
    if (unknown := (ids < 0) | (ids >= written)).any():
        raise ValueError(f"row_ids: this pool has had no row {ids[unknown][0]}.")
    if (bad := ~are_priorities(given)).any():
        raise ValueError(
            f"priorities: expected numbers from 0 to {_LARGEST_PRIORITY}, got {given[bad][0]}."
        )
    return ids.astype(np.int64).ravel(), np.broadcast_to(given, ids.shape).ravel()


def are_priorities(values: Array) -> Array:
    return (values >= 0) & (values <= _LARGEST_PRIORITY)


class Priorities:
    """A sum tree over a ring's slots: node `i` holds the sum of nodes `2 i` and `2 i + 1`.

    A new row has the largest priority so far. It gets that when the tree is next used, so writing
    rows costs nothing more.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, self._depth = ring, (ring.capacity - 1).bit_length()
        self._first_leaf = 2**self._depth
        self._sums = np.zeros(2 * self._first_leaf)
        self._largest, self._seen = 1.0, 0

    @property
    def nbytes(self) -> int:
        return self._sums.nbytes

    def draw(self, count: int, random: np.random.Generator, recency: float) -> tuple[Array, Array]:
        """`[count]` slots, and for each the mean priority over its own.

        A row's chance is in proportion to its priority times `position ** recency`.
        """
        self._catch_up()
        if not self._sums[1]:
            raise ValueError("Every row has the priority 0, so none can be drawn.")
        slots = self._recent(count, random, recency) if recency else self._descend(count, random)
        return slots, self._sums[1] / (self._ring.size * self._sums[self._first_leaf + slots])

    def set(self, serials: Array, priorities: Array) -> None:
        """Gives rows their priorities, but for those that have been overwritten."""
        self._catch_up()
        stored = serials >= self._ring.written - self._ring.size
        self._assign(serials[stored] % self._ring.capacity, priorities[stored])
        self._largest = float(priorities[stored].max(initial=self._largest))

    def to_array(self) -> Array:
        """The largest priority so far, and then each row's, from the oldest on."""
        self._catch_up()
        slots = self._ring.newest_slots(self._ring.size)
        return np.append(self._largest, self._sums[self._first_leaf + slots])

    @classmethod
    def from_array(cls, ring: Ring, array: Array) -> Priorities:
        made = cls(ring)
        made._assign(ring.newest_slots(ring.size), array[1:])
        made._largest, made._seen = float(array[0]), ring.written
        return made

    def _descend(self, count: int, random: np.random.Generator) -> Array:
        sums = self._sums
        mass, nodes = random.random(count) * sums[1], np.ones(count, np.int64)
        for _ in range(self._depth):
            left = sums[2 * nodes]
            # Rounding must not lead into a part that has nothing.
            goes_right = (mass >= left) & (sums[2 * nodes + 1] > 0)
            mass, nodes = mass - left * goes_right, 2 * nodes + goes_right
        return nodes - self._first_leaf

    def _recent(self, count: int, random: np.random.Generator, recency: float) -> Array:
        """Rejects old rows, until it is cheaper to weigh every row."""
        ring, tries = self._ring, 1.25 * count * (1 + recency)
        while tries * self._depth < ring.size:
            slots = self._descend(int(tries) + 1, random)
            kept = slots[random.random(len(slots)) < ring.positions(slots) ** recency]
            if len(kept) >= count:
                return kept[:count]
            tries *= 2
        slots = np.flatnonzero(self._sums[self._first_leaf :][: ring.size])
        positions = ring.positions(slots)
        weights = self._sums[self._first_leaf + slots] * (positions / positions.max()) ** recency
        return random.choice(slots, count, p=weights / weights.sum())

    def _catch_up(self) -> None:
        ring = self._ring
        if new := min(ring.written - self._seen, ring.size):
            self._assign(ring.newest_slots(new), self._largest)
            self._seen = ring.written

    def _assign(self, slots: Array, priorities: Array | float) -> None:
        nodes, sums = slots + self._first_leaf, self._sums
        sums[nodes] = priorities
        # Summed afresh, since adding differences would drift, and depend on the history.
        for _ in range(self._depth):
            nodes = nodes // 2
            sums[nodes] = sums[2 * nodes] + sums[2 * nodes + 1]
