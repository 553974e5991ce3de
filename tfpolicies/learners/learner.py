"""The base of every learner: its parts, its state and its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import pathlib
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._system import checks, files, migrations
from tfpolicies.environments import statistics
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import checkpoint, compatibility, defaults, makeup, tracking
from tfpolicies.learners.collector import Collector, Diverged
from tfpolicies.learners.optimizer import Optimizer, OptimizerFactory, OptimizerLike
from tfpolicies.learners.replicas import Replicas
from tfpolicies.learners.settings import Settings, read
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.runs import archive, curve, loop
from tfpolicies.runs.callbacks import Callback, Callbacks, States
from tfpolicies.runs.directory import Run
from tfpolicies.runs.table import Row
from tfpolicies.specs import Nest, TensorLike

Metrics: TypeAlias = Mapping[str, TensorLike]

# The entries of a checkpoint that are not a subclass's own state.
_REQUIRED = frozenset("collector episodes history learner random steps variables".split())
_RESERVED = _REQUIRED | {"format_version", "pool", "pools", "tfpolicies"}
_LOWEST_RATE = 0.01  # As a share of the first.
_MOST_OVERSHOOT = 1.1  # A run may go a little past `decay_steps`.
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
        env: An environment, a list of them, or a Gymnasium vector environment. `None` with a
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
        pool: The pool, or `None`. A subclass may set it.
        random: The NumPy `Generator` for batches and noise.
        steps: The environment steps taken so far, by all environments and workers. An iteration
            that collects nothing counts as one.
        history: One dict of metrics for about every thousand steps.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    settings: Settings
    _steps_between_rows = 1000
    _algorithm = ""  # The name under which earlier releases' defaults are listed.
    _is_learning = _is_advancing = False
    # Set by an update that has refreshed the collector; cleared before a user's code can run.
    _collector_is_fresh = False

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
        require_policy(policy, "policy")
        self._seed = checks.integer(seed, "seed", least=0, most=2**128)
        if not policy.trainable_variables:
            raise ValueError(f"policy: this {type(policy).__name__} has no weights to train.")
        compatibility.require_parts(policy, env, collector, pool)
        self._replicas = Replicas()
        self._optimizer_factory = OptimizerFactory(optimizer, settings)
        self.policy, self.pool, self.collector, self.steps = policy, pool, collector, 0
        self.history: list[Row] = []
        self.random = np.random.default_rng([seed, self._replicas.worker, 0])
        if env is not None:
            self.collector = Collector(policy, env, [seed, self._replicas.worker, 1])
        self._known_checkpoints: set[int] = set()  # Those that it wrote or started from.
        self._callback_states = States()
        self._steps_unasked = 0  # Those that rounding up to whole iterations has added.
        self._set_steps(0)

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
        if not self._collector_is_fresh:
            self.collector.refresh()
        self._collector_is_fresh = False
        rollout = self.collector.collect(steps)
        self._set_steps(self.steps)  # The update on this rollout has the rate at its start.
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
        return tracking.variables_by_attribute(self)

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
        self._require_rate(self.steps - self._steps_unasked, goal - self._steps_unasked)
        if math.isnan(checkpoint_seconds):
            raise ValueError("checkpoint_seconds: expected a time, got NaN.")
        checked, is_chief = (
            Callbacks(self, callbacks, self._callback_states),
            not self._replicas.worker,
        )
        with contextlib.ExitStack() as stack:
            run = None
            if directory is not None and is_chief:
                run = directory if isinstance(directory, Run) else Run(directory)
                stack.enter_context(run.held())
                run.require_nothing_to_lose(self._known_checkpoints)
            self._require_workers_agree(goal)
            self._is_learning = True
            stack.callback(vars(self).update, _is_learning=False, _collector_is_fresh=False)
            loop.Loop(self._as_trainee(), checked, run).train(
                goal, checkpoint_seconds, progress and is_chief
            )
        self._steps_unasked += max(self.steps - goal, 0)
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
            "variables": tracking.read(self.checkpoint_variables()),
            "pool": self.pool,
            "pools": tracking.pools_by_attribute(self),
            "tfpolicies": {
                "defaults": self._defaults,
                "makeup": self._makeup(),
                "callbacks": self._callback_states.values,
            },
        }
        checkpoint.write(path, {**state, **own}, self.policy, self.settings.incremental_checkpoints)
        self._known_checkpoints.add(archive.fingerprint(files.expand(path)))

    def restore(self: _Self, path: files.PathLike) -> _Self:
        """Goes on from a checkpoint of a learner that was built in the same way.

        Episodes in progress are replayed from their seeds, so training continues bit for
        bit. Where that does not bring an environment back, its episode restarts. Settings that
        you did not give take the defaults that the run began with.

        Raises:
            ValueError: The file is damaged, or was made by other networks, optimizers or logs.
                The learner is then as it was.
        """
        if self._is_learning:
            raise ValueError("restore: learn is running. Return True to stop it, and restore then.")
        path = files.expand(path)
        state, fingerprint = checkpoint.read(path), archive.fingerprint(path)
        if missing := _REQUIRED - state.keys():
            raise ValueError(f"{path} is not a checkpoint, or is damaged: it lacks {min(missing)}.")
        if state["learner"] != type(self).__name__:
            raise ValueError(f"{path} is from {state['learner']}, not {type(self).__name__}.")
        record = state.get("tfpolicies") or self._record_of_old(path)
        before = dict(vars(self))
        try:
            self._take_defaults(record["defaults"], state["collector"])
            makeup.require_same(record["makeup"], self._makeup(), str(path))
            pools = self._pair_pools(state)
            version = state["format_version"]
            tracking.assign(self.checkpoint_variables(), state["variables"], str(path), version)
        except ValueError:
            self.__dict__ = before
            raise
        for part in itertools.chain(*tracking.leaves_by_attribute(self).values()):
            if isinstance(part, keras.Layer):
                migrations.after_checkpoint(part, version)
        self.history = state["history"]
        self._set_steps(state["steps"])
        episodes_continue = self._restore_streams(state)
        for pool, stored in pools:
            pool.__setstate__(stored.__getstate__())  # In place, since the caller may hold it.
            if not episodes_continue:
                pool.end_episodes()
        self.pool = state.get("pool") if self.pool is None else self.pool
        self.set_state({key: state[key] for key in state.keys() - _RESERVED}, episodes_continue)
        self._callback_states = States(record["callbacks"], set(record["callbacks"]))
        self._known_checkpoints.add(fingerprint)
        return self

    def _set_up(self) -> None:
        """Makes the parts that depend on the settings, in a learner that fits its defaults."""

    def _traits(self) -> defaults.Traits:
        return defaults.Traits.of(self.policy, self.collector.num_envs if self.collector else 0)

    def _use_defaults(self, fitted: defaults.Defaults) -> None:
        """Takes these in place of the defaults of `settings_type`; given settings still win."""
        own = {field.name: field.default for field in dataclasses.fields(self.settings_type)}
        self._defaults = {name: value for name, value in fitted.items() if name not in self._given}
        settings = {name: value for name, value in self._defaults.items() if name in own}
        self.settings = read(self.settings_type, settings | self._given)
        self._set_steps(self.steps)
        with self._replicas.scope():
            self._set_up()

    def _fit_defaults(self, ours: type[Settings], fitted: defaults.Defaults) -> None:
        """Sets a new learner up. A default that a subclass of `ours` changed counts as given."""
        usual = {field.name: field.default for field in dataclasses.fields(ours)}
        changed = {name for name in usual if getattr(self.settings_type, name) != usual[name]}
        self._use_defaults({k: v for k, v in (usual | fitted).items() if k not in changed})

    def _take_defaults(
        self, stored: defaults.Defaults, collector: Mapping[str, Any] | None
    ) -> None:
        """A run goes on with the defaults that it began with."""
        if self.collector and self.collector.num_envs != len(
            collector["running"] if collector else ()
        ):
            stored = {k: v for k, v in stored.items() if k not in defaults.FITTED_TO_ROWS}
        merged = {name: stored.get(name, value) for name, value in self._defaults.items()}
        if merged != self._defaults:
            self._use_defaults(merged)

    def _makeup(self) -> makeup.Makeup:
        """What a checkpoint must agree with, besides the shapes."""
        return makeup.of(tracking.leaves_by_attribute(self))

    def _record_of_old(self, path: pathlib.Path) -> dict[str, Any]:
        policy = makeup.of_config(checkpoint.policy_config(path), "policy")
        return migrations.checkpoint_record(self._algorithm, policy)

    def _pair_pools(self, state: Mapping[str, Any]) -> list[tuple[ReplayPool, ReplayPool]]:
        """Each of the learner's pools, with the checkpoint's."""
        own, pairs = {**tracking.pools_by_attribute(self), "pool": self.pool}, []
        for name, stored in {**state.get("pools", {}), "pool": state.get("pool")}.items():
            if (pool := own.get(name)) is not None and stored is not None:
                if pool.capacity != stored.capacity:
                    raise ValueError(
                        f"{name}: expected the checkpoint's capacity, {stored.capacity:,}, got "
                        f"{pool.capacity:,}."
                    )
                pairs.append((pool, stored))
        return pairs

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

    def _as_trainee(self) -> loop.Trainee:
        name, collector = type(self).__name__, self.collector
        labels = curve.Labels(name, "steps")
        if collector is not None:
            innermost = [*statistics.layers(collector.env)][-1]
            task = compatibility.env_id(collector.env) or type(innermost).__name__
            labels = curve.Labels(f"{name} on {task}", "environment steps")
        return loop.Trainee(
            self, self._advance, self._take_episodes, self._is_waiting, self._replicas.gather,
            self._steps_between_rows, labels,
        )  # fmt: skip

    def _advance(self) -> Metrics:
        before, self._is_advancing = self.steps, True
        try:
            metrics = self.iterate()
        finally:
            self._is_advancing = False
        self._set_steps(max(self.steps, before + 1))
        return metrics

    def _take_episodes(self) -> tuple[list[tuple[float, int]], Row]:
        self._collector_is_fresh = False
        if self.collector is None:
            return [], {}
        episodes = self.collector.episodes.copy()
        self.collector.episodes.clear()
        return episodes, self.collector.take_info()

    def _is_waiting(self) -> bool:
        is_collecting = self.collector is not None and self.collector.is_collecting
        return is_collecting and not isinstance(sys.exc_info()[1], Diverged)

    def _require_rate(self, start: int, goal: int) -> None:
        end = self.settings.decay_steps or math.inf
        if goal > start and (start >= end or goal > _MOST_OVERSHOOT * end):
            raise ValueError(
                f"steps: the learning rate has run out by step {end:,}, so the steps up to "
                f"{goal:,} would teach nothing. Raise decay_steps, or the steps of for_env."
            )

    def _require_workers_agree(self, goal: int) -> None:
        """Summing the gradients of different weights would train nonsense, silently."""
        if self._replicas.workers > 1:
            weights = b"".join(each.tobytes() for each in self.policy.get_weights())
            plan = self.steps, goal, self.settings, self.collector and self.collector.num_envs
            mark = zlib.crc32(weights + repr(plan).encode())
            if len(set(self._replicas.gather(np.array([mark])))) > 1:
                raise ValueError(
                    "The workers differ in their steps, settings or weights. Give all the same "
                    "options, and let all read the same checkpoint."
                )

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        done = steps / (self.settings.decay_steps or np.inf)
        self._optimizer_factory.set_rate(
            self.settings.learning_rate * max(1.0 - done, _LOWEST_RATE)
        )
