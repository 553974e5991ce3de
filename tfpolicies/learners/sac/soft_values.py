"""How SAC values a state: by a sum over discrete actions, and one sample of continuous ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies import bijectors, values
from tfpolicies._core import choices, examples
from tfpolicies._core.layout import Layout, working_dtype
from tfpolicies._core.legality.dependencies import topological_order
from tfpolicies._core.rows import shape_of
from tfpolicies.distributions import Distribution
from tfpolicies.learners import critic_inputs
from tfpolicies.learners.sac.batches import Twins
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array, Nest, Spec
from tfpolicies.values.critics import Critic

_MOST_ACTIONS = 4096
# Beside continuous leaves, each combination costs a pass through the critics.
_MOST_MIXED_ACTIONS = 256


class SoftValue(NamedTuple):
    """For each row: the expected Q, the entropy, and how far that is above target.

    For mixed actions those two are `[2, N]`: the continuous leaves', and the discrete ones'.
    `barrier` is minus the mean log-prob of the legal discrete actions, if there are any.
    """

    q: tf.Tensor
    entropy: tf.Tensor
    entropy_error: tf.Tensor
    barrier: tf.Tensor | None = None

    def total(self, temperature: tf.Tensor) -> tf.Tensor:
        """`Q + temperature * entropy`, with one temperature for each kind of entropy."""
        if not temperature.shape.rank:
            return self.q + temperature * self.entropy
        return self.q + tf.reduce_sum(temperature[:, None] * self.entropy, axis=0)


class _Actions:
    """What each kind of action says about its critics.

    Attributes:
        critic_type: Their class.
        critic_actions: Their action space.
    """

    critic_type: type[Critic]
    critic_actions: Nest
    _policy: Policy
    _critic_arguments: Mapping[str, Any] = {}

    def default_critic(
        self, torso: keras.Layer, reading: Mapping[str, Any] | None = None, observed: Nest = None
    ) -> Any:
        """A critic on this torso. By default it observes what the policy does, and as that does."""
        reading = reading or critic_inputs.critic_options(self._policy, observed)
        make: Any = self.critic_type  # Its subclasses take other arguments than `Critic`.
        spaces = observed or self._policy.observation_spec, self.critic_actions
        return make(*spaces, torso, **self._critic_arguments, **reading)


class Continuous(_Actions):
    """Entropy is measured on actions rescaled to [-1, 1], so their units do not matter."""

    critic_type = values.ActionValue

    def __init__(self, policy: Policy, target_entropy: float | None) -> None:
        self._policy, self.critic_actions = policy, policy.action_spec
        specs = Layout(policy.action_spec, "action").specs
        bounds = [bijectors.Bounds(spec.low, spec.high) for spec in specs if spec.is_continuous]
        self.noise_size = policy.noise_size
        self._log_volume = float(sum(np.log(each.half_width).sum() for each in bounds))
        dimensions = float(sum(each.free.sum() for each in bounds))
        self.target_entropy = -dimensions if target_entropy is None else target_entropy

    def q(self, critics: Twins, observation: Nest, action: Nest) -> list[tf.Tensor]:
        return critics(observation, action)

    def value(
        self,
        distribution: Distribution,
        critics: Twins,
        observation: Nest,
        noise: tf.Tensor,
        pessimism: tf.Tensor,
    ) -> SoftValue:
        action, log_prob, _ = distribution.draw(noise)
        entropy = -log_prob - self._log_volume
        q = _combine(critics(observation, action), pessimism)
        return SoftValue(q, entropy, entropy - self.target_entropy)


class Combinations:
    """All `K` values that the discrete leaves can take together, and the target of their entropy.

    The target is half the largest entropy, by default. In each state it shrinks with the number
    of legal values, so that it can always be met.

    Attributes:
        values: `[K, 1, *spec.shape]` for each leaf.
        strides: What a step of each element adds to the index among the `K`.
    """

    def __init__(
        self, specs: Sequence[Spec], most: int, target_entropy: float | None, setting: str
    ) -> None:
        counts = [n for spec in specs if spec.size for n in choices.counts(spec).ravel().tolist()]
        self.count = total = math.prod(counts)
        if total > most:
            raise ValueError(
                f"SAC sums over all discrete actions: expected at most {most}, got {total}. "
                "Use PPO."
            )
        self._largest = math.log(total)
        self.target_entropy = self._largest / 2 if target_entropy is None else target_entropy
        if total > 1 and not 0 < self.target_entropy < self._largest:
            raise ValueError(f"{setting}: expected between 0 and ln {total}, got {target_entropy}.")
        self.strides = total // np.cumprod(counts)
        digits = np.arange(total)[:, None] // self.strides % counts
        parts = np.split(digits, np.cumsum([spec.size for spec in specs])[:-1], axis=1)
        self.values: list[Array] = [
            (part.reshape(total, 1, *spec.shape) + spec.low).astype(spec.dtype)
            for part, spec in zip(parts, specs, strict=True)
        ]

    def target(self, log_probs: tf.Tensor, axis: int) -> tf.Tensor:
        """Each row's target, given the log-probs of the `K` values along `axis`."""
        legal = tf.reduce_sum(tf.cast(log_probs > -np.inf, tf.float32), axis)
        return self.target_entropy / (self._largest or 1.0) * tf.math.log(legal)


