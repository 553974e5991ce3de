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
from tfpolicies._system.signals import deferred_interrupt
from tfpolicies.learners import checkpoint
from tfpolicies.learners.logger import OWN_COLUMNS, Logger, Row

if TYPE_CHECKING:
    from tfpolicies.learners.learner import Learner, Metrics

_STEPS_BETWEEN_ROWS = 1000
_logger = logging.getLogger(__name__)


class Loop:
    """Trains `learner` over `span`. With a `folder`, it holds that and keeps its files there."""

    def __init__(
        self, learner: Learner, span: range, folder: pathlib.Path | None, checkpoint_seconds: float
    ) -> None:
        self._learner, self._span, self._seconds = learner, span, checkpoint_seconds
        self._folder, self._saved_at = folder, span.start

    def run(self, progress: bool) -> None:
        learner, folder = self._learner, self._folder
        with contextlib.ExitStack() as stack:
            if folder is not None:
                stack.enter_context(locks.exclusive(folder))
                learner._own_checkpoints.require_replaceable(
                    folder / checkpoint.FILE, learner.steps
                )
            self._require_workers_agree()
            interrupted = stack.enter_context(deferred_interrupt())
            logger = Logger(learner.history, folder, self._span, progress)
            stack.callback(logger.close)
            try:
                self._iterate(logger, interrupted)
            except BaseException as error:
                self._rescue(error, interrupted.is_set())
                raise
            self._save()

    def _iterate(self, logger: Logger, interrupted: threading.Event) -> None:
        learner, goal = self._learner, self._span.stop
        logged = learner.history[-1]["steps"] if learner.history else 0
        due = time.monotonic() + self._seconds
        while learner.steps < goal:
            if learner._replicas.gather(np.array([interrupted.is_set()])).any():
                interrupted.set()
                break
            before, metrics = learner.steps, learner.iterate()
            if learner.steps == before:
                learner._set_steps(before + 1)
            row = _as_numbers(metrics, learner.steps)
            logger.advance(learner.steps)
            if learner.steps - logged >= _STEPS_BETWEEN_ROWS or learner.steps >= goal:
                episodes = [] if learner.collector is None else learner.collector.episodes
                logger.record(learner.steps, episodes, row)
                episodes.clear()
                logged = learner.steps
            if time.monotonic() >= due:
                self._save()
                due = time.monotonic() + self._seconds

    def _save(self) -> None:
        if self._folder is not None:
            self._learner.save(self._folder / checkpoint.FILE)
            self._saved_at = self._learner.steps

    def _rescue(self, error: BaseException, interrupted: bool) -> None:
        """Saves after a failure in mid-rollout, where no update is half done."""
        collector = self._learner.collector
        in_rollout = collector is not None and collector._collecting
        diverged = isinstance(error, FloatingPointError) and not origins.in_environment(error)
        # With nothing new, the last checkpoint is the better one: its episodes can go on.
        if in_rollout and not diverged and (interrupted or self._learner.steps > self._saved_at):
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


def _as_numbers(metrics: Metrics, steps: int) -> Row:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"iterate: expected it to return a dict of metrics, got {metrics!r}.")
    row = {}
    for name, value in metrics.items():
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf" or name in OWN_COLUMNS:
            raise ValueError(
                "iterate: expected one number for each metric, under a name other than "
                f"{OWN_COLUMNS}; got {name!r}, {array.dtype} of shape {array.shape}."
            )
        row[name] = float(array.item())
        if not np.isfinite(row[name]):
            raise FloatingPointError(
                f"Training diverged by step {steps}: {name} is {row[name]}. "
                "Try a lower learning rate, or smaller rewards."
            )
    return row
