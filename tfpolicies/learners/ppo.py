"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tfpolicies import values
from tfpolicies._core.training import training_pass
from tfpolicies._system.notices import warn_once
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import replicas
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.formulas import clipped_objective
from tfpolicies.learners.on_policy import OnPolicyLearner, OnPolicySettings, TensorMetrics, mean
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Positive, Weight
from tfpolicies.policies.policy import Policy
from tfpolicies.tensordict import TensorDict


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    """Adds to `OnPolicySettings`.

    Attributes:
        clip: How far the ratio may move from 1 before it stops paying.
        entropy_cost: The weight of the entropy bonus.
        value_cost: The weight of the critic's squared error.
        max_gradient_norm: The limit on the norm of all gradients together.
    """

    clip: Positive = 0.2
    entropy_cost: Weight = 0.0
    value_cost: Weight = 0.5
    max_gradient_norm: Positive | None = 0.5


class PPO(OnPolicyLearner):
    """PPO for any stochastic policy. The defaults are Stable-Baselines3's.

    Over shuffled minibatches of each rollout, it minimises
    `-clipped_objective + value_cost * (V - target)^2 - entropy_cost * entropy`.

    Args:
        policy: The policy to train.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the minibatches and the default critic.
        critic: A `values.StateValue`. Default: two tanh layers of 64, after a GRU if the
            policy has state.
        collector: In place of `env`, a `Collector` of this policy.
        optimizer: A Keras optimizer or schedule; see `Learner`.
        **settings: Any of `PPOSettings`.
    """

    settings_type = PPOSettings
    settings: PPOSettings

    def __init__(
        self,
        policy: Policy,
        env: Environments | None = None,
        seed: int = 0,
        *,
        critic: values.StateValue | None = None,
        collector: Collector | None = None,
        optimizer: OptimizerLike | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            policy, env, seed, critic, collector=collector, optimizer=optimizer, **settings
        )
        rows = max(self.settings.batch_size, self._sequence_length) * self._replicas.workers
        if rows == 1 and self.settings.normalize_advantages:
            warn_once("With batch_size=1, normalize_advantages makes every advantage 0.")
        variables = policy.trainable_variables + self.critic.trainable_variables
        self._optimizer = self.make_optimizer(variables, epsilon=1e-5)
        self._metric_names = ["policy_loss", "value_loss", "entropy", "kl", "clip_fraction"]
        if "kl" in policy.info_spec:
            self._metric_names.append("latent_kl")

    def _update(self, batch: TensorDict) -> TensorMetrics:
        return self._train(batch)

    def _train_step(self, minibatch: TensorDict) -> TensorMetrics:
        settings = self.settings
        with tf.GradientTape() as tape:
            with training_pass() as losses:
                distribution = self._distribution(minibatch)
            value_loss, critic_losses = self._value_loss(minibatch)
            log_prob = distribution.log_prob(minibatch["action"])
            # Beyond the limit the ratio would overflow, and is far outside the clip anyway.
            log_ratio = tf.minimum(log_prob - minibatch["log_prob"], 20.0)
            ratio = tf.exp(log_ratio)
            objective = clipped_objective(ratio, minibatch["advantage"], settings.clip)
            # The exact entropy can be costly; only for the log, its estimate will do.
            entropy = distribution.entropy() if settings.entropy_cost else -minibatch["log_prob"]
            metrics = {
                "policy_loss": -mean(minibatch, objective),
                "value_loss": value_loss,
                "entropy": mean(minibatch, entropy),
            }
            loss = metrics["policy_loss"] + settings.value_cost * metrics["value_loss"]
            loss -= settings.entropy_cost * metrics["entropy"]
            loss += replicas.part_of(losses) + critic_losses
            if "latent_kl" in self._metric_names:
                metrics["latent_kl"] = mean(minibatch, distribution.prior_kl())
                loss += settings.kl_cost * metrics["latent_kl"]
        self._optimizer.minimize(tape, loss, settings.max_gradient_norm)
        clipped = tf.cast(tf.abs(ratio - 1.0) > settings.clip, tf.float32)
        kl = mean(minibatch, ratio - 1.0 - log_ratio)
        return {**metrics, "kl": kl, "clip_fraction": mean(minibatch, clipped)}
