"""How far a distribution is from a logged action."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layout import Layout
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.distribution import flatten_event, unflatten_event
from tfpolicies.distributions.explored import Explored
from tfpolicies.distributions.joint import total
from tfpolicies.distributions.wrappers import WithinBounds
from tfpolicies.specs import Nest

# No action is redrawn nearer to its bound than this share of the margin.
_LEAST_DEPTH = 0.1
# How many draws estimate a row's variance.
_DRAWS = 4
# A row still counts if all its draws agree, as on a bound: they may be wrong.
_LEAST_WEIGHT = 0.01


def losses(
    distribution: Distribution,
    action: Nest,
    depths: tf.Tensor,
    margin: float,
    has_latent: bool,
    balances: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`-log_prob`, with half the squared error for a point mass; and the same, balanced.

    Both have the batch shape. The likelihood pulls on a row's mean by `1 / variance`, so rows that
    are fitted well crowd out the rest. The balanced loss multiplies each leaf's by its variance,
    taken as a constant (Seitzer et al., 2022). That does not depend on the leaf's logged value, so
    the best fit is the same distribution.

    Args:
        distribution: The policy's.
        action: The logged actions.
        depths: Uniform numbers `[..., all the action's numbers]`, for places in the margin.
        margin: See `CloningSettings`.
        has_latent: Whether the distribution was given a logged latent, which then counts too.
        balances: If false, the second loss is the first.
    """
    layout, given = Layout(distribution.spec, "action"), distribution.given(action)
    leaves = (given.base if isinstance(given, Explored) else given).leaves()
    parts = tf.split(depths, [spec.size for spec in layout.specs], axis=-1)
    values = [
        _off_the_bounds(leaf, value, depth, margin)
        for leaf, value, depth in zip(leaves, layout.flatten(action), parts, strict=True)
    ]
    has_points = any(map(_is_point, leaves))
    if not has_points and (has_latent or not isinstance(given, distributions.WithLatent)):
        plain = -given.score(layout.unflatten(values))
    else:
        plain = total(map(_leaf_loss, leaves, values))
        plain = plain - given.latent_log_prob() if has_latent else plain
    if not balances or isinstance(given, Explored):  # That is no sum over its leaves.
        return plain, plain
    balanced = plain
    for leaf, value in zip(leaves, values, strict=True):
        if leaf.spec.is_continuous and leaf.spec.size and leaf.noise_size:
            weight = _relative_variance(leaf, plain.shape.rank)
            balanced -= tf.stop_gradient(weight / tf.reduce_mean(weight) - 1.0) * leaf.score(value)
    return plain, balanced


def _relative_variance(leaf: Distribution, batch_rank: int) -> tf.Tensor:
    """Each row's variance beside the batch's mean one, from a few fixed draws."""
    noise = stratified_noise(_DRAWS, leaf.noise_size, batch_rank)
    draws = flatten_event(leaf.draw(tf.constant(noise, tf.float32)).value, leaf.spec)
    variance = tf.math.reduce_variance(tf.cast(draws, tf.float32), axis=0)
    usual = tf.reduce_mean(variance, axis=list(range(batch_rank)))
    return tf.reduce_mean(tf.math.divide_no_nan(variance, usual), axis=-1) + _LEAST_WEIGHT


def _is_point(leaf: Distribution) -> bool:
    return bool(leaf.spec.size) and leaf.spec.is_continuous and not leaf.noise_size


def _leaf_loss(leaf: Distribution, value: tf.Tensor) -> tf.Tensor:
    if not _is_point(leaf):
        return -leaf.score(value)
    half_width = bounds_of(leaf.spec).half_width
    error = flatten_event(leaf.draw(None).value - value, leaf.spec) / half_width
    return tf.reduce_sum(tf.square(error), axis=-1) / 2


def _off_the_bounds(
    leaf: Distribution, value: tf.Tensor, depths: tf.Tensor, margin: float
) -> tf.Tensor:
    """Spreads the values near a bound over its margin, whose mass the loss then stands for.

    On one point they would shrink the scale to nothing, wherever that point was.
    """
    spec = leaf.spec
    has_mass_there = isinstance(leaf, distributions.ClippedNormal) or _is_point(leaf)
    if not spec.size or not spec.is_continuous or has_mass_there:
        return value
    if isinstance(leaf, WithinBounds):
        low, high, width = leaf.low, leaf.high, margin * leaf.high - margin * leaf.low
    else:
        bounds = bounds_of(spec)
        # A lone bound's margin is that of a range of 2.
        low, high, width = bounds.low, bounds.high, 2 * margin * bounds.half_width * bounds.free
    flat, depth = flatten_event(value, spec), width * (_LEAST_DEPTH + (1 - _LEAST_DEPTH) * depths)
    slack = np.float32(1e-3) * width  # For rounding. A value further out stays impossible.
    moved = tf.where((flat < low + width) & (flat >= low - slack), depth + low, flat)
    moved = tf.where((flat > high - width) & (flat <= high + slack), -depth + high, moved)
    return unflatten_event(moved, spec)
