"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfpolicies import distributions, values
from tfpolicies.learners.adam import Adam
from tfpolicies.learners.on_policy import Batch, Metrics, OnPolicyLearner, OnPolicySettings, mean
from tfpolicies.policies.policy import Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    """Adds to `OnPolicySettings`.

    Attributes:
        clip: How far the ratio may move from 1 before it stops paying.
        entropy_cost: The weight of the entropy bonus.
        value_cost: The weight of the critic's squared error.
        max_gradient_norm: The limit on the norm of all gradients together.
    """

    clip: float = 0.2
    entropy_cost: float = 0.0
    value_cost: float = 0.5
    max_gradient_norm: float | None = 0.5


class PPO(OnPolicyLearner):
    """PPO for any stochastic policy. The defaults are Stable-Baselines3's.

    Args:
        policy: The policy to train.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the minibatches and the default critic.
        critic: A `values.StateValue`. Default: two tanh layers of 64, after a GRU if the
            policy has state.
        **settings: Any of `PPOSettings`.
    """

    settings: PPOSettings

    def __init__(
        self,
        policy: Policy,
        env: Any,
        seed: int = 0,
        *,
        critic: values.StateValue | None = None,
        **settings: Any,
    ) -> None:
        self.settings = PPOSettings.of(settings)
        super().__init__(policy, env, seed, critic)
        variables = policy.trainable_variables + self.critic.trainable_variables
        self._optimizer = Adam(variables, epsilon=1e-5)
        self._metric_names = ["policy_loss", "value_loss", "entropy", "kl", "clip_fraction"]
        self._metric_names += ["latent_kl"] if "kl" in policy.info_spec else []

    def _update(self, batch: Batch) -> Mapping[str, Any]:
        return self._train(batch)

    def _train_step(self, minibatch: Batch, learning_rate: tf.Tensor) -> Metrics:
        settings = self.settings
        with tf.GradientTape() as tape:
            distribution = self._distribution(minibatch)
            log_prob = distribution.log_prob(minibatch["action"])
            # Beyond the limit the ratio would overflow, and is far outside the clip anyway.
            log_ratio = tf.minimum(log_prob - minibatch["log_prob"], 20.0)
            ratio = tf.exp(log_ratio)
            objective = clipped_objective(ratio, minibatch["advantage"], settings.clip)
            # The exact entropy can be dear; only for the log, its estimate will do.
            entropy = distribution.entropy() if settings.entropy_cost else -minibatch["log_prob"]
            metrics = {
                "policy_loss": -mean(minibatch, objective),
                "value_loss": self._value_loss(minibatch),
                "entropy": mean(minibatch, entropy),
            }
            loss = metrics["policy_loss"] + settings.value_cost * metrics["value_loss"]
            loss -= settings.entropy_cost * metrics["entropy"]
            if isinstance(distribution, distributions.WithLatent):
                metrics["latent_kl"] = mean(minibatch, distribution.prior_kl())
                loss += settings.kl_cost * metrics["latent_kl"]
        gradients = self._optimizer.gradients(tape, loss, settings.max_gradient_norm)
        self._optimizer.apply(gradients, learning_rate)
        clipped = tf.cast(tf.abs(ratio - 1.0) > settings.clip, tf.float32)
        kl = mean(minibatch, ratio - 1.0 - log_ratio)
        return {**metrics, "kl": kl, "clip_fraction": mean(minibatch, clipped)}


def clipped_objective(ratio: tf.Tensor, advantage: tf.Tensor, clip: float) -> tf.Tensor:
    """PPO's surrogate. `ratio` is that of the whole action: heads are never clipped apart."""
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantage)
