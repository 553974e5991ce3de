"""Soft actor-critic (Haarnoja et al., 2018; Christodoulou, 2019)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import tensors
from tfpolicies.learners import pairing, replicas, soft_values
from tfpolicies.learners.adam import Adam
from tfpolicies.learners.learner import Learner, seeded_weights
from tfpolicies.learners.settings import Settings
from tfpolicies.networks.model import tf_variables
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest, Spec

_POOL_BYTES = 8 * 2**30
# XLA saves the overhead of small operations, but its large matrix products are slower.
_XLA_WEIGHTS = 50_000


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
    """

    capacity: int | None = None
    batch_size: int = 256
    learning_starts: int = 100
    rollout_steps: int = 1
    updates: int = 1
    n_step: int = 1
    tau: float = 0.005
    temperature: float = 1.0
    learn_temperature: bool = True
    target_entropy: float | None = None


class SAC(Learner):
    """SAC with twin critics, for continuous or discrete actions. Defaults: Stable-Baselines3's.

    Args:
        policy: A stochastic policy without memory, smoothed or not.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the batches and the critics' weights.
        critic: A `values.ActionValue`; for discrete actions, a `values.DiscreteActionValues`
            over all their combinations. Its twin is a copy with fresh weights. Default: two
            ReLU layers of 256.
        **settings: Any of `SACSettings`.

    Attributes:
        critics: The twin critics.
        target_critics: Their slowly moving copies.
        pool: The replay pool.
        target_entropy: The entropy that the temperature aims for.
    """

    settings: SACSettings

    def __init__(
        self, policy: Policy, env: Any, seed: int = 0, *, critic: Any = None, **settings: Any
    ) -> None:
        self.settings = SACSettings.of(settings)
        super().__init__(policy, env, seed)
        actor = pairing.unsmoothed(policy)
        pairing.require_soft_actor(actor)
        self._actions = actions = soft_values.for_policy(actor, self.settings.target_entropy)
        self.target_entropy = actions.target_entropy
        with seeded_weights(seed):
            if critic is None:
                critic = actions.default_critic()
            pairing.require_critic(critic, actions.critic_type, policy)
            judged = critic.action_spec
            if judged != actions.critic_actions:
                raise ValueError(
                    f"critic: expected the actions {actions.critic_actions}, got {judged}."
                )
            if critic.state_spec != ():
                raise ValueError("critic: SAC replays single steps, so it can have no memory.")
            config = critic.get_config()
            twin, *self.target_critics = (type(critic).from_config(config) for _ in range(3))
        self.critics = [critic, twin]
        for live, target in zip(self.critics, self.target_critics, strict=True):
            target.set_weights(live.get_weights())
        self.pool = _make_pool(policy, self.settings.capacity)
        self._log_temperature = tf.Variable(math.log(self.settings.temperature))
        self._critic_optimizer = Adam(critic.trainable_variables + twin.trainable_variables)
        self._actor_optimizer = Adam([*actor.trainable_variables, self._log_temperature])
        small = critic.count_params() < _XLA_WEIGHTS and not pairing.has_images(policy)
        xla = small if self.settings.xla is None else self.settings.xla
        self._update = self._replicas.compile(self._train_step, xla)

    @property
    def temperature(self) -> float:
        """The entropy's weight now."""
        return math.exp(self._log_temperature.numpy())

    def _iterate(self) -> Mapping[str, Any]:
        settings = self.settings
        rollout = self._collect(settings.rollout_steps)
        valid = rollout["valid"]
        rows = {name: rollout[name] for name in self.pool.fields}
        rows = tf.nest.map_structure(lambda leaf: leaf[valid], rows)
        self.pool.add_samples(rows, streams=np.nonzero(valid)[1])
        self._update_normalizers(rollout["observation"], *self.critics, *self.target_critics)
        if self.steps <= settings.learning_starts:
            return {}
        for _ in range(settings.updates):
            batch = self.pool.random_n_step_batch(
                settings.batch_size, settings.n_step, settings.gamma, self._random
            )
            del batch["terminated"], batch["truncated"]
            for name in ("noise", "next_noise"):
                shape = settings.batch_size, self._actions.noise_size
                batch[name] = self._random.standard_normal(shape, np.float32)
            metrics = self._update(batch, self._learning_rate())
        self._collector.refresh()
        return dict(zip(("critic_loss", "actor_loss", "entropy", "temperature"), metrics.numpy()))

    def _train_step(self, batch: dict[str, Nest], learning_rate: tf.Tensor) -> tf.Tensor:
        batch, actions = self._replicas.share(batch), self._actions
        observation = batch["observation"]
        temperature = tf.exp(self._log_temperature)

        def mean(per_row: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(per_row) / (self.settings.batch_size * self._replicas.workers)

        # A final observation is worth nothing, and its mask may allow no action.
        successor = tensors.select(batch["discount"] > 0, batch["next_observation"], observation)
        later = actions.value(self.target_critics, successor, batch["next_noise"])
        target = batch["reward"] + batch["discount"] * (later.q + temperature * later.entropy)
        with tf.GradientTape() as critic_tape:
            errors = [
                actions.q(each, observation, batch["action"]) - target for each in self.critics
            ]
            critic_loss = 0.5 * mean(tf.square(errors[0]) + tf.square(errors[1]))

        with tf.GradientTape() as actor_tape:
            now = actions.value(self.critics, observation, batch["noise"])
            loss = actor_loss = -mean(now.q + temperature * now.entropy)
            if self.settings.learn_temperature:
                loss += self._log_temperature * tf.stop_gradient(mean(now.surplus))

        # Both gradients see the old weights, so that two cores can work on them at once.
        actor_gradients = self._actor_optimizer.gradients(actor_tape, loss)
        critic_gradients = self._critic_optimizer.gradients(critic_tape, critic_loss)
        self._actor_optimizer.apply(actor_gradients, learning_rate)
        self._critic_optimizer.apply(critic_gradients, learning_rate)
        self._move_targets()
        metrics = replicas.total(tf.stack([critic_loss, actor_loss, mean(now.entropy)]))
        return tf.concat([metrics, [temperature]], axis=0)

    def _move_targets(self) -> None:
        for critic, target in zip(self.critics, self.target_critics, strict=True):
            pairs = map(tf_variables, (critic.trainable_weights, target.trainable_weights))
            for live, slow in zip(*pairs, strict=True):
                step = self.settings.tau * (live - slow)
                tf.raw_ops.AssignAddVariableOp(resource=slow.handle, value=step)

    def _variables(self) -> dict[str, Sequence[Any]]:
        return {
            "critics": [weight for each in self.critics for weight in each.weights],
            "target critics": [weight for each in self.target_critics for weight in each.weights],
            "temperature": [self._log_temperature],
            "optimizers": self._critic_optimizer.state + self._actor_optimizer.state,
        }

    def _snapshot(self) -> dict[str, Any]:
        return {"pool": self.pool}

    def _restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        self.pool = state["pool"]
        if not episodes_continue:
            self.pool.end_episodes()


def _make_pool(policy: Policy, capacity: int | None) -> ReplayPool:
    fields = {
        **dict.fromkeys(("observation", "next_observation"), policy.observation_spec),
        **dict.fromkeys(("terminated", "truncated"), Spec((), bool)),
        "action": policy.action_spec,
        "reward": Spec(),
    }
    row_bytes = sum(spec.size * spec.dtype.itemsize for spec in tf.nest.flatten(fields))
    return ReplayPool(fields, capacity or min(10**6, _POOL_BYTES // row_bytes))
