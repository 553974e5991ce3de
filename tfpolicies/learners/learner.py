"""The loop that every learner runs: collect, update, log, checkpoint."""

from __future__ import annotations

import contextlib
import pathlib
import random
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfpolicies import files
from tfpolicies.learners import checkpoint, pairing
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.interrupts import deferred_interrupt
from tfpolicies.learners.logger import Logger, Row
from tfpolicies.learners.replicas import Replicas
from tfpolicies.learners.settings import Settings
from tfpolicies.networks.model import SpecModel, tf_variables
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest

CHECKPOINT = "checkpoint.zip"
_STEPS_BETWEEN_ROWS = 1000
_Self = TypeVar("_Self", bound="Learner")


class Learner:
    """What `SAC`, `PPO` and `TRPO` share.

    Made inside a `tf.distribute` strategy's scope, it trains data-parallel: each worker
    collects its own environments with its own seeds, and only the chief writes.

    Attributes:
        policy: The policy, trained in place.
        settings: The hyperparameters.
        steps: The environment steps taken so far, by all environments and workers.
        history: One dict of metrics for about every thousand steps.
    """

    settings: Settings

    def __init__(self, policy: Policy, env: Any, seed: int) -> None:
        require_policy(policy, "policy")
        if not isinstance(seed, (int, np.integer)) or seed < 0:
            raise ValueError(f"seed: expected a whole number that is not negative, got {seed!r}.")
        if not policy.trainable_variables:
            raise ValueError(f"policy: this {type(policy).__name__} has no weights to train.")
        self.policy, self.steps = policy, 0
        self.history: list[Row] = []
        self._normalizing: list[SpecModel] | None = None
        self._own_checkpoints: set[pathlib.Path] = set()
        self._seed, self._replicas = int(seed), Replicas()
        self._random = np.random.default_rng([seed, self._replicas.worker, 0])
        self._collector = Collector(policy, env, [seed, self._replicas.worker, 1])

    def learn(
        self: _Self,
        steps: int,
        *,
        directory: files.PathLike | None = None,
        progress: bool = False,
        checkpoint_seconds: float = 60.0,
    ) -> _Self:
        """Trains for `steps` more environment steps, rounded up to whole rollouts.

        Args:
            steps: How many.
            directory: Where to keep `metrics.csv`, `curve.png`, `tensorboard/` and
                `checkpoint.zip`. Ctrl-C then saves before it raises.
            progress: Whether to show a progress bar.
            checkpoint_seconds: The time between checkpoints; one is also written at the end.

        Raises:
            FloatingPointError: A loss, reward or observation is not finite. The last
                checkpoint is left as it was.
            FileExistsError: `directory` holds a checkpoint that this learner did not start from.
        """
        if not isinstance(steps, (int, np.integer)) or steps < 0:
            raise ValueError(f"steps: expected a whole number that is not negative, got {steps!r}.")
        chief = self._replicas.worker == 0
        folder = pathlib.Path(directory) if directory is not None and chief else None
        path = None if folder is None else (folder / CHECKPOINT).resolve()
        if path is not None and path.exists() and path not in self._own_checkpoints:
            raise FileExistsError(f"{folder} holds a run; restore its {CHECKPOINT} to go on.")
        span = range(self.steps, self.steps + steps)
        self._require_workers_agree(span)
        self._collector.refresh()
        logger = Logger(self.history, folder, span, progress and chief)
        with contextlib.closing(logger), deferred_interrupt() as interrupted:
            try:
                self._loop(span.stop, logger, interrupted, path, checkpoint_seconds)
            finally:
                # Ctrl-C also ends environments in other processes, in mid-rollout.
                if path is not None and interrupted.is_set() and self._collector._collecting:
                    self.save(path)
        return self

    def save(self, path: files.PathLike) -> None:
        """Writes everything that training depends on to one file, whole or not at all."""
        arrays = {
            name: list(map(np.asarray, group)) for name, group in self._tf_variables().items()
        }
        for name, group in arrays.items():
            if not all(np.isfinite(each).all() for each in group):
                raise FloatingPointError(f"Not saved: a weight of the {name} is not finite.")
        state = {
            "learner": type(self).__name__,
            "steps": self.steps,
            "history": self.history,
            "episodes": self._collector.episodes,
            "random": self._random.bit_generator.state,
            "collector": self._collector._snapshot(),
        }
        checkpoint.write(path, {**state, "variables": arrays, **self._snapshot()})
        self._own_checkpoints.add(pathlib.Path(path).resolve())

    def restore(self: _Self, path: files.PathLike) -> _Self:
        """Goes on from a checkpoint of a learner that was built in the same way.

        Episodes in progress are replayed from their seeds, so training continues bit for
        bit. Where that does not bring an environment back, its episode restarts.
        """
        state, variables = checkpoint.read(path), self._tf_variables()
        if state["learner"] != type(self).__name__:
            raise ValueError(f"{path} is from {state['learner']}, not {type(self).__name__}.")
        for name, group in variables.items():
            stored = [each.shape for each in state["variables"][name]]
            if stored != (wanted := [tuple(each.shape) for each in group]):
                raise ValueError(
                    f"{path} does not fit the {name}: expected {wanted}, got {stored}."
                )
        for name, group in variables.items():
            for variable, value in zip(group, state["variables"][name], strict=True):
                variable.assign(value)
        self.steps, self.history = state["steps"], state["history"]
        self._collector.episodes = [(total, length) for total, length in state["episodes"]]
        worker = self._replicas.worker
        if worker == 0:
            self._random.bit_generator.state = state["random"]
            continued = self._collector._restore(state["collector"])
        else:  # The file holds only the chief's streams.
            self._random = np.random.default_rng([self._seed, worker, 0, self.steps])
            self._collector._restart([self._seed, worker, 1, self.steps])
            continued = False
        self._restore(state, continued)
        self._own_checkpoints.add(pathlib.Path(path).resolve())
        return self

    def _loop(
        self,
        goal: int,
        logger: Logger,
        interrupted: threading.Event,
        path: pathlib.Path | None,
        checkpoint_seconds: float,
    ) -> None:
        logged = self.history[-1]["steps"] if self.history else 0
        due = time.monotonic() + checkpoint_seconds
        while self.steps < goal:
            if self._replicas.gather(np.array([interrupted.is_set()])).any():
                interrupted.set()
                break
            metrics = {name: float(value) for name, value in self._iterate().items()}
            self._require_finite(metrics)
            logger.advance(self.steps)
            if self.steps - logged >= _STEPS_BETWEEN_ROWS or self.steps >= goal:
                logger.record(self.steps, self._collector.episodes, metrics)
                self._collector.episodes, logged = [], self.steps
            if path is not None and time.monotonic() >= due:
                self.save(path)
                due = time.monotonic() + checkpoint_seconds
        if path is not None:
            self.save(path)

    def _iterate(self) -> Mapping[str, Any]:
        """Collects and updates once, and returns scalar metrics."""
        raise NotImplementedError

    def _variables(self) -> dict[str, Sequence[Any]]:
        """Every variable that training changes, in named groups."""
        raise NotImplementedError

    def _snapshot(self) -> dict[str, Any]:
        """What else a checkpoint holds."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        """Takes back what `_snapshot` gave."""
        raise NotImplementedError

    def _collect(self, steps: int) -> dict[str, Nest]:
        rollout = self._collector.collect(steps)
        self.steps += steps * self._collector.num_envs * self._replicas.workers
        return rollout

    def _update_normalizers(self, observations: Nest, *critics: SpecModel) -> None:
        if self._normalizing is None:
            self._normalizing = list(filter(pairing.normalizes, (self.policy, *critics)))
        models = self._normalizing
        if models:
            observations = self._replicas.gather(observations)
            for model in models:
                model.update_normalizer(observations)

    def _learning_rate(self) -> np.float32:
        done = self.steps / (self.settings.decay_steps or np.inf)
        return np.float32(self.settings.learning_rate * max(1.0 - done, 0.0))

    def _tf_variables(self) -> dict[str, list[tf.Variable]]:
        groups = {"policy": self.policy.weights, **self._variables()}
        return {name: tf_variables(group) for name, group in groups.items()}

    def _require_workers_agree(self, span: range) -> None:
        """Summing the gradients of different weights would train nonsense, silently."""
        if self._replicas.workers > 1:
            weights = b"".join(each.numpy().tobytes() for each in self._tf_variables()["policy"])
            mark = zlib.crc32(
                weights + repr((span, self.settings, self._collector.num_envs)).encode()
            )
            if len(set(self._replicas.gather(np.array([mark])))) > 1:
                raise ValueError(
                    "The workers differ in their steps, settings or weights. Give all the same "
                    "options, and let all read the same checkpoint."
                )

    def _require_finite(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if not np.isfinite(value):
                raise FloatingPointError(
                    f"Training diverged by step {self.steps}: {name} is {value}. "
                    "Try a lower learning rate, or smaller rewards."
                )


@contextlib.contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Makes new Keras weights depend on `seed` alone. Keras seeds them from `random`."""
    before = random.getstate()
    random.seed(f"critics {seed}")
    try:
        yield
    finally:
        random.setstate(before)
