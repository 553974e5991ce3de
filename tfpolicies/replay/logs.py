"""Reads logged experience, from wherever it is held, as rows in the order of their episodes."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import Layout, path_name
from tfpolicies.replay.episodes import by_episode
from tfpolicies.replay.pool import END_FIELDS, TIME_LIMIT_FIELDS, ReplayPool, contents_of
from tfpolicies.specs import Array, Nest, Space

# A pool, a mapping of arrays, a `tf.data.Dataset` of such mappings, or a `MinariDataset`.
Source: TypeAlias = Any

_MARKS = ("first", *END_FIELDS)
_LIKE_A_MARK = re.compile(
    r"done|termina|trunc|time_?(out|limit)|episode|traj|^eps?_|step_?type"
    r"|^(is_?)?(first|last|start|end|reset)s?$",
    re.IGNORECASE,
)
_KNOWN = ("observation", "action", "log_prob", "reward", "info", "weight")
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
        has_start: Whether each episode has its first step, as far as the source says.
        has_end: The same for its last step.
    """

    rows: dict[str, Nest]
    places: Array
    lengths: Array
    has_start: Array
    has_end: Array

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
        return Logs(self.take(rows), self.places[rows], *episodes)

    def cut(self, longest: int) -> Logs:
        """The same rows, with each episode cut into pieces that count as episodes."""
        lengths = _lengths(self.times % longest == 0)
        return Logs(self.rows, self.places, lengths, *np.zeros((2, len(lengths)), bool))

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
        return _from_minari(source, observation)
    raise TypeError(
        "logs: expected a ReplayPool, a mapping of arrays, a tf.data.Dataset or a Minari data set, "
        f"got {type(source).__name__}. TensorDict.stack joins a list of steps into one mapping."
    )


def field(source: Mapping[str, Nest] | ReplayPool, name: str) -> Nest:
    """A pool's specs, or a mapping's arrays, under this name; `None` if there are none."""
    return _fields(source).get(name)


def require_known_marks(source: Mapping[str, Nest] | ReplayPool) -> None:
    """Refuses a column that may mark episodes, unless those that are read show every end."""
    names = _fields(source).keys()
    ends, limits = names & END_FIELDS, names & TIME_LIMIT_FIELDS
    if names & {"first", "done", "dones"} or (limits and ends - limits):
        return
    for name in names:
        if name not in _MARKS and _LIKE_A_MARK.search(str(name)):
            raise ValueError(
                f"logs: {name!r} may mark episodes, but is not read. Add `first`, which is true "
                "for the first row of each episode, or leave that column out."
            )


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
        contents = contents_of(source)
        places, *stretches = by_episode(contents.ring, contents.tails)
        rows = source.batch_by_indices(places)
        leaves = _leaves(layout, rows)
    else:
        rows, leaves = source, _leaves(layout, source)
        places = np.arange(len(leaves[0]))
        stretches = [np.array([len(places)]), np.array([True]), np.array([False])]
    logs = Logs(layout.unflatten(leaves), places, *_episodes(_flags(rows, len(places)), *stretches))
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


def _fields(source: Mapping[str, Nest] | ReplayPool) -> Mapping[str, Nest]:
    fields = source.fields if isinstance(source, ReplayPool) else source
    return fields if isinstance(fields, Mapping) else {}


def _observed(logged: Nest, specs: Nest) -> Nest:
    """A logged observation without the entries that the specs lack."""
    if isinstance(specs, dict) and isinstance(logged, Mapping) and all(x in logged for x in specs):
        return {key: _observed(logged[key], part) for key, part in specs.items()}
    if isinstance(specs, tuple) and isinstance(logged, (tuple, list)) and len(logged) == len(specs):
        return tuple(map(_observed, logged, specs))
    return logged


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
    names = [name for name in parts[0] if name in _KNOWN or _LIKE_A_MARK.search(name)]
    parts = [
        {name: part[name] for name in names}
        | {"observation": _observed(part["observation"], observation)}
        for part in parts
    ]
    leaf, spec = tree.flatten(parts[0]["observation"])[0], tree.flatten(observation)[0]
    return _joined(parts, np.stack if np.ndim(leaf) == len(spec.shape) else np.concatenate)


