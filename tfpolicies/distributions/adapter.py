"""Turns TFP's distributions into ours, which have the same density and draw from our noise."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import choices, rows
from tfpolicies._core.layout import Layout
from tfpolicies.bijectors.bounds import Bounds, bounds_of
from tfpolicies.bijectors.chains import Link, unchain
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.beta import Beta, LogitBeta
from tfpolicies.distributions.bounded import Bounded, Normal, Pushforward, Source, SquashedNormal
from tfpolicies.distributions.categorical import Bernoulli, Categorical
from tfpolicies.distributions.distribution import Distribution, batch_sizes
from tfpolicies.distributions.sources import CorrelatedNormal, Mixture
from tfpolicies.distributions.transformed import Transformed
from tfpolicies.specs import Array, Nest, Spec

tfb, tfd = tfp.bijectors, tfp.distributions
TfpDistribution: TypeAlias = tfp.distributions.Distribution
Sizes = Sequence[rows.Size]

_DISCRETE = (tfd.Categorical, tfd.Bernoulli)
_PLAIN = (tfd.Normal, tfd.MultivariateNormalDiag, tfd.MultivariateNormalTriL, tfd.Beta, *_DISCRETE)
_WRAPPERS = (tfd.Independent, tfd.MixtureSameFamily, tfd.TransformedDistribution)
_FAMILIES = {each: each for each in (*_PLAIN, *_WRAPPERS)}
# Around a part that is no composite tensor, a wrapper class makes an instance of its base.
_FAMILIES.update({each.__bases__[0]: each for each in _WRAPPERS})
# A user's subclass that has none of these keeps its parent's density.
_DENSITY = {"log_prob", "_log_prob", "prob", "_prob", "sample", "_sample_n"}
# A shift and a scale that were meant to give the action's bounds miss them by about this share.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_ARITHMETIC: dict[str, np.ufunc] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
}


class _Support(NamedTuple):
    """The map `Bounds(low, high)(factor * x)`; each field is flat, `[D]`."""

    low: Array
    high: Array
    factor: Array


def is_tfps(value: object) -> bool:
    """Whether it is a TFP distribution, and not one of ours."""
    return isinstance(value, tfd.Distribution) and not isinstance(value, Distribution)


def adapt(given: Nest, spec: Spec, subject: str, mask: tf.Tensor | None = None) -> Nest:
    """Ours for a TFP distribution of `N` rows, summed over each row; anything else as it is.

    Args:
        given: What a head or a policy's `forward` returned for one action leaf.
        spec: The leaf's spec.
        subject: What errors begin with.
        mask: The legal choices of a discrete leaf, bool `[N, *spec.shape, K]`.
    """
    if not is_tfps(given):
        return given
    try:
        adapted = _convert(given, spec, 1, mask)
        if spec.is_continuous and given.dtype != tf.float32:
            raise TypeError(f"expected float32 parameters, got {given.dtype.name}.")
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: cannot use this {_name(given)}: {error}") from error
    return adapted


def adapt_parts(parts: Nest, action: Layout) -> Nest:
    """`adapt` for each leaf of an action."""
    if not any(map(is_tfps, tree.flatten(parts))):
        return parts
    if is_tfps(parts) and not isinstance(action.nest, Spec):
        raise TypeError(
            f"forward: expected one distribution for each of {action.names}, in the action's "
            f"structure, got a {_name(parts)}."
        )
    return action.unflatten(map(adapt, action.flatten(parts), action.specs, action.names))


def _convert(
    given: TfpDistribution, spec: Spec, batch_rank: int, mask: tf.Tensor | None = None
) -> Distribution:
    """The axes after the first `batch_rank` are a value's elements; a scalar serves them all."""
    base, steps = _unwrap(given)
    shape = given.batch_shape.concatenate(given.event_shape)
    event = tuple(shape[batch_rank:]) if shape.rank else (spec.size,)
    fits = event == spec.shape or event == (spec.size,) or (not event and spec.size == 1)
    if not fits or given.batch_shape.rank < batch_rank:
        raise ValueError(
            f"expected a batch axis and then values of shape {spec.shape}, got batch shape "
            f"{given.batch_shape} and event shape {given.event_shape}."
        )
    if (_family(base) in _DISCRETE) == spec.is_continuous:
        raise ValueError(f"its values are not of the kind that {spec} holds.")
    batch = batch_sizes(given)[:batch_rank]
    if spec.is_continuous:
        return _continuous(base, steps, spec, batch, event)
    if steps:
        raise ValueError("a choice needs no bijector: category k is the action spec.low + k.")
    return _discrete(base, spec, batch, event, mask)


