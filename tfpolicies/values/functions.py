"""Formulas on action values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import rows
from tfpolicies.distributions.distribution import as_parameters
from tfpolicies.specs import Nest, TensorLike


def soft_value(
    q_values: TensorLike, temperature: TensorLike = 1.0, mask: TensorLike | None = None
) -> tf.Tensor:
    """`temperature * logsumexp(q_values / temperature)` over the legal actions.

    Args:
        q_values: `[..., K]`.
        temperature: Positive; a scalar or `[...]`.
        mask: Optional `[..., K]`, nonzero where an action is legal.
    """
    q_values, temperature = as_parameters(q_values, temperature)
    rows.require(temperature > 0, "temperature: expected positive numbers.")
    legal = _legal(q_values, mask)
    # Masking before dividing would make the temperature's gradient NaN.
    scaled = tf.where(legal, q_values, tf.zeros_like(q_values)) / temperature[..., None]
    impossible = tf.constant(-np.inf, scaled.dtype)
    return temperature * tf.reduce_logsumexp(tf.where(legal, scaled, impossible), axis=-1)


def dueling(value: TensorLike, advantages: TensorLike, mask: TensorLike | None = None) -> tf.Tensor:
    """`value + advantages - mean(advantages)`, the mean taken over the legal actions.

    Args:
        value: `[...]`.
        advantages: `[..., K]`.
        mask: Optional `[..., K]`, nonzero where an action is legal.
    """
    value, advantages = as_parameters(value, advantages)
    return combine_dueling(value, advantages, _legal(advantages, mask))


def combine_dueling(value: tf.Tensor, advantages: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
    """`dueling` with no checks, for a bool mask of the advantages' shape."""
    total = tf.reduce_sum(tf.where(legal, advantages, tf.zeros_like(advantages)), axis=-1)
    mean = total / tf.reduce_sum(tf.cast(legal, total.dtype), axis=-1)
    return (value - mean)[..., None] + advantages


def deterministic_policy_loss(
    q_function: Callable[[Nest], tf.Tensor], actions: Nest, clip: float | None = None
) -> tf.Tensor:
    """A loss, with the batch shape, whose gradient is the deterministic policy gradient.

    Its value is `-Q`. Gradients reach only `actions`, never the critic's weights.

    Args:
        q_function: From a nest of actions to their values, with the batch shape.
        actions: The policy's differentiable actions, of any batch and action shape.
        clip: Optional limit on each element of `dQ/da`.
    """
    if clip is not None and clip <= 0:
        raise ValueError(f"clip: expected a positive number or None, got {clip}.")
    held = tree.map_structure(tf.stop_gradient, actions)
    pairs = zip(tree.flatten(actions), tree.flatten(held), strict=True)
    continuous = [(live, fixed) for live, fixed in pairs if fixed.dtype.is_floating]
    inputs = [fixed for _, fixed in continuous]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        q_values = q_function(held)
    gradients = tape.gradient(q_values, inputs)
    if all(gradient is None for gradient in gradients):
        raise ValueError("q_function: its value does not depend on any continuous action.")
    loss = -tf.stop_gradient(q_values)
    for (live, fixed), gradient in zip(continuous, gradients, strict=True):
        if gradient is not None:
            gradient = gradient if clip is None else tf.clip_by_value(gradient, -clip, clip)
            # Zero in value; its gradient with respect to the action is dQ/da.
            linear = tf.cast(tf.stop_gradient(gradient) * (live - fixed), loss.dtype)
            loss -= tf.reduce_sum(linear, axis=list(range(loss.shape.rank, linear.shape.rank)))
    return loss


def _legal(values: tf.Tensor, mask: TensorLike | None) -> tf.Tensor:
    if mask is None:
        return tf.ones_like(values, tf.bool)
    legal = tf.cast(mask, tf.bool)
    if legal.shape[-1:] != values.shape[-1:]:
        raise ValueError(f"mask: expected shape (..., {values.shape[-1]}), got {legal.shape}.")
    message = "mask: a row allows no action; each needs at least one."
    rows.require(tf.reduce_any(legal, -1), message)
    return legal & tf.ones_like(values, tf.bool)
