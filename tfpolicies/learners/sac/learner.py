"""Soft actor-critic (Haarnoja et al., 2018; Christodoulou, 2019)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import networks, values
from tfpolicies._core import training
from tfpolicies._core.layers import clone
from tfpolicies._core.layout import Layout
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import critic_inputs, defaults, replicas, requirements, scaling
from tfpolicies.learners.collector import Collector, whole_observation
from tfpolicies.learners.formulas import polyak_update
from tfpolicies.learners.learner import Learner, Metrics
from tfpolicies.learners.optimizer import Optimizer, OptimizerLike
from tfpolicies.learners.parts import Groups
from tfpolicies.learners.sac import critics as new_critics
from tfpolicies.learners.sac import goals, soft_values
from tfpolicies.learners.sac.batches import Sampler, Transitions, Twins
from tfpolicies.learners.sac.dynamics import DynamicsHeads
from tfpolicies.learners.sac.embeddings import EmbeddedValue
from tfpolicies.learners.sac.reference import ReferencePolicy
from tfpolicies.learners.sac.settings import SACSettings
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
# Values travel back about one step in 1 / tau updates. A frozen actor makes a large tau safe.
_WARMUP_TAU = 0.1
# The weight of the KL to the reference policy when the warm-up ends, in units of the mean |Q|.
_KL_WEIGHT = 0.5
# That KL holds the entropy up, so a temperature with no floor would sink out of reach. This is the
# floor, in units of the KL's weight.
_TEMPERATURE_FLOOR = 0.1
_EMBEDDER_TAU = 0.004  # For each update of the critics.
_STEPS_BETWEEN_FALLS = 500  # Episodes terminate often if they do once in so many steps.
_CALM_PESSIMISM = 0.8, 0.0  # Of the targets and of the actor, where episodes seldom terminate.
_BOTH_ENDS = ("observation", "next_observation")
_CRITIC_TORSO = {"hidden_sizes": [128, 128], "rms_norm": True}

_Tensors = dict[str, tf.Tensor]


@dataclasses.dataclass
class _Given:
    """The constructor's arguments. As plain attributes, a checkpoint would hold them twice."""

    critic: Critic | None
    optimizer: OptimizerLike | None


class _Updates(NamedTuple):
    """What one call's updates give.

    Attributes:
        metrics: The latest, in the order of their names.
        errors: With priorities, the critics' error on each row.
        weights: After a whole round, the collector's new weights.
    """

    metrics: tf.Tensor
    errors: tf.Tensor | None
    weights: tf.Tensor | None