def _unwrap(given: TfpDistribution) -> tuple[TfpDistribution, list[Link]]:
    """The innermost distribution, and the steps that its samples then go through."""
    family = _family(given)
    if family is tfd.Independent:
        return _unwrap(given.distribution)
    if family is tfd.TransformedDistribution:
        base, steps = _unwrap(given.distribution)
        return base, [*steps, *unchain(given.bijector)]
    if family is tfd.MixtureSameFamily:
        components = given.components_distribution
        inner, steps = _unwrap(components)
        if _family(inner) in (*_DISCRETE, tfd.MixtureSameFamily):
            raise TypeError(f"a mixture's components can be normal or Beta, got {_name(inner)}.")
        # The bounds are the same for all components, so they can come after the mixing.
        if _split(steps, components.event_shape)[0]:
            raise ValueError(
                "a mixture's components can only be squashed into bounds. Put other bijectors in "
                "a TransformedDistribution around the whole mixture."
            )
        return given, steps
    # Our Beta is a density on the real line, squashed by a tanh.
    return given, [Link(Bounds(0.0, 1.0))] if family is tfd.Beta else []


def _discrete(
    base: TfpDistribution,
    spec: Spec,
    batch: Sizes,
    event: Sequence[int],
    mask: tf.Tensor | None,
) -> Distribution:
    given = tf.convert_to_tensor(base.probs if base.logits is None else base.logits)
    is_flag = _family(base) is tfd.Bernoulli
    count, wanted = 2 if is_flag else given.shape[-1], choices.exists(spec).shape[-1]
    if count != wanted:
        raise ValueError(f"expected {wanted} categories for {spec}, got {count}.")
    if is_flag and base.logits is not None:
        return Bernoulli(_shaped(given, [*batch, *event], [*batch, *spec.shape]), mask, spec=spec)
    given = tf.stack([1.0 - given, given], axis=-1) if is_flag else given
    given = _shaped(given, [*batch, *event, count], [*batch, *spec.shape, count])
    return Categorical(
        **{"probs" if base.logits is None else "logits": given}, mask=mask, spec=spec
    )


def _continuous(
    base: TfpDistribution, steps: Sequence[Link], spec: Spec, batch: Sizes, event: Sequence[int]
) -> Distribution:
    steps, ends = _split(steps, event)
    if steps and tuple(event) != (spec.size,):
        raise ValueError(
            f"{type(steps[0].bijector).__name__} must act on flat values [N, {spec.size}], got "
            f"values of shape {tuple(event)}. They are reshaped for you afterwards."
        )
    # A normal takes in leading shifts and scales, so that a tiny scale stays exact.
    is_diagonal = _family(base) in (tfd.Normal, tfd.MultivariateNormalDiag)
    affine = list(itertools.takewhile(_is_affine, steps)) if is_diagonal else []
    parts = [tfb.Invert(s.bijector) if s.inverted else s.bijector for s in steps[len(affine) :]]
    is_scaled, flow = np.any(ends.factor != 1), None
    if parts:  # It refuses a step that bounds the values in a way that `_split` does not know.
        parts += [tfb.Scale(ends.factor.astype(np.float32))] if is_scaled else []
        free = Bounds(ends.low, ends.high).free
        flow = Snapshot.take(tfb.Chain(parts[::-1]), None, free, base.dtype)
    support = _within(ends, spec)
    source = _source(base, bounds_of(support, base.dtype).free, [*batch, *event], batch)
    if isinstance(source, Normal):
        if is_scaled and not parts:
            affine.append(Link(tfb.Scale(tf.constant(ends.factor, base.dtype))))
        source = functools.reduce(_moved, affine, source)
    elif is_scaled and not parts:
        source = Pushforward(source, ends.factor, free=source.free)
    # Where we have a public class for it, users get that one's attributes.
    if support == spec and isinstance(source, Normal):
        kind = functools.partial(Transformed, bijector=flow) if parts else SquashedNormal
        return kind(source.loc, source.scale, spec=spec)
    if support == spec and isinstance(source, LogitBeta) and not parts:
        return Beta(source.alpha, source.beta, spec=spec)
    return Bounded(source, spec, flow, support=support, name=_name(base))


def _is_affine(step: Link) -> bool:
    return not step.inverted and type(step.bijector) in (tfb.Shift, tfb.Scale)


def _moved(normal: Normal, step: Link) -> Normal:
    """A diagonal normal after a `Shift` or a `Scale`."""
    bijector = step.bijector
    if isinstance(bijector, tfb.Shift):
        return Normal(normal.loc + bijector.shift, normal.scale, free=normal.free)
    factor = tf.exp(bijector.log_scale) if bijector.scale is None else bijector.scale
    return Normal(normal.loc * factor, normal.scale * tf.abs(factor), free=normal.free)


