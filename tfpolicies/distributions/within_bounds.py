"""A distribution whose bounds differ from row to row."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import errors
from tfpolicies.distributions.bounded import flatten_event, unflatten_event
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    require_same_kind,
    require_same_spec,
    set_untracked,
)
from tfpolicies.specs import Nest, Spec

_FLOAT32 = np.finfo(np.float32)


def unit_spec(spec: Spec) -> Spec:
    """The spec of the distribution that `WithinBounds` stretches to `spec`."""
    return Spec(spec.shape, np.float32, -1.0, 1.0)


class WithinBounds(Distribution):
    """`middle + half_width * unit` for `unit ~ base` on [-1, 1], with each row's own bounds.

    An element whose bounds are equal has that value, and adds nothing to the log-prob, the
    entropy or the KL, if the elements of `base` are independent. The record holds `unit` beside
    the base's own, since a narrow interval far from zero rounds it away.

    Args:
        base: A distribution over `unit_spec(spec)`.
        low: Lower bounds, `[..., spec.size]`. A row with `low > high` draws and scores NaN.
        high: Upper bounds, likewise.
        spec: The spec of the values.
        unit: The recorded draw of `base`, `[..., spec.size]`.
    """

    def __init__(
        self,
        base: Distribution,
        low: tf.Tensor,
        high: tf.Tensor,
        spec: Spec,
        unit: tf.Tensor | None = None,
    ) -> None:
        self.base, self.low, self.high, self.unit = base, low, high, unit
        self.noise_size = base.noise_size
        set_untracked(self, record_spec=(Spec((spec.size,)), base.record_spec))
        parameters = dict(base=base, low=low, high=high, spec=spec, unit=unit)
        reparameterized = base.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        super().__init__(spec, parameters, reparameterized)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: None = None) -> dict[str, object]:
        return dict.fromkeys(("low", "high", "unit"), tfp.util.ParameterProperties(event_ndims=1))

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.base.base_noise

    def draw(self, noise: tf.Tensor | None) -> Draw:
        draw = self._free_base().draw(noise)
        unit = flatten_event(draw.value, self.spec)
        value = tf.where(self.low <= self.high, self._stretch(unit), np.nan)
        value = unflatten_event(value, self.spec)
        return Draw(
            value, self._stretch_score(draw.log_prob), (tf.stop_gradient(unit), draw.record)
        )

    def score(self, value: tf.Tensor) -> tf.Tensor:
        value = flatten_event(tf.cast(value, tf.float32), self.spec)
        unit = (value - self._middle()) / tf.where(self._is_free(), self._half_width(), 1.0)
        unit = tf.minimum(tf.maximum(unit, -1.0), 1.0)
        # How far rounding, in any runtime, may have moved a value.
        size = tf.maximum(tf.abs(self.low), tf.abs(self.high))
        slack = 4 * _FLOAT32.eps * size + 1e-5 * self._half_width()
        if (known := self._known_unit()) is not None:
            unit = tf.where(tf.abs(self._stretch(known) - value) <= slack, known, unit)
        log_prob = self._stretch_score(self._free_base().score(unflatten_event(unit, self.spec)))
        outside = tf.reduce_any((value + slack < self.low) | (value - slack > self.high), axis=-1)
        return log_prob + tf.where(outside, -np.inf, 0.0)

    def with_record(self, record: Nest) -> Distribution:
        unit, inner = record
        return self.copy(base=self.base.with_record(inner), unit=tf.cast(unit, tf.float32))

    def standard(self) -> Distribution | None:
        base = self.base.standard()
        return None if base is None else self.copy(base=base, unit=None)

    def diagnostics(self) -> dict[str, tf.Tensor]:
        return {**self.base.diagnostics(), "entropy": self.entropy()}

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)
        base = self.base.map_parameters(function, *(other.base for other in others))
        return super().map_parameters(function, *others).copy(base=base)

    def _middle(self) -> tf.Tensor:
        return self.low / 2 + self.high / 2  # Halved first, so that it cannot overflow.

    def _half_width(self) -> tf.Tensor:
        return self.high / 2 - self.low / 2

    def _is_free(self) -> tf.Tensor:
        return self._half_width() >= _FLOAT32.tiny

    def _free_base(self) -> Distribution:
        return self.base._counting(self._is_free())

    def _known_unit(self) -> tf.Tensor | None:
        """The base's draw if it is recorded, or if it is a point mass."""
        if self.noise_size:
            return self.unit
        return flatten_event(self.base.draw(None).value, self.spec)

    def _stretch(self, unit: tf.Tensor) -> tf.Tensor:
        value = self._middle() + self._half_width() * unit
        return tf.minimum(tf.maximum(value, self.low), self.high)

    def _log_volume(self) -> tf.Tensor:
        """The log-determinant of the stretch. A point mass has no density for it to change."""
        counted = self._is_free() & bool(self.noise_size)
        return tf.reduce_sum(tf.math.log(tf.where(counted, self._half_width(), 1.0)), axis=-1)

    def _unless_pinned(self, score: tf.Tensor) -> tf.Tensor:
        """Zero in the rows that leave no choice, and NaN in those whose bounds hold nothing."""
        score = tf.where(tf.reduce_any(self._is_free(), axis=-1), score, 0.0)
        return tf.where(tf.reduce_all(self.low <= self.high, axis=-1), score, np.nan)

    def _stretch_score(self, log_prob: tf.Tensor) -> tf.Tensor:
        return self._unless_pinned(log_prob - self._log_volume())

    def _entropy(self) -> tf.Tensor:
        return self._unless_pinned(self._free_base().entropy() + self._log_volume())

    def _mean(self) -> tf.Tensor:
        mean = self._stretch(flatten_event(self.base.mean(), self.spec))
        return tf.cast(unflatten_event(mean, self.spec), self.dtype)

    def _stddev(self) -> tf.Tensor:
        stddev = self._half_width() * flatten_event(self.base.stddev(), self.spec)
        return tf.cast(unflatten_event(stddev, self.spec), self.dtype)

    def _batch_shape(self) -> tf.TensorShape:
        return tf.broadcast_static_shape(self.base.batch_shape, self.low.shape[:-1])

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.broadcast_dynamic_shape(self.base.batch_shape_tensor(), tf.shape(self.low)[:-1])


@tfp.distributions.RegisterKL(WithinBounds, WithinBounds)
def _kl(p: WithinBounds, q: WithinBounds, name: str | None = None) -> tf.Tensor:
    require_same_spec(p, q)
    same = tf.reduce_all(tf.equal(p.low, q.low) & tf.equal(p.high, q.high), axis=-1)
    errors.require(same, "KL: expected the same bounds in each row of both distributions.")
    kl = p._unless_pinned(p._free_base().kl_divergence(q._free_base()))
    return tf.where(same, kl, np.nan)
