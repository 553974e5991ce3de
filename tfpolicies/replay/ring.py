"""Fixed-size storage whose rows are linked into episodes.

A row has three numbers. Its *serial* counts all rows ever written, its *slot* is the serial
modulo the capacity, and its *age* is how many rows were written after it.

Rows enter and leave with a *link*: how many rows earlier the previous step of the same episode
was written, or `FIRST`, or `LOST`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfpolicies.replay import frames
from tfpolicies.replay.frames import Column, Frames
from tfpolicies.specs import Array, Spec

FIRST = 0  # The row starts an episode.
LOST = -1  # The episode started earlier, but its previous step is not stored.


def link(ends: Array, streams: Array, serial: int, tails: dict[int, int]) -> list[int]:
    """The links of rows that will be written from `serial` on.

    Args:
        ends: `[n]`, whether each row ends its episode.
        streams: `[n]`, the environment that wrote each row.
        serial: The first row's serial.
        tails: The serial of the newest row of each stream's open episode. Is updated.
    """
    links = []
    for end, stream in zip(ends.tolist(), streams.tolist()):
        links.append(serial - tails.pop(stream, serial))
        if not end:
            tails[stream] = serial
        serial += 1
    return links


def row_bytes(specs: Sequence[Spec]) -> int:
    """The size of a row that shares nothing."""
    return sum(spec.size * spec.dtype.itemsize for spec in specs)


class Ring:
    """One column a leaf, in which the newest row replaces the oldest.

    Attributes:
        columns: `[capacity, ...]` for each spec.
        written: The next row's serial.
        size: How many rows are stored.
    """

    _shared: Sequence[Frames] = ()  # A ring that release 0.1 pickled has none.

    def __init__(self, specs: Sequence[Spec], capacity: int) -> None:
        self.capacity = capacity
        self.columns = [frames.make_column(spec, capacity) for spec in specs]
        self._shared = [column for column in self.columns if isinstance(column, Frames)]
        self.written = 0
        self.size = 0
        # Distances to the next and previous step. They take a byte each until one needs more.
        # Two rows are linked only when they agree, so overwriting a row needs no repair.
        self._ahead: Array = np.zeros(capacity, np.uint8)
        self._behind: Array = np.zeros(capacity, np.uint8)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.columns, self._ahead, self._behind))

    def append(self, leaves: Sequence[Column], links: Sequence[int] | Array) -> None:
        """Writes validated `[n, ...]` leaves, of which the last `capacity` rows stay."""
        if self._shared:
            self._append_frames(leaves, links)
        if len(links) == 1 and links[0] < 256:
            self._append_one(leaves, int(links[0]))
            return
        count = min(len(links), self.capacity)
        skipped = len(links) - count
        self.written += len(links)
        self.size = min(self.size + count, self.capacity)
        row = skipped
        for span in self.spans(self.written - count, self.written):
            for column, leaf in zip(self.columns, leaves):
                if not isinstance(column, Frames):
                    column[span] = leaf[row : row + span.stop - span.start]
            row += span.stop - span.start

        distances = np.asarray(links[skipped:], np.int64)
        slots = self.newest_slots(count)
        linked = (distances > 0) & (distances < self.size - self._ages(slots))
        dtype = np.min_scalar_type(distances[linked].max(initial=0))
        if dtype.itemsize > self._ahead.itemsize:
            self._ahead, self._behind = self._ahead.astype(dtype), self._behind.astype(dtype)
        self._ahead[slots] = 0
        self._behind[slots] = np.where(linked, distances, distances != FIRST)
        self._ahead[(slots - distances)[linked] % self.capacity] = distances[linked]

    def _append_frames(self, leaves: Sequence[Column], links: Sequence[int] | Array) -> None:
        """Writes the large leaves, each of which may share frames with its previous step."""
        for row in range(max(len(links) - self.capacity, 0), len(links)):
            serial = self.written + row
            known = frames.frames_in(self._shared, (serial - max(links[row], 1)) % self.capacity)
            for column, leaf in zip(self.columns, leaves):
                if isinstance(column, Frames):
                    column.put(serial % self.capacity, leaf, row, known)

    def _append_one(self, leaves: Sequence[Column], distance: int) -> None:
        """`append` in scalar arithmetic, for collectors that write at every step."""
        slot = self.written % self.capacity
        for column, leaf in zip(self.columns, leaves):
            if not isinstance(column, Frames):
                column[slot] = leaf[0]
        self.written += 1
        self.size = min(self.size + 1, self.capacity)
        self._ahead[slot] = 0
        if 0 < distance < self.size:
            self._behind[slot] = self._ahead[slot - distance] = distance
        else:
            self._behind[slot] = distance != FIRST

    def take(self, slots: Array) -> list[Array]:
        """Copies of the rows, `[*slots.shape, ...]` for each leaf."""
        return [column.take(slots, 0) for column in self.columns]

    def newest_slots(self, count: int) -> Array:
        """The slots of the newest `count` rows, oldest first."""
        return np.arange(self.written - count, self.written) % self.capacity

    def recent_slots(self, count: int, power: float, random: np.random.Generator) -> Array:
        """`[count]` slots, drawn with a density that rises as this power from the oldest row on."""
        positions = random.random(count) ** (1 / (1 + power))  # Inverts the cumulative density.
        indices = np.minimum((positions * self.size).astype(np.int64), self.size - 1)
        return (self.written - self.size + indices) % self.capacity

    def positions(self, slots: Array) -> Array:
        """Where each slot's row lies, between 0 before the oldest and 1 after the newest."""
        return 1 - (self._ages(slots) + 0.5) / self.size

    def spans(self, start: int, stop: int) -> tuple[slice, slice]:
        """The slots of the serials from `start` to `stop` as two slices, which copy nothing."""
        first = start % self.capacity
        end = min(first + stop - start, self.capacity)
        return slice(first, end), slice(0, stop - start - (end - first))

    def serials(self, slots: Array) -> Array:
        """The serial of the row in each slot."""
        return self.written - 1 - self._ages(slots)

    def is_first(self, slots: Array) -> Array:
        """Whether each row starts its episode."""
        return self._behind[slots] == 0

    def following(self, slots: Array) -> Array:
        """The slot of each row's next step; its own where none is stored."""
        return (slots + self._ahead[slots].astype(np.int64)) % self.capacity

    def preceding(self, slots: Array) -> Array:
        """The slot of each row's previous step; its own where none is stored."""
        return (slots - np.maximum(self.links(slots), 0)) % self.capacity

    def links(self, slots: Array) -> Array:
        """The links of stored rows."""
        distances = self._behind[slots].astype(np.int64)
        stored = distances < self.size - self._ages(slots)
        agreed = self._ahead[(slots - distances) % self.capacity] == distances
        return np.where((distances == FIRST) | (stored & agreed), distances, LOST)

    def _ages(self, slots: Array) -> Array:
        return (self.written - 1 - slots) % self.capacity
