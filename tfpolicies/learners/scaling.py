"""Brings observations, advantages and rewards to a steady scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies.learners import compatibility, replicas
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values.critics import Critic


def standardize(advantages: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Zero mean and unit deviation, under weights that sum to 1 over all replicas."""
    centred = advantages - replicas.total(tf.reduce_sum(weights * advantages))
    variance = replicas.total(tf.reduce_sum(weights * tf.square(centred)))
    return centred / (tf.sqrt(variance) + 1e-8)


class Normalizers:
    """Gives all workers' observations to the models that keep running statistics.

    A plain list of these models on a learner would put them into its checkpoints a second time.
    """

    def __init__(self, models: Iterable[Policy | Critic], gather: Callable[[Nest], Nest]) -> None:
        self._models, self._gather = list(filter(compatibility.normalizes, models)), gather

    def update(self, observations: Nest) -> None:
        if self._models:
            observations = self._gather(observations)
            for model in self._models:
                model.update_normalizer(observations)


class RewardScale:
    """Running statistics of the discounted return, by which rewards are divided."""

    def __init__(self, gamma: float, num_envs: int) -> None:
        self._gamma = gamma
        self._moments = np.zeros(3)  # The count, sum and sum of squares of all returns so far.
        self._returns = np.zeros(num_envs)  # Of each environment's running episode.
        self._largest = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._moments[0]

    def update(
        self, rollout: Mapping[str, np.ndarray], gather: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Adds a rollout `[T, num_envs]` of each worker."""
        rewards = rollout["reward"]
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
        """Divides by the return's deviation, and clips to +-10."""
        return np.clip(rewards / self._deviation(), -10.0, 10.0).astype(np.float32)

    def bounding_scale(self) -> float:
        """The return's deviation, or more, so that no return so far exceeds 5 times this.

        A clip would change what stored rewards mean; this keeps a rare reward small without one.
        """
        return max(self._deviation(), self._largest / 5)

    def get_state(self) -> list[Any]:
        return [self._moments, self._returns, self._largest]

    def set_state(self, state: Sequence[Any], episodes_continue: bool) -> None:
        self._moments, returns, *largest = state  # Release 0.1 stored only the first two.
        self._largest = max(largest, default=0.0)
        if episodes_continue:
            self._returns = returns

    def _deviation(self) -> float:
        _, mean, mean_square = self._moments / max(self._moments[0], 1)
        return np.sqrt(max(mean_square - mean**2, 0.0) + 1e-8)
