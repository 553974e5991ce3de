"""Checks the arguments of the pool's methods."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tfpolicies._core.layout import as_array
from tfpolicies._system import checks, forks
from tfpolicies.replay.ring import Array
from tfpolicies.specs import Spec

Seed: TypeAlias = int | np.random.Generator | None


def generator(seed: Seed) -> np.random.Generator:
    if seed is None:
        return forks.fresh_random()
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(
        checks.integer(seed, "seed (unless a NumPy Generator or None)", least=0)
    )


def per_row(value: npt.ArrayLike, spec: Spec, name: str, rows: int) -> Array:
    array = as_array(value, spec, name)
    if array.shape != (rows,):
        raise ValueError(f"{name}: expected shape ({rows},), one a row, got {array.shape}.")
    return array


def indices(value: npt.ArrayLike, size: int) -> Array:
    """Indices into `size` rows, with negative ones counted from the end."""
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {array.dtype}.")
    outside = (array < -size) | (array >= size)
    if outside.any():
        raise ValueError(f"Index {array[outside][0]} is outside a pool of {size} rows.")
    return array.astype(np.int64) % max(size, 1)
