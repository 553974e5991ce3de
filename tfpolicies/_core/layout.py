"""Checks values against a nest of specs, and moves between such nests and flat lists.

Where there are no specs to check against, nests are walked with dm-tree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfpolicies import specs
from tfpolicies.specs import Array, Key, Nest, Path, Space, Spec
from tfpolicies.tensordict import TensorDict

MASK_KEY = "action_mask"
# How errors name a leaf of bounds.
BOUNDS_RULE = "{} (low <= high, within the action space)"

Shape = tuple[int | None, ...]
Builder = Callable[[Iterator[Nest]], Nest]


class Layout:
    """A nest of specs with a fixed leaf order.

    Attributes:
        name: What errors call the whole value, such as `"observation"`.
        nest: Dicts and tuples of `Spec`s.
        specs: The leaves, dict keys in sorted order.
        paths: Each leaf's keys and indices.
        names: Each leaf's name in errors, such as `"observation/goal"`.
    """

    def __init__(self, space: Space, name: str) -> None:
        self.name = name
        self.nest = specs.from_space(space, name)
        found: dict[Path, Spec] = {}
        _collect(self.nest, self.nest, (), found)
        self.paths, self.specs = list(found), list(found.values())
        self.names = [path_name((name, *path)) for path in self.paths]
        self._build = builder(self.nest)

    def __reduce__(self) -> tuple[type, tuple[Nest, str]]:
        return type(self), (self.nest, self.name)  # The builder's closures cannot be pickled.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _build=builder(state["nest"]))  # As release 0.1 pickled it.

    def flatten(self, value: Nest, name: str | None = None) -> list[Any]:
        """The leaves of `value`, which may use any Mapping, and lists for tuples."""
        found: dict[Path, Any] = {}
        _collect(self.nest, value, (name or self.name,), found)
        return list(found.values())

    def unflatten(self, leaves: Iterable[object]) -> Nest:
        """Puts `leaves` into plain dicts and tuples."""
        return self._build(iter(leaves))

    def map(self, function: Callable[..., object], *values: Nest) -> Nest:
        """The nest of `function(spec, *leaves)`."""
        return self.unflatten(map(function, self.specs, *map(self.flatten, values)))

    def zeros(self, batch_shape: Sequence[int]) -> Nest:
        """A nest of zero arrays."""
        return self.map(lambda spec: np.zeros((*batch_shape, *spec.shape), spec.dtype))

    def arrays(self, value: Nest) -> tuple[list[Array], tuple[int, ...]]:
        """The leaves as NumPy arrays of their specs' dtypes, and their batch shape."""
        leaves = list(map(as_array, self.flatten(value), self.specs, self.names))
        return leaves, self.batch_shape([leaf.shape for leaf in leaves])

    def batch_shape(self, shapes: Sequence[Shape | None]) -> tuple[Any, ...]:
        """The leading axes that all leaves share; `None` stands for an unknown size."""
        shared: Shape | None = None
        for shape, spec, name in zip(shapes, self.specs, self.names, strict=True):
            if shape is None:  # The leaf was left out.
                continue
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


def working_dtype(spec: Spec) -> np.dtype[Any]:
    """The dtype that graphs compute in: float32, bool, uint8, int32 or int64, as LiteRT needs."""
    if spec.is_continuous:
        return np.dtype(np.float32)
    return spec.dtype if spec.dtype in (np.bool_, np.uint8, np.int32) else np.dtype(np.int64)


def working_layout(layout: Layout) -> Layout:
    """The same shapes in working dtypes, without bounds."""
    return Layout(layout.map(lambda spec: Spec(spec.shape, working_dtype(spec))), layout.name)


def compatible(first: Shape, second: Shape) -> bool:
    """Whether two shapes agree wherever both are known."""
    return first == second or (
        len(first) == len(second)
        and all(a is None or b is None or a == b for a, b in zip(first, second, strict=True))
    )


