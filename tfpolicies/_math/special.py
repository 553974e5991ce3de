"""Special functions from elementary operations, accurate in every runtime."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

LOG_2 = math.log(2.0)
HALF_LOG_2PI = 0.5 * math.log(2.0 * math.pi)

_tracing_for_litert = contextvars.ContextVar("tracing_for_litert", default=False)
_HERMITE = np.polynomial.hermite_e.hermegauss(32)
_LAGUERRE = np.polynomial.laguerre.laggauss(32)
# Below this argument Stirling's series is reached through the recurrence.
_STIRLING_FROM = 6
# log(erfc(x) / t) + x^2 as a polynomial in t = 1 / (1 + x / 2), to 1.2e-7 (Press et al.).
_LOG_ERFC = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


@contextlib.contextmanager
def tracing_for_litert() -> Iterator[None]:
    """Spells out the operations that LiteRT's converter would lower inaccurately."""
    token = _tracing_for_litert.set(True)
    try:
        yield
    finally:
        _tracing_for_litert.reset(token)


def softplus(x: tf.Tensor) -> tf.Tensor:
    """`log(1 + exp(x))`, with full relative accuracy in both tails."""
    if not _tracing_for_litert.get():
        return tf.nn.softplus(x)
    # LiteRT takes the formula literally, and has no true log1p either.
    small = tf.exp(-tf.abs(x))
    series = small * polynomial((1.0, -1 / 2, 1 / 3, -1 / 4), small)
    return tf.nn.relu(x) + tf.where(small < 0.03, series, tf.math.log(1.0 + small))


def inverse_softplus(y: tf.Tensor) -> tf.Tensor:
    """`log(exp(y) - 1)`, finite for every positive `y`."""
    if not _tracing_for_litert.get():
        return y + tf.math.log(-tf.math.expm1(-y))
    # LiteRT has no true expm1.
    series = y * polynomial((1.0, -1 / 2, 1 / 6, -1 / 24, 1 / 120), y)
    return y + tf.math.log(tf.where(y < 0.1, series, 1.0 - tf.exp(-y)))


def sinh(x: tf.Tensor) -> tf.Tensor:
    """The hyperbolic sine."""
    if not _tracing_for_litert.get():
        return tf.sinh(x)
    # Through tanh, so that nothing cancels near zero.
    return 0.5 * tf.tanh(x) * (tf.exp(x) + tf.exp(-x))


def asinh(x: tf.Tensor) -> tf.Tensor:
    """The inverse of `sinh`."""
    if not _tracing_for_litert.get():
        return tf.asinh(x)
    size = tf.abs(x)
    series = x * polynomial((1.0, -1 / 6, 3 / 40, -15 / 336), tf.square(tf.minimum(size, 1.0)))
    far = tf.math.log(size) + tf.math.log(1.0 + tf.sqrt(1.0 + tf.square(1.0 / size)))
    return tf.where(size < 0.2, series, tf.where(x < 0, -far, far))


def polynomial(coefficients: Sequence[float | tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`sum(coefficients[i] * x**i)`."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def normal_log_density(z: tf.Tensor) -> tf.Tensor:
    """The log-density of N(0, 1)."""
    return -0.5 * tf.square(z) - HALF_LOG_2PI


def normal_log_cdf(z: tf.Tensor) -> tf.Tensor:
    """The log-CDF of N(0, 1), to about 1e-7 and finite far into the tail."""
    x = tf.where(z < 0, -z, z) / math.sqrt(2.0)
    t = 1.0 / (1.0 + 0.5 * x)
    log_tail = tf.math.log(0.5 * t) - tf.square(x) + polynomial(_LOG_ERFC, t)
    return tf.where(z < 0, log_tail, tf.math.log1p(-tf.exp(log_tail)))


def exponential(normal_pairs: tf.Tensor) -> tf.Tensor:
    """Exp(1) noise from standard normal noise `[..., 2]`."""
    return 0.5 * tf.reduce_sum(tf.square(normal_pairs), axis=-1) + 1e-30


def expected_softplus(loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`E[softplus(v)]` for `v ~ N(loc, scale)`, by quadrature."""
    points, weights = _hermite_rule(loc, scale)
    narrow = tf.reduce_sum(weights * softplus(points), axis=-1)
    z = loc / scale
    ramp = loc * tf.exp(normal_log_cdf(z)) + scale * tf.exp(normal_log_density(z))
    above, below = _laguerre_rule(loc, scale)
    excess = np.log1p(np.exp(-_LAGUERRE[0]))
    return tf.where(scale < 2.0, narrow, ramp + tf.reduce_sum((above + below) * excess, axis=-1))


def expected_sigmoid(loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`E[sigmoid(v)]` for `v ~ N(loc, scale)`, by quadrature."""
    points, weights = _hermite_rule(loc, scale)
    narrow = tf.reduce_sum(weights * tf.sigmoid(points), axis=-1)
    above, below = _laguerre_rule(loc, scale)
    excess = tf.reduce_sum((below - above) / (1.0 + np.exp(_LAGUERRE[0])), axis=-1)
    return tf.where(scale < 2.0, narrow, tf.exp(normal_log_cdf(loc / scale)) + excess)


def _hermite_rule(loc: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Points and weights for a normal that is narrow beside the bend at zero."""
    nodes, weights = _HERMITE
    points = loc[..., None] + scale[..., None] * nodes
    return points, tf.constant(weights / weights.sum(), loc.dtype)


def _laguerre_rule(loc: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Weights at +t and -t, for what a wide normal sees of the bend at zero."""
    nodes, weights = _LAGUERRE
    loc, scale = loc[..., None], tf.maximum(scale, 1.0)[..., None]
    above = tf.exp(normal_log_density((loc - nodes) / scale)) / scale
    below = tf.exp(normal_log_density((loc + nodes) / scale)) / scale
    return above * (weights * np.exp(nodes)), below * (weights * np.exp(nodes))


def stirling_remainder(z: tf.Tensor) -> tf.Tensor:
    """`lgamma(z) - ((z - 1/2) log z - z + log(2 pi) / 2)`."""

    def series(x: tf.Tensor) -> tf.Tensor:
        return polynomial((1 / 12, -1 / 360, 1 / 1260, -1 / 1680), tf.square(1.0 / x)) / x

    small = tf.minimum(z, _STIRLING_FROM)
    shifted = small + _STIRLING_FROM
    rising = math.prod((small + i) / shifted for i in range(1, _STIRLING_FROM))
    recurred = (small + 0.5) * tf.math.log(shifted / small) - tf.math.log(rising) - _STIRLING_FROM
    large = tf.maximum(z, _STIRLING_FROM)
    return tf.where(z < _STIRLING_FROM, series(shifted) + recurred, series(large))


def digamma_remainder(z: tf.Tensor) -> tf.Tensor:
    """`log z - digamma(z)`."""

    def series(x: tf.Tensor) -> tf.Tensor:
        inverse_square = tf.square(1.0 / x)
        terms = polynomial((1 / 12, -1 / 120, 1 / 252, -1 / 240), inverse_square)
        return 0.5 / x + inverse_square * terms

    small = tf.minimum(z, _STIRLING_FROM)
    shifted = small + _STIRLING_FROM
    recurred = tf.math.log(small / shifted) + sum(1.0 / (small + i) for i in range(_STIRLING_FROM))
    large = tf.maximum(z, _STIRLING_FROM)
    return tf.where(z < _STIRLING_FROM, series(shifted) + recurred, series(large))
