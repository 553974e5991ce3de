"""Solves a linear system from matrix-vector products alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfpolicies.optimize import vectors
from tfpolicies.optimize.vectors import Vector
from tfpolicies.specs import TensorLike

# The solution so far, the residual, the search direction, and the residual's squared norm.
_State = tuple[Vector, Vector, Vector, tf.Tensor]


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
