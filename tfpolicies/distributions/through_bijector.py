"""Draws and scores through a user's bijector, exactly at any scale and saturation."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.bounded import Bounded, tolerance
from tfpolicies.distributions.distribution import Draw
from tfpolicies.specs import Spec

# How far a bijector and its inverse may move a point, in units of the last place.
_ROUND_TRIP = 32


class ThroughBijector(Bounded):
    """`bounds(bijector(source))`, for a subclass's source. The bijector is optional."""

    _snapshot: Snapshot | None = None

    def _use(self, snapshot: Snapshot | None) -> None:
        """Sets the bijector. A constructor calls this after `Bounded`'s."""
        if snapshot is not None:
            self._snapshot = snapshot
            # The point before the bounds, and the anchor and the offset that it came from.
            self.record_spec = Spec((3, self.spec.size), self.record_spec.dtype)

    def _draw_source(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The source as an anchor and an offset, not yet added, and its log-density."""
        raise NotImplementedError

    def _score_source(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """The source's log-density at `anchor + offset`."""
        raise NotImplementedError

    def draw(self, noise: tf.Tensor | None) -> Draw:
        if self._snapshot is None:
            return super().draw(noise)
        noise = None if noise is None else tf.cast(noise, self.bounds.dtype)
        anchor, offset, log_density = self._draw_source(noise)
        point, log_det = self._snapshot.run(anchor + offset)
        return Draw(
            self._unflatten_event(self._to_bounds(point)),
            log_density - log_det - self._log_det(point),
            tf.stop_gradient(tf.stack([point, anchor + tf.zeros_like(offset), offset], axis=-2)),
        )

    def score(self, value: tf.Tensor) -> tf.Tensor:
        if self._snapshot is None or self.record is None:
            return super().score(value)
        value = self._flatten_event(value)
        point, anchor, offset = tf.unstack(self.record, num=3, axis=-2)
        recorded = tf.abs(self._to_bounds(point) - value) <= tolerance(self.spec, value)
        point = tf.where(recorded, point, self.bounds.inverse(tf.identity(value)))
        source, log_det = self._snapshot.run(point, inverse=True)
        # While the bijector is the one that drew it, the pair is the source without rounding.
        slack = _ROUND_TRIP * np.finfo(self.bounds.low.dtype).eps * (1.0 + tf.abs(source))
        exact = tf.abs(source - (anchor + offset)) <= slack
        held = tf.stop_gradient(source)
        anchor, offset = tf.where(exact, anchor, held), offset * tf.cast(exact, held.dtype)
        log_density = self._score_source(anchor, offset + (source - held))
        return self._within_support(value, log_density + log_det - self._log_det(point))

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return self._through(*self._draw_source(noise))

    def _through(
        self, anchor: tf.Tensor, offset: tf.Tensor, log_density: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Points of the source and their log-density, after the bijector."""
        if self._snapshot is None:
            return anchor, offset, log_density
        point, log_det = self._snapshot.run(anchor + offset)
        return point, tf.zeros_like(point), log_density - log_det

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        if self._snapshot is None:
            return self._score_source(anchor, offset)
        source, log_det = self._snapshot.run(anchor + offset, inverse=True)
        return self._score_source(source, tf.zeros_like(source)) + log_det
