"""Continuous distributions: a source on the real line, maybe a flow, and then the bounds.

Values are flat here, `[..., D]`. A point before the bounds is held as the sum `anchor + offset`,
never rounded to one float, so that a tiny offset from a large anchor survives.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core.rows import Size
from tfpolicies._math import special
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.bijectors.bounds import Bounds, bounds_of, constant_bound
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.distribution import (
    MOMENT_SAMPLES,
    Distribution,
    Draw,
    ParameterFunction,
    as_parameters,
    batch_sizes,
    declare,
    flatten_event,
    map_field,
    needs_broadcast,
    require_same_spec,
    tolerance,
    unflatten_event,
)
from tfpolicies.specs import Spec, TensorLike

tfb = tfp.bijectors
# An anchor, an offset, and the log-density of their sum.
Sample = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
_Kind = TypeVar("_Kind", bound="Source")

ESTIMATE_SAMPLES = 128
# A value this near to a bound, as a share of the range, counts as saturated.
_SATURATED = 0.005
# How far a bijector and its inverse may move a point, in units of the last place.
_ROUND_TRIP = 32
# Evenly spaced noise, on which the trapezoid rule converges fast for smooth functions.
_NODES = np.linspace(-6.0, 6.0, 257)


class Points(NamedTuple):
    """Fixed points, `anchor + offset`, over which a weighted sum stands for an expectation.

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