class SAC(Learner):
    """SAC for continuous, discrete or mixed actions.

    The critics regress on `reward + discount * (min target Q + temperature * entropy)` at the next
    observation, and the actor maximises `min Q + temperature * entropy`.

    Args:
        policy: A stochastic policy, wrapped or not. One with memory learns from sequences.
        env: An environment, a list of them, or a Gymnasium vector environment.
        seed: Seeds the environments, the noise, the batches and the critics' weights.
        critic: A `values.ActionValue`; if all actions are discrete, a `values.DiscreteActionValues`
            over their combinations. The second is a copy with fresh weights. Default: as
            `embedding_width` says, or else two ReLU layers of 128; for a policy with memory, a GRU
            of 64 between layers of 64 and 128.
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
    _metrics: dict[str, float]
    _algorithm = "sac"
    _stored_steps = _terminations = 0  # Of this worker.
    _new_weights: tf.Tensor | None = None  # The policy's, as the last update returned them.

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
        # Before the collector resets the environment, since this plays a few steps in it.
        has_goals = "hindsight" not in settings and env is not None and goals.suits(env)
        super().__init__(
            policy, env, seed, pool=pool, collector=collector, optimizer=optimizer, **settings
        )
        requirements.require_soft_actor(policy)
        self._set_up_pool(pool)
        self._given_parts = _Given(critic, optimizer)
        found: defaults.Defaults = {"hindsight": "future"} if has_goals else {}
        width = defaults.embedding_width(policy, self.observation_spec, found | self._given)
        found["embedding_width"] = width if critic is None else _embedding_width(critic)
        fitted = defaults.sac(self._situation(), found | self._given, has_own_pool=pool is not None)
        if isinstance(optimizer, keras.Optimizer):
            fitted["weight_decay"] = 0.0
        if critic is not None and type(critic) is not values.ActionValue:
            fitted["dynamics_cost"] = 0.0  # It would pass by a subclass's own `call`.
        if critic is None and not policy.has_memory:
            fitted["critic_torso"] = _CRITIC_TORSO
        self._fit_defaults(SACSettings, found | fitted)

    @property
    def temperature(self) -> float:
        """The entropy's weight now; for mixed actions, that of the continuous leaves."""
        return math.exp(self._log_temperature.numpy().flat[0])

    def iterate(self) -> Metrics:
        settings = self.settings
        if not self.steps:
            requirements.require_applied(self.policy, self.critics[0])
        self._normalizers.begin()
        if len(self.pool):
            self._calibrate()
        if self.collector is not None:
            self._store(self.collect(settings.rollout_steps))
            if self.steps <= settings.learning_starts:
                return {}
        warming_up = self._is_warming_up()
        if self._reference is not None and not (warming_up or self._reference.is_set):
            self._reference.set()
        kl_weight = _KL_WEIGHT * (settings.critic_warmup / max(self.steps, 1)) ** 2
        for _ in range(settings.updates // self._updates_per_call):
            self._sample_and_update(warming_up, kl_weight)
        return dict(self._metrics)

    def _target(
        self, batch: Transitions, temperature: tf.Tensor, pessimism: tf.Tensor
    ) -> tf.Tensor:
        """`reward + discount * (target Q + temperature * entropy)`, at the next observation."""
        following = self._actions.value(
            batch.next_distribution(self.policy), batch.after(self.target_critics),
            batch.successor, batch.rows["next_noise"], pessimism,
        )  # fmt: skip
        return batch.returns(following.total(temperature))

    def _critic_loss(
        self, batch: Transitions, critics: Twins, target: tf.Tensor
    ) -> tuple[tf.Tensor, _Tensors, tf.Tensor]:
        """The mean of `(Q - target)^2`, and more; its metrics; and each row's absolute error."""
        rows, dynamics_error = batch.rows, 0.0
        given = rows["observation"], rows["action"]
        with training.training_pass(*self.critics) as layer_losses:
            if self._dynamics is None:
                predicted = self._actions.q(critics, *given)
            else:
                pairs = zip(critics.critics, critics.states, strict=True)
                outputs = [q.values_and_embeddings(*given, state or None) for q, state in pairs]
                predicted, embeddings = map(list, zip(*outputs, strict=True))
                errors = self._dynamics.errors(embeddings, given[0], rows["next_observation"])
                dynamics_error = self._mean(batch, errors)
        sizes, threshold = [tf.abs(q - target) for q in predicted], self.settings.huber_threshold
        squares = sum(_huber(each, threshold) if threshold else tf.square(each) for each in sizes)
        squares = squares * rows["importance"] if "importance" in rows else squares
        error = self._mean(batch, squares) / len(predicted)
        extra = self.settings.dynamics_cost * dynamics_error + replicas.part_of(layer_losses)
        row_errors = tf.maximum(*sizes) if threshold else sum(sizes) / len(sizes)
        return error + extra, {"critic_loss": error}, row_errors

    def _actor_loss(
        self,
        batch: Transitions,
        critics: Twins,
        temperature: tf.Tensor,
        pessimism: tf.Tensor,
        kl_weight: tf.Tensor | None,
    ) -> tuple[tf.Tensor, _Tensors, tf.Tensor]:
        """The mean of `-(Q + temperature * entropy)`, and more; its metrics; the entropy's excess.

        `kl_weight` is in units of the mean |Q|, or `None` while the actor is frozen.
        """
        rows, settings = batch.rows, self.settings
        judges = critics._replace(are_judges=True)
        with training.training_pass(*[] if kl_weight is None else [self.policy]) as layer_losses:
            now = self._actions.value(
                batch.distribution(self.policy), judges, rows["observation"], rows["noise"],
                pessimism,
            )  # fmt: skip
        soft_value = self._mean(batch, now.total(temperature))
        loss = -soft_value + replicas.part_of(layer_losses)
        excess = self._mean(batch, now.entropy_error)
        if settings.log_barrier:
            discrete_temperature = tf.reshape(temperature, [-1])[-1]
            loss += settings.log_barrier * discrete_temperature * self._mean(batch, now.barrier)
        if self._reference is not None and kl_weight is not None:
            own = [tf.stop_gradient(self._mean(batch, tf.abs(now.q))), tf.stop_gradient(excess)]
            size, whole_excess = replicas.total(own)
            weight = kl_weight * size
            loss += weight * self._mean(batch, self._reference.divergence(batch))
            would_sink = (temperature < _TEMPERATURE_FLOOR * weight) & (whole_excess > 0)
            excess = tf.where(would_sink, 0.0, excess)
        if settings.learn_temperature:
            loss += tf.reduce_sum(self._log_temperature * tf.stop_gradient(excess))
        entropy = _by_kind("entropy", self._mean(batch, now.entropy))
        return loss, {"actor_loss": -soft_value, **entropy}, excess

    def _train_step(
        self,
        batch: Transitions,
        is_actors_turn: bool,
        warming_up: bool,
        pessimism: tf.Tensor,
        kl_weight: tf.Tensor,
    ) -> tuple[_Tensors, tf.Tensor]:
        """One update. Returns the metrics, and the critics' error on each row.

        `pessimism` holds the targets' and the actor's.
        """
        critic_optimizer, actor_optimizer, *temperature_optimizers = self._optimizers
        temperature, actor_metrics = tf.exp(self._log_temperature), _Tensors()
        target = self._target(batch, temperature, pessimism[0])
        with tf.GradientTape() as critic_tape:
            critics = batch.before(self.critics)
        if is_actors_turn:
            with tf.GradientTape() as actor_tape:
                actor_loss, actor_metrics, excess = self._actor_loss(
                    batch, critics, temperature, pessimism[1], None if warming_up else kl_weight
                )
        with critic_tape:
            critic_loss, metrics, row_errors = self._critic_loss(batch, critics, target)

        # Both gradients see the old weights, so that two cores can work on them at once.
        actor_learns = is_actors_turn and not warming_up
        gradients = actor_optimizer.gradients(actor_tape, actor_loss) if actor_learns else []
        critic_optimizer.minimize(critic_tape, critic_loss)
        if actor_learns:
            actor_optimizer.apply(gradients)
            for optimizer in temperature_optimizers if self.settings.learn_temperature else ():
                optimizer.apply([excess])
        if self._embedder is not None and is_actors_turn:
            self._train_embedder(batch)
        tau = max(self.settings.tau, _WARMUP_TAU) if warming_up else self.settings.tau
        polyak_update(self.target_critics, self.critics, tau)
        metrics = replicas.total(metrics | actor_metrics)
        return metrics | _by_kind("temperature", temperature), row_errors

    def _train_embedder(self, batch: Transitions) -> None:
        """Its frozen copy, which the critics read, follows slowly."""
        rows, critic = batch.rows, self.critics[0]
        inputs = [critic.encode(rows[each], rows["action"]) for each in _BOTH_ENDS]
        with tf.GradientTape() as tape:
            loss = self._mean(batch, self._embedder.errors(*inputs))
        self._embedder_optimizer.minimize(tape, loss)
        tau = 1 - (1 - _EMBEDDER_TAU) ** self.settings.actor_delay
        polyak_update(critic.embedder, self._embedder, tau)

    def _mean(self, batch: Transitions, per_row: tf.Tensor) -> tf.Tensor:
        """This replica's part of the mean over all workers' rows, without padding."""
        per_row = per_row * batch.rows["share"] if "share" in batch.rows else per_row
        return tf.reduce_sum(per_row, axis=-1) / (self.settings.batch_size * self._replicas.workers)

    def _sample_and_update(self, warming_up: bool, kl_weight: float) -> None:
        """Makes one call's updates."""
        sampler, settings = self._sampler(), self.settings
        rows, ids = sampler.draw(self._updates_per_call, self._actions.noise_size, self.random)
        if settings.normalize_rewards:
            rows["reward"] = self._reward_scale.bound(rows["reward"], sampler.n_step)
        rows["reward"] = rows["reward"].astype(np.float32, copy=False)
        # Whether the actor takes part in each update of a cycle, which the call repeats.
        cycle = range(
            self._updates, self._updates + min(settings.actor_delay, self._updates_per_call)
        )
        turns = tuple(number % settings.actor_delay == 0 for number in cycle)
        metrics, errors, self._new_weights = self._update(
            rows, turns, warming_up, self._pessimism(), kl_weight
        )
        self._updates += self._updates_per_call
        for name, value in zip(self._metric_names, metrics.numpy().tolist(), strict=True):
            if any(turns) or name not in _ACTOR_METRICS:
                self._metrics[name] = value
        if ids is not None:
            sampler.set_priorities(ids, errors.numpy())

    def _train(
        self,
        rows: dict[str, Nest],
        turns: tuple[bool, ...],
        warming_up: bool,
        pessimism: tf.Tensor,
        kl_weight: tf.Tensor,
    ) -> _Updates:
        """Makes one update for each batch in `rows`, as one loop."""
        sampler, names = self._sampler(), self._metric_names
        cycles, size, length = self._updates_per_call // len(turns), sampler.size, sampler.length
        batches = TensorDict.from_nest(rows, [cycles * len(turns) * size])
        batches = batches.reshape((cycles, len(turns), size))

        def run_cycle(index: Any, _: tf.Tensor, errors: Nest) -> tuple[Any, tf.Tensor, Nest]:
            metrics: _Tensors = {}
            for position, is_actors_turn in enumerate(turns):
                part = self._replicas.local_part(batches[index][position]).to_dict()
                batch = sampler.as_batch(part)
                own, new = self._train_step(batch, is_actors_turn, warming_up, pessimism, kl_weight)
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
        return _Updates(metrics, errors[0] if errors else None, fed and fed.actor.read_in_graph())

    def _refresh(self, collector: Collector) -> None:
        """Saves the collector a call, where only our own code has run since the last update."""
        weights, self._new_weights = self._new_weights, None
        are_current = self._loop_state.is_undisturbed and collector is self._fed_collector
        if are_current and weights is not None and weights.shape[0]:
            collector.actor.take(weights.numpy())
        else:
            collector.refresh()

    def _store(self, rollout: dict[str, Nest]) -> None:
        if self._hindsight and (problem := goals.disagreement(self._hindsight, rollout)):
            raise ValueError(problem)
        self.pool.add_rollout(rollout)
        self._stored_steps += rollout["terminated"].size
        self._terminations += int(np.count_nonzero(rollout["terminated"]))
        self._update_normalizers(rollout["observation"])
        if self.settings.normalize_rewards:
            self._reward_scale.update(rollout, self._replicas.gather)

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

    def _is_warming_up(self) -> bool:
        return self.settings.critic_warmup > 0 and self.steps <= self.settings.critic_warmup

    def _terminates_often(self) -> bool:
        return self._terminations * _STEPS_BETWEEN_FALLS >= self._stored_steps

    def _pessimism(self) -> np.ndarray:
        given = self.settings.target_pessimism, self.settings.actor_pessimism
        fitted = (1.0, 1.0) if self._terminates_often() else _CALM_PESSIMISM
        return np.array([y if x is None else x for x, y in zip(given, fitted)], np.float32)

    def _sampler(self) -> Sampler:
        n_step = self.settings.n_step or (self._steps_to_a_fall if self._terminates_often() else 1)
        return Sampler(self.pool, self.settings, self._hindsight, self._has_memory, n_step)

    def checkpoint_variables(self) -> Groups:
        groups = super().checkpoint_variables()
        groups["temperature"] = groups.pop("log temperature")  # Its name in the format.
        return groups

    def get_state(self) -> dict[str, Any]:
        """The count of updates, the rewards' scale and a warm start's first policy. Extend it."""
        reference = self._reference
        own = {  # The format calls the reference policy the anchor.
            "updates": self._updates,
            "metrics": self._metrics,
            "terminations": [self._terminations, self._stored_steps],
            "reward_scale": self._reward_scale.get_state(),
            "anchor": reference.get() if reference is not None and reference.is_set else None,
        }
        return {"sac": own}

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        self._normalizers.begin(is_restored=True)
        own = state.get("sac", {})  # Older checkpoints have none.
        self._updates, self._metrics = own.get("updates", 0), dict(own.get("metrics", {}))
        self._terminations, self._stored_steps = own.get("terminations", (0, 0))
        if own:
            self._reward_scale.set_state(own["reward_scale"], episodes_continue)
        if "temperature" in self._given and not self.settings.learn_temperature:
            fixed = np.full(self._log_temperature.shape, math.log(self.settings.temperature))
            self._log_temperature.assign(fixed)
        if self._reference is not None:
            self._reference.is_set = False
            if own.get("anchor") and not self._is_warming_up():
                self._reference.set(own["anchor"])

    def _configs(self) -> dict[str, str]:
        """The critics' values are in the unit of the rewards."""
        return super()._configs() | {"normalize_rewards": str(self.settings.normalize_rewards)}

    def _set_up(self) -> None:
        policy, settings, collector = self.policy, self.settings, self.collector
        self._check_settings()
        self._hindsight = None
        if settings.hindsight is not None:
            env = collector and collector.env
            self._hindsight = goals.make_hindsight(settings.hindsight, env, self.observation_spec)
        targets = settings.target_entropy, settings.discrete_target_entropy
        self._actions = soft_values.for_policy(policy, *targets)
        self.target_entropy = self._actions.target_entropy
        with self.seeded_weights():
            first = self._first_critic()
            self.critics, self.target_critics = new_critics.with_twin_and_targets(first)
            self._embedder: Any = clone(first.embedder) if settings.embedding_width else None
            self._dynamics = DynamicsHeads(self.critics) if settings.dynamics_cost else None
        self._has_memory = policy.has_memory or first.state_spec != ()
        self._steps_to_a_fall = defaults.steps_to_a_fall(policy.action_spec)
        if settings.n_step is None and (self._has_memory or collector is None):
            raise ValueError("n_step: with memory or without an environment, expected a number.")
        # The target critics take their statistics from the critics, in each update.
        readers = [first.reader] if settings.embedding_width else self.critics
        self._normalizers = scaling.Normalizers([policy, *readers], self._replicas.gather)
        self._critic_normalizers = scaling.Normalizers(readers, self._replicas.gather)
        self._reward_scale = scaling.RewardScale(
            settings.gamma, collector.num_envs if collector else 1
        )
        is_mixed = isinstance(self._actions, soft_values.Mixed)
        start = math.log(settings.temperature)
        self._log_temperature = tf.Variable([start, start] if is_mixed else start)
        self._optimizers = self._make_optimizers(self._given_parts.optimizer)
        embedder = self._embedder
        self._embedder_optimizer: Any = embedder and self.make_optimizer(embedder.weights)
        self._reference = ReferencePolicy(policy) if settings.critic_warmup else None

        is_small = settings.embedding_width or first.count_params() < _XLA_WEIGHTS
        suits = defaults.suits_xla(policy, bool(is_small))
        xla, alone = suits if settings.xla is None else settings.xla, not self._replicas.distributed
        self._updates_per_call = _updates_per_call(settings) if xla and alone else 1
        self._update = self.compile(self._train, xla=xla)
        # After a whole round, the update's own call returns the weights that this collector needs.
        is_round = self._updates_per_call == settings.updates
        is_ours = type(self) is SAC and type(collector) is Collector
        self._fed_collector = collector if is_round and alone and is_ours else None
        self._updates, self._metric_names = 0, _MIXED_METRICS if is_mixed else _METRICS
        self._metrics = {}

    def _first_critic(self) -> Any:
        critic = self._given_parts.critic
        if critic is None:
            if self.policy.has_memory:
                before, after = networks.MLP((64,)), networks.MLP((128,))
                torso = networks.Recurrent(64, before=before, after=after)
            else:
                torso = networks.MLP(**self._defaults["critic_torso"])
            critic = new_critics.new(
                self._actions, self.observation_spec, torso, vars(self.settings)
            )
        elif (width := _embedding_width(critic)) != self.settings.embedding_width:
            raise ValueError(f"embedding_width: the critic that is given has {width}.")
        critic_inputs.require_critic(critic, self._actions.critic_type, self.observation_spec)
        if critic.action_spec != (wanted := self._actions.critic_actions):
            raise ValueError(f"critic: expected the actions {wanted}, got {critic.action_spec}.")
        if self.settings.dynamics_cost and not isinstance(critic, values.ActionValue):
            raise ValueError("dynamics_cost: it needs continuous actions, which a critic takes in.")
        return critic

    def _make_optimizers(self, given: OptimizerLike | None) -> list[Optimizer]:
        """For the critics and for the actor; and for the temperature, unless it is the actor's."""
        decay, is_own = self.settings.weight_decay or None, isinstance(given, keras.Optimizer)
        if decay and is_own:
            raise ValueError("weight_decay: the optimizer has its own; set it there.")
        frozen = set(map(id, self.critics[0].embedder.weights if self._embedder else ()))
        critics = [
            x for each in self.critics for x in each.trainable_variables if id(x) not in frozen
        ]
        critics += [] if self._dynamics is None else self._dynamics.trainable_variables
        actor, temperature = self.policy.trainable_variables, [self._log_temperature]
        if not (decay or is_own):
            return [self.make_optimizer(critics), self.make_optimizer(actor + temperature)]
        # The temperature is no weight, so it must not decay.
        of_networks = [self.make_optimizer(critics), self.make_optimizer(actor)]
        if is_own:
            adam = keras.optimizers.Adam(self.settings.learning_rate)
            return [*of_networks, Optimizer(adam, temperature)]
        for optimizer in of_networks:
            optimizer.keras_optimizer.weight_decay = decay
        return [*of_networks, self.make_optimizer(temperature)]

    def _set_up_pool(self, pool: ReplayPool | None) -> None:
        fields = pool.fields if pool is not None and isinstance(pool.fields, dict) else {}
        if self.collector is None and isinstance(fields.get("observation"), dict):
            self.observation_spec = whole_observation(self.policy, fields["observation"])
        spaces = self.observation_spec, self.policy.action_spec
        capacity = self.settings.capacity
        if pool is None:
            if self.collector is None:
                raise ValueError("SAC needs experience: expected an env, a collector or a pool.")
            self.pool = ReplayPool.for_transitions(*spaces, capacity)
        elif capacity not in (None, pool.capacity):
            raise ValueError(f"capacity: the pool has its own, {pool.capacity}; got {capacity}.")
        requirements.require_fields(self.pool, ReplayPool.for_transitions(*spaces, 1).fields)

    def _check_settings(self) -> None:
        settings = self.settings
        if settings.embedding_width and settings.dynamics_cost:
            raise ValueError("dynamics_cost: it is for plain critics; set embedding_width=0.")
        if self.collector and 0 < settings.critic_warmup <= settings.learning_starts:
            raise ValueError("critic_warmup: it must go on past learning_starts, to have updates.")
        if settings.log_barrier and not self._situation().has_choices:
            raise ValueError("log_barrier: it is for discrete actions, and these are continuous.")


def _huber(error: tf.Tensor, threshold: float) -> tf.Tensor:
    """Quadratic up to the threshold, and from there on with a slope of 1."""
    return tf.where(error < threshold, tf.square(error) / (2 * threshold), error - threshold / 2)


def _embedding_width(critic: object) -> int:
    return critic.embedder.width if isinstance(critic, EmbeddedValue) else 0


def _by_kind(name: str, value: tf.Tensor) -> _Tensors:
    """A metric, or the two that mixed actions have."""
    return {name: value[0], f"discrete_{name}": value[1]} if value.shape.rank else {name: value}


def _updates_per_call(settings: SACSettings) -> int:
    """The most updates for one graph loop: whole cycles of the delay, that divide a round."""
    updates, delay = settings.updates, settings.actor_delay
    fitting = [n for n in range(delay, _LONGEST_LOOP + 1, delay) if updates % n == 0]
    return max(fitting, default=1)
