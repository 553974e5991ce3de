"""One set of operations for NumPy arrays and tensors, which does not import TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int | None, ...]


def shape(leaf: Any) -> Shape | None:
    """The static shape, or `None` if even the rank is unknown."""
    found = np.shape(leaf)
    return None if getattr(found, "rank", 0) is None else tuple(found)


def shared_axes(shapes: Sequence[Shape]) -> Shape:
    """The leading axes on which the shapes agree, wherever their sizes are known."""
    shared = []
    for sizes in zip(*shapes):
        known = set(sizes) - {None}
        if len(known) > 1:
            break
        shared.append(known.pop() if known else None)
    return tuple(shared)


def axes_used(index: Any) -> int:
    """How many axes an index applies to. A mask uses one for each of its own."""
    count = 0
    for part in index if isinstance(index, tuple) else (index,):
        array = np.asarray(part) if isinstance(part, list) else part
        if getattr(getattr(array, "dtype", None), "name", None) == "bool":
            count += _rank(array)
        elif part is not None and part is not Ellipsis:
            count += 1
    return count


def reshape(leaf: Any, rank: int, sizes: Sequence[int]) -> Any:
    """The leaf with `sizes` in place of its first `rank` axes."""
    tf = _tensorflow_for(leaf)
    if tf is None:
        return np.reshape(leaf, (*sizes, *np.shape(leaf)[rank:]))
    if leaf.shape[rank:].is_fully_defined():
        return tf.reshape(leaf, [*sizes, *leaf.shape[rank:]])
    return tf.reshape(leaf, tf.concat([tf.constant(sizes, tf.int32), tf.shape(leaf)[rank:]], 0))


def join(name: str, parts: Sequence[Any], axis: int, path: str) -> Any:
    """Does the `"stack"` or `"concat"` of `parts`. An error names `path`."""
    tf = _tensorflow_for(*parts)
    errors = (ValueError, tf.errors.InvalidArgumentError) if tf else (ValueError,)
    numpy_op: Any = np.stack if name == "stack" else np.concatenate
    try:
        return (getattr(tf, name) if tf else numpy_op)(list(parts), axis)
    except errors as error:
        kinds = list(dict.fromkeys(map(describe, parts)))
        raise ValueError(f"{path}: cannot {name} {kinds} on axis {axis}.") from error


def describe(leaf: Any) -> str:
    """The dtype and shape, such as `float32[4, 3]`."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return repr(leaf)
    unknown_rank = getattr(leaf.shape, "rank", 0) is None
    return f"{leaf.dtype.name}{'[...]' if unknown_rank else list(leaf.shape)}"


def take(leaf: Any, index: Any) -> Any:
    """`leaf[index]` by NumPy's rules, also for a tensor."""
    parts = index if isinstance(index, tuple) else (index,)
    if any(part is Ellipsis for part in parts[:-1]):
        raise ValueError("Batch axes come first, so an index cannot go on after '...'.")
    tf = _tensorflow_for(leaf, *parts)
    if tf is None:
        return np.asarray(leaf)[index]
    leaf = tf.convert_to_tensor(leaf)
    arrays = [i for i, part in enumerate(parts) if isinstance(part, list) or _rank(part)]
    if not arrays:
        return leaf[index]
    # Tensors have no advanced indexing. One array among slices is a gather or a mask.
    axis = arrays[0]
    others = (*parts[:axis], slice(None), *parts[axis + 1 :])
    if not all(isinstance(part, slice) for part in others):
        raise TypeError("On tensors, an index array can be combined only with slices.")
    is_empty_list = isinstance(parts[axis], list) and not parts[axis]
    chosen = tf.convert_to_tensor(parts[axis], tf.int64 if is_empty_list else None)
    leaf = leaf[others]
    if chosen.dtype == tf.bool:
        return tf.boolean_mask(leaf, chosen, axis=axis)
    chosen = tf.cast(chosen, tf.int64) if chosen.dtype.is_integer else chosen
    length = tf.shape(leaf, tf.int64)[axis]
    return tf.gather(leaf, tf.where(chosen < 0, chosen + length, chosen), axis=axis)


def _tensorflow_for(*values: Any) -> Any:
    """The TensorFlow module if a value is a tensor, in which case it is imported already."""
    tf = sys.modules.get("tensorflow")
    return tf if tf is not None and any(map(tf.is_tensor, values)) else None


def _rank(value: Any) -> int:
    return len(getattr(value, "shape", ()))
