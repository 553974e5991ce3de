"""Checks and calls the callbacks of `Learner.learn`.

A callback is a function of `(learner, metrics)`. An object may also have these:

- `on_start(learner, metrics, run)`, before training. What it adds is logged as a row of its own.
- `on_end(learner, metrics)`, on the last row, once all callbacks have seen it.
- `get_state()` and `set_state(state)`, for what the checkpoint is to hold.
- `every`, the most steps that may lie between two rows.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfpolicies.runs.directory import Run
from tfpolicies.runs.log import Row, as_number

# The first argument is whichever subclass of `Learner` is training.
Callback: TypeAlias = Callable[[Any, Row], "bool | None"]
_NUMBERS = (int, float, np.integer)


@dataclasses.dataclass
class States:
    """The callbacks' states on their way to and from a checkpoint, each under its class's name.

    Attributes:
        values: The latest of each.
        unclaimed: The names of those that were restored, and that no callback has taken yet.
    """

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    unclaimed: set[str] = dataclasses.field(default_factory=set)


class Callbacks:
    """The callbacks of one call of `learn`. Each method returns whether any asked to stop.

    Attributes:
        metric_names: What they have added to the rows.
    """

    def __init__(self, learner: Any, callbacks: Sequence[Callback] | None, states: States) -> None:
        self._learner, self._all, self._states = learner, checked(callbacks), states
        self.metric_names: dict[str, None] = {}
        self._stateful: dict[str, Any] = {}
        counts = collections.Counter[str]()
        for callback in (each for each in self._all if hasattr(each, "get_state")):
            counts[kind := type(callback).__name__] += 1
            self._stateful[f"{kind} {counts[kind]}"] = callback

    def steps_between_rows(self, most: int) -> int:
        wishes = (getattr(each, "every", None) for each in self._all)
        return int(min([most, *(x for x in wishes if isinstance(x, _NUMBERS) and x >= 1)]))

    def start(self, row: Row, run: Run | None) -> bool:
        for name in self._stateful.keys() & self._states.unclaimed:
            self._stateful[name].set_state(self._states.values[name])
            self._states.unclaimed.remove(name)
        return self._call_each("on_start", row, run)

    def see(self, row: Row, is_last: bool) -> bool:
        stop = self._call_each("__call__", row)
        if stop or is_last:
            self._call_each("on_end", row)
        return stop

    def _call_each(self, method: str, row: Row, *arguments: object) -> bool:
        try:
            having = [each for each in self._all if hasattr(each, method)]
            wishes = [self._call(each, method, row, arguments) for each in having]
            return any(wishes)
        finally:
            for name, callback in self._stateful.items():
                self._states.values[name] = _storable(callback.get_state(), type(callback).__name__)

    def _call(self, callback: Any, method: str, row: Row, arguments: Sequence[object]) -> bool:
        name = f"callback {getattr(callback, '__name__', type(callback).__name__)}"
        metrics = dict(row)
        result = getattr(callback, method)(self._learner, metrics, *arguments)
        for key, value in metrics.items():
            if key not in row or value is not row[key]:
                row[key] = as_number(key, value, name, "Leave out a metric that has no value.")
                self.metric_names[key] = None
        if result is not None and (np.shape(result) or np.asarray(result).dtype != bool):
            raise TypeError(
                f"{name}: expected it to return True, False or None, got {type(result).__name__}. "
                "True stops; metrics go into the dict that it is given."
            )
        return bool(result)


def checked(callbacks: Sequence[Callback] | None) -> list[Callback]:
    """The callbacks as a list. Raises `TypeError` for one that could not be called."""
    if not isinstance(callbacks, (list, tuple, type(None))):
        raise TypeError(f"callbacks: expected a list of functions, got {callbacks!r}.")
    for index, callback in enumerate(callbacks or ()):
        _require_callback(callback, f"callbacks/{index}")
    return list(callbacks or ())


def _storable(state: object, name: str) -> object:
    """A copy of a callback's state. One that no checkpoint could hold would cost all the rest."""

    def require_array(value: object) -> None:
        if np.asarray(value).dtype.hasobject:
            raise TypeError(f"got {type(value).__name__}")

    try:
        json.dumps(state, default=require_array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}.get_state: expected JSON data and arrays: {error}.") from None
    return copy.deepcopy(state)


def _require_callback(callback: object, name: str) -> None:
    expected = f"{name}: expected a function of (learner, metrics)"
    if isinstance(callback, type):
        raise TypeError(f"{expected}, got the class {callback.__name__}; make an instance of it.")
    if not callable(callback):
        raise TypeError(f"{expected}, got {callback!r}.")
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        raise TypeError(f"{expected}, got {callback!r}, whose body a call would not run.")
    if hasattr(callback, "get_state") != hasattr(callback, "set_state"):
        raise TypeError(f"{name}: expected both get_state and set_state, or neither.")
    try:
        signature = inspect.signature(callback)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise TypeError(f"{expected}, got one of {signature}.") from None