def _source(base: TfpDistribution, free: Array, shape: Sizes, batch: Sizes) -> Source:
    """Ours for a `base` whose samples broadcast to `shape`, with these elements as `batch`."""
    family = _family(base)
    if family is tfd.MixtureSameFamily:
        return _mixture(base, free, shape, batch)

    def flat(parameter: tf.Tensor | None, default: float = 0.0) -> tf.Tensor:
        parameter = tf.convert_to_tensor(default if parameter is None else parameter, base.dtype)
        return _shaped(parameter, shape, [*batch, free.size])

    if family is tfd.Beta:
        return LogitBeta(flat(base.concentration1), flat(base.concentration0), free=free)
    if family is tfd.Normal:
        return Normal(flat(base.loc), flat(base.scale), free=free)
    if family is tfd.MultivariateNormalDiag or base.scale_tril is None:
        return Normal(flat(base.loc), tf.abs(flat(base.scale.diag_part())), free=free)
    if base.event_shape != [free.size]:
        raise ValueError(f"expected one covariance of all {free.size} numbers, got {base}.")
    tril = tf.convert_to_tensor(base.scale_tril)
    tril = _shaped(tril, [*shape, free.size], [*batch, free.size, free.size])
    return CorrelatedNormal(flat(base.loc), tril, free=free)


