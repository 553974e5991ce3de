"""`Learner.learn`: iterate, log and checkpoint, until the goal or a stop."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tqdm

from tfpolicies._system import files, notices
from tfpolicies.runs import signals
from tfpolicies.runs.callbacks import Callback, Callbacks, States
from tfpolicies.runs.curve import Labels
from tfpolicies.runs.directory import Run
from tfpolicies.runs.log import Log, Row, as_number

_ON_BAR = ("return", "eval_return")
_MOST_OVERSHOOT = 1.1  # A run may go a little past `decay_steps`.
_logger = logging.getLogger(__name__)


class Diverged(FloatingPointError):
    """The fault lies with the weights, and not with the environment, so they must not be saved."""


@dataclasses.dataclass
class LoopState:
    """What a learner keeps for its loops, from one call of `learn` to the next.

    Attributes:
        gather: Joins the rows of all workers.
        is_chief: Whether this is the worker that writes.
        task: The environment's name, if there is one.
        steps_between_rows: How often to log.
        callbacks: Their states.
        known_checkpoints: The fingerprints of those that the learner wrote or started from.
        steps_unasked: Those that rounding up to whole iterations has added.
        is_running: Whether a loop is.
        is_undisturbed: Whether this iteration follows the last with no callback between them.
    """

    gather: Callable[[np.ndarray], np.ndarray]
    is_chief: bool
    task: str | None
    steps_between_rows: int = 1000
    callbacks: States = dataclasses.field(default_factory=States)
    known_checkpoints: set[int] = dataclasses.field(default_factory=set)
    steps_unasked: int = 0
    is_running: bool = False
    is_undisturbed: bool = False


class Loop:
    """One call of `learn`. Whatever ends it, unless in an update, a directory gets a checkpoint.

    Args:
        learner: A `Learner`, of which this uses only what is public.
        advance: Takes at least one step, and returns the metrics.
        state: The learner's.
        callbacks: As for `learn`.
    """

    def __init__(
        self,
        learner: Any,
        advance: Callable[[], Mapping[str, Any]],
        state: LoopState,
        callbacks: Sequence[Callback] | None,
    ) -> None:
        self._learner, self._advance, self._state = learner, advance, state
        self._callbacks = Callbacks(learner, callbacks, state.callbacks)
        self._run: Run | None = None
        self._log: Log | None = None
        history = learner.history
        self._started = time.monotonic() - (history[-1]["seconds"] if history else 0.0)
        self._phase = "idle"  # Or "advancing" or "saving", which an error leaves as they are.
        self._shown: dict[str, str] = {}

    def train(
        self, goal: int, directory: files.PathLike | None, progress: bool, checkpoint_seconds: float
    ) -> None:
        """Goes on until the learner has `goal` steps. The other arguments are those of `learn`."""
        learner, state = self._learner, self._state
        self._require_rate(learner.steps - state.steps_unasked, goal - state.steps_unasked)
        if math.isnan(checkpoint_seconds):
            raise ValueError("checkpoint_seconds: expected a time, got NaN.")
        with contextlib.ExitStack() as stack:
            if directory is not None and state.is_chief:
                self._run = directory if isinstance(directory, Run) else Run(directory)
                stack.enter_context(self._run.held())
                self._run.require_nothing_to_lose(state.known_checkpoints)
                self._run.tidy()
            state.is_running = True
            stack.callback(vars(state).update, is_running=False, is_undisturbed=False)
            first_row = self._new_row([])
            stopped = self._callbacks.start(first_row, self._run)
            bar = stack.enter_context(_bar(learner.steps, goal, progress and state.is_chief))
            interrupted = stack.enter_context(signals.deferred_interrupt(self._is_whole))
            try:
                self._begin_log(first_row)
                self._iterate(goal, checkpoint_seconds, bar, interrupted, stopped)
            except BaseException as error:
                self._rescue(error)
                raise
            self._save()
        state.steps_unasked += max(learner.steps - goal, 0)

    def _iterate(
        self, goal: int, seconds: float, bar: tqdm.tqdm, interrupted: threading.Event, stopped: bool
    ) -> None:
        learner, state = self._learner, self._state
        between_rows = self._callbacks.steps_between_rows(state.steps_between_rows)
        logged = learner.history[-1]["steps"] if learner.history else 0
        due = time.monotonic() + seconds
        while learner.steps < goal:
            # A worker that left alone would keep the others waiting for its gradients.
            wishes = state.gather(np.array([[interrupted.is_set(), stopped]]))
            if wishes.any():
                if wishes[:, 0].any():
                    interrupted.set()
                break
            self._phase = "advancing"
            metrics = _as_numbers(self._advance(), learner.steps)
            self._phase = "idle"
            state.is_undisturbed = learner.steps < goal and learner.steps - logged < between_rows
            if not state.is_undisturbed:
                stopped, logged = self._add_row(metrics, learner.steps >= goal), learner.steps
                bar.set_postfix_str(", ".join(self._shown.values()), refresh=False)
            bar.total = max(bar.total, learner.steps)
            bar.update(learner.steps - bar.n)
            if time.monotonic() >= due:
                self._save()
                due = time.monotonic() + seconds

    def _begin_log(self, first_row: Row) -> None:
        learner, name, task = self._learner, type(self._learner).__name__, self._state.task
        if self._run is not None:
            labels = Labels(f"{name} on {task}", "environment steps")
            self._log = Log(self._run, learner.history, labels if task else Labels(name, "steps"))
        if self._callbacks.metric_names:
            learner.history.append(first_row)
            self._record(first_row)

    def _add_row(self, metrics: Row, is_last: bool) -> bool:
        """Returns whether a callback asked to stop."""
        if (collector := self._learner.collector) is None:
            row = self._new_row([]) | metrics
        else:
            row = self._new_row(collector.episodes) | collector.take_info() | metrics
            collector.episodes.clear()
        self._learner.history.append(row)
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
        collector = self._learner.collector
        is_in_environment = collector is not None and collector.is_collecting
        return self._phase == "idle" or (self._phase == "advancing" and is_in_environment)

    def _save(self) -> None:
        if self._run is not None:
            self._phase = "saving"
            self._learner.save(self._run.checkpoint)
            self._draw()
            self._phase = "idle"

    def _draw(self) -> None:
        if self._log is not None:
            self._log.draw(list(self._callbacks.metric_names))

    def _rescue(self, error: BaseException) -> None:
        """A failure here must not hide the first one."""
        try:
            has_diverged = self._phase == "advancing" and isinstance(error, Diverged)
            if self._is_whole() and not has_diverged:
                self._save()
            self._draw()
        except (OSError, FloatingPointError) as failure:
            _logger.warning("The run's files could not be brought up to date: %s", failure)

    def _require_rate(self, start: int, goal: int) -> None:
        end = self._learner.settings.decay_steps or math.inf
        if goal > start and (start >= end or goal > _MOST_OVERSHOOT * end):
            raise ValueError(
                f"steps: the learning rate has run out by step {end:,}, so the steps up to "
                f"{goal:,} would teach nothing. Raise decay_steps, or the steps of for_env."
            )


def _bar(steps: int, goal: int, is_shown: bool) -> tqdm.tqdm:
    return tqdm.tqdm(
        initial=steps, total=goal, unit=" steps", disable=not is_shown, mininterval=0.5,
        dynamic_ncols=True, file=notices.Forgiving(sys.stderr),
    )  # fmt: skip


def _as_numbers(metrics: object, steps: int) -> Row:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"iterate: expected it to return a dict of metrics, got {metrics!r}.")
    advice = f"Training diverged by step {steps}. Try a lower learning rate."
    return {name: as_number(name, value, "iterate", advice) for name, value in metrics.items()}
