"""Runs the callbacks of one call of `Learner.learn`."""

from __future__ import annotations

import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfpolicies._system import notices
from tfpolicies.learners.best import Best
from tfpolicies.learners.logger import Row, as_number
from tfpolicies.learners.periodic import Evaluation

if TYPE_CHECKING:
    from tfpolicies.learners.learner import Learner

# The first argument is whichever subclass of `Learner` is training.
Callback: TypeAlias = Callable[[Any, Row], "bool | None"]


class Callbacks:
    """The callbacks, checked, and what an `Evaluation` needs to know of the run.

    Attributes:
        steps_between_rows: How often a row is logged.
        last_row: Whether training ends with the row that they are given.
        best: The keeper of `best.keras`, if there is a directory.
    """

    def __init__(self, learner: Learner, callbacks: Sequence[Callback] | None) -> None:
        self._learner, self._all = learner, checked(callbacks)
        self._evaluations = [each for each in self._all if isinstance(each, Evaluation)]
        if len(self._evaluations) > 1:
            raise ValueError(
                "callbacks: expected at most one Evaluation, since there is one eval_return and "
                "one best.keras. For other scores, call learners.evaluate in a function."
            )
        self.steps_between_rows = min(
            [learner._steps_between_rows, *(each._every for each in self._evaluations)]
        )
        self.last_row = False
        self.best: Best | None = None

    def start(self, folder: pathlib.Path | None) -> bool:
        """Returns whether training has already stopped."""
        if folder is not None:
            self.best = Best(folder, self._learner.history)
        return any(each._prepare(self._learner, folder is not None) for each in self._evaluations)

    def run(self, row: Row, last: bool) -> bool:
        """Adds the callbacks' metrics to `row`, and returns whether any asked to stop."""
        self.last_row = last
        wishes = [self._call(each, row) for each in self._all]
        stop = any(wishes)
        if stop and not last:  # Only now is it known that this row is the last.
            self.last_row = True
            for each in self._evaluations:
                self._call(each, row)
        return stop

    def _call(self, callback: Callback, row: Row) -> bool:
        name = f"callback {getattr(callback, '__name__', type(callback).__name__)}"
        metrics = dict(row)
        result: object = callback(self._learner, metrics)
        added = {}
        for key, value in metrics.items():
            if key in row and value is row[key]:
                continue
            if not isinstance(key, str):
                raise TypeError(f"{name}: expected a string as a metric's name, got {key!r}.")
            added[key] = as_number(key, value, name)
            if not np.isfinite(added[key]):
                raise FloatingPointError(
                    f"{name}: {key} is {added[key]}. Leave out a metric that has no value."
                )
        row.update(added)
        if isinstance(result, (np.ndarray, np.generic, tf.Tensor)) and result.shape == ():
            result = np.asarray(result).item()
        if result is not None and not isinstance(result, bool):
            notices.warn_once(
                f"{name} returned a {type(result).__name__}, which is ignored. Return True to "
                "stop, and add metrics to the dict that it is given."
            )
        return result is True


def checked(callbacks: Sequence[Callback] | None) -> list[Callback]:
    """The callbacks as a list. Raises `TypeError` for one that could not be called."""
    if not isinstance(callbacks, (list, tuple, type(None))):
        raise TypeError(f"callbacks: expected a list of functions, got {callbacks!r}.")
    for index, callback in enumerate(callbacks or ()):
        _require_callback(callback, f"callbacks/{index}")
    return list(callbacks or ())


def _require_callback(callback: object, name: str) -> None:
    expected = f"{name}: expected a function of (learner, metrics)"
    if isinstance(callback, type):
        raise TypeError(f"{expected}, got the class {callback.__name__}; make an instance of it.")
    if not callable(callback):
        raise TypeError(f"{expected}, got {callback!r}.")
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        raise TypeError(f"{expected}, got {callback!r}, whose body a call would not run.")
    try:
        signature = inspect.signature(callback)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise TypeError(f"{expected}, got one of {signature}.") from None
