"""Brings observations, advantages and rewards to a steady scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core.partial import part_of
from tfpolicies._system import compat, migrations
from tfpolicies.learners import replicas
from tfpolicies.networks import trunk
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values.critics import Critic

# A reward is wild if it is this many times as large as the least of the few largest.
_WILD, _FEW = 1000.0, 5


def standardize(advantages: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Zero mean and unit deviation, under weights that sum to 1 over all replicas."""
    centred = advantages - replicas.total(tf.reduce_sum(weights * advantages))
    variance = replicas.total(tf.reduce_sum(weights * tf.square(centred)))
    return centred / (tf.sqrt(variance) + 1e-8)


def normalizes(model: Policy | Critic) -> bool:
    """Whether any part of it keeps running statistics."""
    return any(isinstance(part, Normalizer) for part in compat.all_layers(model))


class Normalizers:
    """Gives all workers' observations to the models that keep running statistics.

    A plain list of these models on a learner would put them into its checkpoints a second time.
    """

    def __init__(self, models: Iterable[Policy | Critic], gather: Callable[[Nest], Nest]) -> None:
        self._models, self._gather = list(filter(normalizes, models)), gather
        self._hold_trained()
        self._has_begun = False

    def __bool__(self) -> bool:
        return bool(self._models)

    def begin(self, is_restored: bool = False) -> None:
        """Call this before any update, since weights may have been set after the constructor."""
        if not (self._has_begun or is_restored):
            self._hold_trained()
        self._has_begun = True

    def _hold_trained(self) -> None:
        """A network that learned from raw numbers must go on seeing them."""
        for model in self._models:
            trunk.hold_if_trained(model)

    def update(self, observations: Nest) -> None:
        if self._models:
            observations = self._gather(observations)
            for model in self._models:
                model.update_normalizer(part_of(observations, model.observation_spec))


class RewardScale:
    """Running statistics of the discounted return, by which rewards are divided.

    A wild reward is left out of them, until a few more of its size show that it belongs.
    """

    def __init__(self, gamma: float, num_envs: int) -> None:
        self._gamma = gamma
        self._moments = np.zeros(3)  # The count, sum and sum of squares of all returns so far.
        self._returns = np.zeros(num_envs)  # Of each environment's running episode.
        self._largest = 0.0  # Of the returns' sizes.
        self._top_rewards = np.zeros(0)  # The few largest sizes above 0, in rising order.

    @property
    def is_empty(self) -> bool:
        return not self._moments[0]

    def update(
        self, rollout: Mapping[str, np.ndarray], gather: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Adds a rollout `[T, num_envs]` of each worker."""
        rewards = rollout["reward"].astype(np.float64)
        top, earlier_limit = self._top_rewards, self._limit()
        sizes = np.append(top, gather(np.sort(np.append(np.abs(rewards), np.zeros(_FEW)))[-_FEW:]))
        self._top_rewards = np.sort(sizes[sizes > 0])[-_FEW:]
        if np.any((top > self._limit()) & (top <= earlier_limit)):  # One came before any other.
            self._moments, self._returns, self._largest = np.zeros(3), 0 * self._returns, 0.0
        rewards = np.where(np.abs(rewards) > self._limit(), 0.0, rewards)
        keep = self._gamma * ~np.logical_or(rollout["terminated"], rollout["truncated"])
        returns = np.empty((len(rewards), len(self._returns)))
        for time, reward in enumerate(rewards):
            returns[time] = self._returns + reward
            self._returns = keep[time] * returns[time]
        own = [returns.size, returns.sum(), np.square(returns).sum(), np.abs(returns).max()]
        every = gather(np.array([own]))
        self._moments = self._moments + every[:, :3].sum(axis=0)
        self._largest = max(self._largest, float(every[:, 3].max()))

    def normalize(self, rewards: np.ndarray) -> np.ndarray:
        """For a rollout that is used once: divides by the return's deviation, and clips to +-10.

        Returns that hardly vary are scaled by their mean, or the clip would make all equal.
        """
        mean = self._moments[1] / max(self._moments[0], 1)
        scale = max(self._deviation(), abs(mean) / 8) or 1.0
        return np.clip(rewards / scale, -10.0, 10.0).astype(np.float32)

    def bound(self, sums: np.ndarray, count: int) -> np.ndarray:
        """For replayed sums of `count` rewards: scales them so that no return so far exceeds 5.

        That keeps a rare reward small without a clip, which would change what it means. Only a
        wild one is clipped.
        """
        scaled = sums / (max(self._deviation(), self._largest / 5) or 1.0)
        return np.where(np.abs(sums) > count * self._limit(), np.clip(scaled, -10.0, 10.0), scaled)

    def get_state(self) -> list[Any]:
        return [self._moments, self._returns, self._largest, self._top_rewards]

    def set_state(self, state: Sequence[Any], episodes_continue: bool) -> None:
        self._moments, returns, self._largest, self._top_rewards = migrations.reward_scale(state)
        if episodes_continue:
            self._returns = returns

    def _limit(self) -> float:
        return _WILD * float(self._top_rewards.min(initial=np.inf))

    def _deviation(self) -> float:
        _, mean, mean_square = self._moments / max(self._moments[0], 1)
        return np.sqrt(max(mean_square - mean**2, 0.0) + 1e-8 * min(mean_square, 1.0))
