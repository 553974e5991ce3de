"""Natural-gradient steps: plain functions over lists of variables.

They run eagerly and inside `tf.function`, where their loops are graph loops.
"""

from tfpolicies.optimize.natural import (
    StepResult,
    conjugate_gradient,
    fisher_vector_product,
    line_search,
    natural_step,
)

__all__ = [
    "StepResult",
    "conjugate_gradient",
    "fisher_vector_product",
    "line_search",
    "natural_step",
]
