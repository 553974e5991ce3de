"""The update of trust-region policy optimisation: a direction, and a search along it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpolicies.optimize import vectors
from tfpolicies.optimize.vectors import Closure, Variable, Vector
from tfpolicies.specs import TensorLike

# The solution so far, the residual, the search direction, and the residual's squared norm.
_State = tuple[Vector, Vector, Vector, tf.Tensor]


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


def natural_step(
    surrogate: Closure,
    kl: Closure,
    variables: Sequence[Variable],
    max_kl: float = 0.01,
    damping: float = 0.1,
    cg_steps: int = 15,
    backtrack_steps: int = 10,
    backtrack_ratio: float = 0.8,
) -> StepResult:
    """Moves `variables` along the natural gradient of `surrogate`, as far as `max_kl` allows.

    Conjugate gradient solves `F d = grad surrogate()` for the damped Fisher matrix `F`. The full
    step is `d * sqrt(2 max_kl / d.F d)`, and `line_search` shortens or rejects it.

    Args:
        surrogate: Returns the scalar to maximise.
        kl: Returns the mean KL from a reference to the current distribution. Compute the
            reference before this call: one made inside `kl` would move with the variables.
        variables: Keras 3 variables or `tf.Variable`s. Those with no gradient stay as they are.
        max_kl: The largest KL to accept.
        damping: Added to the Fisher matrix's diagonal.
        cg_steps: The most conjugate-gradient iterations.
        backtrack_steps: The most candidates that the line search tries.
        backtrack_ratio: What each failed candidate multiplies the step by.
    """
    _check_options(max_kl, backtrack_steps, backtrack_ratio)
    vectors.check_steps("cg_steps", cg_steps)
    variables = vectors.unwrap(variables)

    def product(vector: Vector) -> Vector:
        return fisher_vector_product(kl, variables, vector, damping)

    gradient = vectors.gradient(lambda: vectors.scalar(surrogate, "surrogate"), variables)
    direction = conjugate_gradient(product, gradient, cg_steps)
    # The residual of conjugate gradient is orthogonal to d, so d.F d = d.g: one product fewer.
    # A zero direction makes the step NaN, which the line search rejects.
    scale = tf.sqrt(2 * vectors.as_float64(max_kl) / vectors.dot(direction, gradient))
    step = [tf.cast(scale, part.dtype) * part for part in direction]
    return line_search(surrogate, kl, variables, step, max_kl, backtrack_steps, backtrack_ratio)


def fisher_vector_product(
    kl: Closure, variables: Sequence[Variable], vector: Sequence[TensorLike], damping: float = 0.0
) -> Vector:
    """`F v + damping * v`, where `F v = grad(v . grad kl())`.

    Args:
        kl: Returns the mean KL from a detached reference to the current distribution. Its
            Hessian is the Fisher matrix where the two are equal.
        variables: Keras 3 variables or `tf.Variable`s. `kl` need not use them all.
        vector: One tensor for each variable, of its shape.
        damping: Added to the diagonal.

    Returns:
        One tensor for each variable.
    """
    vectors.check("damping", damping, lambda value: value >= 0, "at least 0")
    variables = vectors.unwrap(variables)
    vector = vectors.like(vector, variables, "vector")

    def directional_derivative() -> tf.Tensor:
        gradient = vectors.gradient(lambda: vectors.scalar(kl, "kl"), variables)
        return vectors.dot(gradient, vector)

    product = vectors.gradient(directional_derivative, variables)
    return vectors.add_scaled(product, damping, vector)


def conjugate_gradient(
    product: Callable[[Vector], Vector],
    target: Sequence[TensorLike],
    steps: int = 15,
    tolerance: float = 1e-5,
) -> Vector:
    """Approximates the `x` with `product(x) = target`, starting from zero.

    It stops early at a direction without positive curvature, so a singular matrix or a zero
    target gives a finite answer.

    Args:
        product: Multiplies a list of tensors by a symmetric positive semi-definite matrix.
        target: A list of float tensors.
        steps: The most products to take.
        tolerance: Stop once the residual's norm is this fraction of the target's.

    Returns:
        A list of tensors shaped like `target`.
    """
    vectors.check_steps("steps", steps)
    vectors.check("tolerance", tolerance, lambda value: value >= 0, "at least 0")
    target = [tf.convert_to_tensor(part) for part in target]
    if not target:
        raise ValueError("target is empty.")
    initial_error = vectors.dot(target, target)
    small_error = vectors.as_float64(tolerance) ** 2 * initial_error

    def iterate(x: Vector, residual: Vector, direction: Vector, error: tf.Tensor) -> _State:
        image = [tf.ensure_shape(p, d.shape) for p, d in zip(product(direction), direction)]
        curvature = vectors.dot(direction, image)
        curved = curvature > 0
        step_size = tf.where(curved, error / curvature, 0)
        x = vectors.add_scaled(x, step_size, direction)
        residual = vectors.add_scaled(residual, -step_size, image)
        new_error = tf.where(curved, vectors.dot(residual, residual), 0)
        return x, residual, vectors.add_scaled(residual, new_error / error, direction), new_error

    def unfinished(count: tf.Tensor, state: _State) -> tf.Tensor:
        return tf.logical_and(count < tf.cast(steps, tf.int32), state[-1] > small_error)

    start = ([tf.zeros_like(part) for part in target], target, target, initial_error)
    _, (solution, *_) = tf.while_loop(
        unfinished, lambda count, state: (count + 1, iterate(*state)), (tf.constant(0), start)
    )
    return solution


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
    _check_options(max_kl, backtrack_steps, backtrack_ratio)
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


def _check_options(max_kl: float, backtrack_steps: int, backtrack_ratio: float) -> None:
    vectors.check("max_kl", max_kl, lambda value: 0 < value < math.inf, "positive and finite")
    vectors.check_steps("backtrack_steps", backtrack_steps)
    vectors.check("backtrack_ratio", backtrack_ratio, lambda r: 0 < r < 1, "between 0 and 1")