def _from_minari(dataset: Any, observation: Nest) -> dict[str, Nest]:
    """All the episodes of a `MinariDataset`, less each one's final observation."""
    parts = [
        {
            "observation": tree.map_structure(
                lambda leaf: leaf[:-1], _observed(episode.observations, observation)
            ),
            "action": episode.actions,
            "reward": episode.rewards,
            "first": np.arange(len(episode.rewards)) == 0,
            "done": np.arange(len(episode.rewards))[::-1] == 0,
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
    given["observation"] = _observed(given["observation"], layout.nest["observation"])
    stacked = map(_stacked, layout.flatten(given), layout.names)
    leaves, batch_shape = layout.arrays(layout.unflatten(stacked))
    if len(batch_shape) != 1 or not batch_shape[0]:
        raise ValueError(
            f"logs: expected one or more rows along one axis, got the batch shape {batch_shape}. "
            "Put a collector's rollouts into a ReplayPool."
        )
    return leaves


def _stacked(column: Any, name: str) -> Any:
    """Lists, as from JSON, and arrays of arrays, as from Parquet. Names the row of a gap."""
    if not isinstance(column, list) and getattr(column, "dtype", None) != np.dtype(object):
        return column
    for row, value in enumerate(column):
        if value is None or isinstance(value, str):
            name = name.removeprefix("logs/")
            raise ValueError(f"logs: row {row} fails: expected a finite {name}, got {value!r}.")
    return _as_lists(column)


def _as_lists(value: Any) -> Any:
    """NumPy stacks arrays that are in lists, but not those in an array of objects."""
    holds_objects = getattr(value, "dtype", None) == np.dtype(object)
    return list(map(_as_lists, value)) if holds_objects else value


def _flags(rows: Mapping[str, Nest], count: int) -> dict[str, Array]:
    """The columns that mark episodes."""
    flags = {}
    for name in rows.keys() & _MARKS:
        column = np.asarray(_stacked(rows[name], name)).reshape(-1)
        if len(column) != count or column.dtype.kind not in "biuf":
            raise ValueError(
                f"logs/{name}: expected {count} flags, got {len(column)} {column.dtype}."
            )
        if (is_blank := np.isnan(column)).any():
            raise ValueError(f"logs/{name}: row {is_blank.argmax()} is blank; expected 0 or 1.")
        flags[name] = column != 0
    return flags


def _episodes(
    flags: dict[str, Array], lengths: Array, has_start: Array, has_end: Array
) -> tuple[Array, Array, Array]:
    """Splits stretches of rows at their flags. Returns the episodes, described as those are.

    A mapping is one stretch, and a pool has one for each episode that it knows of. If nothing
    shows any episode, each row is one.
    """
    count, lasts = lengths.sum(), np.cumsum(lengths) - 1
    if not flags and not has_end.any():
        return np.ones(count, int), np.ones(count, bool), np.ones(count, bool)
    ends = np.any([np.zeros(count, bool), *(flags[x] for x in flags if x != "first")], axis=0)
    firsts, starts = lasts + 1 - lengths, np.roll(ends, 1)
    starts[firsts] = False if "first" in flags else has_start
    starts |= flags.get("first", False)
    is_split = starts.copy()
    is_split[firsts] = True

    # Where time limits have flags, an episode with no flag was cut short, as by a restart.
    if flags.keys().isdisjoint(TIME_LIMIT_FIELDS) or not ends.any():
        closes = np.roll(starts, -1)
        closes[lasts] = has_end
        ends |= closes
    return _lengths(is_split), starts[is_split], ends[np.roll(is_split, -1)]


def _lengths(starts: Array) -> Array:
    return np.diff(np.flatnonzero(starts), append=len(starts))
