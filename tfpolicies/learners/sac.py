"""Soft actor-critic (Haarnoja et al., 2018; Christodoulou, 2019)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import values
from tfpolicies._core.layers import clone
from tfpolicies._core.layout import Layout
from tfpolicies._system.notices import warn_once
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import compatibility, goals, layer_warnings, replicas, scaling, soft_values
from tfpolicies.learners.anchor import Anchor
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.dynamics import DynamicsHeads
from tfpolicies.learners.formulas import polyak_update
from tfpolicies.learners.learner import Learner, Metrics
from tfpolicies.learners.optimizer import Optimizer, OptimizerLike
from tfpolicies.learners.sac_batches import Sequences, Steps
from tfpolicies.learners.sac_losses import Losses
from tfpolicies.learners.sac_sampling import Sampler
from tfpolicies.learners.sac_settings import SACSettings
from tfpolicies.learners.tracking import Groups
from tfpolicies.policies.policy import Policy
from tfpolicies.replay import ring
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict
from tfpolicies.values.critics import Critic

# How many of a given pool's newest rows set the normalisers' first statistics.
_CALIBRATION_ROWS, _CALIBRATION_BYTES = 100_000, 2**29
# A loop's batches are drawn beforehand, so its length is limited by their memory.
_LONGEST_LOOP = 64
_METRICS = ("critic_loss", "actor_loss", "entropy", "temperature")
_MIXED_METRICS = (*_METRICS, "discrete_entropy", "discrete_temperature")
_ACTOR_METRICS = ("actor_loss", "entropy", "discrete_entropy")
# XLA saves the overhead of small operations, which matters less as the critics grow.
_XLA_WEIGHTS = 100_000
# Values travel back about one step in 1 / tau updates. A still actor makes a large tau safe.
_WARMUP_TAU = 0.1
# The anchor's weight when the warm-up ends, in units of the mean |Q|.
_ANCHOR_WEIGHT = 0.5


class SAC(Learner):
    """SAC for continuous, discrete or mixed actions. Defaults: Stable-Baselines3's.

    By default, the critics regress on `reward + discount * (min target Q + temperature * entropy)`
    at the next observation, and the actor maximises `min Q + temperature * entropy`.

    Args:
        policy: A stochastic policy, wrapped or not. One with memory learns from sequences.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the batches and the critics' weights.
        critic: A `values.ActionValue`; if all actions are discrete, a `values.DiscreteActionValues`
            over their combinations. The second is a copy with fresh weights. Default: two ReLU
            layers of 256; for a policy with memory, a GRU of 64 between layers of 64 and 128.
        pool: A pool with at least the fields of `ReplayPool.for_transitions`, empty or not. With
            no `env` or `collector`, SAC learns from it alone, one round of updates a step.
        collector: In place of `env`; its policy may be a wrapper that explores.
        optimizer: A Keras optimizer or schedule; see `Learner`. The critics and the actor each
            get their own, and the temperature keeps Adam.
        **settings: Any of `SACSettings`.

    Attributes:
        critics: The two critics.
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
        self._hindsight = None
        if self.settings.hindsight is not None:
            given_env = None if self.collector is None else self.collector._given_env
            self._hindsight = goals.make_hindsight(
                self.settings.hindsight, given_env, policy.observation_spec
            )
        targets = self.settings.target_entropy, self.settings.discrete_target_entropy
        self._actions = soft_values.for_policy(policy, *targets)
        is_mixed = isinstance(self._actions, soft_values.Mixed)
        self._metric_names = _MIXED_METRICS if is_mixed else _METRICS
        self.target_entropy = self._actions.target_entropy
        with self.seeded_weights():
            first = self._actions.default_critic() if critic is None else critic
            self._check_critic(first)
            self.critics = [first, clone(first, reinitialize=True)]
            self.target_critics = list(map(clone, self.critics))
            self._dynamics = DynamicsHeads(self.critics) if self.settings.dynamics_cost else None
        self._has_memory = policy.has_memory or first.state_spec != ()
        layer_warnings.warn_of_keras_2(policy, first)
        # The target critics take their statistics from the critics, in each update.
        self._normalizers = scaling.Normalizers([policy, *self.critics], self._replicas.gather)
        self._critic_normalizers = scaling.Normalizers(self.critics, self._replicas.gather)
        num_envs = 1 if self.collector is None else self.collector.num_envs
        self._reward_scale = scaling.RewardScale(self.settings.gamma, num_envs)
        start = math.log(self.settings.temperature)
        self._log_temperature = tf.Variable([start, start] if is_mixed else start)
        self._optimizers = self._make_optimizers(optimizer)
        self._anchor = Anchor(policy) if self.settings.critic_warmup else None
        if self.collector and 0 < self.settings.critic_warmup <= self.settings.learning_starts:
            warn_once("critic_warmup ends before learning_starts, so the critics get no warm-up.")
        small = first.count_params() < _XLA_WEIGHTS and not compatibility.has_images(policy)
        xla = small if self.settings.xla is None else self.settings.xla
        loops = xla and not self._replicas.distributed
        self._updates_per_call = _updates_per_call(self.settings) if loops else 1
        self._update = self.compile(self._train, xla=xla)
        # After a whole round, the update's own call returns the weights that this collector needs.
        is_round = self._updates_per_call == self.settings.updates
        self._fed_collector = (
            self.collector if is_round and not self._replicas.distributed else None
        )
        self._updates = 0
        self._metrics: dict[str, float] = {}

    @property
    def temperature(self) -> float:
        """The entropy's weight now; for mixed actions, that of the continuous leaves."""
        return math.exp(self._log_temperature.numpy().flat[0])

    def iterate(self) -> Metrics:
        settings = self.settings
        if len(self.pool):
            self._calibrate()
        if self.collector is not None:
            rollout = self.collect(settings.rollout_steps)
            self.pool.add_rollout(rollout)
            if self._hindsight and (problem := goals.disagreement(self._hindsight, rollout)):
                warn_once(problem)
            self._update_normalizers(rollout["observation"])
            if settings.normalize_rewards:
                self._reward_scale.update(rollout, self._replicas.gather)
            if self.steps <= settings.learning_starts:
                return {}
        warming_up = self._is_warming_up()
        if self._anchor is not None and not (warming_up or self._anchor.is_set):
            self._anchor.set()
        anchoring = _ANCHOR_WEIGHT * (settings.critic_warmup / max(self.steps, 1)) ** 2
        for _ in range(settings.updates // self._updates_per_call):
            weights = self._sample_and_update(warming_up, anchoring)
        if self._fed_collector is not None and len(weights) and self._acts_next():
            self._fed_collector._actor.take(weights)
            self._collector_is_fresh = True
        return dict(self._metrics)

    def checkpoint_variables(self) -> Groups:
        groups = super().checkpoint_variables()
        groups["temperature"] = groups.pop("log temperature")  # Its name in the format.
        return groups

    def get_state(self) -> dict[str, Any]:
        """The count of updates, the rewards' scale and a warm start's first policy. Extend it."""
        anchor = self._anchor
        own = {
            "updates": self._updates,
            "metrics": self._metrics,
            "reward_scale": self._reward_scale.get_state(),
            "anchor": anchor.get() if anchor is not None and anchor.is_set else None,
        }
        return {"sac": own}

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        own = state.get("sac", {})  # Older checkpoints have none.
        self._updates, self._metrics = own.get("updates", 0), dict(own.get("metrics", {}))
        if own:
            self._reward_scale.set_state(own["reward_scale"], episodes_continue)
        if self._anchor is not None:
            self._anchor.is_set = False
            if own.get("anchor") and not self._is_warming_up():
                self._anchor.set(own["anchor"])

    def _acts_next(self) -> bool:
        """Whether `learn` goes from this update to the next rollout through our own code alone."""
        is_ours = type(self) is SAC and type(self.collector) is Collector
        return is_ours and self.collector is self._fed_collector and self._callbacks is not None

    def _is_warming_up(self) -> bool:
        return self.settings.critic_warmup > 0 and self.steps <= self.settings.critic_warmup

    def _actor_turns(self) -> tuple[bool, ...]:
        """Whether the actor takes part in each of the next updates. A call repeats this cycle."""
        delay = self.settings.actor_delay
        length = min(delay, self._updates_per_call)
        return tuple((self._updates + index) % delay == 0 for index in range(length))

    def _calibrate(self) -> None:
        """Starts the running statistics from the pool's rows, if they have not seen any."""
        needs_scale = self.settings.normalize_rewards and self._reward_scale.is_empty
        if self.steps and not needs_scale:
            return
        fitting = _CALIBRATION_BYTES // ring.row_bytes(Layout(self.pool.fields, "rows").specs)
        rows = self.pool.last_n_batch(min(_CALIBRATION_ROWS, max(fitting, 1)))
        if not self.steps:
            self._update_normalizers(rows["observation"])
        if needs_scale:
            stream = {name: rows[name][:, None] for name in ("reward", "terminated", "truncated")}
            self._reward_scale.update(stream, self._replicas.gather)

    def _update_normalizers(self, observations: Nest) -> None:
        normalizers = self._critic_normalizers if self._is_warming_up() else self._normalizers
        normalizers.update(observations)

    def _make_optimizers(self, given: OptimizerLike | None) -> list[Optimizer]:
        """For the critics and for the actor; and for the temperature, unless it is the actor's."""
        decay, is_own = self.settings.weight_decay or None, isinstance(given, keras.Optimizer)
        if decay and is_own:
            raise ValueError("weight_decay: the optimizer has its own; set it there.")
        make, temperature = self._optimizer_factory.make, [self._log_temperature]
        critics = [each for critic in self.critics for each in critic.trainable_variables]
        critics += [] if self._dynamics is None else self._dynamics.trainable_variables
        actor = self.policy.trainable_variables
        if not (decay or is_own):
            return [self.make_optimizer(critics), self.make_optimizer(actor + temperature)]
        # The temperature is no weight, so it must not decay.
        if is_own:
            adam = Optimizer(keras.optimizers.Adam(self.settings.learning_rate), temperature)
            return [self.make_optimizer(critics), self.make_optimizer(actor), adam]
        return [make(critics, 1e-8, decay), make(actor, 1e-8, decay), make(temperature, 1e-8)]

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
        if self.settings.dynamics_cost and not isinstance(critic, values.ActionValue):
            raise ValueError("dynamics_cost: it needs continuous actions, which a critic takes in.")

    def _make_sampler(self) -> Sampler:
        return Sampler(self.pool, self.settings, self._hindsight, self._has_memory)

    def _sample_and_update(self, warming_up: bool, anchoring: float) -> np.ndarray:
        """Makes one call's updates, and returns the weights that `_train` gave, if any."""
        sampler, turns, names = self._make_sampler(), self._actor_turns(), self._metric_names
        rows, ids = sampler.draw(self._updates_per_call, self._actions.noise_size, self.random)
        if self.settings.normalize_rewards:
            rows["reward"] = rows["reward"] / self._reward_scale.bounding_scale()
        rows["reward"] = rows["reward"].astype(np.float32, copy=False)
        results = self._update(rows, turns, warming_up, anchoring).numpy()
        self._updates += self._updates_per_call
        for name, value in zip(names, results[: len(names)].tolist(), strict=True):
            if any(turns) or name not in _ACTOR_METRICS:
                self._metrics[name] = value
        rest = results[len(names) :]
        if ids is None:
            return rest
        sampler.set_priorities(ids, rest[: ids.size])
        return rest[ids.size :]

    def _train(
        self, rows: dict[str, Nest], turns: tuple[bool, ...], warming_up: bool, anchoring: tf.Tensor
    ) -> tf.Tensor:
        """Makes one update for each batch in `rows`.

        Returns:
            One vector: the latest metrics; with priorities, each row's error; and, after a whole
            round, the collector's weights.
        """
        sampler = self._make_sampler()
        cycles, size = self._updates_per_call // len(turns), sampler.size
        batches = TensorDict.from_nest(rows, [cycles * len(turns) * size])
        batches = batches.reshape((cycles, len(turns), size))
        length, names = sampler.length, self._metric_names

        def run_cycle(index: Any, _: tf.Tensor, errors: Nest) -> tuple[Any, tf.Tensor, Nest]:
            metrics: dict[str, tf.Tensor] = {}
            for position, is_actors_turn in enumerate(turns):
                part = self._replicas.local_part(batches[index][position]).to_dict()
                batch = Sequences(part, self.settings) if self._has_memory else Steps(part)
                own, new = self._train_step(batch, is_actors_turn, warming_up, anchoring)
                metrics |= own
                if errors:  # A queue, which the last update fills.
                    new = self._replicas.join_parts(tf.reshape(new, [-1, length]), size)
                    errors = [tf.concat([errors[0][size * length :], tf.reshape(new, [-1])], 0)]
            return index + 1, tf.stack([metrics.get(name, 0.0) for name in names]), errors

        count = self._updates_per_call * size * length
        start = 0, tf.zeros(len(names)), [tf.zeros(count)] if "importance" in rows else []
        if cycles == 1:  # Replicas cannot exchange gradients from inside a graph loop.
            _, metrics, errors = run_cycle(*start)
        else:
            _, metrics, errors = tf.while_loop(
                lambda index, *_: index < cycles, run_cycle, start, parallel_iterations=1
            )
        fed = self._fed_collector
        weights = [] if fed is None else [fed._actor.read_in_graph()]
        return tf.concat([metrics, *errors, *weights], axis=0)

    def _train_step(
        self, batch: Steps, is_actors_turn: bool, warming_up: bool, anchoring: tf.Tensor
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Returns the metrics, and the critics' error on each row."""
        critic_optimizer, actor_optimizer, *temperature_optimizers = self._optimizers
        losses = Losses(
            batch, self.policy, self._actions, self._dynamics, self._anchor, self.settings,
            self._replicas.workers,
        )  # fmt: skip
        temperature, metrics = tf.exp(self._log_temperature), {}
        target = losses.target(self.target_critics, temperature)
        with tf.GradientTape() as critic_tape:
            critics = batch.before(self.critics)
        actor_learns = is_actors_turn and not warming_up
        if is_actors_turn:
            with tf.GradientTape() as actor_tape:
                actor = losses.of_actor(critics, temperature, anchoring, actor_learns)
                actor_total = actor.total
                if self.settings.learn_temperature:
                    slope = tf.stop_gradient(actor.entropy_error)
                    actor_total += tf.reduce_sum(self._log_temperature * slope)
            metrics = {"actor_loss": actor.soft_value, **_by_kind("entropy", actor.entropy)}
        with critic_tape:
            critic = losses.of_critics(critics, target)
        metrics["critic_loss"] = critic.squared_error

        # Both gradients see the old weights, so that two cores can work on them at once.
        gradients = actor_optimizer.gradients(actor_tape, actor_total) if actor_learns else []
        critic_optimizer.minimize(critic_tape, critic.total)
        if actor_learns:
            actor_optimizer.apply(gradients)
            for optimizer in temperature_optimizers if self.settings.learn_temperature else ():
                optimizer.apply([actor.entropy_error])
        tau = max(self.settings.tau, _WARMUP_TAU) if warming_up else self.settings.tau
        polyak_update(self.target_critics, self.critics, tau)
        return replicas.total(metrics) | _by_kind("temperature", temperature), critic.row_errors


def _by_kind(name: str, value: tf.Tensor) -> dict[str, tf.Tensor]:
    """A metric, or the two that mixed actions have."""
    return {name: value[0], f"discrete_{name}": value[1]} if value.shape.rank else {name: value}


def _updates_per_call(settings: SACSettings) -> int:
    """The most updates for one graph loop: whole cycles of the delay, that divide a round."""
    updates, delay = settings.updates, settings.actor_delay
    fitting = [n for n in range(delay, _LONGEST_LOOP + 1, delay) if updates % n == 0]
    return max(fitting, default=1)
