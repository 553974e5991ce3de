"""A distribution whose values are clamped after they are drawn."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.distributions.bounded import flatten_event, tolerance, unflatten_event
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    as_parameters,
    require_same_kind,
)
from tfpolicies.specs import Nest, Spec, TensorLike


class Clamped(Distribution):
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
        self.base, (self.low, self.high) = base, as_parameters(low, high)
        self.proposal = None if proposal is None else as_parameters(proposal)[0]
        self.noise_size, self.record_spec = base.noise_size, base.record_spec
        parameters = dict(
            base=base, low=self.low, high=self.high, proposal=self.proposal, name=name
        )
        reparameterized = base.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        super().__init__(base.spec, parameters, reparameterized)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: None = None) -> dict[str, object]:
        per_element = tfp.util.ParameterProperties(event_ndims=lambda d: len(d.spec.shape))
        return dict.fromkeys(("low", "high", "proposal"), per_element)

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.base.base_noise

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

    def with_record(self, record: Nest) -> Distribution:
        return self.copy(base=self.base.with_record(record))

    def leaves(self) -> list[Distribution]:
        return [self.copy(base=leaf) for leaf in self.base.leaves()]

    def prior_kl(self) -> tf.Tensor:
        return self.base.prior_kl()

    def diagnostics(self) -> dict[str, tf.Tensor]:
        return self.base.diagnostics()

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)
        base = self.base.map_parameters(function, *(other.base for other in others))
        return super().map_parameters(function, *others).copy(base=base)

    def _clamp(self, value: tf.Tensor) -> tf.Tensor:
        low, high = tf.cast(self.low, value.dtype), tf.cast(self.high, value.dtype)
        return tf.minimum(tf.maximum(value, low), high)

    def _same(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Which elements are equal, up to another runtime's rounding."""
        slack = tolerance(self.spec, flatten_event(second, self.spec))
        return tf.abs(first - second) <= unflatten_event(slack, self.spec)

    def _entropy(self) -> tf.Tensor:
        return self.base.entropy()

    def _batch_shape(self) -> tf.TensorShape:
        return self.base.batch_shape

    def _batch_shape_tensor(self) -> tf.Tensor:
        return self.base.batch_shape_tensor()


@tfp.distributions.RegisterKL(Clamped, Clamped)
def _kl(p: Clamped, q: Clamped, name: str | None = None) -> tf.Tensor:
    return p.base.kl_divergence(q.base)
