"""The elementwise maps inside a coupling layer. Zero parameters give the identity.

Each takes `x` `[..., D]` and `parameters` `[..., D, P]`, and returns the image and the
log-derivative of the direction taken, both `[..., D]`.
"""

from __future__ import annotations

import math

import tensorflow as tf

from tfpolicies._math import special

_MAX_LOG_SCALE = 3.0
_SPLINE_RANGE = 4.0
_MIN_BIN_SHARE = 0.02
_MIN_SLOPE = 0.01


def affine(x: tf.Tensor, parameters: tf.Tensor, inverse: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Scales and shifts; the log-scale saturates smoothly. `P = 2`."""
    shift, raw = tf.unstack(parameters, axis=-1)
    log_scale = _MAX_LOG_SCALE * tf.tanh(raw / _MAX_LOG_SCALE)
    if inverse:
        return (x - shift) * tf.exp(-log_scale), -log_scale
    return x * tf.exp(log_scale) + shift, log_scale


def spline(x: tf.Tensor, parameters: tf.Tensor, inverse: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """A rational-quadratic spline (Durkan et al., 2019) on [-4, 4]. `P = 3 * bins - 1`.

    TFP's spline finds its bin with a search that LiteRT lacks; this one uses one-hot sums.
    """
    bins = (parameters.shape[-1] + 1) // 3
    raw_widths, raw_heights, raw_slopes = tf.split(parameters, [bins, bins, bins - 1], axis=-1)
    widths, heights = _bin_sizes(raw_widths, bins), _bin_sizes(raw_heights, bins)
    lefts = tf.cumsum(widths, axis=-1, exclusive=True) - _SPLINE_RANGE
    bottoms = tf.cumsum(heights, axis=-1, exclusive=True) - _SPLINE_RANGE
    inner = _MIN_SLOPE + (1.0 - _MIN_SLOPE) / math.log(2.0) * special.softplus(raw_slopes)
    one = tf.ones_like(inner[..., :1])

    inside = tf.abs(x) < _SPLINE_RANGE
    point = tf.where(inside, x, tf.zeros_like(x))
    passed = point[..., None] >= (bottoms if inverse else lefts)[..., 1:]
    chosen = tf.one_hot(tf.reduce_sum(tf.cast(passed, tf.int32), axis=-1), bins, dtype=x.dtype)
    knots = (tf.concat([one, inner], axis=-1), tf.concat([inner, one], axis=-1))
    left, bottom, width, height, start_slope, end_slope = (
        tf.reduce_sum(chosen * each, axis=-1) for each in (lefts, bottoms, widths, heights, *knots)
    )
    slope = height / width
    bend = start_slope + end_slope - 2.0 * slope

    if inverse:
        rise = tf.clip_by_value((point - bottom) / height, 0.0, 1.0)
        # The quadratic's root, arranged so that nothing cancels.
        skew = start_slope * (1.0 - rise) - end_slope * rise
        product = 4.0 * tf.square(slope) * rise * (1.0 - rise)
        root = tf.sqrt(tf.square(skew) + product)
        rest = tf.where(skew > 0, root + skew, product / (root + tf.abs(skew)))
        t = 2.0 * slope * rise / (2.0 * slope * rise + rest)
    else:
        t = tf.clip_by_value((point - left) / width, 0.0, 1.0)
    mixed = t * (1.0 - t)
    denominator = slope + bend * mixed
    blend = end_slope * tf.square(t) + 2.0 * slope * mixed + start_slope * tf.square(1.0 - t)
    log_slope = tf.math.log(blend * tf.square(slope / denominator))
    if inverse:
        image, log_slope = left + t * width, -log_slope
    else:
        image = bottom + height * (slope * tf.square(t) + start_slope * mixed) / denominator
    return tf.where(inside, image, x), tf.where(inside, log_slope, tf.zeros_like(x))


def _bin_sizes(raw: tf.Tensor, bins: int) -> tf.Tensor:
    shares = _MIN_BIN_SHARE / bins + (1.0 - _MIN_BIN_SHARE) * tf.nn.softmax(raw)
    return 2.0 * _SPLINE_RANGE * shares
