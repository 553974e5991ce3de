"""The formulas that learners share, as plain functions."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf
import tree

from tfpolicies.specs import TensorLike


def generalized_advantages(
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> tf.Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), along the first axis.

        td_error[t] = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        advantage[t] = td_error[t] + gamma * gae_lambda * (1 - ended[t]) * advantage[t + 1]

    A step has ended if it is terminated or truncated. So a time limit bootstraps from the true
    successor, and nothing leaks from one episode into another.

    Args:
        rewards: `[T, ...]`, like all the other arrays, as `Collector.collect` gives them.
        values: The value of each step's observation.
        next_values: The value of each step's true next observation.
        terminated: Whether the step ended its episode for good.
        truncated: Whether a time limit cut the episode after the step.
        gamma: The discount.
        gae_lambda: From 0, for one-step TD errors, to 1, for whole returns less the value.

    Returns:
        float32 `[T, ...]`. Add `values` to get the critic's targets.
    """
    rewards, values, next_values = (tf.cast(x, tf.float32) for x in (rewards, values, next_values))
    terminated, truncated = tf.cast(terminated, tf.bool), tf.cast(truncated, tf.bool)
    _require_one_shape(
        rewards=rewards, values=values, next_values=next_values, terminated=terminated,
        truncated=truncated,
    )  # fmt: skip
    td_errors = rewards + tf.where(terminated, 0.0, gamma * next_values) - values
    decays = tf.where(terminated | truncated, 0.0, gamma * gae_lambda)

    def step_back(next_advantage: tf.Tensor, step: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        td_error, decay = step
        return td_error + decay * next_advantage

    return tf.scan(step_back, (td_errors, decays), tf.zeros_like(td_errors[0]), reverse=True)


def clipped_objective(ratio: TensorLike, advantage: TensorLike, clip: float = 0.2) -> tf.Tensor:
    """PPO's surrogate (Schulman et al., 2017) for each step; maximise its mean.

        min(ratio * advantage, clip(ratio, 1 - clip, 1 + clip) * advantage)

    Args:
        ratio: `exp(log_prob - old_log_prob)` of the whole action: heads are not clipped apart.
        advantage: Of the same shape.
        clip: How far the ratio may move from 1 before it stops paying.
    """
    ratio, advantage = tf.cast(ratio, tf.float32), tf.cast(advantage, tf.float32)
    _require_one_shape(ratio=ratio, advantage=advantage)
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantage)


def polyak_update(
    target: keras.Layer | Sequence[keras.Layer],
    online: keras.Layer | Sequence[keras.Layer],
    tau: float,
) -> None:
    """Moves a target network towards the one that is trained (Lillicrap et al., 2016).

        target += tau * (online - target)

    The weights that `online` does not train, such as running statistics, are copied whole.

    Args:
        target: A `clone` of `online`.
        online: A policy, a critic or any Keras layer; or several, in a list.
        tau: From 0, which leaves the trained weights alone, to 1, which copies them.
    """
    slow, fast = ([w for each in tree.flatten(x) for w in each.weights] for x in (target, online))
    shapes = [[tuple(weight.shape) for weight in weights] for weights in (slow, fast)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"target: expected weights of shapes {shapes[1]}, got {shapes[0]}.")
    pairs = {id(old): (old, new) for old, new in zip(slow, fast)}  # Layers may share weights.
    # Raw operations on handles change each replica's own copy, with no exchange between them.
    for old, new in pairs.values():
        if new.trainable:
            step = tau * (new.value - old.value)
            tf.raw_ops.AssignAddVariableOp(resource=old.value.handle, value=step)
        else:
            tf.raw_ops.AssignVariableOp(resource=old.value.handle, value=new.value)


def _require_one_shape(**arrays: tf.Tensor) -> None:
    """A stray axis would broadcast `[N]` against `[N, 1]`, and learn nonsense without a word."""
    (first, shape), *others = ((name, array.shape) for name, array in arrays.items())
    for name, other in others:
        if not shape.is_compatible_with(other):
            raise ValueError(f"{name}: expected shape {shape}, like {first}, got {other}.")
