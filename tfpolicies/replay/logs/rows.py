"""Logged rows, and the episodes that their marks divide them into."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tree

from tfpolicies.specs import Array, Nest

FLAGS = ("first", "terminated", "truncated", "done", "last")
_PADDED_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Logs:
    """Checked rows `[N, ...]`, episode after episode.

    Attributes:
        rows: The fields, by name.
        places: Each row's index in the source, for errors.
        lengths: Each episode's number of rows.
        has_start: Whether each episode has its first step, as far as the source says.
        has_end: The same for its last step.
        locate: Names the row at a place.
    """

    rows: dict[str, Nest]
    places: Array
    lengths: Array
    has_start: Array
    has_end: Array
    locate: Callable[[int], str] = "row {}".format

    @property
    def episodes(self) -> Array:
        """Each row's episode."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def times(self) -> Array:
        """Each row's number within its episode."""
        return np.arange(len(self.places)) - np.repeat(self.starts, self.lengths)

    @functools.cached_property
    def starts(self) -> Array:
        """Each episode's first row."""
        return np.cumsum(self.lengths) - self.lengths

    def take(self, indices: Array) -> dict[str, Nest]:
        """Those rows, `[*indices.shape, ...]`."""
        return tree.map_structure(lambda leaf: leaf[indices], self.rows)

    def only(self, kept: Array) -> Logs:
        """The episodes that a flag for each keeps."""
        rows = np.repeat(kept, self.lengths)
        episodes = self.lengths[kept], self.has_start[kept], self.has_end[kept]
        return Logs(self.take(rows), self.places[rows], *episodes, self.locate)

    def cut(self, longest: int) -> Logs:
        """The same rows, with each episode cut into pieces that count as episodes."""
        lengths = _lengths(self.times % longest == 0)
        neither = np.zeros(len(lengths), bool)
        return Logs(self.rows, self.places, lengths, neither, neither, self.locate)

    def padded(self, episodes: Array, length: int) -> tuple[Array, Array]:
        """The episodes' rows `[B, length]`, with the last repeated; and which are no repeats."""
        times, lengths = np.arange(length), self.lengths[episodes, None]
        return self.starts[episodes, None] + np.minimum(times, lengths - 1), times < lengths

    def batches(self) -> Iterator[tuple[Array, Array]]:
        """`padded` for all the episodes, a few thousand rows at a time."""
        left = np.argsort(-self.lengths, kind="stable")
        while len(left):
            length = int(self.lengths[left[0]])
            now, left = np.split(left, [max(_PADDED_ROWS // length, 1)])
            yield self.padded(now, length)

    def require(self, passes: Array | np.bool_, problem: str, values: Array | None = None) -> None:
        """Raises `ValueError` with the first row that does not pass, and its value."""
        if not passes.all():
            failed = np.flatnonzero(~passes)
            row = failed[self.places[failed].argmin()]
            got = "" if values is None else f", got {values[row]}"
            others = f" So do {len(failed) - 1:,} more." if len(failed) > 1 else ""
            place = self.locate(self.places[row])
            raise ValueError(f"logs: {place} fails: {problem}{got}.{others}")


def stretch(rows: dict[str, Nest], places: Array, has_end: bool = False) -> Logs:
    """Rows that follow each other, from the start of an episode, for `in_episodes` to divide."""
    return Logs(rows, places, np.array([len(places)]), np.array([True]), np.array([has_end]))


def in_episodes(logs: Logs, marks: dict[str, Array]) -> tuple[Logs, dict[str, Array]]:
    """Divides stretches of rows into their episodes. If nothing shows any, each row is one.

    Args:
        logs: A table is one stretch, and a pool has one for each episode that it knows of.
        marks: Any of the `FLAGS`, `episode` and `time`; with `last`, a flag for a `reward`.

    Returns:
        The episodes, and the marks in the order of their rows.
    """
    if "episode" in marks:
        logs, marks = _by_id(logs, marks)
    elif not marks and not logs.has_end.any():
        whole = np.ones(len(logs.places), bool)
        return dataclasses.replace(logs, lengths=whole * 1, has_start=whole, has_end=whole), {}
    return _by_flags(logs, {name: marks[name] for name in FLAGS if name in marks}), marks


def without_final_rows(logs: Logs, marks: dict[str, Array]) -> Logs:
    """RLDS adds a row for the final observation, but some data sets mark a real step instead."""
    if "last" not in marks or np.any(marks["last"] * marks.get("reward", 0)):
        return logs
    is_step = ~marks["last"] | (logs.times == 0)
    lengths = np.bincount(logs.episodes[is_step])
    return dataclasses.replace(
        logs, rows=logs.take(is_step), places=logs.places[is_step], lengths=lengths
    )


def ends_of(marks: Mapping[str, Array], count: int) -> Array:
    """The rows at which any flag ends an episode."""
    flags = (marks[name] for name in FLAGS if name in marks and name != "first")
    return functools.reduce(np.logical_or, flags, np.zeros(count, bool))


def _by_id(logs: Logs, marks: dict[str, Array]) -> tuple[Logs, dict[str, Array]]:
    """Sorts the rows into a stretch for each id, in the order in which the ids first appear."""
    _, firsts, ids = np.unique(marks["episode"], return_index=True, return_inverse=True)
    order = np.lexsort((marks.get("time", logs.places), firsts[ids]))
    marks = {name: column[order] for name, column in marks.items()}
    is_new, flags = np.diff(ids[order], prepend=-1) != 0, marks.keys() & FLAGS
    has_start = np.ones(len(firsts), bool)
    has_end = np.full(len(firsts), flags <= {"first"})  # Otherwise the flags must show it.
    has_end[-1] &= "first" not in flags or logs.has_end[-1]
    logs = Logs(
        logs.take(order), logs.places[order], _lengths(is_new), has_start, has_end, logs.locate
    )
    if "time" in marks:
        gaps, beginnings = np.diff(marks["time"], prepend=0), marks["time"][is_new]
        problem = "its episode has another row with the same time. Do ids repeat among the files?"
        advice = "If the time is too coarse, name a finer one in `columns`, or None for none"
        logs.require(is_new | (gaps > 0), f"{problem} {advice}")
        # A time that counts each episode's steps shows which are missing.
        if (usual := np.median(beginnings)) in (0, 1) and np.sum(gaps == 1) > np.sum(~is_new) / 2:
            logs.require(is_new | (gaps == 1), "the step before it in its episode is missing")
            has_start &= beginnings <= usual
    elif not flags:
        follows = np.diff(logs.places, prepend=0) == 1
        logs.require(is_new | follows, "its episode's rows lie apart, and no time orders them")
    return logs, marks


def _by_flags(logs: Logs, flags: dict[str, Array]) -> Logs:
    firsts, ends = logs.starts, ends_of(flags, len(logs.places))
    starts = np.roll(ends, 1)
    starts[firsts] = False if "first" in flags else logs.has_start
    starts |= flags.get("first", False)
    is_split = starts.copy()
    is_split[firsts] = True

    # Where time limits have flags, an episode with no flag was cut short, as by a restart.
    if flags.keys().isdisjoint({"truncated", "last"}) or not ends.any():
        closes = np.roll(starts, -1)
        closes[firsts + logs.lengths - 1] = logs.has_end
        ends |= closes
    has_start, has_end = starts[is_split], ends[np.roll(is_split, -1)]
    return Logs(logs.rows, logs.places, _lengths(is_split), has_start, has_end, logs.locate)


def _lengths(starts: Array) -> Array:
    return np.diff(np.flatnonzero(starts), append=len(starts))