class Discrete(_Actions):
    """The critic has one output for each combination of the action's elements."""

    critic_type = values.DiscreteActionValues
    # The policy's masks are not shaped like the combined action, and it applies them itself.
    _critic_arguments = {"mask_key": None}
    noise_size = 0

    def __init__(self, policy: Policy, target_entropy: float | None) -> None:
        self._policy, self._layout = policy, Layout(policy.action_spec, "action")
        self._all = Combinations(
            self._layout.specs, _MOST_ACTIONS, target_entropy, "target_entropy"
        )
        self.target_entropy = self._all.target_entropy
        self.critic_actions = Spec((), np.int64, 0, self._all.count - 1, "discrete")

    def q(self, critics: Twins, observation: Nest, action: Nest) -> list[tf.Tensor]:
        pairs = zip(self._layout.flatten(action), self._layout.specs, strict=True)
        digits = [tf.reshape(choices.indices(x, s), [-1, s.size]) for x, s in pairs if s.size]
        index = tf.reduce_sum(tf.concat(digits, axis=1) * self._all.strides, axis=1)
        is_taken = tf.one_hot(index, self._all.count)
        return [tf.reduce_sum(q_values * is_taken, axis=1) for q_values in critics(observation)]

    def value(
        self,
        distribution: Distribution,
        critics: Twins,
        observation: Nest,
        noise: tf.Tensor,
        pessimism: tf.Tensor,
    ) -> SoftValue:
        log_probs = tf.transpose(distribution.log_prob(self._layout.unflatten(self._all.values)))
        q_values = _combine(critics(observation), pessimism)
        entropy, q = distribution.entropy(), tf.reduce_sum(tf.exp(log_probs) * q_values, axis=1)
        entropy_error = entropy - self._all.target(log_probs, axis=1)
        return SoftValue(q, entropy, entropy_error, _barrier(log_probs, axis=1))


