"""The Gaussian that is clipped to its bounds, not squashed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.distributions.bounded import BoundedNormal
from tfpolicies.distributions.distribution import (
    Draw,
    flatten_event,
    require_same_spec,
    unflatten_event,
)

# Stands in for an infinite bound, in standard deviations.
_FAR = 40.0


class _Pieces(NamedTuple):
    """The log-masses on the two bounds, and the noise's moments 0 to 2 between them."""

    log_masses: tuple[tf.Tensor, tf.Tensor]
    moments: tuple[tf.Tensor, tf.Tensor, tf.Tensor]


class ClippedNormal(BoundedNormal):
    """`clip(loc + scale * noise, low, high)`. Takes the arguments of `SquashedNormal`.

    A value on a bound scores the whole mass of the tail beyond it, so log-probs, entropy,
    KL, mean and variance are those of the action that the environment receives, in closed form.
    The log-prob jumps at a bound, so gradients through samples are biased: train it with
    likelihood ratios.
    """

    _has_mass_on_bounds = True

    def draw(self, noise: tf.Tensor | None) -> Draw:
        noise = tf.zeros_like(self.loc) if noise is None else tf.cast(noise, self.bounds.dtype)
        anchor, offset, _ = self.source.draw(noise)
        value = self._to_bounds(anchor + offset)
        record = tf.stop_gradient(tf.stack([anchor + tf.zeros_like(offset), offset], axis=-2))
        return Draw(unflatten_event(value, self.spec), self._score_flat(value, noise), record)

    def score(self, value: tf.Tensor) -> tf.Tensor:
        value = flatten_event(tf.cast(value, self.bounds.dtype), self.spec)
        anchor, offset = self._recall(value, value)
        # A point beyond a bound is no record of a value that is a rounding step inside it.
        is_beyond = tf.not_equal(self._to_bounds(anchor + offset), anchor + offset)
        anchor, offset = (
            tf.where(is_beyond, value, anchor),
            tf.where(is_beyond, tf.zeros_like(offset), offset),
        )
        noise = self.source.standardize(anchor, offset)
        return self._within_support(value, self._score_flat(value, noise))

    def _to_bounds(self, point: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(point, self.bounds.low), self.bounds.high)

    def _score_flat(self, value: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        on_low, on_high = self._pieces().log_masses
        inside = special.normal_log_density(noise) - tf.math.log(self.scale)
        inside = tf.where(value >= self.bounds.high, on_high, inside)
        return self.source.sum(tf.where(value <= self.bounds.low, on_low, inside))

    def _pieces(self) -> _Pieces:
        def standardize(bound: np.ndarray, infinite: float) -> tf.Tensor:
            finite = np.isfinite(bound)
            z = (-self.loc + np.where(finite, bound, 0)) / self.scale
            return tf.where(finite, z, tf.constant(infinite, z.dtype))

        low, high = standardize(self.bounds.low, -_FAR), standardize(self.bounds.high, _FAR)
        log_masses = special.normal_log_cdf(low), special.normal_log_cdf(-high)
        at_low, at_high = (tf.exp(special.normal_log_density(z)) for z in (low, high))
        mass = 1.0 - tf.exp(log_masses[0]) - tf.exp(log_masses[1])
        return _Pieces(log_masses, (mass, at_low - at_high, mass + low * at_low - high * at_high))

    def _entropy(self) -> tf.Tensor:
        log_masses, (mass, _, second) = self._pieces()
        inside = mass * (tf.math.log(self.scale) + special.HALF_LOG_2PI) + 0.5 * second
        return self.source.sum(inside - sum(tf.exp(each) * each for each in log_masses))

    def _mean(self) -> tf.Tensor:
        return self._as_statistic(self._to_bounds(self._to_bounds(self.loc) + self._moments()[0]))

    def _variance(self) -> tf.Tensor:
        first, second = self._moments()
        return self._as_statistic(tf.nn.relu(second - tf.square(first)))

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The first two moments about the greedy action, which keeps their terms small."""
        log_masses, (mass, first, second) = self._pieces()
        centre = self._to_bounds(self.loc)
        gap, scale = self.loc - centre, self.scale
        tails = [tf.exp(each) for each in log_masses]
        mean = gap * mass + scale * first
        square = gap * (gap * mass + 2.0 * scale * first) + tf.square(scale) * second
        for bound, tail in zip((self.bounds.low, self.bounds.high), tails, strict=True):
            distance = -centre + np.where(np.isfinite(bound), bound, 0)
            mean, square = mean + tail * distance, square + tail * distance * distance
        return mean, square


@tfp.distributions.RegisterKL(ClippedNormal, ClippedNormal)
def _kl(p: ClippedNormal, q: ClippedNormal, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    log_masses, (mass, first, second) = p._pieces()
    tails = zip(log_masses, q._pieces().log_masses, strict=True)
    shift, ratio = (p.loc - q.loc) / q.scale, p.scale / q.scale
    inside = (
        mass * (0.5 * tf.square(shift) - tf.math.log(ratio))
        + first * shift * ratio
        + second * 0.5 * (tf.square(ratio) - 1.0)
    )
    return p.source.sum(inside + sum(tf.exp(ours) * (ours - theirs) for ours, theirs in tails))
