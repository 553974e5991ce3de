"""The base of every learner: its parts, its state and its checkpoints."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._system import checks, files, formats, migrations
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import checkpoint, defaults, parts, requirements
from tfpolicies.learners.collector import Collector, env_name
from tfpolicies.learners.optimizer import Optimizer, OptimizerFactory, OptimizerLike
from tfpolicies.learners.replicas import Replicas
from tfpolicies.learners.settings import Settings, declared, read
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.runs import archive
from tfpolicies.runs.callbacks import Callback, States
from tfpolicies.runs.log import Row
from tfpolicies.runs.loop import Loop, LoopState
from tfpolicies.specs import Nest, TensorLike

Metrics: TypeAlias = Mapping[str, TensorLike]

# The entries of a checkpoint that are not a subclass's own state.
_REQUIRED = frozenset("collector episodes history learner random steps variables".split())
_RESERVED = _REQUIRED | {formats.VERSION_KEY, "pool", "pools", "tfpolicies"}
_Self = TypeVar("_Self", bound="Learner")


@contextlib.contextmanager
def seeded_weights(seed: int | str) -> Iterator[None]:
    """A context in which the weights of new Keras layers depend on the seed alone."""
    before = random.getstate()  # Keras draws its initializers' seeds from this module.
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


class Learner:
    """Collects and updates. `learn` adds the log, the curve, checkpoints, Ctrl-C and exact resume.

    A subclass makes its networks and optimizers in its constructor, and implements `iterate`.
    Those that it keeps as attributes are checkpointed. A resumed run is then exact if all its
    randomness comes from `random`.

    Made inside a `tf.distribute` strategy's scope, it trains data-parallel: each worker
    collects its own environments with its own seeds, and only the chief writes.

    Args:
        policy: The policy to train, in place.
        env: An environment, a Gymnasium vector environment, or a list of either. `None` with a
            `collector`, or to learn from stored data.
        seed: Seeds `env`, the noise and `random`. A `collector` has a seed of its own.
        collector: In place of `env`, a `Collector` of your own, such as one that explores with a
            wrapper of the policy.
        pool: A replay pool, to be checkpointed with the rest.
        optimizer: For `make_optimizer`: a Keras optimizer, whose own learning rate then applies,
            or a Keras schedule for Adam's. Default: Adam, at the rate of the settings.
        **settings: Any fields of `settings_type`.

    Attributes:
        settings_type: The class of the hyperparameters; a subclass may name its own `Settings`.
        settings: The hyperparameters.
        policy: The policy.
        collector: The collector, or `None`.
        observation_spec: The collected observations' specs. The policy may declare only a part.
        pool: The pool, or `None`. A subclass may set it.
        random: The NumPy `Generator` for batches and noise.
        steps: The environment steps taken so far, by all environments and workers. An iteration
            that collects nothing counts as one.
        history: One dict of metrics for about every thousand steps.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    settings: Settings
    _algorithm = ""  # The name under which earlier releases' defaults are listed.

    def __init__(
        self,
        policy: Policy,
        env: Environments | None = None,
        seed: int = 0,
        *,
        collector: Collector | None = None,
        pool: ReplayPool | None = None,
        optimizer: OptimizerLike | None = None,
        **settings: Any,
    ) -> None:
        self.settings = read(self.settings_type, settings)
        self._given = {name: getattr(self.settings, name) for name in settings}
        self._defaults: defaults.Defaults = {}
        self._seed = checks.integer(seed, "seed", least=0, most=2**128)
        self._require_trainable(policy)
        requirements.require_parts(policy, env, collector, pool)
        self._replicas = Replicas()
        self._optimizer_factory = OptimizerFactory(optimizer, settings)
        self.policy, self.pool, self.collector, self.steps = policy, pool, collector, 0
        self.history: list[Row] = []
        self.random = np.random.default_rng([seed, self._replicas.worker, 0])
        if env is not None:
            self.collector = Collector(policy, env, [seed, self._replicas.worker, 1])
        self.observation_spec = getattr(self.collector or policy, "observation_spec", ())
        task = env_name(self.collector.env) if self.collector else None
        self._loop_state = LoopState(self._replicas.gather, not self._replicas.worker, task)
        self._set_rate()

    def iterate(self) -> Metrics:
        """Collects and updates once. A subclass implements this, and `learn` repeats it.

        Returns:
            Scalars by name, such as losses. The latest reach `history`, `metrics.csv` and
            TensorBoard. One that is not finite stops the run.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement iterate.")

    def collect(self, steps: int) -> dict[str, Nest]:
        """Takes `steps` steps in each environment with the current weights, and counts them.

        Returns:
            The arrays `[steps, num_envs, ...]` of `Collector.collect`.
        """
        if self.collector is None:
            raise ValueError(f"This {type(self).__name__} has no env or collector to collect with.")
        self._refresh(self.collector)
        rollout = self.collector.collect(steps)
        self._set_rate()  # The update on this rollout has the rate at its start.
        self.steps += steps * self.collector.num_envs * self._replicas.workers
        return rollout

    def make_optimizer(
        self, variables: Sequence[keras.Variable | tf.Variable], *, epsilon: float = 1e-8
    ) -> Optimizer:
        """An optimizer for these variables, as the `optimizer` argument and the settings say.

        The first call takes the Keras optimizer that was given, and later ones a copy made
        from its config.

        Args:
            variables: What it trains, such as `policy.trainable_variables`.
            epsilon: Adam's epsilon, unless a Keras optimizer was given.
        """
        return self._optimizer_factory.make(variables, epsilon)

    def compile(self, function: Callable[..., Any], *, xla: bool = False) -> Callable[..., Any]:
        """`function` as a graph: like `tf.function` without AutoGraph, but cheaper to call.

        It takes positional nests of arrays and floats, and is traced for each set of shapes and
        of other values, such as Python booleans. So draw from `random` outside it. Under a
        strategy it runs on every replica.

        Args:
            function: An update, for example.
            xla: Whether to use XLA, unless the `xla` setting says. If XLA cannot compile the
                function, it runs without, after a warning.
        """
        return self._replicas.compile(
            function, xla if self.settings.xla is None else self.settings.xla
        )

    def seeded_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the weights of new Keras layers depend on the seed alone."""
        return seeded_weights(f"critics {self._seed}")

    def checkpoint_variables(self) -> dict[str, list[keras.Variable | tf.Variable]]:
        """The variables that a checkpoint holds, in named groups, each stored by position.

        By default, those of every attribute that is a layer, an optimizer, a `tf.Module` or a
        variable, or a list or dict of these. Override this to add any that are held elsewhere.
        """
        return parts.variables(self)

    def get_state(self) -> dict[str, Any]:
        """What else a checkpoint holds, such as counters: JSON data, which may hold arrays."""
        return {}

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        """Takes back what `get_state` gave, with lists in place of tuples.

        Args:
            state: What was stored.
            episodes_continue: False if the environments had to restart, so that anything kept
                for each running episode is out of date.
        """

    def learn(
        self: _Self,
        steps: int,
        *,
        directory: files.PathLike | None = None,
        progress: bool = False,
        checkpoint_seconds: float = 60.0,
        callbacks: Sequence[Callback] | None = (),
    ) -> _Self:
        """Trains for `steps` more steps, rounded up to whole iterations.

        Args:
            steps: How many environment steps; without an environment, how many iterations.
            directory: Where to keep `metrics.csv`, `curve.png`, `tensorboard/` and
                `checkpoint.zip`. Ctrl-C, SIGTERM and an environment that fails then save first.
            progress: Whether to show a progress bar.
            checkpoint_seconds: The time between checkpoints; one is also written at the end.
            callbacks: Functions `f(learner, metrics)`, such as an `Evaluation`, called in order
                for each logged row. One may add numbers to that dict, and return True to stop.
                If one raises, the row is logged and a checkpoint is written first.

        Raises:
            FloatingPointError: A reward or an observation is not finite, after a checkpoint from
                which new episodes start; or a loss is not, and the last checkpoint stays.
            FileExistsError: `directory` holds work that this learner does not go on from,
                or another run is using it.
            SystemExit: SIGTERM or SIGHUP came, and the program has no handler for it.
        """
        goal = self.steps + checks.integer(steps, "steps", least=0)
        loop = Loop(self, self._advance, self._loop_state, callbacks)
        self._require_workers_agree(goal)
        loop.train(goal, directory, progress, checkpoint_seconds)
        return self

    def save(self, path: files.PathLike) -> None:
        """Writes everything that training depends on to one file, whole or not at all.

        With `incremental_checkpoints`, the pools' rows are in the folder `<path>.rows` beside it.
        """
        own, collector = self.get_state(), self.collector
        if taken := own.keys() & _RESERVED:
            raise ValueError(f"get_state: the name {min(taken)!r} is taken; choose another.")
        state = {
            "learner": type(self).__name__,
            "steps": self.steps,
            "history": self.history,
            "episodes": [] if collector is None else collector.episodes,
            "random": self.random.bit_generator.state,
            "collector": None if collector is None else collector.get_state(),
            "variables": parts.values(self.checkpoint_variables()),
            "pool": self.pool,
            "pools": parts.pools(self),
            "tfpolicies": {
                "defaults": self._defaults,
                "makeup": self._configs(),  # Their name in the format.
                "callbacks": self._loop_state.callbacks.values,
            },
        }
        checkpoint.write(path, {**state, **own}, self.policy, self.settings.incremental_checkpoints)
        self._loop_state.known_checkpoints.add(archive.fingerprint(files.expand(path)))

    def restore(self: _Self, path: files.PathLike) -> _Self:
        """Goes on from a checkpoint of a learner that was built in the same way.

        Episodes in progress are replayed from their seeds, so training continues bit for
        bit. Where that does not bring an environment back, its episode restarts. Settings that
        you did not give take the defaults that the run began with. The statistics of wrappers such
        as `NormalizeReward` are restored too.

        Raises:
            ValueError: The file is damaged, or was made by other networks, optimizers or logs.
                The learner is then as it was.
        """
        if self._loop_state.is_running:
            raise ValueError("restore: learn is running. Return True to stop it, and restore then.")
        path = files.expand(path)
        state, fingerprint = checkpoint.read(path), archive.fingerprint(path)
        if missing := _REQUIRED - state.keys():
            raise ValueError(f"{path} {archive.NOT_A_CHECKPOINT}: it lacks {min(missing)}.")
        if state["learner"] != type(self).__name__:
            raise ValueError(f"{path} is from {state['learner']}, not {type(self).__name__}.")
        version, before = state[formats.VERSION_KEY], dict(vars(self))
        record = state.get("tfpolicies") or migrations.checkpoint_record(
            self._algorithm, checkpoint.policy_configs(path)
        )
        try:
            self._take_stored_defaults(record["defaults"], state["collector"])
            parts.require_same_configs(record["makeup"], self._configs(), str(path))
            pools = parts.paired_pools(
                {**parts.pools(self), "pool": self.pool},
                {**state.get("pools", {}), "pool": state.get("pool")},
            )
            parts.assign(self.checkpoint_variables(), state["variables"], str(path), version)
        except ValueError:
            self.__dict__ = before
            raise
        for network in parts.networks(self):
            migrations.after_checkpoint(network, version)
        self.steps, self.history = state["steps"], state["history"]
        self._set_rate()
        episodes_continue = self._restore_streams(state)
        for pool, stored in pools:
            pool.__setstate__(stored.__getstate__())  # In place, since the caller may hold it.
            if not episodes_continue:
                pool.end_episodes()
        self.pool = state.get("pool") if self.pool is None else self.pool
        self.set_state({key: state[key] for key in state.keys() - _RESERVED}, episodes_continue)
        self._loop_state.callbacks = States(record["callbacks"], set(record["callbacks"]))
        self._loop_state.known_checkpoints.add(fingerprint)
        return self

    def _require_trainable(self, policy: Policy) -> None:
        require_policy(policy, "policy")
        if not policy.trainable_variables:
            raise ValueError(f"policy: this {type(policy).__name__} has no weights to train.")

    @property
    def _trained(self) -> keras.Layer:
        """The network that this learner is for."""
        return self.policy

    def _advance(self) -> Metrics:
        """One iteration of the loop, which counts as at least one step."""
        before = self.steps
        metrics = self.iterate()
        self.steps = max(self.steps, before + 1)
        self._set_rate()
        return metrics

    def _refresh(self, collector: Collector) -> None:
        """Gives the collector the current weights."""
        collector.refresh()

    def _set_rate(self) -> None:
        self._optimizer_factory.set_rate(self.settings, self.steps)

    def _set_up(self) -> None:
        """Makes the parts that depend on the settings, in a learner that fits its defaults."""

    def _situation(self) -> defaults.Situation:
        return defaults.Situation.of(self.policy, self.collector.num_envs if self.collector else 0)

    def _fit_defaults(self, ours: type[Settings], fitted: defaults.Defaults) -> None:
        """Sets a new learner up. A default that a subclass of `ours` changed counts as given."""
        usual = declared(ours)
        changed = {name for name in usual if getattr(self.settings_type, name) != usual[name]}
        self._use_defaults({k: v for k, v in (usual | fitted).items() if k not in changed})

    def _take_stored_defaults(
        self, stored: defaults.Defaults, collector: Mapping[str, Any] | None
    ) -> None:
        """A run goes on with the defaults that it began with."""
        stored_envs = len(collector["running"]) if collector else 0
        if self.collector and self.collector.num_envs != stored_envs:
            stored = {k: v for k, v in stored.items() if k not in defaults.FITTED_TO_ROWS}
        merged = {name: stored.get(name, value) for name, value in self._defaults.items()}
        if merged != self._defaults:
            self._use_defaults(merged)

    def _use_defaults(self, fitted: defaults.Defaults) -> None:
        """Takes these in place of the defaults of `settings_type`; given settings still win."""
        own = declared(self.settings_type)
        self._defaults = {name: value for name, value in fitted.items() if name not in self._given}
        settings = {name: value for name, value in self._defaults.items() if name in own}
        self.settings = read(self.settings_type, settings | self._given)
        self._set_rate()
        with self._replicas.scope():
            self._set_up()

    def _configs(self) -> parts.Configs:
        """What a checkpoint must agree with, besides the shapes."""
        return parts.configs(self)

    def _restore_streams(self, state: Mapping[str, Any]) -> bool:
        """Takes back the generators, and returns whether the episodes go on where they were."""
        worker, collector = self._replicas.worker, self.collector
        if worker:  # The file holds only the chief's streams.
            self.random = np.random.default_rng([self._seed, worker, 0, self.steps])
        else:
            self.random.bit_generator.state = state["random"]
        if collector is None or state["collector"] is None:
            return False
        collector.episodes = [(total, length) for total, length in state["episodes"]]
        if worker:
            collector.restart([self._seed, worker, 1, self.steps])
        return not worker and collector.set_state(state["collector"])

    def _require_workers_agree(self, goal: int) -> None:
        """Summing the gradients of different weights would train nonsense, silently."""
        if self._replicas.workers > 1:
            weights = b"".join(each.tobytes() for each in self._trained.get_weights())
            config = self.steps, goal, self.settings, self.collector and self.collector.num_envs
            mark = zlib.crc32(weights + repr(config).encode())
            if len(set(self._replicas.gather(np.array([mark])))) > 1:
                raise ValueError(
                    "The workers differ in their steps, settings or weights. Give all the same "
                    "options, and let all read the same checkpoint."
                )
