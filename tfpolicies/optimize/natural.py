"""The update of trust-region policy optimisation."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfpolicies.optimize import backtracking, fisher, krylov, vectors
from tfpolicies.optimize.vectors import Closure, Variable, Vector


def natural_step(
    surrogate: Closure,
    kl: Closure,
    variables: Sequence[Variable],
    max_kl: float = 0.01,
    damping: float = 0.1,
    cg_steps: int = 15,
    backtrack_steps: int = 10,
    backtrack_ratio: float = 0.8,
) -> backtracking.StepResult:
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
    backtracking.check_options(max_kl, backtrack_steps, backtrack_ratio)
    vectors.check_steps("cg_steps", cg_steps)
    variables = vectors.unwrap(variables)

    def product(vector: Vector) -> Vector:
        return fisher.fisher_vector_product(kl, variables, vector, damping)

    _, gradient = vectors.gradient(lambda: vectors.scalar(surrogate, "surrogate"), variables)
    direction = krylov.conjugate_gradient(product, gradient, cg_steps)
    # The residual of conjugate gradient is orthogonal to d, so d.F d = d.g: one product fewer.
    # A zero direction makes the step NaN, which the line search rejects.
    scale = tf.sqrt(2 * vectors.as_float64(max_kl) / vectors.dot(direction, gradient))
    step = [tf.cast(scale, part.dtype) * part for part in direction]
    return backtracking.line_search(
        surrogate, kl, variables, step, max_kl, backtrack_steps, backtrack_ratio
    )
