"""A diagonal normal, sent through any bijector and then into the bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import tensors
from tfpolicies._math import special
from tfpolicies.bijectors import steps
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.bounded import (
    Bounded,
    broadcast_like,
    estimated_kl,
    make_bounds,
    require_positive,
)
from tfpolicies.distributions.distribution import (
    Distribution,
    ParameterFunction,
    as_parameters,
    needs_broadcast,
    require_same_kind,
    require_same_spec,
)
from tfpolicies.distributions.through_bijector import ThroughBijector
from tfpolicies.specs import Nest, Spec, TensorLike

tfb = tfp.bijectors
# Evenly spaced noise, on which the trapezoid rule converges fast for smooth functions.
_NODES = np.linspace(-6.0, 6.0, 257)


def _properties(cls: type, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
    ranks = {"loc": 1, "scale": 1, "record": 2}
    return {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}


# TFP warns unless each class that has a constructor names its `_parameter_properties` itself.
NORMAL_PROPERTIES: Any = classmethod(_properties)


class BoundedNormal(Bounded):
    """A diagonal normal that a subclass brings into the bounds in its own way."""

    _parameter_properties = NORMAL_PROPERTIES

    def __init__(self, loc: TensorLike, scale: TensorLike, **parameters: Any) -> None:
        self.loc, self.scale = as_parameters(loc, scale)
        require_positive(self.scale, "scale")
        parameters = dict(loc=self.loc, scale=self.scale, **parameters)
        super().__init__(
            broadcast_like(self.loc, self.scale), parameters, not self._has_mass_on_bounds
        )
        self.noise_size = self.spec.size

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.ones(self.noise_size, bool)

    def standard(self) -> Distribution:
        loc, scale = self._broadcast()
        return self.copy(loc=tf.zeros_like(loc), scale=tf.ones_like(scale), record=None)

    def _full_noise(self, noise: tf.Tensor | None) -> tf.Tensor:
        if noise is None:
            return tf.zeros_like(self.loc)
        short = needs_broadcast(noise.shape, self.loc.shape)
        return noise + tf.zeros_like(self.loc) if short else noise

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        noise = self._full_noise(noise)
        return tf.convert_to_tensor(self.loc), self.scale * noise, self._log_density(noise)

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return self._log_density(((anchor - self.loc) + offset) / self.scale)

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return self._sum(special.normal_log_density(noise) - tf.math.log(self.scale))

    def _broadcast(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self.loc + tf.zeros_like(self.scale), self.scale + tf.zeros_like(self.loc)


class Transformed(ThroughBijector, BoundedNormal):
    """`bounds(bijector(loc + scale * noise))` for standard normal noise `[..., D]`.

    A sample and its log-prob come from one forward pass, so they are exact however far the
    sample saturates. The greedy action is the image of zero noise. With a bijector, entropy and
    KL are estimates from 128 fixed, stratified samples, and mean and variance from 1,024.

    It is a snapshot: it reads the bijector's parameters and weights once, when it is made, so
    make it inside the `GradientTape`.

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
            arguments for the bijector's methods.
        record: See `with_record`.
        name: The distribution's name.
    """

    _parameter_properties = NORMAL_PROPERTIES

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
        snapshot, shared = None, dict(low=low, high=high, spec=spec, record=record, name=name)
        if bijector is None and context is not None:
            raise ValueError("context: there is no bijector to take it.")
        if bijector is not None:
            loc, scale = as_parameters(loc, scale)
            bounds = make_bounds(broadcast_like(loc, scale), shared)[1]
            snapshot = Snapshot.take(bijector, context, bounds.free, loc.dtype)
            loc = _with_batch_of(snapshot, loc, scale)
        super().__init__(loc, scale, bijector=snapshot, **shared)
        self._use(snapshot)

    @property
    def bijector(self) -> tfp.bijectors.Bijector:
        """The whole chain that takes standard normal noise `[..., D]` to a flat value."""
        own = [] if self._snapshot is None else [self._snapshot]
        affine = [tfb.Shift(self.loc), tfb.Scale(self.scale)]
        return tfb.Chain([self.bounds, *own, *affine, *reversed(self._on_noise())])

    def standard(self) -> Distribution:
        if self._is_normal:
            return super().standard()
        loc = tf.zeros([*self._batch_sizes(), self.spec.size], self.bounds.dtype)
        return Transformed(loc, 1.0, spec=self.spec)

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)
        snapshots = [each.parameters.get("bijector") for each in others]
        if any((each is None) != (self._snapshot is None) for each in snapshots):
            raise ValueError(f"bijector: expected it in every {self.name} or in none, got some.")
        if self._snapshot is None:
            return super().map_parameters(function, *others)
        # One copy for all of them: half-mapped, their batch shapes would not agree.
        changed: dict[str, Any] = {"bijector": self._snapshot.map_parameters(function, *snapshots)}
        for name, rank in (("loc", 1), ("scale", 1), ("record", 2)):
            values = [getattr(each, name) for each in (self, *others)]
            if len({each is None for each in values}) > 1:
                raise ValueError(f"{name}: expected it in every {self.name} or in none, got some.")
            changed[name] = None if values[0] is None else function(rank, *values)
        return self.copy(**changed)

    def _on_noise(self) -> Sequence[tfp.bijectors.Bijector]:
        """The bijectors that a subclass runs before the scale, in order."""
        return ()

    @property
    def _is_normal(self) -> bool:
        """Whether the point before the bounds is `N(loc, scale)`, which has formulas."""
        return self._snapshot is None and not self._on_noise()

    @property
    def _has_independent_elements(self) -> bool:
        return self._is_normal

    def _draw_source(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The shift and the scaled noise, not yet added, and the log-density of their sum."""
        first = [steps.Step(each) for each in self._on_noise()]
        if not first:
            return BoundedNormal._draw_unbounded(self, noise)
        noise = self._full_noise(noise) + tf.zeros([self.spec.size], self.bounds.dtype)
        moved, log_det = steps.run(first, noise, self.bounds.free)
        log_density = self._log_density(noise) - log_det
        return tf.convert_to_tensor(self.loc), self.scale * moved, log_density

    def _score_source(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        first = [steps.Step(each) for each in self._on_noise()]
        if not first:
            return BoundedNormal._score_unbounded(self, anchor, offset)
        moved = ((anchor - self.loc) + offset) / self.scale
        noise, log_det = steps.run(first, moved, self.bounds.free, True)
        return self._log_density(noise) + log_det

    def _entropy(self) -> tf.Tensor:
        if not self._is_normal:
            return -tf.reduce_mean(self.draw(self._fixed_noise()).log_prob, axis=0)
        loc, scale = self._broadcast()
        normal = tf.math.log(scale) + (special.HALF_LOG_2PI + 0.5)
        return self._sum(normal + self.bounds.expected_log_det(loc, scale))

    def _mean(self) -> tf.Tensor:
        if not self._is_normal:
            return super()._mean()
        return self._as_statistic(self.bounds.expected_value(*self._broadcast()))

    def _variance(self) -> tf.Tensor:
        if not self._is_normal:
            return super()._variance()
        loc, scale = self._broadcast()
        nodes = _NODES.reshape(-1, *[1] * loc.shape.rank).astype(self.bounds.low.dtype)
        weights = np.exp(-0.5 * nodes**2) / np.exp(-0.5 * nodes**2).sum()
        moves = self.bounds.forward(loc + scale * nodes) - self.bounds.forward(loc)
        moves -= tf.reduce_sum(moves * weights, axis=0)
        variance = tf.reduce_sum(tf.square(moves) * weights, axis=0)
        unbounded = np.isinf(self.bounds.low) & np.isinf(self.bounds.high)
        return self._as_statistic(tf.where(unbounded, tf.square(scale), variance))


@tfp.distributions.RegisterKL(Transformed, Transformed)
def _kl(p: Transformed, q: Transformed, name: str | None = None) -> tf.Tensor:
    if not (p._is_normal and q._is_normal):
        return estimated_kl(p, q)
    require_same_spec(p, q)  # The shared bounds cancel, leaving the normals' KL.
    ratio = p.scale / q.scale
    spread = 0.5 * (ratio - 1.0) * (ratio + 1.0) - tf.math.log(ratio)
    return p._sum(0.5 * tf.square((p.loc - q.loc) / q.scale) + spread)


def _with_batch_of(snapshot: Snapshot, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`loc` with the whole event, and every batch axis that the bijector's tensors have."""
    if needs_broadcast(loc.shape, scale.shape):
        loc = loc + tf.zeros_like(scale)
    for part in snapshot.parts:
        for rank, tensor in zip(part.ranks, part.tensors, strict=True):
            if rank is not None and needs_broadcast(loc.shape[:-1], tensor.shape[:-rank]):
                loc = loc + tf.zeros([*tensors.shape(tensor)[:-rank], 1], loc.dtype)
    return loc
