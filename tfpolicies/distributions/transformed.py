"""A diagonal normal with a user's bijector or with coupling layers, inside the bounds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import rows, substitution
from tfpolicies.bijectors import CouplingFlow
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.bounded import (
    Bounded,
    Normal,
    Sample,
    Source,
    SquashedNormal,
    make_source,
    require_positive,
)
from tfpolicies.distributions.distribution import (
    as_parameters,
    declare,
    needs_broadcast,
    set_untracked,
)
from tfpolicies.specs import Nest, Spec, TensorLike

tfb = tfp.bijectors


class Transformed(Bounded):
    """`bounds(bijector(loc + scale * noise))` for standard normal noise `[..., D]`.

    A sample and its log-prob come from one forward pass, so they are exact however far the
    sample saturates. The greedy action is the image of zero noise. With a bijector, entropy and
    KL are estimates from 128 fixed, stratified samples, and mean and variance from 1,024.

    It is a snapshot: it reads the bijector's parameters and weights once, when it is made, so
    make it inside the `GradientTape`. Outside a graph that traces any network in it, which is slow.
    A variable's constraint is applied as it is read. Pass a tiny scale as `scale`: inside the
    bijector it is lost to rounding, as it is in any estimated KL.

    Args:
        loc: The normal's mean, `[..., D]`, float32 or float64.
        scale: Its standard deviation, broadcast with `loc`.
        bijector: A TFP bijector from all vectors of `D` numbers onto themselves, or a function
            that makes one from `context`. Its parameters may have batch axes. Its networks may
            be Keras layers or `tf.Module`s; they get rows `[N, ...]`, and must take whatever
            else differs between rows from `context`, not from a closure.
        low: Constant lower bounds, a scalar or `[D]`; may be infinite.
        high: Constant upper bounds, likewise.
        spec: In place of `low` and `high`, a spec of `D` numbers, which also gives
            values their shape and dtype.
        context: Tensors `[..., C]`: the function's argument, or else a dict of keyword
            arguments for the bijector's methods, which a `Chain` routes by its parts' names.
        record: See `with_record`.
        name: The distribution's name.
    """

    _parameter_properties = declare(bijector=None, loc=1, scale=1, record=2)
    source: Normal | _Coupled

    def __init__(
        self,
        loc: TensorLike,
        scale: TensorLike,
        bijector: tfp.bijectors.Bijector | Callable[[Nest], tfp.bijectors.Bijector] | None = None,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spec: Spec | None = None,
        context: Nest = None,
        record: tf.Tensor | None = None,
        name: str | None = None,
    ) -> None:
        if bijector is None and context is not None:
            raise ValueError("context: there is no bijector to take it.")
        (normal, own), flow = make_source(Normal, loc, scale, low, high, spec), None
        if bijector is not None:
            flow = Snapshot.take(bijector, context, normal.free, normal.dtype)
            normal.loc = _with_batch_of(flow, normal.loc, normal.scale)
        self.loc, self.scale = normal.loc, normal.scale
        given = dict(loc=self.loc, scale=self.scale, bijector=flow, low=low, high=high, spec=spec)
        super().__init__(normal, own, flow, record, name=name, parameters=given)

    @property
    def bijector(self) -> tfp.bijectors.Bijector:
        """The whole chain that takes standard normal noise `[..., D]` to a flat value."""
        own = [] if self.flow is None else [self.flow.as_bijector()]
        return tfb.Chain([self.bounds, *own, *self.source.bijectors()])

    def _field(self, name: str) -> Nest:
        return self.flow if name == "bijector" else getattr(self, name)


# It is the case with no bijector, and shares all but the constructor with this one.
Transformed.register(SquashedNormal)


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

    _parameter_properties = declare(
        loc=1, scale=1, context=1, temperature=0, weights=None, record=2
    )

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
        conditioners = tuple(conditioners)
        variables = [weight for each in conditioners for weight in each.weights]
        weights = tuple(map(tf.convert_to_tensor, variables if weights is None else weights))
        if len(weights) != len(variables):
            raise ValueError(f"weights: expected {len(variables)} tensors, got {len(weights)}.")
        set_untracked(self, weights=weights)
        normal, own = make_source(Normal, self.loc, self.scale, low, high, spec)
        call = substitution.Stateless(lambda index, x: conditioners[index](x), variables)
        held = [functools.partial(call, weights, index) for index in range(len(conditioners))]
        couplings = CouplingFlow(held, own.size, self.context, spline_bins, normal.free)
        source = _Coupled(normal, couplings, self.temperature, free=normal.free)
        given = dict(
            loc=self.loc, scale=self.scale, context=self.context, conditioners=conditioners,
            low=low, high=high, spline_bins=spline_bins, temperature=self.temperature,
            weights=weights, spec=spec,
        )  # fmt: skip
        Bounded.__init__(self, source, own, record=record, name=name, parameters=given)


@dataclasses.dataclass(eq=False)
class _Coupled(Source):
    """`loc + scale * couplings(temperature * noise)`."""

    normal: Normal
    couplings: CouplingFlow
    temperature: tf.Tensor
    ranks: ClassVar = {"normal": 0}

    def __post_init__(self) -> None:
        self.noise_size = self.normal.noise_size

    def draw(self, noise: tf.Tensor | None) -> Sample:
        noise = self.normal.full_noise(noise) + tf.zeros([self.noise_size], self.dtype)
        moved, log_det = self.couplings.forward_and_log_det(noise * self.temperature[..., None])
        loc = tf.convert_to_tensor(self.normal.loc)
        return loc, self.normal.scale * moved, self._log_density(noise) - log_det

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        warm, log_det = self.couplings.inverse_and_log_det(self.normal.standardize(anchor, offset))
        return self._log_density(warm / self.temperature[..., None]) + log_det

    def bijectors(self) -> list[tfp.bijectors.Bijector]:
        return [*self.normal.bijectors(), self.couplings, tfb.Scale(self.temperature[..., None])]

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return self.normal.log_density(noise) - int(self.free.sum()) * tf.math.log(self.temperature)


def _with_batch_of(snapshot: Snapshot, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`loc` with the whole event, and every batch axis that the bijector's tensors have."""
    if needs_broadcast(loc.shape, scale.shape):
        loc = loc + tf.zeros_like(scale)
    for part in snapshot.parts:
        for rank, tensor in zip(part.ranks, part.tensors, strict=True):
            if rank is not None and needs_broadcast(loc.shape[:-1], tensor.shape[:-rank]):
                loc = loc + tf.zeros([*rows.shape_of(tensor)[:-rank], 1], loc.dtype)
    return loc
