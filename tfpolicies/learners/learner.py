"""The base of every learner: its parts, its state and its checkpoints."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._system import checks, files
from tfpolicies._system.notices import warn_once
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import checkpoint, compatibility, tracking
from tfpolicies.learners.callbacks import Callback, Callbacks
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.logger import Row
from tfpolicies.learners.loop import Loop
from tfpolicies.learners.optimizer import Optimizer, OptimizerFactory, OptimizerLike
from tfpolicies.learners.replicas import Replicas
from tfpolicies.learners.settings import Settings, read
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest, TensorLike

Metrics: TypeAlias = Mapping[str, TensorLike]

# The entries of a checkpoint that are not a subclass's own state.
_REQUIRED = frozenset("collector episodes history learner random steps variables".split())
_RESERVED = _REQUIRED | {"format_version", "pool", "pools"}
_Self = TypeVar("_Self", bound="Learner")


class Learner:
    """The training loop, with its log, curve, checkpoints, Ctrl-C and exact resume.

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
    _callbacks: Callbacks | None = None  # While `learn` runs.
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
        self._own_checkpoints = checkpoint.OwnCheckpoints()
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
        self._set_steps(self.steps + steps * self.collector.num_envs * self._replicas.workers)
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

    @contextlib.contextmanager
    def seeded_weights(self) -> Iterator[None]:
        """A context in which the weights of new Keras layers depend on the seed alone."""
        before = random.getstate()  # Keras draws its initializers' seeds from this module.
        random.seed(f"critics {self._seed}")
        try:
            yield
        finally:
            random.setstate(before)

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
                `checkpoint.zip`. Ctrl-C, SIGTERM and an environment that raises then save first.
            progress: Whether to show a progress bar.
            checkpoint_seconds: The time between checkpoints; one is also written at the end.
            callbacks: Functions `f(learner, metrics)`, such as an `Evaluation`, called in order
                for each logged row. One may add numbers to that dict, and return True to stop.
                If one raises, the row is logged and a checkpoint is written first.

        Raises:
            FloatingPointError: A loss, reward or observation is not finite. The last
                checkpoint is left as it was.
            FileExistsError: `directory` holds a checkpoint that this learner did not start from,
                or another run is using it.
            SystemExit: SIGTERM or SIGHUP came, and the program has no handler for it.
        """
        steps = checks.integer(steps, "steps", least=0)
        span, decay_steps = range(self.steps, self.steps + steps), self.settings.decay_steps
        if span and decay_steps and span.stop > decay_steps:
            warn_once(f"decay_steps is {decay_steps:,}: from that step on, the learning rate is 0.")
        if math.isnan(checkpoint_seconds):
            warn_once("checkpoint_seconds is NaN, so no checkpoint is written before the end.")
        chief = self._replicas.worker == 0
        folder = files.expand(directory) if directory is not None and chief else None
        Loop(self, span, folder, checkpoint_seconds, Callbacks(self, callbacks)).run(
            progress and chief
        )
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
            "collector": None if collector is None else collector._snapshot(),
            "variables": tracking.read(self.checkpoint_variables()),
            "pool": self.pool,
            "pools": tracking.pools_by_attribute(self),
        }
        checkpoint.write(path, {**state, **own}, self.policy, self.settings.incremental_checkpoints)
        self._own_checkpoints.add(files.expand(path))

    def restore(self: _Self, path: files.PathLike) -> _Self:
        """Goes on from a checkpoint of a learner that was built in the same way.

        Episodes in progress are replayed from their seeds, so training continues bit for
        bit. Where that does not bring an environment back, its episode restarts.
        """
        if self._callbacks is not None:
            raise ValueError("restore: learn is running. Return True to stop it, and restore then.")
        path = files.expand(path)
        seen, state = checkpoint.stamp(path), checkpoint.read(path)
        if missing := _REQUIRED - state.keys():
            raise ValueError(f"{path} is not a checkpoint, or is damaged: it lacks {min(missing)}.")
        if state["learner"] != type(self).__name__:
            raise ValueError(f"{path} is from {state['learner']}, not {type(self).__name__}.")
        tracking.assign(self.checkpoint_variables(), state["variables"], str(path))
        self.history = state["history"]
        self._set_steps(state["steps"])
        if self._replicas.worker == 0:
            self.random.bit_generator.state = state["random"]
        else:  # The file holds only the chief's streams.
            self.random = np.random.default_rng([self._seed, self._replicas.worker, 0, self.steps])
        episodes_continue = self._restore_episodes(state)
        if self.pool is None:
            self.pool = state.get("pool")
        pools = {**tracking.pools_by_attribute(self), "pool": self.pool}
        for name, stored in {**state.get("pools", {}), "pool": state.get("pool")}.items():
            if (pool := pools.get(name)) is not None and stored is not None:
                if (kept := stored.capacity) != pool.capacity:
                    warn_once(f"{name} takes the checkpoint's capacity, {kept:,}, for its own.")
                # In place, since the caller may hold this pool, or have subclassed it.
                pool.__setstate__(stored.__getstate__())
                if not episodes_continue:
                    pool.end_episodes()
        self.set_state({key: state[key] for key in state.keys() - _RESERVED}, episodes_continue)
        self._own_checkpoints.add(path, seen)
        return self

    def _restore_episodes(self, state: Mapping[str, Any]) -> bool:
        """Returns whether the environments are back where they were."""
        if self.collector is None or state["collector"] is None:
            return False
        self.collector.episodes = [(total, length) for total, length in state["episodes"]]
        if self._replicas.worker == 0:
            return self.collector._restore(state["collector"])
        self.collector._restart([self._seed, self._replicas.worker, 1, self.steps])
        return False

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        done = steps / (self.settings.decay_steps or np.inf)
        self._optimizer_factory.set_rate(self.settings.learning_rate * max(1.0 - done, 0.0))
