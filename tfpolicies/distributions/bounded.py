"""Continuous distributions: a density on the real line, mapped into the bounds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import tensors
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.bijectors.bounds import Bounds, constant_bound
from tfpolicies.distributions.distribution import Distribution, Draw, require_same_spec
from tfpolicies.specs import Spec

_ESTIMATE_SAMPLES = 128
# A value this near to a bound, as a share of the range, counts as saturated.
_SATURATED = 0.005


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


class Bounded(Distribution):
    """The base of the continuous distributions: a point in free space, mapped into the bounds.

    Parameters are flat, `[..., spec.size]`. A point before the bounds is held as the sum
    `anchor + offset`, never rounded to one float, so that a tiny offset from a large
    anchor survives. The record of a draw is that pair, `[..., 2, size]`.
    """

    _has_mass_on_bounds = False
    _counted: tf.Tensor | None = None

    def __init__(self, like: tf.Tensor, parameters: dict[str, Any], reparameterized: bool = True):
        spec, self.bounds = make_bounds(like, parameters)
        self.record = parameters["record"]
        self.record_spec = Spec((2, spec.size), like.dtype.as_numpy_dtype)
        super().__init__(spec, parameters, reparameterized)

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The anchor, the offset, and the log-density of their sum."""
        raise NotImplementedError

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """The log-density of `anchor + offset`."""
        raise NotImplementedError

    def _to_bounds(self, point: tf.Tensor) -> tf.Tensor:
        return self.bounds.forward(point)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        noise = None if noise is None else tf.cast(noise, self.bounds.dtype)
        anchor, offset, log_density = self._draw_unbounded(noise)
        point = anchor + offset
        if anchor.shape != offset.shape:
            anchor = tf.broadcast_to(anchor, tf.shape(offset))
        value = self._to_bounds(point)
        return Draw(
            self._unflatten_event(value),
            log_density - self._log_det(point),
            tf.stop_gradient(tf.stack([anchor, offset], axis=-2)),
        )

    def score(self, value: tf.Tensor) -> tf.Tensor:
        value = self._flatten_event(value)
        # The identity keeps TFP's cache from answering in place of the inverse.
        anchor, offset = self._recall(value, self.bounds.inverse(tf.identity(value)))
        log_prob = self._score_unbounded(anchor, offset) - self._log_det(anchor + offset)
        return self._within_support(value, log_prob)

    def with_record(self, record: tf.Tensor) -> Distribution:
        record = tf.cast(record, self.bounds.dtype)
        if not record.shape[-2:].is_compatible_with(self.record_spec.shape):
            rows, size = self.record_spec.shape
            raise ValueError(f"record: expected shape (..., {rows}, {size}), got {record.shape}.")
        return self.copy(record=tf.stop_gradient(record))

    def _counting(self, elements: tf.Tensor) -> Distribution:
        if not self._has_independent_elements:
            return self
        copy = self.copy()
        copy._counted = elements
        return copy

    def diagnostics(self) -> dict[str, tf.Tensor]:
        anchor, offset, _ = self._draw_unbounded(self._fixed_noise())
        anchor += tf.zeros_like(offset)  # Gives it the samples' axis.
        value = self._to_bounds(anchor + offset)
        width = _SATURATED * self.bounds.high - _SATURATED * self.bounds.low
        margin = np.where(np.isfinite(width), width, _SATURATED).astype(width.dtype)
        near = (value < self.bounds.low + margin) | (value > self.bounds.high - margin)
        free = max(int(self.bounds.free.sum()), 1)
        return {
            "entropy": self.entropy(),
            "scale": self._sum(tf.math.reduce_std((anchor - anchor[0]) + offset, axis=0)) / free,
            "saturation": self._sum(tf.reduce_mean(tf.cast(near, value.dtype), axis=0)) / free,
        }

    def _as_statistic(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._unflatten_event(flat), self.dtype)

    @property
    def _has_independent_elements(self) -> bool:
        return False

    def _recall(self, value: tf.Tensor, inverted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The recorded point in the dimensions where it led to `value`, else `inverted`."""
        zero = tf.zeros_like(inverted)
        if self.record is None:
            return inverted, zero
        anchor, offset = tf.unstack(self.record, num=2, axis=-2)
        error = tf.abs(self._to_bounds(anchor + offset) - value)
        recorded = error <= tolerance(self.spec, value)
        return tf.where(recorded, anchor, inverted), tf.where(recorded, offset, zero)

    def _within_support(self, value: tf.Tensor, log_prob: tf.Tensor) -> tf.Tensor:
        slack = tolerance(self.spec, value)
        outside = (value + slack < self.bounds.low) | (value - slack > self.bounds.high)
        impossible = tf.constant(-np.inf, log_prob.dtype)
        return tf.where(tf.reduce_any(outside, axis=-1), impossible, log_prob)

    def _log_det(self, point: tf.Tensor) -> tf.Tensor:
        return self._sum(self.bounds.forward_log_det_jacobian(point))

    def _sum(self, per_dimension: tf.Tensor) -> tf.Tensor:
        """The sum over the dimensions that have any width."""
        if not self.bounds.free.all():
            per_dimension = tf.where(self.bounds.free, per_dimension, tf.zeros_like(per_dimension))
        if self._counted is not None:
            per_dimension = tf.where(self._counted, per_dimension, 0.0)
        return tf.reduce_sum(per_dimension, axis=-1)

    def _flatten_event(self, value: tf.Tensor) -> tf.Tensor:
        value = tf.cast(value, self.bounds.dtype)
        return flatten_event(value, self.spec)

    def _unflatten_event(self, value: tf.Tensor) -> tf.Tensor:
        return unflatten_event(value, self.spec)

    def _fixed_noise(self, batch_rank: int | None = None) -> tf.Tensor:
        """Noise `[samples, 1, ..., noise_size]` for estimates: the same for every row."""
        rank = self.batch_shape.rank if batch_rank is None else batch_rank
        noise = stratified_noise(_ESTIMATE_SAMPLES, self.noise_size, rank)
        return tf.constant(noise, self.bounds.dtype)

    def _points(self, batch_rank: int, sign: float) -> Points:
        """Points with `batch_rank` batch axes. A `sign` of -1 mirrors the noise they come from."""
        noise = sign * self._fixed_noise(batch_rank)
        return Points(*self._draw_unbounded(noise), tf.ones_like(noise[..., 0]) / noise.shape[0])


@tfp.distributions.RegisterKL(Bounded, Bounded)
def estimated_kl(p: Bounded, q: Bounded, name: str | None = None) -> tf.Tensor:
    """The KL from fixed samples of both distributions."""
    require_same_spec(p, q)
    if p._has_mass_on_bounds != q._has_mass_on_bounds:
        raise TypeError(f"{p.name} and {q.name} differ in having mass on the bounds: no KL.")
    rank = max(p.batch_shape.rank, q.batch_shape.rank)
    of_p, of_q = p._points(rank, 1.0), q._points(rank, -1.0)

    # With r = q / p, KL is the mean of (r - 1 - log r) / (1 + r) under p plus that under q.
    # No term is negative or grows with r, and at p = q the Hessian is the Fisher matrix.
    def term(log_r: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(log_r) - tf.sigmoid(-log_r) * (1.0 + log_r)

    total = of_p.mean(term(q._score_unbounded(of_p.anchor, of_p.offset) - of_p.log_density))
    total += of_q.mean(term(of_q.log_density - p._score_unbounded(of_q.anchor, of_q.offset)))
    # Rounding can leave it just below zero, where a plain clip would lose the Hessian.
    return total + tf.stop_gradient(tf.nn.relu(-total))


def tolerance(spec: Spec, flat_value: tf.Tensor) -> tf.Tensor:
    """How far rounding, in any runtime or dtype, may have moved each dimension."""
    single = np.finfo(np.float32)
    ends = np.stack([spec.low, spec.high]).reshape(2, spec.size).astype(np.float64)
    finite = np.abs(ends) < single.max
    ends = np.where(finite, ends, 1.0)
    size = np.abs(ends).max(axis=0)
    # An interval that is narrow beside its distance from zero must not vanish in the slack.
    share = np.where(finite.all(axis=0), (ends[1] - ends[0]) / np.maximum(size, single.tiny), 1.0)
    rounding = max(4 * float(single.eps), 2 * float(np.finfo(spec.dtype).eps))
    relative = np.maximum(1e-5 * np.minimum(share, 1.0), rounding)
    return tf.maximum(tf.minimum(tf.abs(flat_value), 1e30), size) * relative


def flatten_event(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`[..., *spec.shape]` as `[..., spec.size]`."""
    if len(spec.shape) == 1:
        return value
    batch = tensors.shape(value)[: value.shape.rank - len(spec.shape)]
    return tf.reshape(value, [*batch, spec.size])


def unflatten_event(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`[..., spec.size]` as `[..., *spec.shape]`."""
    if len(spec.shape) == 1:
        return value
    return tf.reshape(value, tf.cast([*tensors.shape(value)[:-1], *spec.shape], tf.int32))


def broadcast_like(first: tf.Tensor, second: tf.Tensor) -> tf.TensorSpec:
    """The shape and dtype that two parameters broadcast to."""
    return tf.TensorSpec(tf.broadcast_static_shape(first.shape, second.shape), first.dtype)


def require_positive(value: tf.Tensor, name: str) -> None:
    """Refuses a parameter that is already known not to be positive."""
    if tf.executing_eagerly() and tf.reduce_any(value <= 0):
        raise ValueError(f"{name}: expected positive numbers, got {np.min(value)}.")


def make_bounds(like: tf.Tensor, parameters: dict[str, Any]) -> tuple[Spec, Bounds]:
    """A value's spec and the map into it, from the arguments `low`, `high` and `spec`."""
    spec = _event_spec(like, parameters)
    return spec, Bounds(spec.low.reshape(-1), spec.high.reshape(-1), like.dtype)


def _event_spec(like: tf.Tensor, parameters: dict[str, Any]) -> Spec:
    if not like.shape.rank or like.shape[-1] is None:
        raise ValueError(f"Expected parameters with a last axis of known size, got {like.shape}.")
    size, spec = like.shape[-1], parameters["spec"]
    if spec is None:
        low, high = (constant_bound(parameters[name], name) for name in ("low", "high"))
        if not {low.shape, high.shape} <= {(), (1,), (size,)}:
            raise ValueError(
                f"Expected bounds of shape () or ({size},), got {low.shape} and {high.shape}."
            )
        with np.errstate(over="ignore"):
            return Spec((size,), like.dtype.as_numpy_dtype, low, high)
    if not spec.is_continuous or spec.size != size:
        raise ValueError(f"Expected a floating-point spec of {size} numbers, got {spec}.")
    return spec
