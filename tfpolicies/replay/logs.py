"""Reads logged experience, from wherever it is held, as rows in the order of their episodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import Layout, path_name
from tfpolicies.replay.pool import END_FIELDS, ReplayPool
from tfpolicies.specs import Array, Nest, Space

# A pool, a mapping of arrays, a `tf.data.Dataset` of such mappings, or a `MinariDataset`.
Source: TypeAlias = Any

_TIME_LIMITS = ("truncated", "truncations", "timeouts")
_MARKS = ("first", *END_FIELDS, *_TIME_LIMITS[1:], "terminations", "dones")
_KNOWN = ("observation", "action", "log_prob", "reward", "info", "weight", *_MARKS)
_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`; TensorFlow is not imported here.
_PADDED_ROWS = 8192
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Logs:
    """Checked rows `[N, ...]`, episode after episode.

    Attributes:
        rows: The fields, by name.
        places: Each row's index in the source, for errors.
        lengths: Each episode's number of rows.
        is_whole: Whether each episode has its start and its end, as far as the source says.
    """

    rows: dict[str, Nest]
    places: Array
    lengths: Array
    is_whole: Array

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
        return Logs(self.take(rows), self.places[rows], self.lengths[kept], self.is_whole[kept])

    def cut(self, longest: int) -> Logs:
        """The same rows, with each episode cut into pieces that count as episodes."""
        lengths = _lengths(self.times % longest == 0)
        return dataclasses.replace(self, lengths=lengths, is_whole=np.zeros(len(lengths), bool))

    def padded(self, episodes: Array, length: int) -> tuple[Array, Array]:
        """The episodes' rows `[B, length]`, with the last repeated; and which are no repeats."""
        times, lengths = np.arange(length), self.lengths[episodes, None]
        return self.starts[episodes, None] + np.minimum(times, lengths - 1), times < lengths

    def blocks(self) -> Iterator[tuple[Array, Array]]:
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
            raise ValueError(f"logs: row {self.places[row]} fails: {problem}{got}.{others}")


def columns(source: Source, observation: Nest) -> Mapping[str, Nest] | ReplayPool:
    """The source as a mapping of arrays, unless it is a pool. `observation` has the specs."""
    if isinstance(source, (Mapping, ReplayPool)):
        return source
    if hasattr(source, "as_numpy_iterator"):
        return _from_dataset(source, observation)
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source)
    raise TypeError(
        "logs: expected a ReplayPool, a mapping of arrays, a tf.data.Dataset or a Minari data set, "
        f"got {type(source).__name__}. TensorDict.stack joins a list of steps into one mapping."
    )


def field(source: Mapping[str, Nest] | ReplayPool, name: str) -> Nest:
    """A pool's specs, or a mapping's arrays, under this name; `None` if there are none."""
    fields = source.fields if isinstance(source, ReplayPool) else source
    return fields.get(name) if isinstance(fields, Mapping) else None


def read(source: Mapping[str, Nest] | ReplayPool, fields: Mapping[str, Space]) -> Logs:
    """The rows of these fields, whose floats must be finite. The others are left out.

    Args:
        source: What `columns` returned.
        fields: The specs of one row, by name.
    """
    for name in fields:
        if field(source, name) is None:
            needed = ", ".join(fields)
            raise ValueError(f"logs: {name!r} is missing; each row needs {needed}.")
    layout = Layout(dict(fields), "logs")
    if isinstance(source, ReplayPool):
        places, lengths, is_whole = source.episode_indices()
        rows = source.batch_by_indices(places)
        if not is_whole.any() and rows.keys().isdisjoint(END_FIELDS):  # It knows of no episodes.
            lengths, is_whole = _episodes(rows, len(places))
        elif "terminated" in rows and "truncated" in rows:
            # A restart or a file's end also closes an episode, but sets neither flag.
            ends = np.logical_or(rows["terminated"], rows["truncated"]).reshape(len(places), -1)
            is_flagged = ends[np.cumsum(lengths) - 1].any(axis=1)
            is_whole = is_whole & is_flagged if is_flagged.any() else is_whole
        leaves = _leaves(layout, rows)
    else:
        leaves = _leaves(layout, source)
        places = np.arange(len(leaves[0]))
        lengths, is_whole = _episodes(source, len(places))
    logs = Logs(layout.unflatten(leaves), places, lengths, is_whole)
    for leaf, spec, path in zip(leaves, layout.specs, layout.paths, strict=True):
        name, axes = path_name(path), tuple(range(1, leaf.ndim))
        if spec.is_continuous:
            logs.require(np.isfinite(leaf).all(axes), f"expected a finite {name}", leaf)
        # An observed Box may leave its bounds, as it may for a policy.
        if path[0] == "action" or (path[0] == "observation" and spec.kind != "box"):
            slack = _ROUNDING * np.maximum(np.abs(leaf), 1) if spec.is_continuous else 0
            inside = (spec.low <= leaf + slack) & (leaf - slack <= spec.high)
            logs.require(inside.all(axes), f"expected {name} within {spec}", leaf)
    return logs


