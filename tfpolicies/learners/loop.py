"""One call of `Learner.learn`: iterate, log and checkpoint, until the goal or a stop."""

from __future__ import annotations

import contextlib
import logging
import pathlib
import threading
import time
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tfpolicies._system import locks, origins
from tfpolicies._system.notices import warn_once
from tfpolicies._system.signals import deferred_interrupt
from tfpolicies.environments import statistics
from tfpolicies.learners import checkpoint, curve
from tfpolicies.learners.callbacks import Callbacks
from tfpolicies.learners.logger import Logger, Row, as_number

if TYPE_CHECKING:
    from tfpolicies.learners.learner import Learner, Metrics

_LARGE_CHECKPOINT = 2**30
_logger = logging.getLogger(__name__)


class Loop:
    """Trains `learner` over `span`. With a `folder`, it holds that and keeps its files there."""

    def __init__(
        self,
        learner: Learner,
        span: range,
        folder: pathlib.Path | None,
        checkpoint_seconds: float,
        callbacks: Callbacks,
    ) -> None:
        self._learner, self._span, self._seconds = learner, span, checkpoint_seconds
        self._folder, self._saved_at = folder, span.start
        self._callbacks, self._in_callback = callbacks, False

    def run(self, progress: bool) -> None:
        learner, folder = self._learner, self._folder
        with contextlib.ExitStack() as stack:
            if folder is not None:
                stack.enter_context(locks.exclusive(folder))
                learner._own_checkpoints.require_replaceable(
                    folder / checkpoint.FILE, learner.steps
                )
            self._require_workers_agree()
            stopped = self._callbacks.start(folder)
            learner._callbacks = self._callbacks
            stack.callback(setattr, learner, "_callbacks", None)
            stack.callback(setattr, learner, "_collector_is_fresh", False)
            interrupted = stack.enter_context(deferred_interrupt())
            logger = Logger(learner.history, folder, self._span, progress, _labels(learner))
            stack.callback(logger.close)
            try:
                self._iterate(logger, interrupted, stopped)
            except BaseException as error:
                self._rescue(error, interrupted.is_set())
                raise
            self._save()

    def _iterate(self, logger: Logger, interrupted: threading.Event, stopped: bool) -> None:
        learner, goal, best = self._learner, self._span.stop, self._callbacks.best
        logged = learner.history[-1]["steps"] if learner.history else 0
        due = time.monotonic() + self._seconds
        while learner.steps < goal:
            # A worker that left alone would keep the others waiting for its gradients.
            wishes = learner._replicas.gather(np.array([[interrupted.is_set(), stopped]]))
            if wishes.any():
                if wishes[:, 0].any():
                    interrupted.set()
                break
            before, metrics = learner.steps, learner.iterate()
            if learner.steps == before:
                learner._set_steps(before + 1)
            row = _as_numbers(metrics, learner.steps)
            logger.advance(learner.steps)
            last = learner.steps >= goal
            if last or learner.steps - logged >= self._callbacks.steps_between_rows:
                stopped, logged = self._log(logger, row, last), learner.steps
            if time.monotonic() >= due:
                self._save()
                logger.draw()
                due = time.monotonic() + self._seconds
            elif best is not None and best.waiting and not (last or stopped):
                self._save()

    def _log(self, logger: Logger, metrics: Row, last: bool) -> bool:
        """Logs a row, and returns whether a callback asked to stop."""
        collector, episodes = self._learner.collector, []
        if collector is not None:
            episodes, metrics = collector.episodes, collector._info_means.take() | metrics
        with logger.new_row(self._learner.steps, episodes, metrics) as row:
            episodes.clear()
            self._in_callback = True
            # A callback may change the weights before or after a `collect` of its own.
            self._learner._collector_is_fresh = False
            stop = self._callbacks.run(row, last)
            self._learner._collector_is_fresh = False
            self._in_callback = False
        return stop

    def _save(self) -> None:
        if self._folder is not None:
            self._learner.save(path := self._folder / checkpoint.FILE)
            _warn_if_large(self._learner, path)
            self._saved_at = self._learner.steps
        if self._callbacks.best is not None:
            self._callbacks.best.publish()

    def _rescue(self, error: BaseException, interrupted: bool) -> None:
        """Saves after a failure in a callback or in mid-rollout, where no update is half done."""
        collector = self._learner.collector
        in_rollout = collector is not None and collector._collecting
        diverged = isinstance(error, FloatingPointError) and not origins.in_environment(error)
        # With nothing new, the last checkpoint is the better one: its episodes can go on.
        is_new = interrupted or self._learner.steps > self._saved_at
        if self._in_callback or (in_rollout and not diverged and is_new):
            try:
                self._save()
            except (OSError, FloatingPointError) as failure:  # It must not hide the first error.
                _logger.warning("No checkpoint was written: %s", failure)

    def _require_workers_agree(self) -> None:
        """Summing the gradients of different weights would train nonsense, silently."""
        learner = self._learner
        if learner._replicas.workers > 1:
            weights = b"".join(each.tobytes() for each in learner.policy.get_weights())
            num_envs = 0 if learner.collector is None else learner.collector.num_envs
            mark = zlib.crc32(weights + repr((self._span, learner.settings, num_envs)).encode())
            if len(set(learner._replicas.gather(np.array([mark])))) > 1:
                raise ValueError(
                    "The workers differ in their steps, settings or weights. Give all the same "
                    "options, and let all read the same checkpoint."
                )


def _warn_if_large(learner: Learner, path: pathlib.Path) -> None:
    rewrites_rows = learner.pool is not None and not learner.settings.incremental_checkpoints
    if rewrites_rows and path.is_file() and path.stat().st_size > _LARGE_CHECKPOINT:
        warn_once(
            "Each checkpoint writes the whole pool again, which is now over 1 GiB. With the "
            "setting incremental_checkpoints it writes only the new rows."
        )


def _labels(learner: Learner) -> curve.Labels:
    name = type(learner).__name__
    if learner.collector is None:
        return curve.Labels(name, "steps")
    layers = list(statistics.layers(learner.collector._given_env))
    for layer in layers:
        spec = getattr(getattr(layer, "unwrapped", layer), "spec", None)
        if env_id := getattr(spec, "id", None):
            return curve.Labels(f"{name} on {env_id}", "environment steps")
    return curve.Labels(f"{name} on {type(layers[-1]).__name__}", "environment steps")


def _as_numbers(metrics: Metrics, steps: int) -> Row:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"iterate: expected it to return a dict of metrics, got {metrics!r}.")
    row = {}
    for name, value in metrics.items():
        row[name] = as_number(name, value, "iterate")
        if not np.isfinite(row[name]):
            raise FloatingPointError(
                f"Training diverged by step {steps}: {name} is {row[name]}. "
                "Try a lower learning rate, or smaller rewards."
            )
    return row
