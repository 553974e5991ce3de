"""Brings users' values into the few dtypes that graphs compute in, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import validity
from tfpolicies._core.layout import Layout, as_array
from tfpolicies.specs import Array, Nest, Spec, TensorLike

# The size of an axis: a scalar tensor where it is unknown while tracing.
Size: TypeAlias = "int | tf.Tensor"
# A checked value. Arrays stay arrays, which spares eager calls a conversion.
Leaf: TypeAlias = "Array | tf.Tensor"


def working_dtype(spec: Spec) -> np.dtype[Any]:
    """The dtype that graphs compute in: float32, bool, uint8, int32 or int64, as LiteRT needs."""
    if spec.is_continuous:
        return np.dtype(np.float32)
    return spec.dtype if spec.dtype in (np.bool_, np.uint8, np.int32) else np.dtype(np.int64)


def working_layout(layout: Layout) -> Layout:
    """The same shapes in working dtypes, without bounds."""
    return Layout(layout.map(lambda spec: Spec(spec.shape, working_dtype(spec))), layout.name)


def read(layout: Layout, value: Nest) -> tuple[list[Leaf], tuple[Any, ...]]:
    """The checked leaves `[*batch, *spec.shape]`, and `batch`. Tensors keep their gradients."""
    leaves = list(map(read_leaf, layout.flatten(value), layout.specs, layout.names))
    return leaves, layout.batch_shape([tuple(leaf.shape) for leaf in leaves])


def read_leaf(value: TensorLike, spec: Spec, name: str) -> Leaf:
    """One array or tensor in the spec's dtype."""
    if isinstance(value, np.ndarray) or not _holds_tensor(value):
        return as_array(value, spec, name)
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        raise ValueError(f"{name}: expected a tensor of known rank, ending in {spec.shape}.")
    if tensor.dtype == spec.dtype:
        return tensor
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise TypeError(f"{name}: expected {spec.dtype} numbers, got {tensor.dtype.name}.")
    if spec.is_continuous and tensor.dtype == tf.float64:
        largest = float(np.finfo(spec.dtype).max)  # A huge finite number stays finite.
        clipped = tf.clip_by_value(tensor, -largest, largest)
        tensor = tf.where(tf.math.is_finite(tensor), clipped, tensor)
    cast = tf.cast(tensor, spec.dtype)
    if not spec.is_continuous:
        unchanged = tf.equal(tf.cast(cast, tensor.dtype), tensor)
        validity.require(unchanged, f"{name}: expected values that {spec.dtype} can hold.")
    return cast


def _holds_tensor(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensor, value))
    return tf.is_tensor(value) or isinstance(value, keras.Variable)


def to_space(spec: Spec, value: Leaf) -> Leaf:
    """A working-dtype array or tensor in the spec's own dtype, still within bounds."""
    if value.dtype == spec.dtype:
        return value
    is_tensor = tf.is_tensor(value)
    if not spec.is_continuous:
        return tf.cast(value, spec.dtype) if is_tensor else value.astype(spec.dtype)
    # float16 can overflow, and a float64 bound may have no float32 inside it.
    largest = np.finfo(spec.dtype).max
    low, high = np.maximum(spec.low, -largest), np.minimum(spec.high, largest)
    if is_tensor:
        return tf.clip_by_value(tf.cast(value, spec.dtype), low, high)
    return np.minimum(np.maximum(value, low), high).astype(spec.dtype, copy=False)


def shape(tensor: Leaf) -> list[Size]:
    """The sizes of the axes: ints where they are known, else scalar tensors."""
    known = list(tensor.shape)
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(known)]


def rebatch(nest: Nest, rank: int, batch_shape: Sequence[Size]) -> Nest:
    """Reshapes the first `rank` axes of every leaf to `batch_shape`."""

    def reshape(leaf: Leaf) -> tf.Tensor:
        if rank == len(batch_shape) == 1:
            return tf.convert_to_tensor(leaf)
        return tf.reshape(leaf, [*batch_shape, *leaf.shape[rank:]])

    return tree.map_structure(reshape, nest)


def select(condition: tf.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """Row by row, `chosen` where the `[N]` condition holds and `otherwise` elsewhere."""

    def where(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        rank = max(len(first.shape), len(second.shape))
        aligned = tf.reshape(condition, [-1, *[1] * (rank - 1)]) if rank > 1 else condition
        return tf.where(aligned, first, second)

    return tree.map_structure(where, chosen, otherwise)


def reset(first: tf.Tensor, state: Nest) -> Nest:
    """Puts the initial state, which is all zeros, in the rows that are `first`."""
    return select(first, tree.map_structure(tf.zeros_like, state), state)
