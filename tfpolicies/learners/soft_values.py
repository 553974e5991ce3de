"""How SAC values a state: from one sample if actions are continuous, exactly if discrete."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import bijectors, values
from tfpolicies._core import choices
from tfpolicies._core.layout import Layout
from tfpolicies.learners import compatibility
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Spec
from tfpolicies.values.critics import Critic

_MOST_ACTIONS = 4096


class SoftValue(NamedTuple):
    """For each row: the expected Q, the entropy, and how far that is above target."""

    q: tf.Tensor
    entropy: tf.Tensor
    entropy_error: tf.Tensor


class Continuous:
    """Entropy is measured on actions rescaled to [-1, 1], so their units do not matter."""

    critic_type: type[Critic] = values.ActionValue

    def __init__(self, policy: Policy, target_entropy: float | None) -> None:
        self._policy, self.critic_actions = policy, policy.action_spec
        specs = Layout(policy.action_spec, "action").specs
        bounds = [bijectors.Bounds(spec.low, spec.high) for spec in specs if spec.is_continuous]
        self.noise_size = policy.noise_size
        self._log_volume = float(sum(np.log(each.half_width).sum() for each in bounds))
        dimensions = float(sum(each.free.sum() for each in bounds))
        self.target_entropy = -dimensions if target_entropy is None else target_entropy

    def default_critic(self, torso: keras.Layer | None = None) -> values.ActionValue:
        policy = self._policy
        return values.ActionValue(
            policy.observation_spec,
            policy.action_spec,
            torso,
            **compatibility.critic_options(policy),
        )

    def q(self, critic: Critic, observation: Nest, action: Nest) -> tf.Tensor:
        return critic(observation, action)

    def value(
        self, critics: Sequence[Critic], observation: Nest, noise: tf.Tensor, pessimism: float
    ) -> SoftValue:
        action, log_prob, _ = self._policy.distribution(observation).draw(noise)
        entropy = -log_prob - self._log_volume
        q = _combine([critic(observation, action) for critic in critics], pessimism)
        return SoftValue(q, entropy, entropy - self.target_entropy)


class Discrete:
    """The critic has one output for each combination of the action's elements.

    The entropy target is half the largest entropy, by default. In each state it shrinks
    with the number of legal actions, so that it can always be met.
    """

    critic_type: type[Critic] = values.DiscreteActionValues
    noise_size = 0

    def __init__(self, policy: Policy, target_entropy: float | None) -> None:
        self._policy, self._layout = policy, Layout(policy.action_spec, "action")
        specs = self._layout.specs
        counts = [n for spec in specs if spec.size for n in choices.counts(spec).ravel().tolist()]
        total = math.prod(counts)
        if total > _MOST_ACTIONS:
            raise ValueError(
                f"SAC sums over all discrete actions: expected at most {_MOST_ACTIONS}, got "
                f"{total}; use PPO."
            )
        self._largest = math.log(total)
        self.target_entropy = self._largest / 2 if target_entropy is None else target_entropy
        if total > 1 and not 0 < self.target_entropy < self._largest:
            raise ValueError(
                f"target_entropy: expected between 0 and ln {total}, got {target_entropy}."
            )
        self.critic_actions = Spec((), np.int64, 0, total - 1, "discrete")
        self._strides = total // np.cumprod(counts)
        digits = np.arange(total)[:, None] // self._strides % counts
        parts = np.split(digits, np.cumsum([spec.size for spec in specs])[:-1], axis=1)
        self._every_action = self._layout.unflatten(
            (part.reshape(total, 1, *spec.shape) + spec.low).astype(spec.dtype)
            for part, spec in zip(parts, specs, strict=True)
        )

    def default_critic(self, torso: keras.Layer | None = None) -> values.DiscreteActionValues:
        policy = self._policy
        # The policy's masks are not shaped like the combined action, and it applies them itself.
        return values.DiscreteActionValues(
            policy.observation_spec,
            self.critic_actions,
            torso,
            mask_key=None,
            **compatibility.critic_options(policy),
        )

    def q(self, critic: Critic, observation: Nest, action: Nest) -> tf.Tensor:
        pairs = zip(self._layout.flatten(action), self._layout.specs, strict=True)
        digits = [tf.reshape(choices.indices(x, s), [-1, s.size]) for x, s in pairs if s.size]
        index = tf.reduce_sum(tf.concat(digits, axis=1) * self._strides, axis=1)
        q_values = critic(observation)
        return tf.reduce_sum(q_values * tf.one_hot(index, q_values.shape[-1]), axis=1)

    def value(
        self, critics: Sequence[Critic], observation: Nest, noise: tf.Tensor, pessimism: float
    ) -> SoftValue:
        distribution = self._policy.distribution(observation)
        log_probs = tf.transpose(distribution.log_prob(self._every_action))
        q_values = _combine([critic(observation) for critic in critics], pessimism)
        legal = tf.reduce_sum(tf.cast(log_probs > -np.inf, tf.float32), axis=1)
        target = self.target_entropy / (self._largest or 1.0) * tf.math.log(legal)
        entropy = distribution.entropy()
        return SoftValue(tf.reduce_sum(tf.exp(log_probs) * q_values, 1), entropy, entropy - target)


def _combine(estimates: list[tf.Tensor], pessimism: float) -> tf.Tensor:
    """From the critics' mean, at a `pessimism` of 0, to their minimum, at 1."""
    lowest = functools.reduce(tf.minimum, estimates)
    if pessimism == 1:
        return lowest
    return pessimism * lowest + (1 - pessimism) / len(estimates) * tf.add_n(estimates)


def for_policy(policy: Policy, target_entropy: float | None) -> Continuous | Discrete:
    """The kind that fits the policy's actions."""
    specs = Layout(policy.action_spec, "action").specs
    continuous = any(spec.is_continuous and spec.size for spec in specs)
    return (Continuous if continuous else Discrete)(policy, target_entropy)
