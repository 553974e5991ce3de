"""Turns TFP's distributions into ours, which have the same density and draw from our noise."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import choices, tensors
from tfpolicies._core.layout import Layout
from tfpolicies.bijectors.bounds import Bounds
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.bijectors.steps import Step, unchain
from tfpolicies.distributions import support
from tfpolicies.distributions.beta import Beta
from tfpolicies.distributions.bounded import Bounded
from tfpolicies.distributions.categorical import Bernoulli, Categorical
from tfpolicies.distributions.correlated import CorrelatedNormal
from tfpolicies.distributions.distribution import Distribution
from tfpolicies.distributions.mapped import Mapped, Narrowed
from tfpolicies.distributions.mixture import Mixture
from tfpolicies.distributions.squashed_normal import SquashedNormal
from tfpolicies.distributions.transformed import Transformed
from tfpolicies.specs import Nest, Spec

tfb, tfd = tfp.bijectors, tfp.distributions
Foreign: TypeAlias = tfp.distributions.Distribution
Sizes = Sequence[tensors.Size]

_DISCRETE = (tfd.Categorical, tfd.Bernoulli)
_PLAIN = (tfd.Normal, tfd.MultivariateNormalDiag, tfd.MultivariateNormalTriL, tfd.Beta, *_DISCRETE)
_WRAPPERS = (tfd.Independent, tfd.MixtureSameFamily, tfd.TransformedDistribution)
_FAMILIES = {each: each for each in (*_PLAIN, *_WRAPPERS)}
# Around a part that is no composite tensor, a wrapper class makes an instance of its base.
_FAMILIES.update({each.__bases__[0]: each for each in _WRAPPERS})
# A user's subclass that has none of these keeps its parent's density.
_DENSITY = {"log_prob", "_log_prob", "prob", "_prob", "sample", "_sample_n"}


def is_foreign(value: object) -> bool:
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
    if not is_foreign(given):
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
    if not any(map(is_foreign, tree.flatten(parts))):
        return parts
    if is_foreign(parts) and not isinstance(action.nest, Spec):
        raise TypeError(
            f"forward: expected one distribution for each of {action.names}, in the action's "
            f"structure, got a {_name(parts)}."
        )
    return action.unflatten(map(adapt, action.flatten(parts), action.specs, action.names))


def _convert(
    given: Foreign, spec: Spec, batch_rank: int, mask: tf.Tensor | None = None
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
    batch = _batch_sizes(given)[:batch_rank]
    if spec.is_continuous:
        return _continuous(base, steps, spec, batch, event)
    if steps:
        raise ValueError("a choice needs no bijector: category k is the action spec.low + k.")
    return _discrete(base, spec, batch, event, mask)


def _unwrap(given: Foreign) -> tuple[Foreign, list[Step]]:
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
        if support.split(steps, components.event_shape)[0]:
            raise ValueError(
                "a mixture's components can only be squashed into bounds. Put other bijectors in "
                "a TransformedDistribution around the whole mixture."
            )
        return given, steps
    # Our Beta is a density on the real line, squashed by a tanh.
    return given, [Step(Bounds(0.0, 1.0))] if family is tfd.Beta else []


def _discrete(
    base: Foreign,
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
    base: Foreign, steps: Sequence[Step], spec: Spec, batch: Sizes, event: Sequence[int]
) -> Distribution:
    steps, ends = support.split(steps, event)
    if steps and tuple(event) != (spec.size,):
        raise ValueError(
            f"{type(steps[0].bijector).__name__} must act on flat values [N, {spec.size}], got "
            f"values of shape {tuple(event)}. They are reshaped for you afterwards."
        )
    # A normal takes in leading shifts and scales, so that a tiny scale stays exact.
    is_diagonal = _family(base) in (tfd.Normal, tfd.MultivariateNormalDiag)
    affine = list(itertools.takewhile(_is_affine, steps)) if is_diagonal else []
    parts = [tfb.Invert(s.bijector) if s.inverted else s.bijector for s in steps[len(affine) :]]
    is_scaled = np.any(ends.factor != 1)
    if parts:  # It refuses a step that bounds the values in a way that `support` does not know.
        parts += [tfb.Scale(ends.factor.astype(np.float32))] if is_scaled else []
        free = Bounds(ends.low, ends.high).free
        bijector = Snapshot.take(tfb.Chain(parts[::-1]), None, free, base.dtype)
    own = support.within(ends, spec)
    result = functools.reduce(_moved, affine, _density(base, own, [*batch, *event], batch))
    if parts and isinstance(result, SquashedNormal):
        result = Transformed(result.loc, result.scale, bijector, spec=own)
    elif parts:
        result = Mapped(result, bijector, np.ones_like(ends.factor), own)
    elif is_scaled and isinstance(result, SquashedNormal):
        result = result.copy(loc=result.loc * ends.factor, scale=result.scale * abs(ends.factor))
    elif is_scaled:
        result = Mapped(result, None, ends.factor, own)
    return result if own == spec else Narrowed(result, spec)


def _is_affine(step: Step) -> bool:
    return not step.inverted and type(step.bijector) in (tfb.Shift, tfb.Scale)


def _moved(normal: Bounded, step: Step) -> Bounded:
    """A diagonal normal after a `Shift` or a `Scale`."""
    bijector = step.bijector
    if isinstance(bijector, tfb.Shift):
        return normal.copy(loc=normal.loc + bijector.shift)
    factor = tf.exp(bijector.log_scale) if bijector.scale is None else bijector.scale
    return normal.copy(loc=normal.loc * factor, scale=normal.scale * tf.abs(factor))


def _density(base: Foreign, spec: Spec, shape: Sizes, batch: Sizes) -> Bounded:
    """Ours for a `base` whose samples broadcast to `shape`, with these elements as `batch`."""
    family = _family(base)
    if family is tfd.MixtureSameFamily:
        return _mixture(base, spec, shape, batch)

    def flat(parameter: tf.Tensor | None, default: float = 0.0) -> tf.Tensor:
        parameter = tf.convert_to_tensor(default if parameter is None else parameter, base.dtype)
        return _shaped(parameter, shape, [*batch, spec.size])

    if family is tfd.Beta:
        return Beta(flat(base.concentration1), flat(base.concentration0), spec=spec)
    if family is tfd.Normal:
        return SquashedNormal(flat(base.loc), flat(base.scale), spec=spec)
    if family is tfd.MultivariateNormalDiag or base.scale_tril is None:
        return SquashedNormal(flat(base.loc), tf.abs(flat(base.scale.diag_part())), spec=spec)
    if base.event_shape != [spec.size]:
        raise ValueError(f"expected one covariance of all {spec.size} numbers, got {base}.")
    tril = tf.convert_to_tensor(base.scale_tril)
    tril = _shaped(tril, [*shape, spec.size], [*batch, spec.size, spec.size])
    return CorrelatedNormal(flat(base.loc), tril, spec)


def _mixture(base: Foreign, spec: Spec, shape: Sizes, batch: Sizes) -> Bounded:
    selector, components = base.mixture_distribution, base.components_distribution
    if not isinstance(selector, Categorical) and _family(selector) is not tfd.Categorical:
        raise TypeError(f"a mixture's selector must be a Categorical, got {_name(selector)}.")
    event, count = list(base.event_shape), components.batch_shape[-1]
    outer, size = shape[: len(shape) - len(event)], math.prod(event)
    grouped = [*batch, spec.size // size, count]
    if size < spec.size and np.any(spec.low == spec.high):
        raise ValueError(f"a mixture for each dimension needs low < high in all, got {spec}.")
    # Only the density before the bounds is used, and which dimensions have any width.
    part = spec if size == spec.size else Spec((size,), spec.dtype, 0, 1)
    if not isinstance(selector, Categorical) and selector.logits is None:
        selector = Categorical(probs=selector.probs)  # Its log of zero has no NaN gradient.
    return Mixture(
        _shaped(selector.logits_parameter(), [*outer, count], grouped),
        _density(_unwrap(components)[0], part, [*outer, count, *event], grouped),
        spec,
    )


def _family(given: Foreign) -> type:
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


def _name(given: Foreign) -> str:
    return type(given).__name__.lstrip("_")


def _batch_sizes(given: Foreign) -> list[tensors.Size]:
    sizes = enumerate(given.batch_shape)
    return [given.batch_shape_tensor()[axis] if size is None else size for axis, size in sizes]


def _shaped(parameter: tf.Tensor, full: Sizes, wanted: Sizes) -> tf.Tensor:
    """The parameter, broadcast to `full` and then reshaped to `wanted`."""

    def known(sizes: Sizes) -> list[int | None]:
        return [None if tf.is_tensor(size) else size for size in sizes]

    if parameter.shape.as_list() != known(full):
        parameter += tf.zeros(tf.cast(list(full), tf.int32), parameter.dtype)
    if known(full) != known(wanted):
        parameter = tf.reshape(parameter, tf.cast(list(wanted), tf.int32))
    return parameter


def _like(given: Foreign, ours: Distribution) -> Distribution:
    """`given` over the space of `ours`, whose values its last axes must hold."""
    if not isinstance(ours.spec, Spec):
        raise TypeError(f"No KL between a nest of values and a {_name(given)}: compare its parts.")
    shape, event = given.batch_shape.concatenate(given.event_shape), ours.spec.shape
    has_event = tuple(shape[shape.rank - len(event) :]) == event
    adapted = _convert(given, ours.spec, max(shape.rank - len(event) * has_event, 0))
    # A KL between different bounds is refused by name.
    return adapted.base if isinstance(adapted, Narrowed) and type(ours) is not Narrowed else adapted


def _kl_to(p: Distribution, q: Foreign, name: str | None = None) -> tf.Tensor:
    return p.kl_divergence(_like(q, p))


def _kl_from(p: Foreign, q: Distribution, name: str | None = None) -> tf.Tensor:
    return _like(p, q).kl_divergence(q)


for _kind in _FAMILIES:
    tfd.RegisterKL(Distribution, _kind)(_kl_to)
    tfd.RegisterKL(_kind, Distribution)(_kl_from)
