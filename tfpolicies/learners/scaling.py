"""Brings observations, advantages and rewards to a steady scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable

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
    """Divides rewards by the running deviation of the discounted return, and clips to +-10.

    Attributes:
        moments: The count, sum and sum of squares of all discounted returns so far.
        returns: Each environment's discounted return so far.
    """

    def __init__(self, gamma: float, num_envs: int) -> None:
        self._gamma, self.moments, self.returns = gamma, np.zeros(3), np.zeros(num_envs)

    def __call__(
        self, rollout: dict[str, np.ndarray], gather: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        rewards = rollout["reward"]
        keep = self._gamma * ~(rollout["terminated"] | rollout["truncated"])
        returns = np.empty(rewards.shape)
        for time, reward in enumerate(rewards):
            returns[time] = self.returns + reward
            self.returns = keep[time] * returns[time]
        new = np.array([[returns.size, returns.sum(), np.square(returns).sum()]])
        self.moments = self.moments + gather(new).sum(axis=0)
        _, mean, mean_square = self.moments / self.moments[0]
        deviation = np.sqrt(max(mean_square - mean**2, 0.0) + 1e-8)
        return np.clip(rewards / deviation, -10.0, 10.0).astype(np.float32)
