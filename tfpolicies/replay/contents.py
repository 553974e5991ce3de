"""What a pool holds, and how that goes to a file and comes back."""

from __future__ import annotations

import dataclasses
import pathlib
import uuid
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._system import files
from tfpolicies.replay import archive, softlearning
from tfpolicies.replay.priorities import Priorities
from tfpolicies.replay.ring import LOST, Ring, row_bytes
from tfpolicies.specs import Array, Nest


@dataclasses.dataclass
class Contents:
    """A pool's rows, and what its files must know of them.

    Attributes:
        layout: The fields of a row.
        ring: The rows.
        tails: Each stream's newest serial, while its episode is open.
        saved: The token of the last file that was saved, and the serial at which its rows end
            here. Later rows are in no file.
        last_file: Likewise for the last one that was read or written. The file after it goes on
            with its episodes.
        priorities: Made on first use.
        segments: For each folder of an incremental checkpoint, the files there that hold the rows.
    """

    layout: Layout
    ring: Ring
    tails: dict[int, int] = dataclasses.field(default_factory=dict)
    saved: tuple[str, int] = ("", 0)
    last_file: tuple[str, int] = ("", 0)
    priorities: Priorities | None = None
    segments: dict[pathlib.Path, list[Any]] = dataclasses.field(default_factory=dict)

    def checked(self, rows: Nest) -> list[Array]:
        """The leaves `[n, ...]` of rows that fit the fields."""
        leaves, batch_shape = self.layout.arrays(rows)
        if len(batch_shape) != 1:
            raise ValueError(f"rows: expected one leading axis, got batch shape {batch_shape}.")
        return leaves

    def write(self, file: IO[bytes], rows: int, with_priorities: bool) -> archive.Header:
        """Writes the newest `rows` rows."""
        ring, tails = self.ring, sorted(self.tails.items())
        follows = self.saved[0] if rows < ring.written else ""
        header = archive.Header(rows, ring.capacity, ring.written, tails, uuid.uuid4().hex, follows)
        priorities = self.priorities.to_array() if with_priorities and self.priorities else None
        archive.write(file, header, self.layout, ring, priorities)
        return header

    def save(self, path: files.PathLike, rows: int) -> None:
        """Writes them atomically, and notes that they are saved."""
        with files.atomic_path(path) as scratch, scratch.open("wb") as file:
            header = self.write(file, rows, with_priorities=rows == self.ring.size)
        self.saved = self.last_file = (header.token, header.written)

    def restore(self, whole: archive.Archive, parts: Iterable[archive.Archive]) -> bool:
        """Makes an empty pool the one that `whole` describes. Returns whether `parts` filled it."""
        header, ring = whole.header, self.ring
        for part in parts:
            if not ring.size:
                ring.written = part.header.written - part.header.rows
            ring.append(part.leaves, part.links)
        if (ring.written, ring.size) != (header.written, header.stored):
            return False
        self.tails = dict(header.tails)
        self.saved = self.last_file = (header.token, header.written)
        if len(whole.priorities):
            self.priorities = Priorities.from_array(ring, whole.priorities)
        return True

    def append_file(self, path: pathlib.Path) -> None:
        """As `ReplayPool.load_experience`."""
        leaves: Sequence[Any]
        if softlearning.is_gzip(path):
            # Room for a full pool in wider dtypes, and for fields that this pool leaves out.
            size = self.ring.capacity * row_bytes(self.layout.specs)
            rows, links = softlearning.read(path, self.layout, 8 * size + 2**28)
            header, leaves = None, self.checked(rows)
        else:
            header, layout, links, leaves, _ = archive.read(path)
            if layout.nest != self.layout.nest:
                leaves = self.checked(layout.unflatten(leaf[:] for leaf in leaves))
        if len(links) != len(leaves[0]):
            raise ValueError(f"{path}: expected {len(links)} rows a field, got {len(leaves[0])}.")
        start = header and (header.follows, self.ring.written)
        if start == self.last_file:
            self.tails.clear()  # The episodes go on in the file.
        else:
            links = np.where(links > np.arange(len(links)), LOST, links)
        self.ring.append(leaves, links)
        if header:
            self.last_file = (header.token, self.ring.written)
            if start == self.saved:
                self.saved = self.last_file
