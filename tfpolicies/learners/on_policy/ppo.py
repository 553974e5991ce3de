"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfpolicies import distributions, values
from tfpolicies._core.training import training_pass
from tfpolicies._system import compat
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import defaults, replicas
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.formulas import clipped_objective
from tfpolicies.learners.on_policy.learner import (
    OnPolicyLearner,
    OnPolicySettings,
    Scalars,
    mean,
    value_error,
)
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Fraction, Positive, Weight
from tfpolicies.networks import raw_units
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict
from tfpolicies.values.critics import shared_trunk

_KL_ROWS = 512  # On how many of a rollout's steps an update's KL is measured.
_MOST_CUTS = 8
# Under Adam the cost matters only in the shared torso, where noisy values slow the policy down.
_SHARED_VALUE_COST = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    """Adds to `OnPolicySettings`.

    Attributes:
        clip: How far the ratio may move from 1 before it stops paying.
        entropy_cost: The weight of the entropy bonus. Default: 0.01 if any action is discrete.
        value_cost: The weight of the critic's squared error. Default: 0.01 for a `SharedValue`.
        max_gradient_norm: The limit on the norm of all gradients together.
        target_kl: An update that takes the policy further than this mean KL from the one that
            acted is shortened until it does not. Default: a tenth as much for a trained policy.
    """

    gamma: Fraction = 0.997
    learning_rate: Positive = 1e-3
    clip: Positive = 0.2
    entropy_cost: Weight = 0.0
    value_cost: Weight = 0.5
    max_gradient_norm: Positive | None = 0.5
    target_kl: Positive | None = 0.05


