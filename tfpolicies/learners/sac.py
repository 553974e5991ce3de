"""Soft actor-critic (Haarnoja et al., 2018; Christodoulou, 2019)."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import values
from tfpolicies._core import tensors, training
from tfpolicies._core.layers import clone
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import compatibility, layer_warnings, replicas, scaling, soft_values
from tfpolicies.learners.anchor import Anchor
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.formulas import polyak_update
from tfpolicies.learners.learner import Learner, Metrics
from tfpolicies.learners.optimizer import Optimizer, OptimizerLike
from tfpolicies.learners.settings import (
    NOT_NEGATIVE,
    Count,
    Fraction,
    Positive,
    Settings,
)
from tfpolicies.learners.tracking import Groups
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict
from tfpolicies.values.critics import Critic

# How many of a given pool's newest rows set the normalisers' first statistics.
_CALIBRATION_ROWS = 100_000
# XLA saves the overhead of small operations, but its large matrix products are slower.
_XLA_WEIGHTS = 50_000
# Values travel back about one step in 1 / tau updates. A still actor makes a large tau safe.
_WARMUP_TAU = 0.1
# The anchor's weight when the warm-up ends, in units of the mean |Q|.
_ANCHOR_WEIGHT = 0.5
# The anchor holds the entropy up, so a temperature with no floor would sink out of reach.
_TEMPERATURE_FLOOR = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(Settings):
    """Adds to `Settings`.

    Attributes:
        capacity: The replay pool's rows. Default: a million, or as many as fit in 8 GiB.
        batch_size: The rows in a batch, on each worker.
        learning_starts: The steps taken before the first update.
        rollout_steps: The steps of each environment between rounds of updates.
        updates: The updates in a round.
        n_step: How many rewards a target sums before it bootstraps.
        tau: How far the target critics move towards the critics in each update.
        temperature: The entropy's weight at the start.
        learn_temperature: Whether that weight is tuned to meet `target_entropy`.
        target_entropy: Default: minus the number of continuous dimensions, for actions
            rescaled to [-1, 1]; or half the largest entropy of a discrete action.
        critic_warmup: For a policy that is already good, which fresh critics would ruin. For
            these first steps only the critics learn, with a `tau` of at least 0.1; the policy,
            its statistics and the temperature hold still. Then the actor also pays for its KL
            to that policy, with the fading weight `mean |Q| * (critic_warmup / steps)**2 / 2`.
    """

    capacity: Count | None = None
    batch_size: Count = 256
    learning_starts: Annotated[int, NOT_NEGATIVE] = 100
    rollout_steps: Count = 1
    updates: Count = 1
    n_step: Count = 1
    tau: Fraction = 0.005
    temperature: Positive = 1.0
    learn_temperature: bool = True
    target_entropy: float | None = None
    critic_warmup: Annotated[int, NOT_NEGATIVE] = 0


class SAC(Learner):
    """SAC with twin critics, for continuous or discrete actions. Defaults: Stable-Baselines3's.

    The critics regress on `reward + discount * (min target Q + temperature * entropy)` at the
    next observation, and the actor maximises `min Q + temperature * entropy`.

    Args:
        policy: A stochastic policy without memory, wrapped or not.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the batches and the critics' weights.
        critic: A `values.ActionValue`; for discrete actions, a `values.DiscreteActionValues`
            over all their combinations. Its twin is a copy with fresh weights. Default: two
            ReLU layers of 256.
        pool: A pool with at least the fields of `ReplayPool.for_transitions`, empty or not. With
            no `env` or `collector`, SAC learns from it alone, one round of updates a step.
        collector: In place of `env`; its policy may be a wrapper that explores.
        optimizer: A Keras optimizer or schedule; see `Learner`. The critics and the actor each
            get their own, and the temperature keeps Adam.
        **settings: Any of `SACSettings`.

    Attributes:
        critics: The twin critics.
        target_critics: Their slowly moving copies.
        pool: The replay pool.
        target_entropy: The entropy that the temperature aims for.
    """

    settings_type = SACSettings
    settings: SACSettings
    pool: ReplayPool

    def __init__(
        self,
        policy: Policy,
        env: Environments | None = None,
        seed: int = 0,
        *,
        critic: values.ActionValue | values.DiscreteActionValues | None = None,
        pool: ReplayPool | None = None,
        collector: Collector | None = None,
        optimizer: OptimizerLike | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            policy, env, seed, pool=pool, collector=collector, optimizer=optimizer, **settings
        )
        compatibility.require_soft_actor(policy)
        self._set_up_pool(pool)
        self._actions = soft_values.for_policy(policy, self.settings.target_entropy)
        self.target_entropy = self._actions.target_entropy
        with self.seeded_weights():
            first = self._actions.default_critic() if critic is None else critic
            self._check_critic(first)
            self.critics = [first, clone(first, reinitialize=True)]
            self.target_critics = list(map(clone, self.critics))
        layer_warnings.warn_of_keras_2(policy, first)
        critics, gather = [*self.critics, *self.target_critics], self._replicas.gather
        self._normalizers = scaling.Normalizers([policy, *critics], gather)
        self._critic_normalizers = scaling.Normalizers(critics, gather)
        self._log_temperature = tf.Variable(math.log(self.settings.temperature))
        # A user's optimizer may decay its weights, and the temperature is no weight.
        temperature, apart = [self._log_temperature], isinstance(optimizer, keras.Optimizer)
        self._optimizers = [
            self.make_optimizer([each for q in self.critics for each in q.trainable_variables]),
            self.make_optimizer(policy.trainable_variables + ([] if apart else temperature)),
        ]
        if apart:
            adam = keras.optimizers.Adam(self.settings.learning_rate)
            self._optimizers.append(Optimizer(adam, temperature))
        self._anchor = Anchor(policy) if self.settings.critic_warmup else None
        small = first.count_params() < _XLA_WEIGHTS and not compatibility.has_images(policy)
        self._update = self.compile(self._train_step, xla=small)

    @property
    def temperature(self) -> float:
        """The entropy's weight now."""
        return math.exp(self._log_temperature.numpy())

    def iterate(self) -> Metrics:
        settings = self.settings
        if not self.steps and len(self.pool):  # The pool came with rows of its own.
            self._update_normalizers(self.pool.last_n_batch(_CALIBRATION_ROWS)["observation"])
        if self.collector is not None:
            rollout = self.collect(settings.rollout_steps)
            self.pool.add_rollout(rollout)
            self._update_normalizers(rollout["observation"])
            if self.steps <= settings.learning_starts:
                return {}
        anchoring = _ANCHOR_WEIGHT * (settings.critic_warmup / max(self.steps, 1)) ** 2
        for _ in range(settings.updates):
            metrics = self._update(self._sample(), not self._is_warming_up(), anchoring)
        return dict(zip(("critic_loss", "actor_loss", "entropy", "temperature"), metrics.numpy()))

    def checkpoint_variables(self) -> Groups:
        groups = super().checkpoint_variables()
        groups["temperature"] = groups.pop("log temperature")  # Its name in the format.
        return groups

    def _is_warming_up(self) -> bool:
        return self.settings.critic_warmup > 0 and self.steps <= self.settings.critic_warmup

    def _update_normalizers(self, observations: Nest) -> None:
        normalizers = self._critic_normalizers if self._is_warming_up() else self._normalizers
        normalizers.update(observations)

    def _set_up_pool(self, pool: ReplayPool | None) -> None:
        spaces, capacity = (
            (self.policy.observation_spec, self.policy.action_spec),
            self.settings.capacity,
        )
        if pool is None:
            if self.collector is None:
                raise ValueError("SAC needs experience: expected an env, a collector or a pool.")
            self.pool = ReplayPool.for_transitions(*spaces, capacity)
        elif capacity not in (None, pool.capacity):
            raise ValueError(f"capacity: the pool has its own, {pool.capacity}; got {capacity}.")
        compatibility.require_fields(self.pool, ReplayPool.for_transitions(*spaces, 1).fields)

    def _check_critic(self, critic: Critic) -> None:
        compatibility.require_critic(critic, self._actions.critic_type, self.policy)
        if critic.action_spec != (wanted := self._actions.critic_actions):
            raise ValueError(f"critic: expected the actions {wanted}, got {critic.action_spec}.")
        if critic.state_spec != ():
            raise ValueError("critic: SAC replays single steps, so it can have no memory.")

    def _sample(self) -> dict[str, Nest]:
        """A batch of transitions, with the noise for an action at each end of them."""
        settings = self.settings
        rows = self.pool.random_n_step_batch(
            settings.batch_size, settings.n_step, settings.gamma, self.random
        )
        batch = {name: rows[name] for name in ("observation", "action", "next_observation")}
        for name in ("reward", "discount"):
            batch[name] = rows[name].astype(np.float32, copy=False)
        for name in ("noise", "next_noise"):
            shape = settings.batch_size, self._actions.noise_size
            batch[name] = self.random.standard_normal(shape, np.float32)
        return batch

    def _train_step(
        self, rows: dict[str, Nest], actor_learns: bool, anchoring: tf.Tensor
    ) -> tf.Tensor:
        # Wrapped here, while tracing, so that it costs nothing at each step.
        batch, actions = self._replicas.local_part(TensorDict.from_nest(rows)), self._actions
        observation = batch["observation"]
        temperature = tf.exp(self._log_temperature)

        def mean(per_row: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(per_row) / (self.settings.batch_size * self._replicas.workers)

        # A final observation is worth nothing, and its mask may allow no action.
        successor = tensors.select(batch["discount"] > 0, batch["next_observation"], observation)
        following = actions.value(self.target_critics, successor, batch["next_noise"])
        target = batch["reward"] + batch["discount"] * (
            following.q + temperature * following.entropy
        )
        with tf.GradientTape() as actor_tape:
            with training.training_pass(*[self.policy] if actor_learns else []) as losses:
                now = actions.value(list(map(_judging, self.critics)), observation, batch["noise"])
            actor_loss = -mean(now.q + temperature * now.entropy)
            loss = actor_loss + replicas.part_of(losses)
            entropy_error = mean(now.entropy_error)
            if self._anchor is not None and actor_learns:
                weight = anchoring * tf.stop_gradient(tf.reduce_mean(tf.abs(now.q)))
                loss += weight * mean(
                    self._anchor.divergence(self.policy, observation, batch["action"])
                )
                is_low = temperature < _TEMPERATURE_FLOOR * weight
                entropy_error = tf.where(is_low, tf.minimum(entropy_error, 0.0), entropy_error)
            elif self._anchor is not None:
                self._anchor.follow(self.policy)
            if self.settings.learn_temperature:
                loss += self._log_temperature * tf.stop_gradient(entropy_error)

        with tf.GradientTape() as critic_tape:
            with training.training_pass(*self.critics) as losses:
                td_errors = [
                    actions.q(q, observation, batch["action"]) - target for q in self.critics
                ]
            critic_loss = 0.5 * mean(tf.square(td_errors[0]) + tf.square(td_errors[1]))
            critic_total = critic_loss + replicas.part_of(losses)

        # Both gradients see the old weights, so that two cores can work on them at once.
        critic_optimizer, actor_optimizer, *temperature_optimizers = self._optimizers
        actor_gradients = actor_optimizer.gradients(actor_tape, loss) if actor_learns else []
        critic_optimizer.minimize(critic_tape, critic_total)
        if actor_learns:
            actor_optimizer.apply(actor_gradients)
            for optimizer in temperature_optimizers if self.settings.learn_temperature else ():
                optimizer.apply([entropy_error])
        tau = self.settings.tau if actor_learns else max(self.settings.tau, _WARMUP_TAU)
        polyak_update(self.target_critics, self.critics, tau)
        metrics = replicas.total(tf.stack([critic_loss, actor_loss, mean(now.entropy)]))
        return tf.concat([metrics, [temperature]], axis=0)


def _judging(critic: Critic) -> Any:
    """The critic as the actor's loss calls it: in inference mode, and adding no losses."""
    return training.inference()(critic)
