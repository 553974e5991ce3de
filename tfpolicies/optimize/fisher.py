"""Products with the Fisher matrix, without forming it."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfpolicies.optimize import vectors
from tfpolicies.optimize.vectors import Closure, Variable, Vector
from tfpolicies.specs import TensorLike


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
        _, gradient = vectors.gradient(lambda: vectors.scalar(kl, "kl"), variables)
        return vectors.dot(gradient, vector)

    _, product = vectors.gradient(directional_derivative, variables)
    return vectors.add_scaled(product, damping, vector)
