"""Checks the arguments of the pool's methods."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tfpolicies._core.layout import Layout, as_array
from tfpolicies._system import checks, forks
from tfpolicies.specs import Array, Spec

Seed: TypeAlias = int | np.random.Generator | None

# Sums of priorities must stay finite.
_LARGEST_PRIORITY = 1e100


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


def priorities(row_ids: npt.ArrayLike, values: npt.ArrayLike, written: int) -> tuple[Array, Array]:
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


def names(layout: Layout) -> list[str]:
    """The names of the fields; none unless they are a dict."""
    return list(layout.nest) if isinstance(layout.nest, dict) else []


def require_room(layout: Layout, *added: str) -> None:
    """Refuses fields beside which a batch could not have these keys."""
    if not isinstance(layout.nest, dict):
        raise TypeError(f"This batch adds the keys {added}, so fields must be a dict.")
    for name in added:
        if name in layout.nest:
            raise ValueError(f"This batch adds the key {name!r}; rename that field.")


def field(layout: Layout, name: str) -> list[int]:
    """The indices of a field's leaves."""
    if name not in names(layout):
        raise ValueError(f"The pool has no field {name!r}; it has {names(layout)}.")
    return [index for index, path in enumerate(layout.paths) if path[0] == name]


def leaf(layout: Layout, name: str, size: int | None = None) -> int:
    """The index of a field that must be one array, and of `size` numbers if that is given."""
    leaves, spec = field(layout, name), layout.nest[name]
    if not isinstance(spec, Spec) or size not in (None, spec.size):
        wanted = "one array" if size is None else "one flag a row"
        raise ValueError(f"The field {name!r} must be {wanted}, got {spec}.")
    return leaves[0]
