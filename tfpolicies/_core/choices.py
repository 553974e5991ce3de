"""The choices of an integer spec, padded to a rectangle `[*spec.shape, K]`.

`K` is the most choices that any element has. For `MultiDiscrete([2, 3])`, a network gives 5
logits side by side ("all choices"). Padded to `[2, 3]`, one softmax serves both elements.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfpolicies.specs import Array, Spec

_MOST_CHOICES = 2**16


def counts(spec: Spec) -> Array:
    """How many values each element can take: `high - low + 1`, int64 of the spec's shape."""
    if spec.is_continuous:
        raise ValueError(f"expected a discrete space or an integer Box, got {spec}.")
    exact = np.asarray(spec.high.astype(object) - spec.low.astype(object) + 1, object)
    if exact.size and exact.max() > _MOST_CHOICES:
        raise ValueError(f"expected at most {_MOST_CHOICES} values an element, got {spec}.")
    return exact.astype(np.int64)


def exists(spec: Spec) -> npt.NDArray[np.bool_]:
    """Bool `[*spec.shape, K]`: true for a real choice, false for padding."""
    sizes = counts(spec)
    return np.arange(sizes.max(initial=1)) < sizes[..., None]


def pad(packed: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`[N, all choices]` as `[N, *spec.shape, K]`; padding repeats an element's last choice."""
    real = exists(spec)
    if not real.all():
        packed = tf.gather(packed, np.cumsum(real.reshape(-1)) - 1, axis=1)
    return tf.reshape(packed, [-1, *real.shape]) if spec.shape else packed


def indices(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`value - spec.low` as int64: each value's position along the `K` axis."""
    value = tf.cast(value, tf.int64)
    return value - spec.low.astype(np.int64) if spec.low.any() else value


def one_hot(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """Values `[N, *spec.shape]` as float32 `[N, all choices]`."""
    real = exists(spec)
    padded = tf.one_hot(tf.cast(indices(value, spec), tf.int32), real.shape[-1])
    padded = tf.reshape(padded, [-1, real.size]) if spec.shape else padded
    return padded if real.all() else tf.gather(padded, np.flatnonzero(real), axis=1)
