"""The map from the real line into each dimension's bounds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.specs import Array, Spec, TensorLike

Branch = Callable[[], tf.Tensor]

_INFINITE = float(np.finfo(np.float32).max)


class Bounds(tfp.bijectors.Bijector):
    """Maps each real number into `[low, high]`, whatever kind of interval that is.

    | finite bounds | map |
    |---|---|
    | both | `middle + half_width * tanh(x)` |
    | `low` | `low + softplus(x)` |
    | `high` | `high - softplus(-x)` |
    | neither | `x` |

    A bound as large as the largest float32 counts as infinite. Where `low == high` the
    output is that value and the log-determinant is zero. Floats saturate, so the inverse
    treats a value on or beyond a bound as half a rounding step inside it: it is finite.

    Args:
        low: Constant lower bounds, which must broadcast to the input's shape.
        high: Constant upper bounds, broadcast with `low`.
        dtype: float32 or float64. Bounds that it cannot hold are rounded inwards.
        name: The bijector's name.
    """

    def __init__(
        self,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        dtype: tf.DType = tf.float32,
        name: str = "bounds",
    ) -> None:
        parameters = {"low": low, "high": high, "dtype": dtype, "name": name}
        dtype = tf.as_dtype(dtype)
        if dtype not in (tf.float32, tf.float64):
            raise TypeError(f"dtype: expected float32 or float64, got {dtype.name}.")
        low, high = np.broadcast_arrays(constant_bound(low, "low"), constant_bound(high, "high"))
        if not np.all(low <= high):
            raise ValueError(f"Bounds need low <= high, got low {low} and high {high}.")
        if np.any(low >= _INFINITE) or np.any(high <= -_INFINITE):
            raise ValueError(f"Bounds must hold a finite number, got low {low} and high {high}.")
        self.low = _round_towards(np.inf, low, -np.inf, dtype.as_numpy_dtype)
        self.high = _round_towards(-np.inf, high, np.inf, dtype.as_numpy_dtype)
        self.high = np.maximum(self.low, self.high)
        # TensorFlow flushes subnormal numbers to zero, so a width that small is none.
        self.free = self.high / 2 - self.low / 2 >= np.finfo(self.low.dtype).tiny
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        self._both = has_low & has_high & self.free
        self._one = has_low ^ has_high
        self._neither = ~has_low & ~has_high
        self.is_bounded = not self._neither.all()

        # Finite stand-ins in the other kinds' dimensions keep NaN out of the gradients.
        self._low = np.where(self._both, self.low, -1)
        self._high = np.where(self._both, self.high, 1)
        self.middle = self._low / 2 + self._high / 2
        self.half_width = self._high / 2 - self._low / 2
        self._edge = np.where(has_low, self.low, np.where(has_high, self.high, 0))
        self._side = np.where(has_low, 1, -1).astype(self.low.dtype)
        super().__init__(forward_min_event_ndims=0, dtype=dtype, parameters=parameters, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType) -> dict[str, Any]:
        return {}

    @classmethod
    def _is_increasing(cls) -> bool:
        return True

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        def squashed() -> tf.Tensor:
            y = tf.tanh(x)
            y = y if np.all(self.half_width == 1) else y * _compact(self.half_width, x)
            y = y + _compact(self.middle, x) if np.any(self.middle) else y
            return tf.minimum(tf.maximum(y, _compact(self._low, x)), _compact(self._high, x))

        def one_sided() -> tf.Tensor:
            return special.softplus(x * self._side) * self._side + self._edge

        return self._by_kind(squashed, one_sided, lambda: x, x, self._edge)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        limits = np.finfo(self.low.dtype)

        def squashed() -> tf.Tensor:
            point, low, high = y, self._low, self._high
            if np.any(self.half_width > limits.max / 2):  # The distances could overflow.
                point, low, high = y / 2, low / 2, high / 2
            step = limits.eps / 4 * np.maximum(-low, high)
            gap = np.maximum(np.minimum(step, self.half_width / 2), limits.tiny)
            above, below = tf.maximum(point - low, gap), tf.maximum(-point + high, gap)
            return 0.5 * (tf.math.log(above) - tf.math.log(below))

        def one_sided() -> tf.Tensor:
            gap = np.maximum(limits.eps / 4 * np.abs(self._edge), limits.eps**2)
            distance = tf.maximum((y - self._edge) * self._side, gap)
            return special.inverse_softplus(distance) * self._side

        return self._by_kind(squashed, one_sided, lambda: y, y)

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        def squashed() -> tf.Tensor:
            # log(1 - tanh(x)^2) = 2 (log(1 + |tanh x|) - |x|): no epsilon, and no slow softplus.
            log_slope = 2.0 * (tf.math.log(1.0 + tf.abs(tf.tanh(x))) - tf.abs(x))
            return log_slope + _compact(np.log(self.half_width), x)

        return self._by_kind(
            squashed, lambda: -special.softplus(x * -self._side), lambda: tf.zeros_like(x), x
        )

    def expected_log_det(self, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """The mean forward log-determinant of each dimension of `N(loc, scale)`."""

        def squashed() -> tf.Tensor:
            # log(1 - tanh(x)^2) is also 2 (ln 2 - x - softplus(-2x)).
            bend = special.expected_softplus(-2.0 * loc, 2.0 * scale)
            return 2.0 * (special.LOG_2 - loc - bend) + np.log(self.half_width)

        def one_sided() -> tf.Tensor:
            return -special.expected_softplus(loc * -self._side, scale)

        return self._by_kind(squashed, one_sided, lambda: tf.zeros_like(loc), loc)

    def expected_value(self, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """The mean image of each dimension of `N(loc, scale)`."""

        def squashed() -> tf.Tensor:
            tanh = 2.0 * special.expected_sigmoid(2.0 * loc, 2.0 * scale) - 1.0
            return tanh * self.half_width + self.middle

        def one_sided() -> tf.Tensor:
            return special.expected_softplus(loc * self._side, scale) * self._side + self._edge

        return self._by_kind(squashed, one_sided, lambda: loc, loc, self._edge)

    def _by_kind(
        self, both: Branch, one: Branch, neither: Branch, like: tf.Tensor, fixed: TensorLike = 0.0
    ) -> tf.Tensor:
        """Each dimension from its own branch; a branch that none needs is not built."""
        kinds = [(self._both, both), (self._one, one), (self._neither, neither)]
        kinds.append((~self.free, lambda: tf.zeros_like(like) + fixed))
        needed = [(dimensions, branch) for dimensions, branch in kinds if dimensions.any()]
        result = needed[0][1]() if needed else like
        for dimensions, branch in needed[1:]:
            result = tf.where(dimensions, branch(), result)
        return result


@functools.lru_cache(maxsize=1024)
def bounds_of(spec: Spec, dtype: tf.DType = tf.float32) -> Bounds:
    """The bounds of a spec's flat values, `[..., spec.size]`."""
    return Bounds(spec.low.ravel(), spec.high.ravel(), dtype)


def constant_bound(bound: object, name: str) -> npt.NDArray[np.float64]:
    """A bound's value, which must be known before any graph runs."""
    value = tf.get_static_value(bound) if tf.is_tensor(bound) else bound
    if value is None:
        raise TypeError(f"{name}: expected constant bounds, got {bound}.")
    return np.asarray(value, np.float64)


def _compact(constants: Array, x: tf.Tensor) -> TensorLike:
    """One number where that gives the same: TensorFlow broadcasts a scalar several times faster."""
    same = x.shape[-1:] == constants.shape and np.all(constants == constants.flat[0])
    return constants.flat[0] if same else constants


def _round_towards(inwards: float, bound: Array, infinite: float, dtype: tf.DType) -> Array:
    bound = np.where(np.abs(bound) >= _INFINITE, infinite, bound)
    rounded = bound.astype(dtype)
    outside = rounded < bound if inwards > 0 else rounded > bound
    return np.where(outside, np.nextafter(rounded, dtype(inwards)), rounded)
