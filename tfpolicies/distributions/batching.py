"""Re-batches distributions without changing their kind. To index one, use `d[index]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfpolicies._core import errors, tensors
from tfpolicies._core.graphs import no_autograph
from tfpolicies.distributions.distribution import Distribution, map_rows


@no_autograph
def detach(distribution: Distribution) -> Distribution:
    """A snapshot that passes no gradient and that later training does not change."""
    return distribution.map_parameters(lambda _, leaf: tf.stop_gradient(leaf))


@no_autograph
def reshape(distribution: Distribution, batch_shape: Sequence[tensors.Size]) -> Distribution:
    """The same rows with another batch shape, in which one size may be -1."""
    old, new = distribution._batch_sizes(), list(batch_shape)
    open_axes = [axis for axis, size in enumerate(new) if not tf.is_tensor(size) and size < 0]
    if len(open_axes) == 1:
        # Worked out here, since TensorFlow cannot do it for a parameter of zero width.
        rest = math.prod(size for axis, size in enumerate(new) if axis not in open_axes)
        new[open_axes[0]] = math.prod(old) // (rest if tf.is_tensor(rest) else max(rest, 1))
    known = not any(tf.is_tensor(size) for size in (*old, *new))
    if len(open_axes) > 1 or (known and math.prod(old) != math.prod(new)):
        raise ValueError(
            f"reshape: expected as many rows as in {distribution.batch_shape}, got {batch_shape}."
        )
    return map_rows(lambda leaf: tensors.rebatch(leaf, len(old), new), distribution)


@no_autograph
def split(
    distribution: Distribution, sizes: int | Sequence[int], axis: int = 0
) -> list[Distribution]:
    """Cuts a batch axis into `sizes` equal parts, or into parts of the given sizes."""
    axis = _batch_axis(distribution, axis)
    rows = distribution.batch_shape[axis]
    if isinstance(sizes, (int, np.integer)):
        count = sizes = int(sizes)
        fits = count > 0 and (rows is None or rows % count == 0)
    else:
        count = len(sizes)
        fits = all(size >= 0 for size in sizes) and rows in (None, sum(sizes))
    if not fits:
        raise ValueError(f"split: expected parts that make up {rows} rows, got {sizes}.")
    return [
        map_rows(lambda leaf, part=part: tf.split(leaf, sizes, axis)[part], distribution)
        for part in range(count)
    ]


@no_autograph
def concat(distributions: Sequence[Distribution], axis: int = 0) -> Distribution:
    """Joins distributions of one kind along a batch axis.

    A flow's coupling weights serve all of its rows, so flows must share them.
    """
    if not distributions:
        raise ValueError("concat: expected at least one distribution.")
    first, *others = distributions

    def check_shared(event_rank: int | None, leaf: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        if event_rank is not None:  # It has batch axes, so it may differ.
            return leaf
        for each in rest:
            same = tf.equal(leaf, each) if leaf.shape == each.shape else tf.constant(False)
            errors.require(same, "concat: the distributions have different weights.")
        return leaf

    first.map_parameters(check_shared, *others)
    axis = _batch_axis(first, axis)
    wanted = tuple(None if at == axis else size for at, size in enumerate(first.batch_shape))
    for other in others:
        if not other.batch_shape.is_compatible_with(wanted):
            raise ValueError(f"concat: expected batch shape {wanted}, got {other.batch_shape}.")
    return map_rows(lambda *leaves: tf.concat(leaves, axis), first, *others)


def _batch_axis(distribution: Distribution, axis: int) -> int:
    rank = distribution.batch_shape.rank
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is not in the batch shape {distribution.batch_shape}.")
    return axis % rank
