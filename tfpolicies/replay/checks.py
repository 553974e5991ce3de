"""Checks the arguments of the pool's methods."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from tfpolicies.layout import as_array
from tfpolicies.replay.ring import Array
from tfpolicies.specs import Spec

Seed: TypeAlias = int | np.random.Generator | None


def count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def generator(seed: Seed, default: np.random.Generator) -> np.random.Generator:
    if seed is None:
        return default
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(count(seed, "seed (unless a NumPy Generator or None)", least=0))


def per_row(value: Any, spec: Spec, name: str, rows: int) -> Array:
    array = as_array(value, spec, name)
    if array.shape != (rows,):
        raise ValueError(f"{name}: expected shape ({rows},), one a row, got {array.shape}.")
    return array


def indices(value: Any, size: int) -> Array:
    """Indices into `size` rows, with negative ones counted from the end."""
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {array.dtype}.")
    outside = (array < -size) | (array >= size)
    if outside.any():
        raise ValueError(f"Index {array[outside][0]} is outside a pool of {size} rows.")
    return array.astype(np.int64) % max(size, 1)