class Mixed(Continuous):
    """For each combination of the discrete leaves, draws the continuous ones and asks the critics.

    A leaf's distribution is given its parents, of either kind (Delalleau et al., 2019).
    """

    def __init__(
        self, policy: Policy, target_entropy: float | None, discrete_target_entropy: float | None
    ) -> None:
        super().__init__(policy, target_entropy)
        self._layout = layout = Layout(policy.action_spec, "action")
        listed = [i for i, spec in enumerate(layout.specs) if spec.size and not spec.is_continuous]
        self._all = Combinations(
            [layout.specs[index] for index in listed], _MOST_MIXED_ACTIONS,
            discrete_target_entropy, "discrete_target_entropy",
        )  # fmt: skip
        self._listed = dict(zip(listed, self._all.values, strict=True))
        self._parents = [
            [layout.paths.index(parent) for parent in policy.parent_paths.get(path, ())]
            for path in layout.paths
        ]
        leaves = policy.traits().example.leaves()
        self._noise_sizes = [0 if i in listed else leaf.noise_size for i, leaf in enumerate(leaves)]
        self.noise_size = sum(self._noise_sizes)

    def value(
        self,
        distribution: Distribution,
        critics: Twins,
        observation: Nest,
        noise: tf.Tensor,
        pessimism: tf.Tensor,
    ) -> SoftValue:
        action, log_mass, log_density = self._draw_for_each_combination(distribution, noise)
        repeated = critics._replace(states=self._repeat(critics.states))
        q = _combine(repeated(self._repeat(observation), action), pessimism)
        chances, legal = tf.exp(log_mass), log_mass > -np.inf

        def expected(quantity: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(chances * tf.where(legal, quantity, 0.0), axis=0)

        continuous, discrete = -expected(log_density) - self._log_volume, -expected(log_mass)
        errors = [continuous - self.target_entropy, discrete - self._all.target(log_mass, axis=0)]
        entropies = tf.stack([continuous, discrete])
        return SoftValue(expected(q), entropies, tf.stack(errors), _barrier(log_mass, axis=0))

    def _draw_for_each_combination(
        self, distribution: Distribution, noise: tf.Tensor
    ) -> tuple[Nest, tf.Tensor, tf.Tensor]:
        """Actions `[K, N, ...]`, and the log-probs `[K, N]` of their discrete and other leaves."""
        layout, batch = self._layout, [self._all.count, shape_of(noise)[0]]
        # Until a continuous leaf is drawn, an example stands in for it.
        start = dict(enumerate(layout.flatten(examples.example(layout)))) | self._listed
        action = [
            tf.broadcast_to(start[index].astype(working_dtype(spec)), [*batch, *spec.shape])
            for index, spec in enumerate(layout.specs)
        ]
        noises = tf.split(self._repeat(noise), self._noise_sizes, axis=-1)
        log_mass = log_density = tf.zeros(batch)
        leaves: list[Distribution] = []
        for index in topological_order(self._parents):
            if not leaves or set(self._parents[index]) - self._listed.keys():
                leaves = distribution.given(layout.unflatten(action)).leaves()
            if index in self._listed:
                log_mass += leaves[index].score(action[index])
            elif layout.specs[index].size:
                action[index], log_prob, _ = leaves[index].draw(noises[index])
                log_density += log_prob
        return layout.unflatten(action), log_mass, log_density

    def _repeat(self, rows: Nest) -> Nest:
        """`[N, ...]` as `[K, N, ...]`."""
        count = self._all.count
        return tree.map_structure(lambda x: tf.broadcast_to(x, [count, *shape_of(x)]), rows)


def _barrier(log_probs: tf.Tensor, axis: int) -> tf.Tensor:
    legal = log_probs > -np.inf
    total = tf.reduce_sum(tf.where(legal, log_probs, 0.0), axis)
    return -total / tf.reduce_sum(tf.cast(legal, tf.float32), axis)


def _combine(estimates: list[tf.Tensor], pessimism: tf.Tensor) -> tf.Tensor:
    """From the critics' mean, at a `pessimism` of 0, to their minimum, at 1."""
    lowest = functools.reduce(tf.minimum, estimates)
    return pessimism * lowest + (1 - pessimism) / len(estimates) * tf.add_n(estimates)


def for_policy(
    policy: Policy, target_entropy: float | None, discrete_target_entropy: float | None = None
) -> Continuous | Discrete:
    """The kind that fits the policy's actions."""
    kinds = {s.is_continuous for s in Layout(policy.action_spec, "action").specs if s.size}
    if len(kinds) > 1:
        return Mixed(policy, target_entropy, discrete_target_entropy)
    if discrete_target_entropy is not None:
        raise ValueError(
            "discrete_target_entropy: it is for actions of both kinds. These have one entropy, "
            "whose setting is target_entropy."
        )
    return (Continuous if True in kinds else Discrete)(policy, target_entropy)
