"""Checks values against a nest of specs, and moves between nests and flat lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tfpolicies import specs
from tfpolicies.specs import Nest, Path, Spec

Shape = tuple[int | None, ...]


class Layout:
    """A nest of specs with a fixed leaf order.

    Attributes:
        name: What errors call the whole value, such as `"observation"`.
        nest: Dicts and tuples of `Spec`s.
        specs: The leaves, dict keys in sorted order.
        paths: Each leaf's keys and indices.
        names: Each leaf's name in errors, such as `"observation/goal"`.
    """

    def __init__(self, space: Any, name: str) -> None:
        self.name = name
        self.nest = specs.from_space(space, name)
        leaves = list(leaves_with_paths(self.nest))
        self.paths: list[Path] = [path for path, _ in leaves]
        self.specs: list[Spec] = [spec for _, spec in leaves]
        self.names = ["/".join(map(str, (name, *path))) for path in self.paths]

    def flatten(self, value: Nest, name: str | None = None) -> list[Any]:
        """The leaves of `value`, which may use any Mapping, and lists for tuples."""
        leaves: list[Any] = []
        _collect(self.nest, value, name or self.name, leaves)
        return leaves

    def unflatten(self, leaves: Iterable[Any]) -> Nest:
        """Puts `leaves` into plain dicts and tuples."""
        return _build(self.nest, iter(leaves))

    def map(self, function: Callable[..., Any], *values: Nest) -> Nest:
        """The nest of `function(spec, *leaves)`."""
        return self.unflatten(map(function, self.specs, *map(self.flatten, values)))

    def zeros(self, batch_shape: Sequence[int]) -> Nest:
        """A nest of zero arrays."""
        return self.map(lambda spec: np.zeros((*batch_shape, *spec.shape), spec.dtype))

    def arrays(self, value: Nest) -> tuple[list[npt.NDArray[Any]], tuple[int, ...]]:
        """The leaves as NumPy arrays of their specs' dtypes, and their batch shape."""
        leaves = list(map(as_array, self.flatten(value), self.specs, self.names))
        return leaves, self.batch_shape([leaf.shape for leaf in leaves])

    def batch_shape(self, shapes: Sequence[Shape]) -> tuple[Any, ...]:
        """The leading axes that all leaves share; `None` stands for an unknown size."""
        shared: Shape | None = None
        for shape, spec, name in zip(shapes, self.specs, self.names, strict=True):
            rank = len(shape) - len(spec.shape)
            if rank < 0 or not compatible(shape[rank:], spec.shape):
                wanted = ", ".join(["...", *map(str, spec.shape)])
                raise ValueError(f"{name}: expected shape ({wanted}), got {tuple(shape)}.")
            batch = tuple(shape[:rank])
            if shared is not None and not compatible(batch, shared):
                raise ValueError(
                    f"{name}: expected batch shape {shared}, like {self.names[0]}, got {batch}."
                )
            if shared is None:
                shared = batch
            elif None in shared:
                shared = tuple(b if a is None else a for a, b in zip(shared, batch))
        return shared or ()


def compatible(first: Shape, second: Shape) -> bool:
    """Whether two shapes agree wherever both are known."""
    return first == second or (
        len(first) == len(second)
        and all(a is None or b is None or a == b for a, b in zip(first, second, strict=True))
    )


def leaves_with_paths(nest: Nest, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Walks dicts, in sorted key order, and tuples."""
    if isinstance(nest, Mapping):
        for key in specs.sorted_keys(nest):
            yield from leaves_with_paths(nest[key], (*path, key))
    elif isinstance(nest, tuple):
        for index, part in enumerate(nest):
            yield from leaves_with_paths(part, (*path, index))
    else:
        yield path, nest


def as_array(value: Any, spec: Spec, name: str) -> npt.NDArray[Any]:
    """`value` in the spec's dtype. Floats may be rounded; nothing else may change."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name}: expected a rectangular array: {error}") from None
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind not in "biuf":
        came = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name}: expected {spec.dtype} numbers, got {came}.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(spec.dtype)
    if spec.is_continuous:
        if np.isinf(cast).any():  # A huge finite number stays finite.
            largest = np.finfo(spec.dtype).max
            return np.where(np.isfinite(array), np.clip(cast, -largest, largest), cast)
    elif (cast != array).any():
        raise ValueError(
            f"{name}: expected values that {spec.dtype} can hold, got {array[cast != array][0]}."
        )
    return cast


def _collect(nest: Nest, value: Nest, name: str, leaves: list[Any]) -> None:
    if isinstance(nest, Spec):
        if isinstance(value, Mapping):
            raise TypeError(f"{name}: expected one array, got a mapping of {list(value)}.")
        leaves.append(value)
    elif isinstance(nest, dict):
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{name}: expected a mapping with keys {list(nest)}, got {type(value).__name__}."
            )
        for key, part in nest.items():
            if key not in value:
                raise ValueError(
                    f"{name}/{key} is missing: expected keys {list(nest)}, got {list(value)}."
                )
            _collect(part, value[key], f"{name}/{key}", leaves)
        if len(value) != len(nest):
            extra = next(key for key in value if key not in nest)
            raise ValueError(
                f"{name}/{extra} is unexpected: expected keys {list(nest)}, got {list(value)}."
            )
    else:
        if not isinstance(value, (tuple, list)):
            raise TypeError(f"{name}: expected a tuple of {len(nest)}, got {type(value).__name__}.")
        if len(value) != len(nest):
            raise ValueError(f"{name}: expected a tuple of {len(nest)}, got {len(value)} parts.")
        for index, part in enumerate(nest):
            _collect(part, value[index], f"{name}/{index}", leaves)


def _build(nest: Nest, leaves: Iterator[Any]) -> Nest:
    if isinstance(nest, Spec):
        return next(leaves)
    if isinstance(nest, dict):
        return {key: _build(part, leaves) for key, part in nest.items()}
    return tuple([_build(part, leaves) for part in nest])
