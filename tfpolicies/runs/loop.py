"""One call of `Learner.learn`: iterate, log and checkpoint, until the goal or a stop."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tqdm

from tfpolicies._system import signals, streams
from tfpolicies.runs.callbacks import Callbacks
from tfpolicies.runs.curve import Labels
from tfpolicies.runs.directory import Run
from tfpolicies.runs.log import Log
from tfpolicies.runs.table import Row, as_number

_ON_BAR = ("return", "eval_return")
_logger = logging.getLogger(__name__)


class Trainee(NamedTuple):
    """What the loop needs of a learner.

    Attributes:
        learner: It has `steps`, `history` and `save(path)`.
        advance: Takes at least one step, and returns the metrics.
        take_episodes: The return and the length of each episode since the last call, and the means
            of their `info`. Only after this may a user's code touch the weights.
        is_waiting: Whether `advance` is in, or has failed in, the environment, with sound weights.
        gather: Joins all workers' rows.
        steps_between_rows: How often to log.
        labels: For the curve.
    """

    learner: Any
    advance: Callable[[], Mapping[str, Any]]
    take_episodes: Callable[[], tuple[list[tuple[float, int]], Row]]
    is_waiting: Callable[[], bool]
    gather: Callable[[np.ndarray], np.ndarray]
    steps_between_rows: int
    labels: Labels


class Loop:
    """Trains. Whatever ends it, unless in the middle of an update, a `run` gets a checkpoint."""

    def __init__(self, trainee: Trainee, callbacks: Callbacks, run: Run | None) -> None:
        self._trainee, self._learner = trainee, trainee.learner
        self._callbacks, self._run = callbacks, run
        self._log: Log | None = None
        history = self._learner.history
        self._started = time.monotonic() - (history[-1]["seconds"] if history else 0.0)
        self._phase = "idle"  # Or "advancing" or "saving", which an error leaves as they are.
        self._shown: dict[str, str] = {}

    def train(self, goal: int, checkpoint_seconds: float, progress: bool) -> None:
        """Call this while the run is held."""
        learner, run = self._learner, self._run
        if run is not None:
            run.tidy()
        first_row = self._new_row([])
        stopped = self._callbacks.start(first_row, run)
        bar = tqdm.tqdm(
            initial=learner.steps, total=goal, unit=" steps", disable=not progress,
            mininterval=0.5, dynamic_ncols=True, file=streams.Forgiving(sys.stderr),
        )  # fmt: skip
        with bar, signals.deferred_interrupt(self._is_whole) as interrupted:
            try:
                if run is not None:
                    self._log = Log(run, learner.history, self._trainee.labels)
                if self._callbacks.metric_names:
                    learner.history.append(first_row)
                    self._record(first_row)
                self._iterate(goal, checkpoint_seconds, bar, interrupted, stopped)
            except BaseException:
                self._rescue()
                raise
            self._save()

    def _iterate(
        self, goal: int, seconds: float, bar: tqdm.tqdm, interrupted: threading.Event, stopped: bool
    ) -> None:
        learner = self._learner
        between_rows = self._callbacks.steps_between_rows(self._trainee.steps_between_rows)
        logged = learner.history[-1]["steps"] if learner.history else 0
        due = time.monotonic() + seconds
        while learner.steps < goal:
            # A worker that left alone would keep the others waiting for its gradients.
            wishes = self._trainee.gather(np.array([[interrupted.is_set(), stopped]]))
            if wishes.any():
                if wishes[:, 0].any():
                    interrupted.set()
                break
            self._phase = "advancing"
            metrics = _as_numbers(self._trainee.advance(), learner.steps)
            self._phase = "idle"
            if learner.steps >= goal or learner.steps - logged >= between_rows:
                stopped, logged = self._add_row(metrics, learner.steps >= goal), learner.steps
                bar.set_postfix_str(", ".join(self._shown.values()), refresh=False)
            bar.total = max(bar.total, learner.steps)
            bar.update(learner.steps - bar.n)
            if time.monotonic() >= due:
                self._save()
                due = time.monotonic() + seconds

    def _add_row(self, metrics: Row, is_last: bool) -> bool:
        """Returns whether a callback asked to stop."""
        episodes, info = self._trainee.take_episodes()
        self._learner.history.append(row := self._new_row(episodes) | info | metrics)
        try:
            return self._callbacks.see(row, is_last)
        finally:
            self._record(row)

    def _new_row(self, episodes: list[tuple[float, int]]) -> Row:
        seconds = round(time.monotonic() - self._started, 2)
        row = {"steps": self._learner.steps, "seconds": seconds, "episodes": len(episodes)}
        if episodes:
            row["return"], row["length"] = np.mean(episodes, axis=0).tolist()
        return row

    def _record(self, row: Row) -> None:
        self._shown |= {name: f"{name} {row[name]:.1f}" for name in _ON_BAR if name in row}
        if self._log is not None:
            self._log.add_last_row()

    def _is_whole(self) -> bool:
        """Whether the learner could be saved as it is, if an error ended whatever runs now."""
        return self._phase == "idle" or (self._phase == "advancing" and self._trainee.is_waiting())

    def _save(self) -> None:
        if self._run is not None:
            self._phase = "saving"
            self._learner.save(self._run.checkpoint)
            self._draw()
            self._phase = "idle"

    def _draw(self) -> None:
        if self._log is not None:
            self._log.draw(list(self._callbacks.metric_names))

    def _rescue(self) -> None:
        """A failure here must not hide the first one."""
        try:
            if self._is_whole():
                self._save()
            self._draw()
        except (OSError, FloatingPointError) as failure:
            _logger.warning("The run's files could not be brought up to date: %s", failure)


def _as_numbers(metrics: object, steps: int) -> Row:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"iterate: expected it to return a dict of metrics, got {metrics!r}.")
    advice = f"Training diverged by step {steps}. Try a lower learning rate."
    return {name: as_number(name, value, "iterate", advice) for name, value in metrics.items()}
