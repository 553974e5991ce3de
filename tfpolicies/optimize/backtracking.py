"""A line search inside a trust region, which leaves no trace when it fails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpolicies.optimize import vectors
from tfpolicies.optimize.vectors import Closure, Variable, Vector
from tfpolicies.specs import TensorLike


class StepResult(NamedTuple):
    """Scalar tensors that describe a step. The float32 ones are 0 if it was rejected.

    Attributes:
        accepted: Whether the variables changed.
        kl: The KL measured after the step.
        improvement: How much the surrogate rose.
        step_fraction: The part of the full step that was taken.
    """

    accepted: tf.Tensor
    kl: tf.Tensor
    improvement: tf.Tensor
    step_fraction: tf.Tensor


def check_options(max_kl: float, backtrack_steps: int, backtrack_ratio: float) -> None:
    vectors.check("max_kl", max_kl, lambda value: 0 < value < math.inf, "positive and finite")
    vectors.check_steps("backtrack_steps", backtrack_steps)
    vectors.check("backtrack_ratio", backtrack_ratio, lambda r: 0 < r < 1, "between 0 and 1")


def line_search(
    surrogate: Closure,
    kl: Closure,
    variables: Sequence[Variable],
    step: Sequence[TensorLike],
    max_kl: float = 0.01,
    backtrack_steps: int = 10,
    backtrack_ratio: float = 0.8,
) -> StepResult:
    """Adds the first of `step`, `ratio * step`, ... that improves within the KL limit.

    A candidate is accepted if `surrogate()` rose, `kl() <= max_kl`, and both are finite.
    If none does, or a closure raises, the variables are restored bit for bit. The exception is
    an op that fails while a graph runs: TensorFlow then runs nothing more, rollback included.

    Args:
        surrogate: Returns the scalar to maximise.
        kl: Returns the mean KL from a reference that stays fixed while the variables change.
        variables: Keras 3 variables or `tf.Variable`s.
        step: One tensor for each variable. A zero or non-finite step is rejected untried.
        max_kl: The largest KL to accept.
        backtrack_steps: The most candidates to try.
        backtrack_ratio: What each failure multiplies the step by.
    """
    check_options(max_kl, backtrack_steps, backtrack_ratio)
    variables = vectors.unwrap(variables)
    step = vectors.like(step, variables, "step")
    start = [tf.identity(variable) for variable in variables]
    before = vectors.as_float64(vectors.scalar(surrogate, "surrogate"))
    squared_norm = vectors.dot(step, step)
    usable = tf.math.is_finite(squared_norm) & (squared_norm > 0)

    def assign(values: Vector) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)

    def unfinished(count: tf.Tensor, result: StepResult) -> tf.Tensor:
        return usable & ~result.accepted & (count < tf.cast(backtrack_steps, tf.int32))

    def attempt(count: tf.Tensor, _: StepResult) -> tuple[tf.Tensor, StepResult]:
        fraction = vectors.as_float64(backtrack_ratio) ** tf.cast(count, tf.float64)
        candidate = vectors.add_scaled(start, fraction, step)
        try:
            assign(candidate)
            improvement = vectors.as_float64(vectors.scalar(surrogate, "surrogate")) - before
            new_kl = vectors.as_float64(vectors.scalar(kl, "kl"))
        finally:
            assign(start)
        finite = tf.math.is_finite(improvement) & tf.math.is_finite(new_kl)
        accepted = finite & (improvement > 0) & (new_kl <= vectors.as_float64(max_kl))
        assign([tf.where(accepted, new, old) for new, old in zip(candidate, start)])
        numbers = [
            tf.where(accepted, tf.cast(x, tf.float32), 0) for x in (new_kl, improvement, fraction)
        ]
        return count + 1, StepResult(accepted, *numbers)

    rejected = StepResult(tf.constant(False), tf.zeros(()), tf.zeros(()), tf.zeros(()))
    _, result = tf.while_loop(
        unfinished, attempt, (tf.constant(0), rejected), parallel_iterations=1
    )
    return result
