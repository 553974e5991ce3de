"""Large arrays, such as pictures, stored so that what repeats from step to step is held once.

An observation is also the next observation of the step before, and a stack of frames has all but
one of that step's frames. Each frame is a `bytes` object that rows share, and Python frees it when
the last of them is overwritten. Frames are compared whole, so any data comes back exactly.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tfpolicies.specs import Array, Spec

Column: TypeAlias = "Array | Frames"

# Below these many bytes, sharing would cost more time than its memory is worth.
_SMALLEST_LEAF, _SMALLEST_FRAME = 2048, 512
# Gymnasium stacks frames on the first axis, and others join their channels on the last.
# A last axis of 2 or 3 is more likely one picture's colours, which would only be slower apart.
_FRAMES_ON_AXIS = {0: range(2, 17), -1: range(4, 33)}


class Frames:
    """One leaf of many rows. Indexing it by rows gives a new array.

    Attributes:
        spec: One row's.
        axis: The axis of a row along which it is cut, or `None` if it is one frame.
        frame_bytes: The size of a frame.
        held: The frames, objects `[rows, frames in a row]`.
    """

    def __init__(self, spec: Spec, axis: int | None, rows: int) -> None:
        count = 1 if axis is None else spec.shape[axis]
        self.spec, self.axis, self.dtype = spec, axis, spec.dtype
        self.frame_bytes = spec.size * spec.dtype.itemsize // count
        np.empty((rows, self.frame_bytes), np.uint8)  # Raises if a new frame a row cannot fit.
        self.held = np.empty((rows, count), object)
        self._rows_written = self._frames_added = 0

    @property
    def nbytes(self) -> int:
        """The memory of all rows, if they share as much as those so far."""
        rows, count = self.held.shape
        each = self._frames_added / self._rows_written if self._rows_written else count
        return self.held.nbytes + round(rows * each * (self.frame_bytes + sys.getsizeof(b"")))

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, rows: Any) -> Array:
        frames, shape = self.held[rows], self.spec.shape
        joined = np.frombuffer(bytearray().join(frames.ravel().tolist()), self.dtype)
        if self.axis != -1:
            return joined.reshape((*frames.shape[:-1], *shape))
        planes = np.moveaxis(joined.reshape((*frames.shape, *shape[:-1])), frames.ndim - 1, 0)
        return np.stack(list(planes), axis=-1)  # Much faster than copying a transpose.

    def take(self, rows: Array, axis: int) -> Array:
        """As for an array, along axis 0."""
        return self[rows]

    def put(self, slot: int, leaf: Column, row: int, known: dict[bytes, bytes]) -> None:
        """Stores `leaf[row]`. It shares the frames that are `known`, and adds the others there."""
        if isinstance(leaf, Frames) and leaf.axis == self.axis:
            frames = leaf.held[row].tolist()
        else:
            value = np.asarray(leaf[row], self.dtype)
            parts = [value] if self.axis is None else np.moveaxis(value, self.axis, 0)
            frames = [np.ascontiguousarray(part).tobytes() for part in parts]
        before = len(known)
        self.held[slot] = [known.setdefault(frame, frame) for frame in frames]
        self._rows_written += 1
        self._frames_added += len(known) - before


def make_column(spec: Spec, rows: int) -> Column:
    """Storage for one leaf: `Frames` if it is large, and else a plain array."""
    size = spec.size * spec.dtype.itemsize
    if size < _SMALLEST_LEAF:
        return np.zeros((rows, *spec.shape), spec.dtype)
    for axis, counts in _FRAMES_ON_AXIS.items():
        if spec.shape[axis] in counts and size // spec.shape[axis] >= _SMALLEST_FRAME:
            return Frames(spec, axis, rows)
    return Frames(spec, None, rows)


def frames_in(columns: Sequence[Frames], slot: int) -> dict[bytes, bytes]:
    """One row's frames, each under itself."""
    return {frame: frame for column in columns for frame in column.held[slot].tolist()}
