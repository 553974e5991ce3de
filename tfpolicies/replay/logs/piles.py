"""Shuffles more rows than fit in memory, by dealing them to piles in a temporary file."""

from __future__ import annotations

import math
import tempfile
import weakref

import numpy as np
import tree

from tfpolicies._system import files
from tfpolicies.replay.logs.fields import GOLDEN
from tfpolicies.specs import Array, Nest

BLOCK_BYTES = 2**27
_WORK_BYTES = 256  # What the work on a block takes for each row, besides the row itself.
_PILE_BITS = 12
_PILES = 2**_PILE_BITS


class Piles:
    """Rows go in with a key, and come back in blocks. Those with one key share a block.

    Each block is an even sample of the keys, and does not depend on how the rows were batched.
    The file has no name, and goes with this object. While it is small, it stays in memory.

    Attributes:
        count: The number of rows.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(BLOCK_BYTES // 4)
        weakref.finalize(self, self._file.close)
        self.count, self._record = 0, np.dtype([])
        self._waiting: list[tuple[Array, Array]] = []  # Records, and the pile of each.
        self._edges: list[Array] = []  # For each write, where its share of each pile starts.
        self._written = 0

    def add(self, rows: Nest, keys: Array) -> None:
        """Adds a batch: a nest of arrays `[N, ...]` like the others, and uint64 keys `[N]`."""
        leaves = [*tree.flatten(rows), self.count + np.arange(len(keys))]
        self._nest = tree.map_structure(lambda _: None, rows)
        self._record = np.dtype([("", leaf.dtype, leaf.shape[1:]) for leaf in leaves])
        records = np.empty(len(keys), self._record)
        for name, leaf in zip(self._record.names or (), leaves, strict=True):
            records[name] = leaf
        piles = (keys * GOLDEN >> np.uint64(64 - _PILE_BITS)).astype(np.uint16)
        self._waiting.append((records.view(np.uint8).reshape(len(keys), -1), piles))
        self.count += len(keys)
        if (self.count - self._written) * self._record.itemsize >= BLOCK_BYTES // 4:
            self._write()

    def _write(self) -> None:
        if self._waiting:
            records, piles = map(np.concatenate, zip(*self._waiting))
            self._waiting, order = [], np.argsort(piles, kind="stable")
            with files.named_errors(tempfile.gettempdir()):
                self._file.write(records.take(order, axis=0).data)
                self._file.flush()
            self._edges.append(self._written + np.searchsorted(piles[order], range(_PILES + 1)))
            self._written = self.count

    def blocks(self, share: int = 0, shares: int = 1) -> list[range]:
        """The piles of each block that has any rows, for one of so many equal shares of them."""
        self._write()
        size = self.count / shares * (self._record.itemsize + _WORK_BYTES)
        cuts = np.linspace(share, share + 1, math.ceil(size / BLOCK_BYTES) + 1) * _PILES / shares
        cuts, before = cuts.astype(int), sum(self._edges, np.zeros(_PILES + 1, int))
        return [range(a, b) for a, b in zip(cuts, cuts[1:]) if before[b] > before[a]]

    def read(self, block: range) -> tuple[Nest, Array]:
        """A block's rows in the order in which they came, and their places in that order."""
        size, parts = self._record.itemsize, bytearray()
        for edges in self._edges:
            self._file.seek(edges[block.start] * size)
            parts += self._file.read((edges[block.stop] - edges[block.start]) * size)
        records = np.frombuffer(parts, self._record)
        *columns, places = (records[name] for name in self._record.names or ())
        order = np.argsort(places)
        return tree.unflatten_as(self._nest, [each[order] for each in columns]), places[order]
