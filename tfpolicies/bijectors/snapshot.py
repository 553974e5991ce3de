"""A user's bijector as a pure function of listed tensors, to be copied and re-batched."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core.graphs import no_autograph
from tfpolicies.bijectors import steps
from tfpolicies.bijectors.parts import Part, part_of, traced


class Snapshot(tfp.bijectors.Bijector):
    """A bijector on vectors with the values that its parameters and weights had when it was taken.

    Attributes:
        parts: What it runs, in order.
    """

    parts: tuple[Part, ...]

    def __init__(self, pieces: tuple[Part, ...]) -> None:
        super().__init__(forward_min_event_ndims=1, parameters={"pieces": pieces}, name="snapshot")
        object.__setattr__(self, "parts", pieces)  # tf.Module would wrap the tuples.

    # TFP's cache must not take one snapshot for another, whose tensors pass other gradients.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @classmethod
    @no_autograph
    def take(
        cls, bijector: Any, context: Any, free: npt.NDArray[np.bool_], dtype: tf.DType
    ) -> Snapshot:
        """Checks and reads the `bijector` and `context` of a `distributions.Transformed`."""
        if isinstance(bijector, Snapshot):
            return bijector
        if not isinstance(bijector, tfp.bijectors.Bijector) and callable(bijector):
            if context is None or isinstance(bijector, type):
                raise TypeError(
                    f"bijector: expected a TFP bijector, or a function together with the context "
                    f"that it takes, got {bijector}."
                )
            return cls((traced(lambda c: steps.unchain(bijector(c)), context, free, dtype),))
        if not (context is None or isinstance(context, Mapping)):
            raise TypeError(
                "context: expected a dict of keyword arguments for the bijector. To use a lone "
                "tensor, pass as bijector a function that takes it and returns the bijector."
            )
        return cls(tuple(part_of(step, free, dtype) for step in steps.unchain(bijector, context)))

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType) -> dict[str, Any]:
        return {}

    def map_parameters(self, function: Callable[..., tf.Tensor], *others: Snapshot) -> Snapshot:
        """As `Distribution.map_parameters`."""
        if any(other.kind != self.kind for other in others):
            raise ValueError("Expected distributions with the same bijectors, got different ones.")
        mapped = []
        for part, *rest in zip(self.parts, *(other.parts for other in others), strict=True):
            columns = zip(part.ranks, part.tensors, *(each.tensors for each in rest), strict=True)
            mapped.append(part._replace(tensors=tuple(function(*each) for each in columns)))
        return Snapshot(tuple(mapped))

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for snapshots that differ only in their tensors."""
        return tuple((part.kind, part.ranks) for part in self.parts)

    @no_autograph
    def run(self, x: tf.Tensor, inverse: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """The image of `x` `[..., D]` and the log-determinant `[...]`, in one pass."""
        total = tf.zeros_like(x[..., 0])
        for part in reversed(self.parts) if inverse else self.parts:
            x, log_det = part.run(part.tensors, x, inverse)
            total += log_det
        return x, total

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        return self.run(x)[0]

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        return self.run(y, inverse=True)[0]

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return self.run(x)[1]

    def _inverse_log_det_jacobian(self, y: tf.Tensor) -> tf.Tensor:
        return self.run(y, inverse=True)[1]
