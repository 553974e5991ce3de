"""What one value looks like: its shape, dtype, bounds and kind."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

__all__ = ["Spec", "from_space"]

if TYPE_CHECKING:
    import gymnasium
    import tensorflow as tf

# A leaf, or dicts and tuples of leaves to any depth. The specs, not the type, say which.
Nest: TypeAlias = Any
# The keys and indices that lead to a leaf.
Path: TypeAlias = tuple[Any, ...]
# A leaf or a branch, as a string such as "arm/angle", an index, or a path.
Key: TypeAlias = "str | int | Path"
Array: TypeAlias = npt.NDArray[Any]
TensorLike: TypeAlias = "tf.Tensor | npt.ArrayLike"
# A number of rows, a batch shape, or `None` for no batch axis.
BatchSize: TypeAlias = "int | Sequence[int] | tf.Tensor | None"
# `None`, an int, integers of shape `[2]` or `[..., 2]`, or a generator to draw seeds from.
Seed: TypeAlias = "TensorLike | np.random.Generator | None"
Space: TypeAlias = "Spec | gymnasium.Space | tf.TensorSpec | Mapping[Any, Space] | Sequence[Space]"
Kind: TypeAlias = Literal["box", "discrete", "binary"]

MAX_DEPTH = 64  # Saving a much deeper nest would pass Python's limit on recursion.


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Spec:
    """One array of a space, without batch axes.

    Args:
        shape: The shape of one value.
        dtype: A boolean, integer or floating NumPy dtype.
        low: Inclusive lower bounds, broadcast to `shape`. Default: none.
        high: Inclusive upper bounds, broadcast to `shape`. Default: none.
        kind: `"box"` for quantities, `"discrete"` for categories numbered from
            `low` to `high`, `"binary"` for flags.

    Attributes:
        shape: A tuple of ints.
        dtype: A NumPy dtype.
        low: A read-only array of that shape and dtype.
        high: Likewise.
        kind: As given.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    kind: Kind

    def __init__(
        self,
        shape: tuple[int, ...] = (),
        dtype: npt.DTypeLike = np.float32,
        low: npt.ArrayLike | None = None,
        high: npt.ArrayLike | None = None,
        kind: Kind = "box",
    ) -> None:
        dtype = np.dtype(dtype)
        if dtype.kind not in "biuf":
            raise TypeError(f"A spec needs a boolean or numeric dtype, got {dtype}.")
        if any(size is None or size < 0 for size in shape):
            raise ValueError(f"A spec needs a fixed shape, got {shape}.")
        if kind not in ("box", "discrete", "binary"):
            raise ValueError(f"kind must be 'box', 'discrete' or 'binary', got {kind!r}.")
        if kind == "discrete" and (dtype.kind == "f" or low is None or high is None):
            raise ValueError("A discrete spec needs an integer dtype, low and high.")
        shape = tuple(int(size) for size in shape)
        lowest, highest = (0, 1) if kind == "binary" else _limits(dtype)
        low = _bound(lowest if low is None else low, "low", shape, dtype)
        high = _bound(highest if high is None else high, "high", shape, dtype)
        # Compared before broadcasting, so a huge shape from a damaged file costs nothing.
        if not np.all(low <= high):
            raise ValueError(f"A spec needs low <= high, got low {low} and high {high}.")
        # Broadcast views are read-only, which keeps the spec immutable.
        low, high = np.broadcast_to(low, shape), np.broadcast_to(high, shape)
        self.__dict__.update(shape=shape, dtype=dtype, low=low, high=high, kind=kind)

    @property
    def size(self) -> int:
        """How many numbers one value holds."""
        return math.prod(self.shape)

    @property
    def is_continuous(self) -> bool:
        """Whether the values are floating-point numbers."""
        return self.dtype.kind == "f"

    def contains(self, value: npt.ArrayLike) -> bool:
        """Whether `value`, with any batch axes, has this shape and is within bounds."""
        array = np.asarray(value)
        if array.shape[max(array.ndim - len(self.shape), 0) :] != self.shape:
            return False
        whole = self.is_continuous or np.all(array == np.floor(array))
        return bool(whole and np.all((self.low <= array) & (array <= self.high)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Spec)
            and (self.shape, self.dtype, self.kind) == (other.shape, other.dtype, other.kind)
            and np.array_equal(self.low, other.low)
            and np.array_equal(self.high, other.high)
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype, self.kind))

    def __repr__(self) -> str:
        return (
            f"Spec({self.shape}, {self.dtype}, low={_compact(self.low)}, "
            f"high={_compact(self.high)}, kind={self.kind!r})"
        )


def from_space(space: Any, name: str = "space") -> Nest:
    """Turns a space into dicts and tuples of `Spec`s.

    Args:
        space: A Gymnasium or `gym` space, a `Spec`, a `tf.TensorSpec` or a TF-Agents
            spec, nested freely. Bounded integer TF-Agents specs count as discrete,
            except uint8 arrays, which are pixels.
        name: What errors call the space.

    Raises:
        TypeError: A part has no fixed shape (Text, Graph, Sequence) or is no space.
        ValueError: It is nested far deeper than the 64 levels that a policy takes.
    """
    return _from_space(space, name, 0)


