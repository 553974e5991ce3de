"""Running normalisation of one observation leaf."""

from __future__ import annotations

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfpolicies.specs import Array, TensorLike

DEFAULT_CLIP = 10.0
_MIN_VARIANCE = 1e-8
# Beyond this, the shift or the gain would not be an ordinary float32.
_LARGEST = 1e30


def is_bookkeeping(weight: keras.Variable) -> bool:
    """Whether it is one of a normaliser's exact statistics, which no step reads."""
    return weight.dtype == "float64" and weight.name in ("count", "mean", "variance", "sparsity")


def standardize(rows: tf.Tensor, shift: TensorLike, gain: TensorLike, clip: float) -> tf.Tensor:
    """What a `Normalizer` with these weights does to `rows`."""
    return tf.clip_by_value((rows - shift) * gain, -clip, clip)


class NormalizerOptions(NamedTuple):
    """The arguments of `ActorPolicy` that say how it normalises."""

    magnify_sparse: bool = True
    clip_normalized: float = DEFAULT_CLIP


class Normalizer(keras.Layer):
    """Standardises rows `[..., size]` and clips them. Only `update` changes it.

    Without `magnify_sparse` it divides by `sqrt(variance + sparsity)`, where the sparsity is the
    share of the rows in which that number was exactly zero.
    """

    def __init__(self, size: int, magnify_sparse: bool = True, clip: float = DEFAULT_CLIP) -> None:
        super().__init__(dtype="float32")
        if not 0 < clip <= _LARGEST:
            raise ValueError(f"clip_normalized: expected a positive finite number, got {clip}.")
        self.size, self.magnify_sparse, self.clip = size, magnify_sparse, float(clip)

        def statistic(
            name: str, start: str, dtype: str, shape: tuple[int, ...] = (size,)
        ) -> keras.Variable:
            return self.add_weight(shape, start, dtype, trainable=False, autocast=False, name=name)

        # float32 would lose small increments; graphs read only the rounded shift and gain.
        self.count = statistic("count", "zeros", "float64", ())
        self.mean = statistic("mean", "zeros", "float64")
        self.variance = statistic("variance", "ones", "float64")
        self.shift = statistic("shift", "zeros", "float32")
        self.gain = statistic("gain", "ones", "float32")
        if not magnify_sparse:
            self.sparsity = statistic("sparsity", "zeros", "float64")
        self.built = True

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return standardize(rows, self.shift, self.gain, self.clip)

    def update(self, rows: Array) -> tuple[Array, Array]:
        """Merges in the rows' moments (Chan et al.), which keeps the variance non-negative.

        Returns:
            The mean and the variance of all rows so far.
        """
        count, mean, variance = self.count.numpy(), self.mean.numpy(), self.variance.numpy()
        if not len(rows):
            return mean, variance
        rows = np.clip(rows.astype(np.float64), -_LARGEST, _LARGEST)
        count = count + len(rows)
        share = len(rows) / count
        gap = rows.mean(axis=0) - mean
        mean = mean + share * gap
        variance = (1 - share) * (variance + share * gap**2) + share * rows.var(axis=0)
        sparsity = 0.0
        if not self.magnify_sparse:
            sparsity = (1 - share) * self.sparsity.numpy() + share * (rows == 0).mean(axis=0)
            self.sparsity.assign(sparsity)
        self._assign(count, mean, variance, sparsity + _MIN_VARIANCE)
        return mean, variance

    def adopt(self, count: float, mean: Array, variance: Array, epsilon: float) -> None:
        """Goes on from the statistics of one that divides by `sqrt(variance + epsilon)`."""
        # The part of `epsilon` beyond our own is kept as variance, so that `update` makes no jump.
        extra = max(epsilon - _MIN_VARIANCE, 0.0)
        self._assign(count, mean, variance + extra, epsilon - extra)

    def _assign(self, count: float, mean: Array, variance: Array, epsilon: Array | float) -> None:
        self.count.assign(np.float64(count))
        self.mean.assign(mean)
        self.variance.assign(variance)
        self.shift.assign(mean.astype(np.float32))
        self.gain.assign(((variance + epsilon) ** -0.5).astype(np.float32))
