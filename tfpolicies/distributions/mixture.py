"""A mixture of continuous distributions, inside the bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import tensors
from tfpolicies._math import special
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.distributions.bounded import Bounded, Points
from tfpolicies.distributions.distribution import Distribution, ParameterFunction
from tfpolicies.distributions.weighted import Weighted
from tfpolicies.specs import Spec

_SAMPLES_PER_COMPONENT = 32


class Mixture(Weighted):
    """`G` independent mixtures of `K` components, each over the next `D / G` dimensions.

    The components are mixed before the bounds. One column of noise picks each mixture's
    component, by its quantile; the greedy action is that of the heaviest.

    Args:
        logits: `[..., G, K]`, with the whole batch shape.
        components: A distribution of `D / G` numbers, whose batch shape is that of `logits`.
        spec: A spec of `D` numbers.
        record: See `with_record`.
    """

    def __init__(
        self, logits: tf.Tensor, components: Bounded, spec: Spec, record: tf.Tensor | None = None
    ) -> None:
        self.logits, self.components = logits, components
        self._groups, self._count = logits.shape[-2:]
        parameters = dict(logits=logits, components=components, spec=spec, record=record)
        super().__init__(tf.TensorSpec([spec.size], logits.dtype), parameters, self._count == 1)
        self.noise_size = self._groups * (1 + components.noise_size)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        return dict.fromkeys(("logits", "record"), tfp.util.ParameterProperties(event_ndims=2))

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        # Smoothing that left out the choice would still jump between modes at every step.
        return np.full(self.noise_size, self.components.base_noise.all())

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        mapped = super().map_parameters(function, *others)
        components = self.components.map_parameters(
            lambda rank, *leaves: function(None if rank is None else rank + 2, *leaves),
            *(other.components for other in others),
        )
        return mapped.copy(components=components)

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        chosen = self._choose(noise)[..., None]
        if noise is not None:
            noise = self._by_group(noise[..., self._groups :])
        anchor, offset = (
            self._joined(tf.reduce_sum(tf.where(chosen, each, tf.zeros([], each.dtype)), axis=-2))
            for each in self.components._draw_unbounded(noise)[:2]
        )
        return anchor, offset, self._score_unbounded(anchor, offset)

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        terms = self.components._score_unbounded(self._by_group(anchor), self._by_group(offset))
        terms += tf.nn.log_softmax(self.logits)
        largest = tf.stop_gradient(tf.maximum(tf.reduce_max(terms, axis=-1), terms.dtype.min))
        total = tf.reduce_sum(tf.exp(terms - largest[..., None]), axis=-1)
        return tf.reduce_sum(largest + tf.math.log(total), axis=-1)

    def _choose(self, noise: tf.Tensor | None) -> tf.Tensor:
        """Which component each mixture draws from, bool `[..., G, K]`."""
        if noise is None:
            index = tf.argmax(self.logits, axis=-1, output_type=tf.int32)[..., None]
        else:
            ends = tf.cumsum(tf.nn.softmax(self.logits), axis=-1)
            level = tf.exp(special.normal_log_cdf(noise[..., : self._groups, None]))
            passed = level * ends[..., -1:] > ends
            index = tf.reduce_sum(tf.cast(passed, tf.int32), axis=-1, keepdims=True)
        return tf.equal(index, np.arange(self._count, dtype=np.int32))

    def _points(self, batch_rank: int, sign: float) -> Points:
        if self._groups > 1:  # Too many combinations to list: the score function gives gradients.
            noise = sign * self._fixed_noise(batch_rank)
            log_weights = tf.nn.log_softmax(self.logits)
            chosen = tf.where(self._choose(noise), log_weights, tf.zeros_like(log_weights))
            chosen = tf.reduce_sum(chosen, axis=[-2, -1])
            weights = tf.exp(chosen - tf.stop_gradient(chosen))
            return Points(*self._draw_unbounded(noise), weights / tf.reduce_sum(weights, axis=0))
        noise = stratified_noise(_SAMPLES_PER_COMPONENT, self.components.noise_size, batch_rank + 2)
        anchor, offset, _ = self.components._draw_unbounded(
            tf.constant(sign * noise, self.bounds.dtype)
        )
        weights = tf.nn.softmax(self.logits)[..., None] / _SAMPLES_PER_COMPONENT
        zeros = tf.zeros_like(offset)
        anchor, offset, weights = (
            tf.concat(tf.unstack(each[..., 0, :, :], self._count, axis=-2), axis=0)
            for each in (anchor + zeros, offset, weights + zeros[..., :1])
        )
        return Points(anchor, offset, self._score_unbounded(anchor, offset), weights[..., 0])

    def _by_group(self, flat: tf.Tensor) -> tf.Tensor:
        """`[..., G * n]` as `[..., G, 1, n]`."""
        *batch, size = tensors.shape(flat)
        return tf.reshape(flat, [*batch, self._groups, 1, size // self._groups])

    def _joined(self, grouped: tf.Tensor) -> tf.Tensor:
        return tf.reshape(grouped, [*tensors.shape(grouped)[:-2], self.spec.size])
