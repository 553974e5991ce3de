"""A replayed batch as SAC's losses see it: flat rows, whether it holds steps or sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from tfpolicies import distributions
from tfpolicies._core import tensors, training
from tfpolicies.distributions import Distribution
from tfpolicies.learners.sac.settings import SACSettings
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values.critics import ActionValue, Critic, states_after


class CriticInState(NamedTuple):
    """A critic, and its state before each row, which is `()` without memory."""

    critic: Any
    state: Nest = ()

    def __call__(self, *inputs: Nest) -> tf.Tensor:
        return self.critic(*inputs, self.state or None)


class Steps:
    """Transitions that stand alone.

    Attributes:
        rows: The tensors `[N, ...]` that `Sampler.draw` lists.
        successor: The observations whose values the targets take.
    """

    def __init__(self, rows: dict[str, Nest]) -> None:
        self.rows = rows
        # A final observation is worth nothing, and its mask may allow no action.
        goes_on = rows["discount"] > 0
        self.successor = tensors.select(goes_on, rows["next_observation"], rows["observation"])

    def distribution(self, policy: Policy) -> Distribution:
        return policy.distribution(self.rows["observation"])

    def next_distribution(self, policy: Policy) -> Distribution:
        return policy.distribution(self.successor)

    def before(self, critics: Sequence[Critic]) -> list[CriticInState]:
        """The critics, ready to value each row's observation."""
        return list(map(CriticInState, critics))

    def after(self, critics: Sequence[Critic]) -> list[CriticInState]:
        """The critics, ready to value each row's successor."""
        return list(map(CriticInState, critics))

    def returns(self, next_values: tf.Tensor) -> tf.Tensor:
        """Each row's rewards, and the discounted value of what follows them."""
        return self.rows["reward"] + self.rows["discount"] * next_values


class Sequences(Steps):
    """Sequences `[B, burn_in + T]`, whose last `T` steps are the rows.

    Memories start from zeros and run over the burn-in, into which no gradient flows (Kapturowski
    et al., 2019). Padding after an episode's end follows all that counts, so it needs no mask.
    """

    def __init__(self, steps: dict[str, Nest], settings: SACSettings) -> None:
        self._steps, self._burn_in, self._n_step = steps, settings.burn_in, settings.n_step
        self._learned = _during(steps, slice(self._burn_in, None))
        self._shape = tensors.shape(self._learned["valid"])
        self._size = self._shape[0] * self._shape[1]
        super().__init__(self._flat(self._learned))

    def distribution(self, policy: Policy) -> Distribution:
        if not policy.has_memory:
            return super().distribution(policy)
        return self._unroll(policy, self._burn_in, self._learned["observation"])

    def next_distribution(self, policy: Policy) -> Distribution:
        if not policy.has_memory:
            return super().next_distribution(policy)
        successors = tensors.rebatch(self.successor, 1, self._shape)
        return self._unroll(policy, self._burn_in + 1, successors)

    def before(self, critics: Sequence[Critic]) -> list[CriticInState]:
        def states(critic: Critic) -> Nest:
            start = critic.initial_state(self._shape[0])
            if self._burn_in:
                warmed = _states(critic, _during(self._steps, slice(self._burn_in)))
                start = tree.map_structure(lambda leaf: tf.stop_gradient(leaf[:, -1]), warmed)
            return tree.map_structure(
                lambda first, later: tf.concat([first[:, None], later[:, :-1]], axis=1),
                start,
                _states(critic, self._learned, start),
            )

        return self._in_states(critics, states)

    def after(self, critics: Sequence[Critic]) -> list[CriticInState]:
        learned = slice(self._burn_in, None)
        return self._in_states(critics, lambda q: _during(_states(q, self._steps), learned))

    def returns(self, next_values: tf.Tensor) -> tf.Tensor:
        """A sum of `n_step` rewards stops early at the sequence's end."""
        reward, discount, valid = (self._learned[name] for name in ("reward", "discount", "valid"))
        values = tf.reshape(next_values, self._shape)
        returns = reward + discount * values
        for _ in range(min(self._n_step, self._shape[1]) - 1):
            following = tf.where(valid[:, 1:], returns[:, 1:], values[:, :-1])
            returns = reward + discount * tf.concat([following, values[:, -1:]], axis=1)
        return self._flat(returns)

    def _unroll(self, policy: Policy, warm_steps: int, observations: Nest) -> Distribution:
        state = None
        if warm_steps:
            earlier = _during(self._steps, slice(warm_steps))
            with training.inference():
                _, state = policy.unroll(earlier["observation"], valid=earlier["valid"])
            state = tree.map_structure(tf.stop_gradient, state)
        return distributions.reshape(policy.unroll(observations, state)[0], [self._size])

    def _in_states(
        self, critics: Sequence[Critic], states: Callable[[Critic], Nest]
    ) -> list[CriticInState]:
        return [CriticInState(q, self._flat(states(q)) if q.state_spec else ()) for q in critics]

    def _flat(self, nest: Nest) -> Nest:
        return tensors.rebatch(nest, 2, [self._size])


def _during(nest: Nest, time: slice) -> Nest:
    return tree.map_structure(lambda leaf: leaf[:, time], nest)


def _states(critic: Critic, steps: dict[str, Nest], state: Nest = None) -> Nest:
    """A critic remembers the actions that were taken, whichever it is then asked about."""
    action = steps["action"] if isinstance(critic, ActionValue) else None
    return states_after(critic, steps["observation"], action, state, steps["valid"])
