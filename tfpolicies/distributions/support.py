"""Reads the end of a chain of TFP bijectors as our own bounds, which stay exact when saturated."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.bijectors.bounds import Bounds
from tfpolicies.bijectors.steps import Step
from tfpolicies.specs import Array, Spec

tfb = tfp.bijectors
# A shift and a scale that were meant to give the action's bounds miss them by about this share.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_ARITHMETIC: dict[str, np.ufunc] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
}


class Support(NamedTuple):
    """The map `Bounds(low, high)(factor * x)`; each field is flat, `[D]`."""

    low: Array
    high: Array
    factor: Array


def squashes(step: Step) -> bool:
    """Whether the step is one that `Bounds` can stand for."""
    kinds = (tfb.Tanh, tfb.Sigmoid, tfb.Softplus, Bounds)
    return type(step.bijector) in kinds and not step.inverted


def split(steps: Sequence[Step], shape: Sequence[int]) -> tuple[Sequence[Step], Support]:
    """The steps before the first that squashes, and what the rest do to values of `shape`."""
    steps = [step for step in steps if type(step.bijector) is not tfb.Identity]
    at = next((index for index, step in enumerate(steps) if squashes(step)), len(steps))
    fields = _squash(steps[at].bijector) if steps[at:] else (-np.inf, np.inf, 1.0)
    low, high, factor = (constant(each, shape) for each in fields)
    for step in steps[at + 1 :]:
        bijector = step.bijector
        if type(bijector) is tfb.Shift:
            shift = constant(bijector.shift, shape) * (-1 if step.inverted else 1)
            low, high = low + shift, high + shift
        elif type(bijector) is tfb.Scale and np.isfinite([low, high]).all():
            if bijector.scale is None:
                scale = np.exp(constant(bijector.log_scale, shape))
            else:
                scale = constant(bijector.scale, shape)
            low, high = np.sort([low, high] * scale ** (-1 if step.inverted else 1), axis=0)
            factor = np.where(scale < 0, -factor, factor)
        else:
            raise ValueError(
                f"{type(bijector).__name__} acts on values that are already bounded, where only a "
                "Shift can, or a Scale between two bounds. Put it before the squashing bijector."
            )
    return steps[:at], Support(low, high, factor)


def within(support: Support, spec: Spec) -> Spec:
    """`spec`, narrowed to the support, which must lie inside it up to rounding."""
    wanted, found = Bounds(spec.low.reshape(-1), spec.high.reshape(-1)), Bounds(*support[:2])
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


def constant(value: object, shape: Sequence[int]) -> Array:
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
