"""Runs any TFP bijector on vectors, one step at a time, with its log-determinant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.bijectors.coupling_flow import CouplingFlow

tfb = tfp.bijectors
# Which dimensions have any width.
Free = npt.NDArray[np.bool_]
# An image and its log-determinant.
Result = tuple[tf.Tensor, tf.Tensor]
# Around a bijector that is no composite tensor, these classes make an instance of their base.
_CHAINS = (tfb.Chain, tfb.Chain.__bases__[0])
_BLOCKWISE = (tfb.Blockwise, tfb.Blockwise.__bases__[0])
_INVERTS = (tfb.Invert, tfb.Invert.__bases__[0])


class Link(NamedTuple):
    """A bijector that is no chain, whether it runs backwards, and its methods' keywords."""

    bijector: tfp.bijectors.Bijector
    inverted: bool = False
    keywords: Mapping[str, Any] = {}


def unchain(
    bijector: tfp.bijectors.Bijector, keywords: Mapping[str, Any] | None = None
) -> list[Link]:
    """The steps in the order in which they run. As in TFP, a chain routes keywords by name."""
    keywords = keywords or {}
    if not isinstance(bijector, tfp.bijectors.Bijector):
        raise TypeError(f"bijector: expected a TFP bijector, got {type(bijector).__name__}.")
    if type(bijector) in _INVERTS:
        inner = unchain(bijector.bijector, keywords)
        return [step._replace(inverted=not step.inverted) for step in reversed(inner)]
    if type(bijector) not in _CHAINS:
        return [Link(bijector, False, keywords)]
    names = [each.name for each in bijector.bijectors]
    if not set(keywords) <= set(names):
        raise ValueError(f"context: expected keys among the chain's {names}, got {list(keywords)}.")
    parts = reversed(bijector.bijectors)
    return [step for each in parts for step in unchain(each, keywords.get(each.name))]


def run(steps: Sequence[Link], x: tf.Tensor, free: Free, inverse: bool = False) -> Result:
    """The image of `x` `[..., D]`, and the log-determinant `[...]` over the `free` dimensions."""
    total = tf.zeros([], x.dtype)
    for step in reversed(steps) if inverse else steps:
        x, log_det = _run_one(step, x, inverse != step.inverted)
        if step.bijector.forward_min_event_ndims == 0:
            zeros = tf.zeros_like(x)
            log_det = log_det + zeros if free.all() else tf.where(free, log_det, zeros)
            log_det = tf.reduce_sum(log_det, axis=-1)
        total += log_det
    return x, total


def require_fit(step: Link, free: Free, dtype: tf.DType) -> None:
    """Refuses a step that does not take vectors of this size and dtype to others like them."""
    bijector, shape = step.bijector, tf.TensorShape(free.shape)
    subject = f"bijector: {type(bijector).__name__}"
    ranks = [bijector.forward_min_event_ndims, bijector.inverse_min_event_ndims]
    if ranks not in ([0, 0], [1, 1]) or bijector.forward_event_shape(shape) != shape:
        raise ValueError(
            f"{subject} must take a vector of {free.size} numbers to another of that size, since "
            "the action needs a density. Reshape or extend the action in the environment."
        )
    if ranks[0] == 0 and _width(bijector) not in (1, None, free.size):
        raise ValueError(
            f"{subject} has parameters for {_width(bijector)} numbers, but loc has {free.size}."
        )
    if bijector.dtype not in (None, dtype):
        raise TypeError(f"{subject} has dtype {bijector.dtype.name}, but loc has {dtype.name}.")
    if ranks[0] and not free.all():
        raise ValueError(
            f"{subject} mixes the dimensions, of which some have low == high and so no density. "
            "Leave those out of the action, or use an elementwise bijector."
        )


