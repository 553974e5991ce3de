"""Estimates from weighted points, whose gradients are right for a mixture's weights too."""

from __future__ import annotations

import tensorflow as tf

from tfpolicies.distributions.bounded import Bounded
from tfpolicies.distributions.distribution import Distribution
from tfpolicies.distributions.squashed_normal import SquashedNormal


class Weighted(Bounded):
    """A distribution with `_points` of its own, over which its entropy and moments are summed."""

    def standard(self) -> Distribution:
        loc = tf.zeros([*self._batch_sizes(), self.spec.size], self.bounds.dtype)
        return SquashedNormal(loc, 1.0, spec=self.spec)

    def _entropy(self) -> tf.Tensor:
        own = self._points(self.batch_shape.rank, 1.0)
        return own.mean(self._log_det(own.anchor + own.offset) - own.log_density)

    def _mean(self) -> tf.Tensor:
        return self._as_statistic(self._moments()[0])

    def _variance(self) -> tf.Tensor:
        return self._as_statistic(self._moments()[1])

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        own = self._points(self.batch_shape.rank, 1.0)
        values, weights = self._to_bounds(own.anchor + own.offset), own.weights[..., None]
        mean = tf.reduce_sum(weights * values, axis=0)
        return mean, tf.reduce_sum(weights * tf.square(values - mean), axis=0)