class PPO(OnPolicyLearner):
    """PPO for any stochastic policy.

    Over shuffled minibatches of each rollout, it minimises
    `-clipped_objective + value_cost * (V - target)^2 - entropy_cost * entropy`.

    Args:
        policy: The policy to train.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the minibatches and the default critic.
        critic: A `values.StateValue`. Default: two tanh layers of 64, after a GRU if the
            policy has state; for a new `ActorPolicy` on pictures, a `values.SharedValue`.
        collector: In place of `env`, a `Collector` of this policy.
        optimizer: A Keras optimizer or schedule; see `Learner`.
        **settings: Any of `PPOSettings`.
    """

    settings_type = PPOSettings
    settings: PPOSettings
    _algorithm = "ppo"
    _shares_torso: bool | None = None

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
        fitted = defaults.ppo(self._situation(), self._given)
        if self._replicas.distributed:  # Each sees only its own choices, and all must cut alike.
            fitted["most_changed_choices"] = 0
        fitted["shares_torso"] &= critic is None and _suits_sharing(policy)
        fitted["shares_torso"] &= self.observation_spec == policy.observation_spec
        if fitted["shares_torso"] or isinstance(critic, values.SharedValue):
            fitted["value_cost"] = _SHARED_VALUE_COST
        self._fit_defaults(PPOSettings, fitted)
        self._metric_names = ["policy_loss", "value_loss", "entropy", "kl", "clip_fraction"]
        if "kl" in policy.info_spec:
            self._metric_names.append("latent_kl")

    def _set_up(self) -> None:
        shares_torso = self._defaults["shares_torso"]
        if self._shares_torso != shares_torso:  # At first, or for a run that began otherwise.
            if self._has_default_critic:
                self._make_critic(shares_torso)
            variables = self.policy.trainable_variables + self.critic.trainable_variables
            self._optimizer = self.make_optimizer(variables, epsilon=1e-5)
            self._shares_torso = shares_torso
        super()._set_up()
        settings = self.settings
        rows = max(settings.batch_size, self._sequence_length)
        rows = min(rows, settings.rollout_steps * self.collector.num_envs) * self._replicas.workers
        if rows == 1 and settings.normalize_advantages:
            raise ValueError(
                "normalize_advantages: in minibatches of one step it makes every advantage 0. "
                "Raise batch_size and rollout_steps, or turn it off."
            )
        # On a CPU, compiling this would take longer than it saves.
        xla = self._xla and bool(defaults.gpus())
        self._measure = self._replicas.compile(self._kl_and_choices, xla)

    def _update(self, batch: TensorDict) -> Scalars:
        """Trains, and then takes back as much of the policy's step as went too far."""
        limit, variables = self.settings.target_kl, self.policy.trainable_variables
        if limit is None:
            return self._train(batch)
        count, most_changed = len(batch["valid"]), self._defaults["most_changed_choices"]
        size = min(max(_KL_ROWS // self._sequence_length, 1), count)
        rows = np.linspace(0, count - 1, size, dtype=np.int32)
        start = [tf.convert_to_tensor(each.value) for each in variables]
        first_choices = self._measure(batch, rows)[1] if most_changed else []
        metrics, fraction = self._train(batch), 1.0
        for _ in range(_MOST_CUTS):
            kl, choices = self._measure(batch, rows)
            # The KL grows about as the square of the step, and the changed choices as the step.
            excess = math.sqrt(max(float(kl), 0.0) / limit)
            for old, new in zip(first_choices, choices):
                excess = max(excess, np.mean(old.numpy() != new.numpy()) / most_changed)
            if not excess > 1:  # A NaN is for the loop to report.
                break
            share = max(0.9 / excess, 0.1)
            for variable, old in zip(variables, start, strict=True):
                value = old + share * (variable.value - old)
                variable.assign(variable.constraint(value) if variable.constraint else value)
            fraction *= share
        return metrics | {"step_fraction": fraction} | ({"kl": kl} if fraction < 1 else {})

    def _kl_and_choices(self, batch: TensorDict, rows: tf.Tensor) -> tuple[tf.Tensor, Nest]:
        """The KL from the policy that acted, and the greedy choices if they are watched."""
        minibatch = self._minibatch(batch, rows)
        distribution = self._distribution(minibatch)
        kl = replicas.total(_mean_kl(minibatch, _log_ratio(distribution, minibatch)))
        if not self._defaults["most_changed_choices"]:
            return kl, []
        greedy = tree.flatten(distribution.draw(None).value)
        return kl, [
            leaf for leaf in greedy if not leaf.dtype.is_floating and leaf.shape.num_elements()
        ]

    def _train_step(self, minibatch: TensorDict) -> Scalars:
        settings = self.settings
        with tf.GradientTape() as tape:
            distribution, value_loss, layer_losses = self._forward(minibatch)
            log_ratio = _log_ratio(distribution, minibatch)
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
            loss += layer_losses
            if "latent_kl" in self._metric_names:
                metrics["latent_kl"] = mean(minibatch, distribution.prior_kl())
                loss += settings.kl_cost * metrics["latent_kl"]
        self._optimizer.minimize(tape, loss, settings.max_gradient_norm)
        clipped = tf.cast(tf.abs(ratio - 1.0) > settings.clip, tf.float32)
        kl = _mean_kl(minibatch, log_ratio)
        return {**metrics, "kl": kl, "clip_fraction": mean(minibatch, clipped)}

    def _forward(self, batch: TensorDict) -> tuple[distributions.Distribution, tf.Tensor, Any]:
        """The policy's distribution, the critic's mean squared error, and the layers' losses."""
        if isinstance(self.critic, values.SharedValue):
            with training_pass() as losses:
                distribution, predicted = self.critic.distribution_and_values(
                    batch["observation"], batch["state"], unroll=self._sequence_length > 1,
                    first=batch["first"], info=batch["info"],
                )  # fmt: skip
            return distribution, value_error(batch, predicted), replicas.part_of(losses)
        with training_pass() as losses:
            distribution = self._distribution(batch)
        value_loss, critic_losses = self._value_loss(batch)
        return distribution, value_loss, replicas.part_of(losses) + critic_losses


def _suits_sharing(policy: Policy) -> bool:
    """Whether a critic on the policy's torso would see all, and meet nothing trained or frozen."""
    trunk = shared_trunk(policy)
    if trunk is None or None not in trunk.embedding_sizes:
        return False
    if raw_units.has_learned(trunk) or not all(x.trainable for x in compat.all_layers(trunk)):
        return False
    paths = policy.caller.spaces["observation"].paths
    unread = {path for index, path in enumerate(paths) if index not in trunk.encoder.leaves}
    return unread <= policy.mask_paths.keys()


def _log_ratio(distribution: distributions.Distribution, batch: TensorDict) -> tf.Tensor:
    # Beyond the limit the ratio would overflow, and is far outside the clip anyway.
    return tf.minimum(distribution.log_prob(batch["action"]) - batch["log_prob"], 20.0)


def _mean_kl(batch: TensorDict, log_ratio: tf.Tensor) -> tf.Tensor:
    """From the policy that acted to the present one. Each term is unbiased, and not negative."""
    return mean(batch, tf.exp(log_ratio) - 1.0 - log_ratio)
