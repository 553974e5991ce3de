"""Re-batches distributions without changing their kind. To index one, use `d[index]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpolicies import errors, tensors
from tfpolicies.distributions.distribution import Distribution, map_rows, require_same_spec


def detach(distribution: Distribution) -> Distribution:
    """A snapshot that passes no gradient and that later training does not change."""
    return distribution.map_parameters(lambda _, leaf: tf.stop_gradient(leaf))


def reshape(distribution: Distribution, batch_shape: Sequence[Any]) -> Distribution:
    """The same rows with another batch shape."""
    rank = distribution.batch_shape.rank
    return map_rows(lambda leaf: tensors.rebatch(leaf, rank, batch_shape), distribution)


def split(
    distribution: Distribution, sizes: int | Sequence[int], axis: int = 0
) -> list[Distribution]:
    """Cuts a batch axis into `sizes` equal parts, or into parts of the given sizes."""
    axis = _batch_axis(distribution, axis)
    count = sizes if isinstance(sizes, int) else len(sizes)
    return [
        map_rows(lambda leaf, part=part: tf.split(leaf, sizes, axis)[part], distribution)
        for part in range(count)
    ]


def concat(distributions: Sequence[Distribution], axis: int = 0) -> Distribution:
    """Joins distributions of one kind along a batch axis.

    A flow's coupling weights serve all of its rows, so flows must share them.
    """
    if not distributions:
        raise ValueError("concat: expected at least one distribution.")
    first, *others = distributions
    for other in others:
        if type(other) is not type(first):
            raise TypeError(f"concat: expected a {first.name}, got a {type(other).__name__}.")
        require_same_spec(first, other)

    def check_shared(event_rank: int | None, leaf: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        for each in rest if event_rank is None else ():
            errors.require(tf.equal(leaf, each), "concat: the flows have different weights.")
        return leaf

    first.map_parameters(check_shared, *others)
    axis = _batch_axis(first, axis)
    return map_rows(lambda *leaves: tf.concat(leaves, axis), first, *others)


def _batch_axis(distribution: Distribution, axis: int) -> int:
    rank = distribution.batch_shape.rank
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is not in the batch shape {distribution.batch_shape}.")
    return axis % rank