def builder(template: Nest, for_leaf: Callable[[Nest], Builder] = lambda _: next) -> Builder:
    """A function that puts leaves from an iterator into the structure of `template`.

    It is `tree.unflatten_as` with the walk done once, ahead of time. That one takes longer than
    a whole step of a compiled policy.

    Args:
        template: Dicts, whose leaves come in their own order, tuples and lists.
        for_leaf: Given a leaf of the template, returns the builder for that place.
    """
    if not isinstance(template, (dict, tuple, list)):
        return for_leaf(template)
    if isinstance(template, dict):
        named = {key: builder(part, for_leaf) for key, part in template.items()}
        if all(part is next for part in named.values()):
            return lambda leaves: dict(zip(named, leaves))
        return lambda leaves: {key: build(leaves) for key, build in named.items()}
    parts = [builder(part, for_leaf) for part in template]
    make = getattr(template, "_make", list if isinstance(template, list) else tuple)
    return lambda leaves: make([build(leaves) for build in parts])


def find_leaves(layout: Layout, key: Key, argument: str | None = None) -> list[int]:
    """The indices of the leaves at or below `key`.

    If there are none, that is an error when `argument` names the argument that gave the key.
    """

    def matches(path: Path) -> bool:
        if isinstance(key, tuple):
            return path[: len(key)] == key
        return any(path_name(path[: n + 1]) == str(key) for n in range(len(path)))

    found = [index for index, path in enumerate(layout.paths) if matches(path)]
    if not found and argument:
        known = [path_name(path) for path in layout.paths if path]
        raise ValueError(
            f"{argument}: {key!r} is not in the {layout.name}, whose keys are {known}."
        )
    return found


def find_branch(layout: Layout, key: Key, argument: str) -> Path:
    """The path of the leaf or branch that `key` names; `argument` is what gave the key."""
    path = layout.paths[find_leaves(layout, key, argument)[0]]
    if isinstance(key, tuple):
        return key
    return next(path[:n] for n in range(len(path) + 1) if path_name(path[:n]) == str(key))


def path_name(path: Path) -> str:
    """The path as text, such as `"arm/0"`."""
    return "/".join(map(str, path))


def as_array(value: object, spec: Spec, name: str) -> Array:
    """`value` in the spec's dtype. Floats may be rounded; nothing else may change."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name}: expected a rectangular array: {error}") from None
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind not in "biuf":
        got = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name}: expected {spec.dtype} numbers, got {got}.")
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


def _nests_slashes(nest: dict[Any, Nest], value: TensorDict) -> bool:
    """Whether `value` has just these keys, but took each `/` in them for a branch."""
    return all(key in value for key in nest) and (
        value.select(*nest).flatten().keys() == value.flatten().keys()
    )


def _collect(nest: Nest, value: Nest, path: Path, found: dict[Path, Nest]) -> None:
    """Puts the leaves of `value` into `found`, or says where it departs from the specs."""
    if isinstance(nest, Spec):
        if isinstance(value, Mapping):
            raise TypeError(
                f"{path_name(path)}: expected one array, got a mapping of {list(value)}."
            )
        found[path] = value
    elif isinstance(nest, dict):
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{path_name(path)}: expected a mapping with keys {list(nest)}, "
                f"got {type(value).__name__}."
            )
        if nest.keys() != value.keys():
            if isinstance(value, TensorDict) and _nests_slashes(nest, value):
                return _collect(nest, {key: value[key] for key in nest}, path, found)
            key = next(key for key in (*nest, *value) if key not in nest or key not in value)
            raise ValueError(
                f"{path_name((*path, key))} is {'missing' if key in nest else 'unexpected'}: "
                f"expected keys {list(nest)}, got {list(value)}."
            )
        for key, part in nest.items():
            _collect(part, value[key], (*path, key), found)
    else:
        if not isinstance(value, (tuple, list)):
            raise TypeError(
                f"{path_name(path)}: expected a tuple of {len(nest)}, got {type(value).__name__}."
            )
        if len(value) != len(nest):
            raise ValueError(
                f"{path_name(path)}: expected a tuple of {len(nest)}, got {len(value)} parts."
            )
        for index, part in enumerate(nest):
            _collect(part, value[index], (*path, index), found)