@dataclasses.dataclass(eq=False)
class Source:
    """A density over all vectors of `D` numbers. Statistics without a formula are estimated.

    Attributes:
        free: The dimensions that count, bool `[..., D]`.
        ranks: The fields that hold tensors, as for `declare`. The first has the batch shape.
        is_smooth: Whether all of its noise is base noise.
    """

    free: Any = dataclasses.field(kw_only=True)
    ranks: ClassVar[dict[str, int | None]]
    noise_size = 0
    is_smooth = True
    is_reparameterized = True
    has_independent_elements = False

    def draw(self, noise: tf.Tensor | None) -> Sample:
        """The point for this noise; `None` means greedy."""
        raise NotImplementedError

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """The log-density of `anchor + offset`."""
        raise NotImplementedError

    def sum(self, per_dimension: tf.Tensor) -> tf.Tensor:
        """The sum over the free dimensions."""
        if tf.is_tensor(self.free) or not self.free.all():
            per_dimension = tf.where(self.free, per_dimension, tf.zeros([], per_dimension.dtype))
        return tf.reduce_sum(per_dimension, axis=-1)

    def fixed_noise(self, batch_rank: int, count: int = ESTIMATE_SAMPLES) -> tf.Tensor:
        """Noise `[count, 1, ..., noise_size]` for estimates: the same for every row."""
        return tf.constant(stratified_noise(count, self.noise_size, batch_rank), self.dtype)

    def points(self, batch_rank: int, sign: float = 1.0, count: int = ESTIMATE_SAMPLES) -> Points:
        """Points with `batch_rank` batch axes. A `sign` of -1 mirrors the noise they come from."""
        noise = sign * self.fixed_noise(batch_rank, count)
        return Points(*self.draw(noise), tf.ones_like(noise[..., 0]) / count)

    def entropy(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        """That of the value after the bounds, as are the mean and the variance."""
        own = self.points(batch_rank)
        log_det = self.sum(bounds.forward_log_det_jacobian(own.anchor + own.offset))
        return own.mean(log_det - own.log_density)

    def mean(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        own = self.points(batch_rank, count=MOMENT_SAMPLES)
        return tf.reduce_sum(own.weights[..., None] * bounds.forward(own.anchor + own.offset), 0)

    def variance(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        own = self.points(batch_rank, count=MOMENT_SAMPLES)
        values, weights = bounds.forward(own.anchor + own.offset), own.weights[..., None]
        return tf.reduce_sum(weights * tf.square(values - tf.reduce_sum(weights * values, 0)), 0)

    def standard(self, shape: list[Size]) -> Source:
        """A fixed prior, whose parameters have this shape."""
        return Normal(tf.zeros(shape, self.dtype), tf.ones([], self.dtype), free=self.free)

    def exact_kl(self, p: Source, q: Source) -> tf.Tensor | None:
        """`KL(p, q)`, where this is one of the two, if it knows a formula for the pair."""
        return None

    # The rest is what a field of a distribution needs.
    @property
    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def dtype(self) -> tf.DType:
        return self._first()[0].dtype

    @property
    def batch_shape(self) -> tf.TensorShape:
        tensor, rank = self._first()
        return tensor.shape[:-rank]

    def batch_shape_tensor(self) -> tf.Tensor:
        tensor, rank = self._first()
        return tf.shape(tensor)[:-rank]

    def map_parameters(self, function: ParameterFunction, *others: Source) -> Source:
        settings = [(key, each) for key, each in self.parameters.items() if key not in self.ranks]
        for other in others:
            if type(other) is not type(self):
                raise TypeError(f"Expected a {type(self).__name__}, got a {type(other).__name__}.")
            if not all(np.array_equal(getattr(other, key), each) for key, each in settings):
                raise ValueError("Expected distributions with the same bounds and bijectors.")
        changed = {
            name: map_field(function, rank, *(getattr(each, name) for each in (self, *others)))
            for name, rank in self.ranks.items()
        }
        return dataclasses.replace(self, **changed)

    def _first(self) -> tuple[tf.Tensor, Any]:
        name, rank = next(iter(self.ranks.items()))
        value = getattr(self, name)
        return value._first() if isinstance(value, Source) else (value, rank)


@dataclasses.dataclass(eq=False)
class Normal(Source):
    """`loc + scale * noise`."""

    loc: tf.Tensor
    scale: tf.Tensor
    ranks: ClassVar = {"loc": 1, "scale": 1}
    has_independent_elements = True

    def __post_init__(self) -> None:
        require_positive(self.scale, "scale")
        self.noise_size = self.free.shape[-1]

    def draw(self, noise: tf.Tensor | None) -> Sample:
        noise = self.full_noise(noise)
        return tf.convert_to_tensor(self.loc), self.scale * noise, self.log_density(noise)

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return self.log_density(self.standardize(anchor, offset))

    def full_noise(self, noise: tf.Tensor | None) -> tf.Tensor:
        """The noise with all of the batch axes; zero for the greedy action."""
        if noise is None:
            return tf.zeros_like(self.loc)
        short = needs_broadcast(noise.shape, self.loc.shape)
        return noise + tf.zeros_like(self.loc) if short else noise

    def standardize(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """The noise that leads to `anchor + offset`."""
        return ((anchor - self.loc) + offset) / self.scale

    def log_density(self, noise: tf.Tensor) -> tf.Tensor:
        """That of the point for this noise."""
        return self.sum(special.normal_log_density(noise) - tf.math.log(self.scale))

    def broadcast(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`loc` and `scale` with one shape."""
        return self.loc + tf.zeros_like(self.scale), self.scale + tf.zeros_like(self.loc)

    def bijectors(self) -> list[tfp.bijectors.Bijector]:
        """The map from noise to a point, as a `tfb.Chain` takes it."""
        return [tfb.Shift(self.loc), tfb.Scale(self.scale)]

    def entropy(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        loc, scale = self.broadcast()
        normal = tf.math.log(scale) + (special.HALF_LOG_2PI + 0.5)
        return self.sum(normal + bounds.expected_log_det(loc, scale))

    def mean(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        return bounds.expected_value(*self.broadcast())

    def variance(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        loc, scale = self.broadcast()
        nodes = _NODES.reshape(-1, *[1] * loc.shape.rank).astype(bounds.low.dtype)
        weights = np.exp(-0.5 * nodes**2) / np.exp(-0.5 * nodes**2).sum()
        moves = bounds.forward(loc + scale * nodes) - bounds.forward(loc)
        moves -= tf.reduce_sum(moves * weights, axis=0)
        variance = tf.reduce_sum(tf.square(moves) * weights, axis=0)
        return tf.where(np.isinf(bounds.low) & np.isinf(bounds.high), tf.square(scale), variance)

    def exact_kl(self, p: Source, q: Source) -> tf.Tensor | None:
        if not (isinstance(p, Normal) and isinstance(q, Normal)):
            return None
        ratio = p.scale / q.scale
        spread = 0.5 * (ratio - 1.0) * (ratio + 1.0) - tf.math.log(ratio)
        return p.sum(0.5 * tf.square((p.loc - q.loc) / q.scale) + spread)


@dataclasses.dataclass(eq=False)
class Pushforward(Source):
    """The image of `source` under `flow`.

    The flow is a bijector's snapshot, or a power of two for each dimension, which scales a point
    without rounding it.
    """

    source: Source
    flow: Snapshot | npt.NDArray[np.float64]
    ranks: ClassVar = {"source": 0}

    def __post_init__(self) -> None:
        self.noise_size, self.is_smooth = self.source.noise_size, self.source.is_smooth
        self.is_reparameterized = self.source.is_reparameterized

    def draw(self, noise: tf.Tensor | None) -> Sample:
        return self._forward(*self.source.draw(noise))

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        if not isinstance(self.flow, Snapshot):
            return self.source.score(anchor / self.flow, offset / self.flow) - self._log_factor()
        point, log_det = self.flow.run(anchor + offset, inverse=True)
        return self.source.score(point, tf.zeros_like(point)) + log_det

    def points(self, batch_rank: int, sign: float = 1.0, count: int = ESTIMATE_SAMPLES) -> Points:
        *sample, weights = self.source.points(batch_rank, sign, count)
        return Points(*self._forward(*sample), weights)

    def _forward(self, anchor: tf.Tensor, offset: tf.Tensor, log_density: tf.Tensor) -> Sample:
        if not isinstance(self.flow, Snapshot):
            return anchor * self.flow, offset * self.flow, log_density - self._log_factor()
        point, log_det = self.flow.run(anchor + offset)
        return point, tf.zeros_like(point), log_density - log_det

    def _log_factor(self) -> float:
        return float(np.log(np.abs(np.asarray(self.flow)))[self.free].sum())


class Bounded(Distribution):
    """`bounds(flow(source))`. The public continuous distributions only choose the three.

    The record of a draw is the source's anchor and offset, `[..., 2, D]`. With a flow, the point
    after it comes before them.

    Args:
        source: What is drawn.
        spec: A spec of `D` numbers.
        flow: A map of all vectors onto themselves, or `None`.
        record: See `with_record`.
        support: `spec` with narrower bounds, if the values fill only a part of it.
        name: The distribution's name.
        parameters: A subclass's own arguments.
    """

    _parameter_properties = declare(source=0, flow=None, record=2)
    _has_mass_on_bounds = False

    def __init__(
        self,
        source: Source,
        spec: Spec,
        flow: Snapshot | None = None,
        record: tf.Tensor | None = None,
        support: Spec | None = None,
        name: str | None = None,
        *,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self.source, self.flow, self.record, self.support = source, flow, record, support or spec
        self.bounds, self.noise_size = bounds_of(self.support, source.dtype), source.noise_size
        self.record_spec = Spec((2 if flow is None else 3, spec.size), self.bounds.low.dtype)
        own = parameters or dict(source=source, spec=spec, flow=flow, support=support)
        reparameterized = source.is_reparameterized and not self._has_mass_on_bounds
        super().__init__(spec, dict(own, record=record, name=name), reparameterized)

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.full(self.noise_size, self.source.is_smooth)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        noise = None if noise is None else tf.cast(noise, self.bounds.dtype)
        anchor, offset, log_density = self.source.draw(noise)
        point = anchor + offset
        if anchor.shape != offset.shape:
            anchor = tf.broadcast_to(anchor, tf.shape(offset))
        record = [anchor, offset]
        if self.flow is not None:
            point, log_det = self.flow.run(point)
            log_density, record = log_density - log_det, [point, *record]
        return Draw(
            unflatten_event(self._to_bounds(point), self.spec),
            log_density - self._log_det(point),
            tf.stop_gradient(tf.stack(record, axis=-2)),
        )

    def score(self, value: tf.Tensor) -> tf.Tensor:
        value = flatten_event(tf.cast(value, self.bounds.dtype), self.spec)
        # The identity keeps TFP's cache from answering in place of the inverse.
        inverted = self.bounds.inverse(tf.identity(value))
        if self.flow is None or self.record is None:
            anchor, offset = self._recall(value, inverted)
            log_prob = self._unbounded().score(anchor, offset) - self._log_det(anchor + offset)
            return self._within_support(value, log_prob)
        point, anchor, offset = tf.unstack(self.record, num=3, axis=-2)
        point = tf.where(self._leads_to(point, value), point, inverted)
        before, log_det = self.flow.run(point, inverse=True)
        # While the flow is the one that drew it, the pair is that point without rounding.
        slack = _ROUND_TRIP * np.finfo(self.bounds.low.dtype).eps * (1.0 + tf.abs(before))
        exact, held = tf.abs(before - (anchor + offset)) <= slack, tf.stop_gradient(before)
        anchor, offset = tf.where(exact, anchor, held), offset * tf.cast(exact, held.dtype)
        log_density = self.source.score(anchor, offset + (before - held))
        return self._within_support(value, log_density + log_det - self._log_det(point))

    def with_record(self, record: tf.Tensor) -> Distribution:
        record = tf.cast(record, self.bounds.dtype)
        if not record.shape[-2:].is_compatible_with(self.record_spec.shape):
            rows, size = self.record_spec.shape
            raise ValueError(f"record: expected shape (..., {rows}, {size}), got {record.shape}.")
        return self.copy(record=tf.stop_gradient(record))

    def standard(self) -> Distribution:
        prior = self._unbounded().standard([*batch_sizes(self), self.spec.size])
        if isinstance(prior, Normal) and self.support == self.spec:
            return SquashedNormal(prior.loc, prior.scale, spec=self.spec)
        return Bounded(prior, self.spec, support=self.support)

    def diagnostics(self) -> dict[str, tf.Tensor]:
        source = self._unbounded()
        anchor, offset, _ = source.draw(source.fixed_noise(self.batch_shape.rank))
        anchor += tf.zeros_like(offset)  # Gives it the samples' axis.
        value = self._to_bounds(anchor + offset)
        width = _SATURATED * self.bounds.high - _SATURATED * self.bounds.low
        margin = np.where(np.isfinite(width), width, _SATURATED).astype(width.dtype)
        near = (value < self.bounds.low + margin) | (value > self.bounds.high - margin)
        free = max(int(self.bounds.free.sum()), 1)
        return {
            "entropy": self.entropy(),
            "scale": source.sum(tf.math.reduce_std((anchor - anchor[0]) + offset, axis=0)) / free,
            "saturation": source.sum(tf.reduce_mean(tf.cast(near, value.dtype), axis=0)) / free,
        }

    def _entropy(self) -> tf.Tensor:
        return self._unbounded().entropy(self.bounds, self.batch_shape.rank)

    def _mean(self) -> tf.Tensor:
        return self._as_statistic(self._unbounded().mean(self.bounds, self.batch_shape.rank))

    def _variance(self) -> tf.Tensor:
        return self._as_statistic(self._unbounded().variance(self.bounds, self.batch_shape.rank))

    def _as_statistic(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.cast(unflatten_event(flat, self.spec), self.dtype)

    def _unbounded(self) -> Source:
        """The density of the point just before the bounds."""
        source = self.source
        return source if self.flow is None else Pushforward(source, self.flow, free=source.free)

    def _to_bounds(self, point: tf.Tensor) -> tf.Tensor:
        return self.bounds.forward(point)

    def _log_det(self, point: tf.Tensor) -> tf.Tensor:
        return self.source.sum(self.bounds.forward_log_det_jacobian(point))

    def _leads_to(self, point: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return tf.abs(self._to_bounds(point) - value) <= tolerance(self.support, value)

    def _recall(self, value: tf.Tensor, inverted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The recorded point in the dimensions where it led to `value`, else `inverted`."""
        zero = tf.zeros_like(inverted)
        if self.record is None:
            return inverted, zero
        anchor, offset = tf.unstack(self.record, num=2, axis=-2)
        recorded = self._leads_to(anchor + offset, value)
        return tf.where(recorded, anchor, inverted), tf.where(recorded, offset, zero)

    def _within_support(self, value: tf.Tensor, log_prob: tf.Tensor) -> tf.Tensor:
        slack = tolerance(self.support, value)
        outside = (value + slack < self.bounds.low) | (value - slack > self.bounds.high)
        impossible = tf.constant(-np.inf, log_prob.dtype)
        return tf.where(tf.reduce_any(outside, axis=-1), impossible, log_prob)


class BoundedNormal(Bounded):
    """A diagonal normal that a subclass squashes or clips into the bounds."""

    _parameter_properties = declare(loc=1, scale=1, record=2)
    source: Normal

    def __init__(
        self,
        loc: TensorLike,
        scale: TensorLike,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spec: Spec | None = None,
        record: tf.Tensor | None = None,
        name: str | None = None,
    ) -> None:
        normal, own = make_source(Normal, loc, scale, low, high, spec)
        self.loc, self.scale = normal.loc, normal.scale
        given = dict(loc=self.loc, scale=self.scale, low=low, high=high, spec=spec)
        super().__init__(normal, own, record=record, name=name, parameters=given)

    def standard(self) -> Distribution:
        loc, scale = self.source.broadcast()
        return self.copy(loc=tf.zeros_like(loc), scale=tf.ones_like(scale), record=None)


class SquashedNormal(BoundedNormal):
    """`bounds(loc + scale * noise)` for standard normal noise; the last axis is the event.

    It is `Transformed` with no bijector. `sample_and_log_prob` is exact however far the sample
    saturates. `log_prob` of a value on a bound is finite. Entropy, mean and variance are those
    of the squashed value, by quadrature.

    Args:
        loc: The mean before squashing, `[..., D]`, float32 or float64.
        scale: The standard deviation before squashing, broadcast with `loc`.
        low: Constant lower bounds, a scalar or `[D]`; may be infinite.
        high: Constant upper bounds, likewise.
        spec: In place of `low` and `high`, a spec of `D` numbers, which also gives
            values their shape and dtype.
        record: See `with_record`.
        name: The distribution's name.
    """

    @property
    def bijector(self) -> tfp.bijectors.Bijector:
        """The whole chain that takes standard normal noise `[..., D]` to a flat value."""
        return tfb.Chain([self.bounds, *self.source.bijectors()])


@tfp.distributions.RegisterKL(Bounded, Bounded)
def _kl(p: Bounded, q: Bounded, name: str | None = None) -> tf.Tensor:
    """The shared bounds cancel. Without a formula, it is from fixed samples of both."""
    require_same_spec(p.support, q.support)
    if p._has_mass_on_bounds != q._has_mass_on_bounds:
        raise TypeError(f"{p.name} and {q.name} differ in having mass on the bounds: no KL.")
    first, second = p._unbounded(), q._unbounded()
    for each in (first, second):
        if (exact := each.exact_kl(first, second)) is not None:
            return exact
    rank = max(p.batch_shape.rank, q.batch_shape.rank)
    of_p, of_q = first.points(rank), second.points(rank, -1.0)

    # With r = q / p, KL is the mean of (r - 1 - log r) / (1 + r) under p plus that under q.
    # No term is negative or grows with r, and at p = q the Hessian is the Fisher matrix.
    def term(log_r: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(log_r) - tf.sigmoid(-log_r) * (1.0 + log_r)

    total = of_p.mean(term(second.score(of_p.anchor, of_p.offset) - of_p.log_density))
    total += of_q.mean(term(of_q.log_density - first.score(of_q.anchor, of_q.offset)))
    # Rounding can leave it just below zero, where a plain clip would lose the Hessian.
    return total + tf.stop_gradient(tf.nn.relu(-total))


def counting(distribution: Distribution, elements: tf.Tensor) -> Distribution:
    """A copy whose log-prob, entropy and KL count only the `elements`, bool `[..., size]`.

    That takes independent elements. Any other distribution is returned, and counts all.
    """
    if not isinstance(distribution, Bounded) or distribution.flow is not None:
        return distribution
    if not distribution.source.has_independent_elements:
        return distribution
    copy, free = distribution.copy(), distribution.bounds.free
    copy.source = dataclasses.replace(copy.source, free=elements if free.all() else elements & free)
    return copy


def make_source(
    kind: type[_Kind],
    first: TensorLike,
    second: TensorLike,
    low: TensorLike,
    high: TensorLike,
    spec: Spec | None,
) -> tuple[_Kind, Spec]:
    """A source with two parameters, and its values' spec, from a public constructor's arguments."""
    one, other = as_parameters(first, second)
    shape = tf.broadcast_static_shape(one.shape, other.shape)
    if not shape.rank or shape[-1] is None:
        raise ValueError(f"Expected parameters with a last axis of known size, got {shape}.")
    size = shape[-1]
    if spec is None:
        low, high = constant_bound(low, "low"), constant_bound(high, "high")
        if not {low.shape, high.shape} <= {(), (1,), (size,)}:
            raise ValueError(
                f"Expected bounds of shape () or ({size},), got {low.shape} and {high.shape}."
            )
        with np.errstate(over="ignore"):
            spec = Spec((size,), one.dtype.as_numpy_dtype, low, high)
    if not spec.is_continuous or spec.size != size:
        raise ValueError(f"Expected a floating-point spec of {size} numbers, got {spec}.")
    make: Any = kind
    return make(one, other, free=bounds_of(spec, one.dtype).free), spec


def require_positive(value: tf.Tensor, name: str) -> None:
    """Refuses a parameter that is already known not to be positive."""
    if tf.executing_eagerly() and tf.reduce_any(value <= 0):
        raise ValueError(f"{name}: expected positive numbers, got {np.min(value)}.")
