"""A normalising flow inside the bounds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.bijectors import CouplingFlow
from tfpolicies.distributions.bounded import require_positive
from tfpolicies.distributions.distribution import (
    Distribution,
    as_parameters,
    set_untracked,
)
from tfpolicies.distributions.squashed_normal import SquashedNormal
from tfpolicies.distributions.transformed import BoundedNormal, Transformed
from tfpolicies.specs import Spec, TensorLike


class Flow(Transformed):
    """`bounds(loc + scale * flow(temperature * noise | context))`.

    Like every other distribution it is a snapshot: it reads its conditioners' weights once,
    when it is made. The greedy action is the image of zero noise. Entropy and KL are
    estimates from 128 fixed, stratified samples, and mean and variance from 1,024.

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
        name: The distribution's name.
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
        name: str | None = None,
    ) -> None:
        self.loc, self.scale, self.context, self.temperature = as_parameters(
            loc, scale, context, temperature
        )
        require_positive(self.temperature, "temperature")
        if not all(each.built for each in conditioners):
            raise ValueError("conditioners: expected built Keras models; call each one once.")
        variables = [weight for each in conditioners for weight in each.weights]
        weights = tuple(map(tf.convert_to_tensor, variables if weights is None else weights))
        if len(weights) != len(variables):
            raise ValueError(f"weights: expected {len(variables)} tensors, got {len(weights)}.")
        set_untracked(self, weights=weights)
        BoundedNormal.__init__(
            self,
            self.loc,
            self.scale,
            context=self.context,
            conditioners=tuple(conditioners),
            low=low,
            high=high,
            spline_bins=spline_bins,
            temperature=self.temperature,
            weights=weights,
            spec=spec,
            record=record,
            name=name,
        )
        snapshot = list(zip(variables, weights, strict=True))
        frozen = [functools.partial(_call_with, snapshot, each) for each in conditioners]
        self.flow = CouplingFlow(
            frozen, self.spec.size, self.context, spline_bins, self.bounds.free
        )

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        ranks = {"loc": 1, "scale": 1, "context": 1, "temperature": 0, "weights": None, "record": 2}
        return {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}

    def standard(self) -> Distribution:
        loc = tf.zeros([*self._batch_sizes(), self.spec.size], self.bounds.dtype)
        return SquashedNormal(loc, 1.0, spec=self.spec)

    def _on_noise(self) -> Sequence[tfp.bijectors.Bijector]:
        return tfp.bijectors.Scale(self.temperature[..., None]), self.flow


def _call_with(snapshot: list[tf.Tensor], model: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    with keras.StatelessScope(state_mapping=snapshot):
        return model(inputs)
