"""Trust region policy optimisation (Schulman et al., 2015)."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import tensorflow as tf

from tfpolicies import distributions, optimize, values
from tfpolicies._core import portable, training
from tfpolicies._system.validation import such_that
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import defaults, replicas, requirements
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.on_policy.learner import OnPolicyLearner, OnPolicySettings, Scalars, mean
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Count, Positive, Weight
from tfpolicies.policies.policy import Policy
from tfpolicies.tensordict import TensorDict

_INSIDE_0_1 = such_that("a number between 0 and 1", lambda number: 0 < number < 1)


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

    learning_rate: Positive = 1e-3
    max_kl: Positive = 0.01
    damping: Weight = 0.1
    cg_steps: Count = 15
    backtrack_steps: Count = 10
    backtrack_ratio: Annotated[float, _INSIDE_0_1] = 0.8


class TRPO(OnPolicyLearner):
    """TRPO for any stochastic policy.

    After each rollout it takes one `optimize.natural_step` on the mean of `ratio * advantage`,
    and then fits the critic.

    Args:
        policy: The policy to train.
        env: As for `PPO`.
        seed: As for `PPO`.
        critic: As for `PPO`, but it may share no weights with the policy.
        collector: As for `PPO`.
        optimizer: As for `PPO`; it trains the critic.
        **settings: Any of `TRPOSettings`.
    """

    settings_type = TRPOSettings
    settings: TRPOSettings
    _algorithm = "trpo"
    _metric_names = ("value_loss",)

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
        if tf.distribute.has_strategy():
            raise ValueError("TRPO's line search runs on one replica; under a strategy, use PPO.")
        super().__init__(
            policy, env, seed, critic, collector=collector, optimizer=optimizer, **settings
        )
        if critic is None:
            self._make_critic(shares_torso=False)
        if {*map(id, policy.trainable_variables)} & {*map(id, self.critic.trainable_variables)}:
            raise ValueError(
                "critic: training weights that it shares would leave the trust region."
            )
        self._optimizer = self.make_optimizer(self.critic.trainable_variables, epsilon=1e-5)
        self._fit_defaults(TRPOSettings, defaults.on_policy(self._situation(), self._given))

    def _set_up(self) -> None:
        super()._set_up()
        # XLA cannot take second derivatives through a loop over time.
        self._improve = self._replicas.compile(
            self._natural_step, self._xla and self._sequence_length == 1
        )

    def _check_layers(self) -> None:
        super()._check_layers()
        requirements.require_no_constraints(self.policy, "TRPO")

    def _update(self, batch: TensorDict) -> Scalars:
        return {**self._improve(batch), **self._train(batch)}

    def _natural_step(self, batch: TensorDict) -> Scalars:
        with portable.operations(self.policy):  # cuDNN's recurrences have no second derivative.
            return self._maximize_surrogate(self._weigh(batch))

    def _maximize_surrogate(self, batch: TensorDict) -> Scalars:
        settings = self.settings
        reference = distributions.detach(self._distribution(batch))

        def surrogate() -> tf.Tensor:
            with training.training_pass() as losses:
                distribution = self._distribution(batch)
            ratio = tf.exp(distribution.log_prob(batch["action"]) - batch["log_prob"])
            objective = mean(batch, ratio * batch["advantage"])
            if settings.kl_cost:
                objective -= settings.kl_cost * mean(batch, distribution.prior_kl())
            penalty = training.weight_penalty(self.policy.trainable_variables)
            return objective - replicas.part_of(losses if penalty is None else [*losses, penalty])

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

    def _train_step(self, minibatch: TensorDict) -> Scalars:
        with tf.GradientTape() as tape:
            value_loss, layer_losses = self._value_loss(minibatch)
            loss = value_loss + layer_losses
        self._optimizer.minimize(tape, loss)
        return {"value_loss": value_loss}
