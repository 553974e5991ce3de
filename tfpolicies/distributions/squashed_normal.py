"""The squashed Gaussian."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.distributions.bounded import Bounded, broadcast_like, require_positive
from tfpolicies.distributions.distribution import (
    Distribution,
    as_parameters,
    needs_broadcast,
    require_same_spec,
)
from tfpolicies.specs import Spec, TensorLike


class BoundedNormal(Bounded):
    """A diagonal normal that a subclass brings into the bounds in its own way."""

    _reparameterized = True
    _has_independent_elements = True

    def __init__(
        self,
        loc: TensorLike,
        scale: TensorLike,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spec: Spec | None = None,
        record: tf.Tensor | None = None,
    ) -> None:
        self.loc, self.scale = as_parameters(loc, scale)
        require_positive(self.scale, "scale")
        parameters = dict(
            loc=self.loc, scale=self.scale, low=low, high=high, spec=spec, record=record
        )
        super().__init__(broadcast_like(self.loc, self.scale), parameters, self._reparameterized)
        self.noise_size = self.spec.size

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        ranks = {"loc": 1, "scale": 1, "record": 2}
        return {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.ones(self.noise_size, bool)

    def standard(self) -> Distribution:
        loc, scale = self._broadcast()
        return self.copy(loc=tf.zeros_like(loc), scale=tf.ones_like(scale), record=None)

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        loc, scale = tf.convert_to_tensor(self.loc), tf.convert_to_tensor(self.scale)
        if noise is None:
            noise = tf.zeros_like(loc)
        elif needs_broadcast(noise.shape, loc.shape):
            noise += tf.zeros_like(loc)
        return loc, scale * noise, self._log_density(noise)

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return self._log_density(((anchor - self.loc) + offset) / self.scale)

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return self._sum(special.normal_log_density(noise) - tf.math.log(self.scale))

    def _broadcast(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self.loc + tf.zeros_like(self.scale), self.scale + tf.zeros_like(self.loc)


class SquashedNormal(BoundedNormal):
    """`bounds(loc + scale * noise)` for standard normal noise; the last axis is the event.

    `sample_and_log_prob` is exact however far the sample saturates. `log_prob` of a value
    on a bound is finite. The entropy and the mean are those of the squashed value.

    Args:
        loc: The mean before squashing, `[..., D]`, float32 or float64.
        scale: The standard deviation before squashing, broadcast with `loc`.
        low: Constant lower bounds, a scalar or `[D]`; may be infinite.
        high: Constant upper bounds, likewise.
        spec: In place of `low` and `high`, a spec of `D` numbers, which also gives
            values their shape and dtype.
        record: See `with_record`.
    """

    @property
    def bijector(self) -> tfp.bijectors.Bijector:
        """The chain of scale, shift and bounds that takes noise to a flat value."""
        steps = [self.bounds, tfp.bijectors.Shift(self.loc), tfp.bijectors.Scale(self.scale)]
        return tfp.bijectors.Chain(steps)

    def _entropy(self) -> tf.Tensor:
        loc, scale = self._broadcast()
        normal = tf.math.log(scale) + (special.HALF_LOG_2PI + 0.5)
        return self._sum(normal + self.bounds.expected_log_det(loc, scale))

    def _mean(self) -> tf.Tensor:
        mean = self.bounds.expected_value(*self._broadcast())
        return tf.cast(self._unflatten_event(mean), self.dtype)


@tfp.distributions.RegisterKL(SquashedNormal, SquashedNormal)
def _kl(p: SquashedNormal, q: SquashedNormal, name: str | None = None) -> tf.Tensor:
    require_same_spec(p, q)  # A shared bijector cancels, leaving the normals' KL.
    ratio = p.scale / q.scale
    spread = 0.5 * (ratio - 1.0) * (ratio + 1.0) - tf.math.log(ratio)
    return p._sum(0.5 * tf.square((p.loc - q.loc) / q.scale) + spread)