def require_onto(step: Link, size: int, dtype: tf.DType) -> None:
    """Eagerly tries a few points, and refuses a step that leaves out part of the real line."""
    if isinstance(step.bijector, _BLOCKWISE):  # A block may hide an elementwise squash.
        sizes = tf.get_static_value(step.bijector.block_sizes)
        for block, width in zip(step.bijector.bijectors, sizes, strict=True):
            for each in unchain(block):
                require_onto(each, int(width), dtype)
    # A network may overflow far from zero, so only elementwise steps are tried there.
    is_elementwise = step.bijector.forward_min_event_ndims == 0
    for point in (1.5, -1.5, 1e6, -1e6) if is_elementwise else (1.5, -1.5):
        x = tf.fill([1, size], tf.constant(point, dtype))
        forward, inverse = step.bijector.forward, step.bijector.inverse
        for there, back in ((forward, inverse), (inverse, forward)):
            y = there(tf.identity(x), **step.keywords)
            fits = tf.is_tensor(y) and not np.isnan(y).any()
            if fits and is_elementwise and abs(point) < 2:
                error = np.abs(back(tf.identity(y), **step.keywords) - x)
                fits = np.isfinite(y).all() and np.all(error < 0.1 + 1e-5 * np.abs(y))
            if not fits:
                raise ValueError(
                    f"bijector: {type(step.bijector).__name__} must map the whole real line one "
                    f"to one onto itself, but fails at {point:g}. Leave squashing to the bounds, "
                    "which stay exact: the spec of a distributions.Transformed, or as the last "
                    "step of a TransformedDistribution, bijectors.Bounds, Tanh or Softplus."
                )


def _width(elementwise: tfp.bijectors.Bijector) -> int | None:
    """The size of the last axis of its parameters, where TFP can tell."""
    try:
        shape = elementwise.experimental_batch_shape()
    except NotImplementedError:
        return None
    return shape[-1] if shape.rank else None


def _run_one(step: Link, x: tf.Tensor, inverse: bool) -> Result:
    bijector, keywords = step.bijector, step.keywords
    if isinstance(bijector, CouplingFlow):
        return bijector.inverse_and_log_det(x) if inverse else bijector.forward_and_log_det(x)
    # TFP's own code for these two has operations that LiteRT lacks. A step only runs forward.
    if not inverse and type(bijector) is tfb.SinhArcsinh:
        return _sinh_arcsinh(bijector, x)
    if not inverse and type(bijector) is tfb.ScaleMatvecTriL and not bijector.adjoint:
        return _lower_triangular(bijector, x)
    if type(bijector) is tfb.MaskedAutoregressiveFlow:
        bijector = bijector.copy(unroll_loop=True)  # A loop is slower, and has no fast Hessian.
    # TFP remembers results by tensor, even after weights have changed. It has not seen this one.
    x, rank = tf.identity(x), bijector.forward_min_event_ndims
    if inverse:
        y = bijector.inverse(x, **keywords)
        return y, tf.cast(bijector.inverse_log_det_jacobian(x, rank, **keywords), x.dtype)
    y = bijector.forward(x, **keywords)
    return y, tf.cast(bijector.forward_log_det_jacobian(x, rank, **keywords), x.dtype)


def _sinh_arcsinh(bijector: tfp.bijectors.SinhArcsinh, x: tf.Tensor) -> Result:
    tailweight = tf.convert_to_tensor(bijector.tailweight)
    multiplier = 2.0 / special.sinh(tailweight * float(np.arcsinh(2.0)))
    before = special.asinh(x)
    after = (before + bijector.skewness) * tailweight
    # The slope has cosh(after) / cosh(before), and log(2 cosh(a)) = softplus(2a) - a.
    top, bottom = (special.softplus(2.0 * each) - each for each in (after, before))
    return special.sinh(after) * multiplier, top - bottom + tf.math.log(tailweight * multiplier)


def _lower_triangular(bijector: tfp.bijectors.Bijector, x: tf.Tensor) -> Result:
    matrix, size = tf.convert_to_tensor(bijector.parameters["scale_tril"], x.dtype), x.shape[-1]
    diagonal = tf.reduce_sum(matrix * np.eye(size), axis=-1)
    y = tf.reduce_sum(matrix * np.tri(size) * x[..., None, :], axis=-1)
    return y, tf.reduce_sum(tf.math.log(tf.abs(diagonal)), axis=-1)