def _from_dataset(dataset: Any, observation: Nest) -> dict[str, Nest]:
    """The known fields of a `tf.data.Dataset` of rows or batches, with these observation specs."""
    if int(dataset.cardinality()) == _INFINITE:
        raise ValueError(
            "logs: this data set never ends, and logs are read whole. Leave out its repeat(), or "
            "pass the pool that it draws from."
        )
    parts = list(dataset.as_numpy_iterator())
    if not parts or not isinstance(parts[0], Mapping) or "observation" not in parts[0]:
        raise ValueError(
            "logs: expected a data set of one or more dicts with an 'observation' and an 'action', "
            f"got {len(parts)} of {dataset.element_spec}."
        )
    parts = [{name: part[name] for name in part if name in _KNOWN} for part in parts]
    leaf, spec = tree.flatten(parts[0]["observation"])[0], tree.flatten(observation)[0]
    return _joined(parts, np.stack if np.ndim(leaf) == len(spec.shape) else np.concatenate)


def _from_minari(dataset: Any) -> dict[str, Nest]:
    """All the episodes of a `MinariDataset`, less each one's final observation."""
    parts = [
        {
            "observation": tree.map_structure(lambda leaf: leaf[:-1], episode.observations),
            "action": episode.actions,
            "reward": episode.rewards,
            "first": np.arange(len(episode.rewards)) == 0,
        }
        for episode in dataset.iterate_episodes()
    ]
    if not parts:
        raise ValueError("logs: the Minari data set has no episodes.")
    return _joined(parts, np.concatenate)


def _joined(parts: list[Any], join: Any) -> dict[str, Nest]:
    return dict(tree.map_structure(lambda *leaves: join(leaves), *parts))


def _leaves(layout: Layout, rows: Mapping[str, Nest]) -> list[Array]:
    given = {name: rows[name] for name in layout.nest}
    for column, name in zip(layout.flatten(given), layout.names, strict=True):
        _require_no_gaps(column, name.removeprefix("logs/"))
    leaves, batch_shape = layout.arrays(given)
    if len(batch_shape) != 1 or not batch_shape[0]:
        raise ValueError(
            f"logs: expected one or more rows along one axis, got the batch shape {batch_shape}. "
            "Put a collector's rollouts into a ReplayPool."
        )
    return leaves


def _require_no_gaps(column: Any, name: str) -> None:
    """Names the row of a `None` or a string in a list, as from JSON."""
    if isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object):
        for row, value in enumerate(column):
            if value is None or isinstance(value, str):
                raise ValueError(f"logs: row {row} fails: expected a finite {name}, got {value!r}.")


def _episodes(source: Mapping[str, Nest], count: int) -> tuple[Array, Array]:
    """The lengths and `is_whole`. With no flags at all, each row is an episode."""
    flags = {}
    for name in source.keys() & _MARKS:
        column = np.asarray(source[name]).reshape(-1)
        if len(column) != count or column.dtype.kind not in "biuf":
            raise ValueError(
                f"logs/{name}: expected {count} flags, got {len(column)} {column.dtype}."
            )
        if (is_blank := np.isnan(column)).any():
            raise ValueError(f"logs/{name}: row {is_blank.argmax()} is blank; expected 0 or 1.")
        flags[name] = column != 0
    first = flags.pop("first", None)
    if first is None and not flags:
        return np.ones(count, int), np.ones(count, bool)
    ends = np.any([np.zeros(count, bool), *flags.values()], axis=0)
    starts = np.append(True, ends[:-1])
    lengths = _lengths(starts if first is None else starts | first)

    is_whole = ends[np.cumsum(lengths) - 1]
    if flags.keys().isdisjoint(_TIME_LIMITS):  # Then only the next start shows a time limit.
        is_whole[:-1] = True
        is_whole[-1] |= not flags
    is_whole[0] &= first is None or first[0]
    return lengths, is_whole


def _lengths(starts: Array) -> Array:
    return np.diff(np.flatnonzero(starts), append=len(starts))
