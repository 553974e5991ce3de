"""Trust region policy optimisation (Schulman et al., 2015)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfpolicies import distributions, optimize, values
from tfpolicies.learners.adam import Adam
from tfpolicies.learners.on_policy import Batch, Metrics, OnPolicyLearner, OnPolicySettings, mean
from tfpolicies.policies.policy import Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPOSettings(OnPolicySettings):
    """Adds to `OnPolicySettings`, whose learning rate, batches and epochs train the critic.

    Attributes:
        max_kl: The limit on the mean KL of one update.
        damping: Added to the Fisher matrix's diagonal.
        cg_steps: The iterations of conjugate gradient.
        backtrack_steps: How many step sizes the line search tries.
        backtrack_ratio: How much shorter each is than the last.
    """

    learning_rate: float = 1e-3
    batch_size: int = 128
    max_kl: float = 0.01
    damping: float = 0.1
    cg_steps: int = 15
    backtrack_steps: int = 10
    backtrack_ratio: float = 0.8


class TRPO(OnPolicyLearner):
    """TRPO for any stochastic policy. The defaults are those of Stable-Baselines3's contrib.

    Args:
        policy: The policy to train.
        env: As for `PPO`.
        seed: As for `PPO`.
        critic: As for `PPO`, but it may share no weights with the policy.
        **settings: Any of `TRPOSettings`.
    """

    settings: TRPOSettings
    _metric_names = ("value_loss",)

    def __init__(
        self,
        policy: Policy,
        env: Any,
        seed: int = 0,
        *,
        critic: values.StateValue | None = None,
        **settings: Any,
    ) -> None:
        self.settings = TRPOSettings.of(settings)
        if tf.distribute.has_strategy():
            raise ValueError("TRPO's line search runs on one replica; under a strategy, use PPO.")
        super().__init__(policy, env, seed, critic)
        if {*map(id, policy.trainable_variables)} & {*map(id, self.critic.trainable_variables)}:
            raise ValueError(
                "critic: training weights that it shares would leave the trust region."
            )
        self._optimizer = Adam(self.critic.trainable_variables, epsilon=1e-5)
        # XLA cannot take second derivatives through a loop over time.
        self._improve = self._replicas.compile(self._natural_step, self._xla and self._length == 1)

    def _update(self, batch: Batch) -> Mapping[str, Any]:
        return {**self._improve(batch), **self._train(batch)}

    def _natural_step(self, batch: Batch) -> Metrics:
        settings, batch = self.settings, self._weigh(batch)
        reference = distributions.detach(self._distribution(batch))

        def surrogate() -> tf.Tensor:
            distribution = self._distribution(batch)
            ratio = tf.exp(distribution.log_prob(batch["action"]) - batch["log_prob"])
            gain = mean(batch, ratio * batch["advantage"])
            if isinstance(distribution, distributions.WithLatent):
                gain -= settings.kl_cost * mean(batch, distribution.prior_kl())
            return gain

        result = optimize.natural_step(
            surrogate,
            lambda: mean(batch, reference.kl_divergence(self._distribution(batch))),
            self.policy.trainable_variables,
            max_kl=settings.max_kl,
            damping=settings.damping,
            cg_steps=settings.cg_steps,
            backtrack_steps=settings.backtrack_steps,
            backtrack_ratio=settings.backtrack_ratio,
        )
        return {**result._asdict(), "entropy": -mean(batch, batch["log_prob"])}

    def _train_step(self, minibatch: Batch, learning_rate: tf.Tensor) -> Metrics:
        with tf.GradientTape() as tape:
            loss = self._value_loss(minibatch)
        self._optimizer.apply(self._optimizer.gradients(tape, loss), learning_rate)
        return {"value_loss": loss}
