"""Distributions around another: the base of them all, and those that give each row its limits."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import rows
from tfpolicies.distributions.bounded import counting
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    as_parameters,
    declare,
    flatten_event,
    is_reparameterized,
    require_same_spec,
    set_untracked,
    tolerance,
    unflatten_event,
    value_rank,
)
from tfpolicies.specs import Nest, Spec, TensorLike

_FLOAT32 = np.finfo(np.float32)


class Wrapper(Distribution):
    """Takes its spec, its noise and its record from the distribution that it holds.

    Args:
        base: That distribution.
        parameters: The constructor's other arguments. A `spec` among them is that of the values.
        reparameterized: False if the wrapper itself stops the gradients through samples.
    """

    # The constructor's name for `base`.
    _base_argument = "base"

    def __init__(
        self, base: Distribution, parameters: dict[str, Any], reparameterized: bool = True
    ) -> None:
        set_untracked(self, record_spec=base.record_spec)
        self.base, self.noise_size = base, base.noise_size
        super().__init__(
            parameters.get("spec", base.spec),
            {self._base_argument: base, **parameters},
            reparameterized and is_reparameterized(base),
        )

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.pad(self.base.base_noise, (0, self.noise_size - self.base.noise_size))

    def with_record(self, record: Nest) -> Distribution:
        return self.copy(**{self._base_argument: self.base.with_record(record)})


class Clamped(Wrapper):
    """`clip(proposal, low, high)` for `proposal ~ base`, scored by the proposal.

    This treats a safety limit as part of the environment: `log_prob`, entropy and KL are those
    of what was really drawn, so likelihood ratios stay unbiased. Scoring a clamped value by the
    base's density at the limit would not be. A value on a limit does not tell which proposal
    led to it, so keep the proposal and pass it here. Without it, each value is taken for its
    own proposal, which is finite but is exact only inside the limits.

    Args:
        base: A distribution over one floating-point array.
        low: Lower limits, broadcast with `[*batch_shape, *spec.shape]`; each row may have its own.
        high: Upper limits, likewise.
        proposal: What `base` drew in the steps that are being scored again.
        name: The distribution's name.
    """

    _parameter_properties = declare(base=0, low=value_rank, high=value_rank, proposal=value_rank)

    def __init__(
        self,
        base: Distribution,
        low: TensorLike,
        high: TensorLike,
        proposal: TensorLike | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not (isinstance(base.spec, Spec) and base.spec.is_continuous):
            raise ValueError(
                f"base: expected one floating-point array, got {base.spec}. For a nested action, "
                "clamp some of its `parts` and make a new Joint."
            )
        self.low, self.high = as_parameters(low, high)
        self.proposal = None if proposal is None else as_parameters(proposal)[0]
        super().__init__(
            base, dict(low=self.low, high=self.high, proposal=self.proposal, name=name)
        )

    def draw(self, noise: tf.Tensor | None) -> Draw:
        draw = self.base.draw(noise)
        return draw._replace(value=self._clamp(draw.value))

    def score(self, value: tf.Tensor) -> tf.Tensor:
        proposal = value = as_parameters(value)[0]
        if self.proposal is not None:
            stored = tf.cast(self.proposal, value.dtype)
            proposal = tf.where(self._same(self._clamp(stored), value), stored, value)
        inside = flatten_event(self._same(self._clamp(value), value), self.spec)
        return tf.where(tf.reduce_all(inside, axis=-1), self.base.score(proposal), -np.inf)

    def leaves(self) -> list[Distribution]:
        return [self.copy(base=leaf) for leaf in self.base.leaves()]

    def prior_kl(self) -> tf.Tensor:
        return self.base.prior_kl()

    def diagnostics(self) -> dict[str, tf.Tensor]:
        return self.base.diagnostics()

    def _entropy(self) -> tf.Tensor:
        return self.base.entropy()

    def _clamp(self, value: tf.Tensor) -> tf.Tensor:
        low, high = tf.cast(self.low, value.dtype), tf.cast(self.high, value.dtype)
        return tf.minimum(tf.maximum(value, low), high)

    def _same(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Which elements are equal, up to another runtime's rounding."""
        slack = tolerance(self.spec, flatten_event(second, self.spec))
        return tf.abs(first - second) <= unflatten_event(slack, self.spec)


@tfp.distributions.RegisterKL(Clamped, Clamped)
def _clamped_kl(p: Clamped, q: Clamped, name: str | None = None) -> tf.Tensor:
    return p.base.kl_divergence(q.base)


def unit_spec(spec: Spec) -> Spec:
    """The spec of the distribution that `WithinBounds` stretches to `spec`."""
    return Spec(spec.shape, np.float32, -1.0, 1.0)


class WithinBounds(Wrapper):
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

    _parameter_properties = declare(base=0, low=1, high=1, unit=1)

    def __init__(
        self,
        base: Distribution,
        low: tf.Tensor,
        high: tf.Tensor,
        spec: Spec,
        unit: tf.Tensor | None = None,
    ) -> None:
        self.low, self.high, self.unit = low, high, unit
        super().__init__(base, dict(low=low, high=high, spec=spec, unit=unit))
        set_untracked(self, record_spec=(Spec((spec.size,)), base.record_spec))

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

    def _middle(self) -> tf.Tensor:
        return self.low / 2 + self.high / 2  # Halved first, so that it cannot overflow.

    def _half_width(self) -> tf.Tensor:
        return self.high / 2 - self.low / 2

    def _is_free(self) -> tf.Tensor:
        return self._half_width() >= _FLOAT32.tiny

    def _free_base(self) -> Distribution:
        return counting(self.base, self._is_free())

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


@tfp.distributions.RegisterKL(WithinBounds, WithinBounds)
def _within_bounds_kl(p: WithinBounds, q: WithinBounds, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    same = tf.reduce_all(tf.equal(p.low, q.low) & tf.equal(p.high, q.high), axis=-1)
    rows.require(same, "KL: expected the same bounds in each row of both distributions.")
    kl = p._unless_pinned(p._free_base().kl_divergence(q._free_base()))
    return tf.where(same, kl, np.nan)
