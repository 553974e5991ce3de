"""The point mass."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    as_parameters,
    declare,
    flatten_event,
    needs_broadcast,
    require_same_spec,
    tolerance,
    unflatten_event,
)
from tfpolicies.specs import Spec, TensorLike


class Deterministic(Distribution):
    """All mass on `loc`, through which gradients flow.

    The log-prob is 0 there, up to rounding, and `-inf` elsewhere. The entropy is 0.

    Args:
        loc: The value, flat: `[..., spec.size]`.
        spec: Gives values their shape and dtype. Default: an unbounded float vector.
        name: The distribution's name.
    """

    _parameter_properties = declare(loc=1)

    def __init__(
        self, loc: TensorLike, *, spec: Spec | None = None, name: str | None = None
    ) -> None:
        continuous = spec is None or spec.is_continuous
        self.loc = as_parameters(loc)[0] if continuous else tf.convert_to_tensor(loc)
        spec = spec or Spec(tuple(self.loc.shape[-1:]), self.loc.dtype.as_numpy_dtype)
        if tuple(self.loc.shape[-1:]) != (spec.size,):
            raise ValueError(f"loc: expected shape (..., {spec.size}), got {self.loc.shape}.")
        super().__init__(spec, {"loc": self.loc, "spec": spec, "name": name}, continuous)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        value = tf.convert_to_tensor(self.loc)
        if noise is not None and needs_broadcast(value.shape[:-1], noise.shape[:-1]):
            batch = tf.broadcast_dynamic_shape(tf.shape(value)[:-1], tf.shape(noise)[:-1])
            value = tf.broadcast_to(value, tf.concat([batch, [self.spec.size]], 0))
        return Draw(unflatten_event(value, self.spec), self._zeros(value))

    def score(self, value: tf.Tensor) -> tf.Tensor:
        return self._score_flat(flatten_event(value, self.spec))

    def _score_flat(self, value: tf.Tensor) -> tf.Tensor:
        value = tf.cast(value, self.loc.dtype)
        if self.spec.is_continuous:
            same = tf.abs(value - self.loc) <= tolerance(self.spec, value)
        else:
            same = tf.equal(value, self.loc)
        return tf.where(tf.reduce_all(same, axis=-1), self._zeros(self.loc), -np.inf)

    def _zeros(self, like: tf.Tensor) -> tf.Tensor:
        dtype = self.loc.dtype if self.spec.is_continuous else tf.float32
        return tf.zeros(tf.shape(like)[:-1], dtype)

    def _entropy(self) -> tf.Tensor:
        return self._zeros(self.loc)

    def _mean(self) -> tf.Tensor:
        return self._mode()

    def _variance(self) -> tf.Tensor:
        return tf.zeros_like(as_parameters(self._mode())[0])


@tfp.distributions.RegisterKL(Deterministic, Deterministic)
def _kl(p: Deterministic, q: Deterministic, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    return tf.abs(q._score_flat(p.loc))
