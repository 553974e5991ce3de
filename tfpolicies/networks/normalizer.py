"""Running normalisation of one observation leaf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._system import migrations
from tfpolicies.specs import Array

# A value is wild beyond this many deviations of the rest, if it would also make the variance
# ten times as large.
_WILD = 100.0
# Fewer rows than these, like equal ones, say little of the spread, so far more is believed.
_FEW_ROWS, _WILD_WITHOUT_SPREAD = 4, 1e4
# More large values than these in one batch are a signal.
_MOST_WILD = 3
# A deviation below this, or below two steps of float32, is rounding.
_LEAST_DEVIATION = 1e-12
_ROUNDING = 2 * float(np.finfo(np.float32).eps)
Normalize: TypeAlias = 'bool | Literal["auto"]'
DEFAULT_CLIP = 10.0
_EPSILON = 1e-8
# Beyond this, the shift or the gain would not be an ordinary float32.
_LARGEST = 1e30
# The count of a normaliser that takes no rows.
_HELD = -1.0
# A graph knows an unfed column by a shift of 0 and a gain below this. Its gain is 1, but the
# running average of a target network may round that.
_UNFED_GAIN = 1.001


class NormalizerOptions(NamedTuple):
    """The arguments of `ActorPolicy` that say how it normalises."""

    magnify_sparse: bool = True
    clip_normalized: float = DEFAULT_CLIP
    is_automatic: bool = False


def read_options(
    normalize: Normalize, magnify_sparse: bool = True, clip_normalized: float = DEFAULT_CLIP
) -> NormalizerOptions | None:
    """The options that these arguments give, or `None` for no normalisation."""
    if normalize not in (True, False, "auto", None):
        raise ValueError(f"normalize: expected True, False or 'auto', got {normalize!r}.")
    options = NormalizerOptions(magnify_sparse, clip_normalized, normalize == "auto")
    return options if normalize else None


class Moments(NamedTuple):
    """The mean and the variance of each column of `count` rows, in float64."""

    count: float  # type: ignore[assignment]  # It hides `tuple.count`.
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, size: int) -> Moments:
        """Those of no rows."""
        return cls(0.0, np.zeros(size), np.zeros(size))

    @property
    def is_constant(self) -> Array:
        """For each column, whether float32 would show no more than rounding in it."""
        return np.sqrt(self.variance) <= _LEAST_DEVIATION + _ROUNDING * np.abs(self.mean)

    def merged(self, rows: Array) -> Moments:
        """With the `tamed` rows `[N, size]` added (Chan et al.), which keeps variances positive."""
        if not len(rows):
            return self
        if self.count == 1:  # Only now can it show that the first row was the wild one.
            return Moments.empty(len(self.mean)).merged(np.vstack([self.mean, rows]))
        rows, count = self.tamed(rows), self.count + len(rows)
        share, gap = len(rows) / count, rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * rows.var(axis=0)
        return Moments(count, self.mean + share * gap, variance)

    def tamed(self, rows: Array) -> Array:
        """The rows `[N, size]`, with the few values that lie far from all others pulled in.

        Such a value still adds half to the variance. So one does no harm, while large values
        that keep coming are soon believed.
        """
        rows = np.asarray(rows, np.float64)
        trusted = len(rows) - min(max(len(rows) // 8, 1), _MOST_WILD)
        count = self.count + trusted
        if count < 1 or not len(rows):
            return rows
        centre = self.mean if self.count else _median_by_size(rows)
        squares = np.square(rows - centre)
        if self.count and np.all(squares <= _WILD**2 * self.variance):  # The usual case, quickly.
            return rows
        ordinary = np.partition(squares, trusted, axis=0)[:trusted].sum(axis=0)
        rest = Moments(count, centre, (self.count * self.variance + ordinary) / count)
        deviation, size = np.sqrt(rest.variance), np.abs(centre)
        factor = _WILD_WITHOUT_SPREAD if count < _FEW_ROWS else max(_WILD, 3 * count**0.5)
        reach = np.where(
            rest.is_constant, _WILD_WITHOUT_SPREAD * np.maximum(size, 1), factor * deviation
        )
        step = np.where(rest.is_constant, np.where(size, size, 1), (count / 2) ** 0.5 * deviation)
        return np.where(squares > reach**2, centre + np.sign(rows - centre) * step, rows)


class Normalizer(keras.Layer):
    """The running statistics by which `standardize` scales rows `[..., size]`.

    Without `magnify_sparse` it divides by `sqrt(variance + sparsity)`, where the sparsity is the
    share of the rows in which that number was exactly zero. A constant column is divided by its
    own size, if that is above 1, so that a small change in it stays small.
    """

    def __init__(self, size: int, options: NormalizerOptions) -> None:
        name = migrations.AUTOMATIC_NORMALIZER if options.is_automatic else None
        super().__init__(dtype="float32", name=name)
        self.magnify_sparse, clip, self.is_automatic = options
        if not 0 < clip <= _LARGEST:
            raise ValueError(f"clip_normalized: expected a positive finite number, got {clip}.")
        self.size, self.clip = size, float(clip)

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
        if not self.magnify_sparse:
            self.sparsity = statistic("sparsity", "zeros", "float64")
        self.built = True

    @property
    def is_fed(self) -> bool:
        """Whether it has taken any rows."""
        return bool(self.count.numpy() > 0)

    @property
    def is_held(self) -> bool:
        """Whether `hold` has turned it off."""
        return bool(self.count.numpy() < 0)

    def hold(self) -> None:
        """Makes it the identity for good."""
        self.count.assign(np.float64(_HELD))
        self.shift.assign(np.zeros(self.size, np.float32))
        self.gain.assign(np.ones(self.size, np.float32))

    def moments(self) -> Moments:
        """Those of the rows so far; the count is negative if it is held."""
        return Moments(float(self.count.numpy()), self.mean.numpy(), self.variance.numpy())

    def update(self, rows: Array, before: Moments, after: Moments) -> None:
        """Takes the moments `after`, which are its `moments()`, `before`, with the rows merged."""
        sparsity = earlier_sparsity = 0.0
        if not self.magnify_sparse:
            share, earlier_sparsity = len(rows) / after.count, self.sparsity.numpy()
            sparsity = (1 - share) * earlier_sparsity + share * (rows == 0).mean(axis=0)
            self.sparsity.assign(sparsity)
        gain, earlier = _gain(after, sparsity), migrations.earlier_gain(after.variance + sparsity)
        if before.count and not np.array_equal(gain, earlier):
            now = self.gain.numpy()
            is_earlier = now == migrations.earlier_gain(before.variance + earlier_sparsity)
            gain = np.where(is_earlier & (now != _gain(before, earlier_sparsity)), earlier, gain)
        self._assign(after, gain)

    def adopt(self, count: float, mean: Array, variance: Array, epsilon: float) -> None:
        """Goes on from the statistics of one that divides by `sqrt(variance + epsilon)`."""
        # The part of `epsilon` beyond our own is kept as variance, so that `update` makes no jump.
        moments = Moments(count, mean, variance + max(epsilon - _EPSILON, 0.0))
        self._assign(moments, ((variance + epsilon) ** -0.5).astype(np.float32))

    def copy(self, other: Normalizer) -> None:
        """Goes on from the statistics of another of its size."""
        for own, given in zip(self.weights, other.weights, strict=False):
            own.assign(given)

    def load_own_variables(self, store: dict[str, Array]) -> None:
        # A file of 0.2 has none, if a user's own constructor made this network with the defaults.
        if len(store.keys()) or not self.is_automatic:
            super().load_own_variables(store)

    def _assign(self, moments: Moments, gain: Array) -> None:
        shift = moments.mean.astype(np.float32)
        shift[(np.abs(shift) < 1 / _LARGEST) & (gain < _UNFED_GAIN)] = 1 / _LARGEST  # It is fed.
        weights = self.count, self.mean, self.variance, self.shift, self.gain
        exact = [np.asarray(each, np.float64) for each in moments]
        for weight, value in zip(weights, (*exact, shift, gain), strict=True):
            weight.value.assign(value, read_value=False)  # Keras's own takes over twice as long.


def standardize(
    rows: tf.Tensor, normalizers: Sequence[Normalizer], largest: float, clips_unfed: bool
) -> tf.Tensor:
    """Standardises and clips rows whose last axis holds the normalisers' columns, side by side.

    No result is beyond `largest`. Within that, columns that nobody has fed stay as they are, unless
    `clips_unfed` is set.
    """
    shift = tf.concat([tf.convert_to_tensor(each.shift) for each in normalizers], 0)
    gain = tf.concat([tf.convert_to_tensor(each.gain) for each in normalizers], 0)
    clip = min(normalizers[0].clip, largest)
    if not clips_unfed:
        clip = tf.where(tf.equal(shift, 0.0) & (gain < _UNFED_GAIN), largest, clip)
    return tf.maximum(tf.minimum((rows - shift) * gain, clip), -clip)


def as_rows(values: Array, size: int) -> Array:
    """Values as float64 `[N, size]`, small enough for a shift and a gain in float32."""
    return np.clip(values.reshape(-1, size).astype(np.float64), -_LARGEST, _LARGEST)


def is_bookkeeping(weight: keras.Variable) -> bool:
    """Whether it is one of a normaliser's exact statistics, which no step reads."""
    return weight.dtype == "float64" and weight.name in ("count", "mean", "variance", "sparsity")


def _gain(moments: Moments, sparsity: Array | float) -> Array:
    variance = moments.variance + sparsity
    variance = variance + np.minimum(_EPSILON, variance / 100)  # It must not drown tiny units.
    variance = np.where(moments.is_constant, np.maximum(moments.mean**2, 1.0), variance)
    return (variance**-0.5).astype(np.float32)


def _median_by_size(rows: Array) -> Array:
    """Each column's value of the median magnitude; of two values, the smaller."""
    middle = (len(rows) - 1) // 2
    return np.take_along_axis(rows, np.argpartition(np.abs(rows), middle, axis=0), 0)[middle]