def _from_space(space: Any, name: str, depth: int) -> Nest:
    if depth > 2 * MAX_DEPTH:  # A new model is held to the limit itself; a stored one may pass it.
        raise ValueError(f"{name}: expected a space nested at most {MAX_DEPTH} levels deep.")
    if isinstance(space, Spec):
        return space
    families = _families(space)
    if families & {"Dict", "Tuple"}:
        space = space.spaces
    if isinstance(space, Mapping):
        return {
            key: _from_space(space[key], f"{name}/{key}", depth + 1) for key in sorted_keys(space)
        }
    if isinstance(space, (tuple, list)):
        return tuple(_from_space(part, f"{name}/{i}", depth + 1) for i, part in enumerate(space))
    if "Box" in families:
        kind: Kind = "binary" if getattr(space, "holds_flags", False) else "box"  # See `FlagMask`.
        return Spec(space.shape, space.dtype, space.low, space.high, kind)
    if "MultiBinary" in families:
        return Spec(space.shape, space.dtype, kind="binary")
    if families & {"Discrete", "MultiDiscrete"}:
        counts = space.n if "Discrete" in families else space.nvec
        start = getattr(space, "start", 0)
        return Spec(space.shape, space.dtype, start, start + (counts - 1), "discrete")
    if families & {"TensorSpec", "ArraySpec"}:
        return _from_array_spec(space, name)
    raise TypeError(
        f"{name}: {type(space).__name__} is not supported. Expected a space of fixed "
        "shape: Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of these."
    )


def is_space(value: object) -> bool:
    """Whether it is another library's space or spec, which `from_space` may convert."""
    return bool(_families(value) & {"Space", "TensorSpec", "ArraySpec"})


def _families(space: object) -> set[str]:
    """The names of its classes, so that the libraries that define them need no import."""
    return {
        base.__name__
        for base in type(space).__mro__
        if base.__module__.partition(".")[0] in ("gym", "gymnasium")
        or base.__name__ in ("TensorSpec", "ArraySpec")
    }


def _from_array_spec(spec: Any, name: str) -> Spec:
    dtype = np.dtype(getattr(spec.dtype, "as_numpy_dtype", spec.dtype))
    known_rank = getattr(spec.shape, "rank", 0) is not None
    if not known_rank or None in tuple(spec.shape) or dtype.kind not in "biuf":
        raise TypeError(f"{name}: expected a fixed shape and a numeric dtype, got {spec}.")
    shape = tuple(spec.shape)
    if dtype.kind == "b":
        return Spec(shape, dtype, kind="binary")
    if not hasattr(spec, "minimum"):
        return Spec(shape, dtype)
    is_box = dtype.kind == "f" or (dtype == np.uint8 and shape != ())
    return Spec(shape, dtype, spec.minimum, spec.maximum, "box" if is_box else "discrete")


def sorted_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    """The keys in dm-tree's order, extended to keys of mixed types."""
    return sorted(mapping, key=lambda key: (isinstance(key, str), key))


def to_json(nest: Nest) -> Any:
    """A nest of specs as strict JSON data; `from_json` reverses it."""
    if isinstance(nest, Mapping):
        return {"dict": [[_key_to_json(key), to_json(part)] for key, part in nest.items()]}
    if isinstance(nest, tuple):
        return {"tuple": [to_json(part) for part in nest]}
    return {
        "shape": list(nest.shape),
        "dtype": nest.dtype.name,
        "kind": nest.kind,
        "low": _bound_to_json(nest.low),
        "high": _bound_to_json(nest.high),
    }


def from_json(data: Any) -> Nest:
    """The nest of specs that `to_json` described."""
    if "dict" in data:
        return {_key_from_json(key): from_json(part) for key, part in data["dict"]}
    if "tuple" in data:
        return tuple(from_json(part) for part in data["tuple"])
    return Spec(tuple(data["shape"]), data["dtype"], data["low"], data["high"], data["kind"])


def _key_to_json(key: object) -> Any:
    if isinstance(key, tuple):
        return list(map(_key_to_json, key))
    plain = key.item() if isinstance(key, np.generic) else key
    if plain is None or isinstance(plain, (str, int, float)):
        return plain
    raise TypeError(
        f"The key {key!r} cannot be stored: expected text, a number or a tuple of them."
    )


def _key_from_json(data: Any) -> Any:
    return tuple(map(_key_from_json, data)) if isinstance(data, list) else data


def _bound_to_json(bound: Array) -> Any:
    # JSON has no infinity; NumPy reads the strings "inf" and "-inf" back.
    cells = bound.astype(object)
    cells[bound == np.inf] = "inf"
    cells[bound == -np.inf] = "-inf"
    return _compact(cells)


def _compact(bound: Array) -> Any:
    """One number where all are the same, else nested lists."""
    if bound.size == 0:
        return 0
    return bound.item(0) if np.all(bound == bound.item(0)) else bound.tolist()


def _bound(value: npt.ArrayLike, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    given = np.asarray(value)
    with np.errstate(over="ignore", invalid="ignore"):
        bound = given.astype(dtype)
    if dtype.kind != "f" and np.any(bound != given):
        raise ValueError(f"A spec of {dtype} cannot have {name} {given}.")
    if bound.ndim > len(shape) or any(
        a not in (1, b) for a, b in zip(bound.shape[::-1], shape[::-1])
    ):
        raise ValueError(f"A spec of shape {shape} cannot have {name} of shape {bound.shape}.")
    return bound


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
