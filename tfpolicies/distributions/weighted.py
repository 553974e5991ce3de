"""Estimates from weighted points, whose gradients are right for a mixture's weights too."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.distributions.bounded import Bounded
from tfpolicies.distributions.clipped_normal import ClippedNormal
from tfpolicies.distributions.distribution import Distribution, require_same_spec
from tfpolicies.distributions.squashed_normal import SquashedNormal


class Points(NamedTuple):
    """Fixed points before the bounds, `anchor + offset`, that stand for a distribution.

    Attributes:
        anchor: Broadcast with `offset`.
        offset: `[S, *batch_shape, D]`.
        log_density: `[S, *batch_shape]`.
        weights: Broadcast with `log_density`; they sum to 1 over the first axis.
    """

    anchor: tf.Tensor
    offset: tf.Tensor
    log_density: tf.Tensor
    weights: tf.Tensor

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The weighted mean of values `[S, *batch_shape]`."""
        return tf.reduce_sum(self.weights * values, axis=0)


class Weighted(Bounded):
    """A distribution whose entropy, KL, mean and variance are sums over `_points`."""

    def _points(self, batch_rank: int, sign: float) -> Points:
        raise NotImplementedError

    def standard(self) -> Distribution:
        loc = tf.zeros([*self._batch_sizes(), self.spec.size], self.bounds.dtype)
        return SquashedNormal(loc, 1.0, spec=self.spec)

    def _entropy(self) -> tf.Tensor:
        own = self._points(self.batch_shape.rank, 1.0)
        return own.mean(self._log_det(own.anchor + own.offset) - own.log_density)

    def _mean(self) -> tf.Tensor:
        return tf.cast(self._unflatten_event(self._moments()[0]), self.dtype)

    def _variance(self) -> tf.Tensor:
        return tf.cast(self._unflatten_event(self._moments()[1]), self.dtype)

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        own = self._points(self.batch_shape.rank, 1.0)
        values, weights = self._to_bounds(own.anchor + own.offset), own.weights[..., None]
        mean = tf.reduce_sum(weights * values, axis=0)
        return mean, tf.reduce_sum(weights * tf.square(values - mean), axis=0)


def points(distribution: Bounded, batch_rank: int, sign: float = 1.0) -> Points:
    """Points with `batch_rank` batch axes. A `sign` of -1 mirrors the noise that they come from."""
    if isinstance(distribution, Weighted):
        return distribution._points(batch_rank, sign)
    noise = sign * distribution._fixed_noise(batch_rank)
    weights = tf.ones_like(noise[..., 0]) / noise.shape[0]
    return Points(*distribution._draw_unbounded(noise), weights)


@tfp.distributions.RegisterKL(Weighted, Bounded)
@tfp.distributions.RegisterKL(Bounded, Weighted)
def _kl(p: Bounded, q: Bounded, name: str | None = None) -> tf.Tensor:
    """The estimate of `bounded.py`, with weighted means."""
    require_same_spec(p, q)
    if isinstance(p, ClippedNormal) or isinstance(q, ClippedNormal):
        raise TypeError(f"{p.name} and {q.name} differ in having mass on the bounds: no KL.")
    rank = max(p.batch_shape.rank, q.batch_shape.rank)
    of_p, of_q = points(p, rank), points(q, rank, -1.0)

    def term(log_r: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(log_r) - tf.sigmoid(-log_r) * (1.0 + log_r)

    total = of_p.mean(term(q._score_unbounded(of_p.anchor, of_p.offset) - of_p.log_density))
    total += of_q.mean(term(of_q.log_density - p._score_unbounded(of_q.anchor, of_q.offset)))
    return total + tf.stop_gradient(tf.nn.relu(-total))
