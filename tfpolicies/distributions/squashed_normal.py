"""The squashed Gaussian."""

from __future__ import annotations

import tensorflow as tf

from tfpolicies.distributions.transformed import NORMAL_PROPERTIES, BoundedNormal, Transformed
from tfpolicies.specs import Spec, TensorLike


class SquashedNormal(Transformed):
    """`bounds(loc + scale * noise)` for standard normal noise; the last axis is the event.

    It is `Transformed` with no bijector. `sample_and_log_prob` is exact however far the sample
    saturates. `log_prob` of a value on a bound is finite. Entropy, mean and variance are those
    of the squashed value, by quadrature.

    Args:
        loc: The mean before squashing, `[..., D]`, float32 or float64.
        scale: The standard deviation before squashing, broadcast with `loc`.
        low: Constant lower bounds, a scalar or `[D]`; may be infinite.
        high: Constant upper bounds, likewise.
        spec: In place of `low` and `high`, a spec of `D` numbers, which also gives
            values their shape and dtype.
        record: See `with_record`.
        name: The distribution's name.
    """

    _parameter_properties = NORMAL_PROPERTIES

    def __init__(
        self,
        loc: TensorLike,
        scale: TensorLike,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spec: Spec | None = None,
        record: tf.Tensor | None = None,
        name: str | None = None,
    ) -> None:
        BoundedNormal.__init__(
            self, loc, scale, low=low, high=high, spec=spec, record=record, name=name
        )
