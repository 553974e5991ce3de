"""A normalising flow inside the bounds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.bijectors import CouplingFlow
from tfpolicies.distributions.bounded import Bounded, broadcast_like, require_positive
from tfpolicies.distributions.distribution import (
    Distribution,
    as_parameters,
    needs_broadcast,
    set_untracked,
)
from tfpolicies.distributions.squashed_normal import SquashedNormal
from tfpolicies.specs import Spec, TensorLike


class Flow(Bounded):
    """`bounds(loc + scale * flow(temperature * noise | context))`.

    Like every other distribution it is a snapshot: it reads its conditioners' weights once,
    when it is made. The greedy action is the image of zero noise. Entropy and KL are
    estimates from 128 fixed, stratified samples of each distribution.

    Args:
        loc: The shift after the couplings, `[..., D]`.
        scale: The scale after the couplings, broadcast with `loc`.
        context: What the couplings are conditioned on, `[..., C]`.
        conditioners: Built Keras models, as for `bijectors.CouplingFlow`.
        low: Constant lower bounds, a scalar or `[D]`; may be infinite.
        high: Constant upper bounds, likewise.
        spline_bins: `None` for affine couplings, else the bins of a spline.
        temperature: The scale of the base noise, with the batch shape.
        weights: Values for the conditioners' weights, in order. Default: their own.
        spec: In place of `low` and `high`, a spec of `D` numbers.
        record: See `with_record`.
    """

    def __init__(
        self,
        loc: TensorLike,
        scale: TensorLike,
        context: TensorLike,
        conditioners: Sequence[keras.Layer],
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spline_bins: int | None = None,
        temperature: TensorLike = 1.0,
        weights: Sequence[tf.Tensor] | None = None,
        spec: Spec | None = None,
        record: tf.Tensor | None = None,
    ) -> None:
        self.loc, self.scale, self.context, self.temperature = as_parameters(
            loc, scale, context, temperature
        )
        require_positive(self.scale, "scale")
        require_positive(self.temperature, "temperature")
        if not all(each.built for each in conditioners):
            raise ValueError("conditioners: expected built Keras models; call each one once.")
        variables = [weight for each in conditioners for weight in each.weights]
        weights = tuple(map(tf.convert_to_tensor, variables if weights is None else weights))
        if len(weights) != len(variables):
            raise ValueError(f"weights: expected {len(variables)} tensors, got {len(weights)}.")
        set_untracked(self, weights=weights)
        parameters = dict(
            loc=self.loc,
            scale=self.scale,
            context=self.context,
            conditioners=tuple(conditioners),
            low=low,
            high=high,
            spline_bins=spline_bins,
            temperature=self.temperature,
            weights=weights,
            spec=spec,
            record=record,
        )
        super().__init__(broadcast_like(self.loc, self.scale), parameters)
        self.noise_size = self.spec.size
        snapshot = list(zip(variables, weights, strict=True))
        frozen = [functools.partial(_call_with, snapshot, each) for each in conditioners]
        self.flow = CouplingFlow(
            frozen, self.spec.size, self.context, spline_bins, self.bounds.free
        )

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        ranks = {"loc": 1, "scale": 1, "context": 1, "temperature": 0, "weights": None, "record": 2}
        return {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.ones(self.noise_size, bool)

    def standard(self) -> Distribution:
        loc = tf.zeros([*self._batch_sizes(), self.spec.size], self.bounds.dtype)
        return SquashedNormal(loc, 1.0, spec=self.spec)

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        loc = tf.convert_to_tensor(self.loc)
        noise = tf.zeros([self.spec.size], loc.dtype) if noise is None else noise
        if needs_broadcast(noise.shape, loc.shape):
            noise += tf.zeros_like(loc)
        flowed, log_det = self.flow.forward_and_log_det(self.temperature[..., None] * noise)
        return loc, self.scale * flowed, self._log_density(noise) - log_det

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        base, log_det = self.flow.inverse_and_log_det(((anchor - self.loc) + offset) / self.scale)
        return self._log_density(base / self.temperature[..., None]) + log_det

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        log_scale = tf.math.log(self.scale * self.temperature[..., None])
        return self._sum(special.normal_log_density(noise) - log_scale)

    def _entropy(self) -> tf.Tensor:
        return -tf.reduce_mean(self.draw(self._fixed_noise()).log_prob, axis=0)


def _call_with(snapshot: list[tf.Tensor], model: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    with keras.StatelessScope(state_mapping=snapshot):
        return model(inputs)