def _mixture(base: TfpDistribution, free: Array, shape: Sizes, batch: Sizes) -> Source:
    selector, components = base.mixture_distribution, base.components_distribution
    if not isinstance(selector, Categorical) and _family(selector) is not tfd.Categorical:
        raise TypeError(f"a mixture's selector must be a Categorical, got {_name(selector)}.")
    event, count = list(base.event_shape), components.batch_shape[-1]
    outer, size = shape[: len(shape) - len(event)], math.prod(event)
    grouped = [*batch, free.size // size, count]
    if size < free.size and not free.all():
        raise ValueError("a mixture for each dimension needs low < high in all.")
    if not isinstance(selector, Categorical) and selector.logits is None:
        selector = Categorical(probs=selector.probs)  # Its log of zero has no NaN gradient.
    return Mixture(
        _shaped(selector.logits_parameter(), [*outer, count], grouped),
        _source(_unwrap(components)[0], free[:size], [*outer, count, *event], grouped),
        free=free,
    )


def _split(steps: Sequence[Link], shape: Sequence[int]) -> tuple[Sequence[Link], _Support]:
    """The steps before the first that squashes, and what the rest do to values of `shape`."""
    steps = [step for step in steps if type(step.bijector) is not tfb.Identity]
    at = next((index for index, step in enumerate(steps) if _squashes(step)), len(steps))
    fields = _squash(steps[at].bijector) if steps[at:] else (-np.inf, np.inf, 1.0)
    low, high, factor = (_constant(each, shape) for each in fields)
    for step in steps[at + 1 :]:
        bijector = step.bijector
        if type(bijector) is tfb.Shift:
            shift = _constant(bijector.shift, shape) * (-1 if step.inverted else 1)
            low, high = low + shift, high + shift
        elif type(bijector) is tfb.Scale and np.isfinite([low, high]).all():
            if bijector.scale is None:
                scale = np.exp(_constant(bijector.log_scale, shape))
            else:
                scale = _constant(bijector.scale, shape)
            low, high = np.sort([low, high] * scale ** (-1 if step.inverted else 1), axis=0)
            factor = np.where(scale < 0, -factor, factor)
        else:
            raise ValueError(
                f"{type(bijector).__name__} acts on values that are already bounded, where only a "
                "Shift can, or a Scale between two bounds. Put it before the squashing bijector."
            )
    return steps[:at], _Support(low, high, factor)


def _squashes(step: Link) -> bool:
    """Whether the step is one that `Bounds` can stand for."""
    kinds = (tfb.Tanh, tfb.Sigmoid, tfb.Softplus, Bounds)
    return type(step.bijector) in kinds and not step.inverted


def _within(support: _Support, spec: Spec) -> Spec:
    """`spec`, narrowed to the support, which must lie inside it up to rounding."""
    wanted, found = bounds_of(spec), Bounds(*support[:2])
    ends = np.abs(np.array([wanted.low, wanted.high], np.float64))
    slack = _ROUNDING * np.where(np.isfinite(ends), ends, 0.0).max(axis=0)
    if np.any(found.low < wanted.low - slack) or np.any(found.high > wanted.high + slack):
        raise ValueError(
            f"its values lie between {found.low} and {found.high}, which leaves the action's "
            f"bounds, {wanted.low} and {wanted.high}. Return tfd.TransformedDistribution(normal, "
            "bijectors.Bounds(spec.low, spec.high)), or distributions.Transformed(loc, scale, "
            "spec=spec). A Beta takes tfb.Chain([tfb.Shift(low), tfb.Scale(high - low)])."
        )
    low = np.where(found.low <= wanted.low + slack, spec.low.reshape(-1), found.low)
    high = np.where(found.high >= wanted.high - slack, spec.high.reshape(-1), found.high)
    return Spec(spec.shape, spec.dtype, low.reshape(spec.shape), high.reshape(spec.shape))


def _constant(value: object, shape: Sequence[int]) -> Array:
    """A number that decides the bounds, for each element of a value of `shape`; flat."""
    known = _evaluate(value)
    if known is not None:
        with contextlib.suppress(ValueError):
            ones = [1] * (known.ndim - len(shape))
            return np.broadcast_to(known, [*ones, *shape]).reshape(-1)
    raise ValueError(
        "the bijectors that set the bounds must take constants that broadcast to "
        f"{tuple(shape)}, got {value}. For bounds that vary, use the policy's bounds_key."
    )


def _evaluate(value: Any) -> Array | None:
    """The value, if it is known before the graph runs. TensorFlow itself folds no arithmetic."""
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    if known is None and tf.is_symbolic_tensor(value) and value.op.type in _ARITHMETIC:
        inputs = [_evaluate(each) for each in value.op.inputs]
        if all(each is not None for each in inputs):
            known = _ARITHMETIC[value.op.type](*inputs)
    return None if known is None else np.asarray(known, np.float64)


def _squash(bijector: tfp.bijectors.Bijector) -> tuple[object, object, float]:
    if isinstance(bijector, Bounds):
        return bijector.low, bijector.high, 1.0
    if isinstance(bijector, tfb.Tanh):
        return -1.0, 1.0, 1.0
    low = 0.0 if bijector.low is None else bijector.low
    if isinstance(bijector, tfb.Sigmoid):  # sigmoid(x) = (1 + tanh(x / 2)) / 2
        return low, 1.0 if bijector.high is None else bijector.high, 0.5
    if bijector.hinge_softness is not None:
        raise ValueError("Softplus can have no hinge_softness. Put a Scale before it.")
    return low, np.inf, 1.0


def _family(given: TfpDistribution) -> type:
    for kind in type(given).__mro__:
        if kind in _FAMILIES:
            return _FAMILIES[kind]
        if kind.__module__.startswith("tensorflow_probability.") or _DENSITY & vars(kind).keys():
            break
    names = ", ".join(each.__name__ for each in (*_PLAIN, *_WRAPPERS))
    advice = "Use one of those, or write a subclass of tfpolicies.distributions.Distribution."
    if isinstance(given, Distribution):
        raise TypeError(f"{_name(given)} is ours: return it as it is, or use only TFP's parts.")
    if _name(given) == "Sample":
        advice = "For repeated normals, use MultivariateNormalDiag."
    raise TypeError(
        f"{_name(given)} is not among the families of TFP that can draw from our noise: {names}. "
        + advice
    )


def _name(given: TfpDistribution) -> str:
    return type(given).__name__.lstrip("_")


def _shaped(parameter: tf.Tensor, full: Sizes, wanted: Sizes) -> tf.Tensor:
    """The parameter, broadcast to `full` and then reshaped to `wanted`."""

    def known(sizes: Sizes) -> list[int | None]:
        return [None if tf.is_tensor(size) else size for size in sizes]

    if parameter.shape.as_list() != known(full):
        parameter += tf.zeros(tf.cast(list(full), tf.int32), parameter.dtype)
    if known(full) != known(wanted):
        parameter = tf.reshape(parameter, tf.cast(list(wanted), tf.int32))
    return parameter


def _like(given: TfpDistribution, ours: Distribution) -> Distribution:
    """`given` over the space of `ours`, whose values its last axes must hold."""
    if not isinstance(ours.spec, Spec):
        raise TypeError(f"No KL between a nest of values and a {_name(given)}: compare its parts.")
    shape, event = given.batch_shape.concatenate(given.event_shape), ours.spec.shape
    has_event = tuple(shape[shape.rank - len(event) :]) == event
    return _convert(given, ours.spec, max(shape.rank - len(event) * has_event, 0))


def _kl_to(p: Distribution, q: TfpDistribution, name: str | None = None) -> tf.Tensor:
    return p.kl_divergence(_like(q, p))


def _kl_from(p: TfpDistribution, q: Distribution, name: str | None = None) -> tf.Tensor:
    return _like(p, q).kl_divergence(q)


for _kind in _FAMILIES:
    tfd.RegisterKL(Distribution, _kind)(_kl_to)
    tfd.RegisterKL(_kind, Distribution)(_kl_from)
