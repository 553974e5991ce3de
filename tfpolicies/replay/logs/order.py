"""Refuses rows that the logs themselves show to be interleaved, shuffled or newest first.

Unless an id and a time sort them, the rows are taken to be in the order of their episodes. Columns
that nothing else needs may contradict that. One that cannot be read shows nothing, and is no error.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

import numpy as np
import tree

from tfpolicies.replay.logs.fields import GOLDEN, Fields, read_mark
from tfpolicies.replay.logs.names import Names, words
from tfpolicies.replay.logs.rows import Logs, ends_of
from tfpolicies.specs import Array, Nest, Space

_STREAM = re.compile(r"^(env|environment|worker|session)_?(id|index|idx)$|^env$")
_CLOCKS = ("time",), ("timestamp",)  # The other names of a time count steps, so none repeats.
_USUAL_SHARE = 0.1  # A clock may be set back, and a logger may start amid an episode, so often.
_COMPARED = 64  # So many numbers of each observed leaf stand for it.
_ADVICE = (
    "so the rows are interleaved, shuffled or newest first, or an end has no flag. Sort them by "
    "episode and time, or name an `episode` and a `time` in `columns`"
)


class Evidence:
    """The columns of one table that bear on the order of its rows.

    Args:
        names: The table's.
        fields: What else is read from it.
        observation: The specs of the observation.
        matters: Whether the order would change the result.

    Attributes:
        used: The columns that it reads.
        labels: Those of them that hold ids.
    """

    def __init__(self, names: Names, fields: Fields, observation: Space, matters: bool) -> None:
        self._is_needed = matters and bool(fields.marks) and "time" not in fields.marks
        self._columns: dict[str, str] = {}
        self._next: Fields | None = None
        streams, ids = names.matching(_STREAM), fields.marks.get("episode", ())
        self._ids_are_streams = any(x in streams and "session" not in words(x)[0] for x in ids)
        if self._is_needed:
            kinds = {x: "clock" if words(x) in _CLOCKS else "step" for x in names.find("time")}
            kinds |= dict.fromkeys(streams, "stream")
            # An observed time may well run backwards.
            self._columns = {kind: x for x, kind in kinds.items() if x not in fields.used}
            with contextlib.suppress(ValueError):
                following = Fields(names, {"next_observation": observation}, has_ids=False)
                if set(following.used) - set(fields.used):
                    self._next = following
        self.used = [*self._columns.values(), *(self._next.used if self._next else ())]
        self.labels = [column for kind, column in self._columns.items() if kind == "stream"]

    def __call__(self, batch: Mapping[str, Nest], observation: Nest) -> dict[str, Array]:
        """More marks for a batch, as floats. All files give the same, with NaN for the unknown."""
        if not self._is_needed:
            return {}
        count = len(tree.flatten(observation)[0])
        found = dict.fromkeys(("step", "clock", "stream", "seen", "next"), np.full(count, np.nan))
        for kind, column in self._columns.items():
            with contextlib.suppress(TypeError, ValueError):
                mark = "episode" if kind == "stream" else "time"
                found[kind] = read_mark(mark, [column], batch, count, str).astype(np.float64)
        if self._next:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                following, _ = self._next(batch, str)
                found |= {"seen": _digest(observation), "next": _digest(following)}
        return found

    def require_order(self, logs: Logs, marks: dict[str, Array]) -> None:
        """For rows that are divided into episodes, and the marks of each."""
        if not self._is_needed:
            return
        # RLDS pads the row of the final observation.
        goes_on = (logs.times > 0) & ~marks.get("last", np.False_)
        step, clock, stream = (
            np.append(0, np.diff(marks[name])) for name in ("step", "clock", "stream")
        )

        def refuse(fails: Array, problem: str, column: str | None = None) -> None:
            way_out = f"; if the column means something else, skip it there: {{{column!r}: None}}"
            logs.require(~fails, f"{problem}, {_ADVICE}{way_out if column else ''}")

        if np.any(np.abs(step) > 0):
            refuse(goes_on & (step <= 0), "its step is not after the one before", "time")
        if np.sum(goes_on & (clock < 0)) > _USUAL_SHARE * goes_on.sum():
            refuse(goes_on & (clock < 0), "its time is earlier than the one before", "time")
        if np.any(changes := goes_on & (np.abs(stream) > 0)):
            _, news = np.unique(logs.episodes + 1j * marks["stream"], return_index=True)
            changes[news] = False  # One episode may span several sessions, but not return to one.
            column = self._columns.get("stream")
            refuse(changes, f"its episode has rows of another {column} before it", column)
        before = np.roll(marks["next"], 1)
        differs = goes_on & (np.abs(before - marks["seen"]) > 0)
        # If no row observes any of them, they were rounded otherwise, or read at other times.
        if differs.any() and np.isin(before, marks["seen"]).any():
            problem = "its observation is not the `next_observation` of the row before"
            refuse(differs, problem, "next_observation")
        if "first" in marks:
            lacks = np.repeat(logs.has_start, logs.lengths) & (logs.times == 0) & ~marks["first"]
            if lacks.sum() > _USUAL_SHARE * len(logs.lengths):
                refuse(lacks, "it follows an episode's end, and is not `first`")
        if "episode" in marks and not self._ids_are_streams:
            refuse(_splits_an_id(logs, marks), "a flag splits the rows of its episode's id here")


def _splits_an_id(logs: Logs, marks: dict[str, Array]) -> Array:
    """The rows at which flags start a second episode under an id that stands for one."""
    ids = marks["episode"]
    # An id with two starts or two ends is an environment's, or comes again in another run.
    flags = ends_of(marks, len(ids)), marks.get("first", np.zeros(len(ids), bool))
    if any(len(np.unique(ids[each])) < each.sum() for each in flags):
        return np.zeros(len(ids), bool)
    return (logs.times == 0) & np.append(False, ids[1:] == ids[:-1])


def _digest(observation: Nest) -> Array:
    """A number for each row, which equal observations share."""
    leaves = tree.flatten(observation)
    key = np.zeros(len(leaves[0]), np.uint64)
    for leaf in leaves:
        columns = leaf.reshape(len(key), leaf[0].size).T
        for column in columns[:: len(columns) // _COMPARED + 1]:
            key = (key + (column.astype(np.float32) + 0).view(np.uint32)) * GOLDEN  # -0.0 is 0.0.
    return key.astype(np.float64)
