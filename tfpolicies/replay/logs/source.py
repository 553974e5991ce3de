"""`read_logs`, and the reading that it puts off until a policy says which leaves it needs."""

from __future__ import annotations

import bisect
import dataclasses
import errno
import functools
import glob
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import Layout, path_name
from tfpolicies._core.partial import part_of
from tfpolicies._system import files
from tfpolicies.replay.episodes import by_episode
from tfpolicies.replay.logs import tables
from tfpolicies.replay.logs.fields import Fields
from tfpolicies.replay.logs.names import Given, Names, read_given
from tfpolicies.replay.logs.order import Evidence
from tfpolicies.replay.logs.piles import Piles
from tfpolicies.replay.logs.rows import (
    FLAGS,
    Logs,
    ends_of,
    in_episodes,
    stretch,
    without_final_rows,
)
from tfpolicies.replay.pool import ReplayPool, contents_of
from tfpolicies.specs import Array, Nest, Space

Source: TypeAlias = Any  # What `read_logs` takes, or what it returns.
Block: TypeAlias = Callable[[], Logs]  # Loads whole episodes, few enough to hold in memory.
_ROUNDING = 1e-4
_OPTIONAL = (*FLAGS, "episode", "time", "weight")
_PARTITION_BY_ID = re.compile(r"(?i)(episode|eps|traj)\w*=")


@dataclasses.dataclass(frozen=True)
class NamedLogs:
    """What `read_logs` returns: files or an object with rows, and what the columns are."""

    paths: list[pathlib.Path]
    held: Any = dataclasses.field(repr=False)
    columns: Given


def read_logs(source: Source, columns: Mapping[str, Nest] | None = None) -> NamedLogs:
    """Logs for `estimate` and the learners, which read the columns that their policy needs.

    Files are read in batches each time they are used, and need not fit in memory. Unless an
    `episode` and a `time` sort them, each episode's rows must come oldest first, and without an
    `episode` they must also lie together. An episode may go on in the next file.

    The usual names of D4RL, Minari, RLDS, RLlib and Stable-Baselines3 are understood, whatever
    their letter case and punctuation. A row with RLDS's `is_last` holds only the final observation
    and is dropped, unless such rows have rewards. A CSV file is in UTF-8, and may have any usual
    separator or decimal mark, a title and empty rows.

    Args:
        source: A CSV, Parquet or TFRecord file; a glob, a folder or a list of them; a DataFrame;
            a mapping of arrays `[N, ...]`; a `ReplayPool`; a finite `tf.data.Dataset`; or a Minari
            data set. CSV and Parquet need the extra `arrow`.
        columns: For each field or leaf that lacks a usual name, its column or its columns, as in
            `{"observation": ["x", "y"], "reward": "click"}`. The fields are `observation`,
            `action`, `reward`, `log_prob` or `propensity`, `info`, `weight`, the flags `first`,
            `terminated`, `truncated`, `done` and `last`, and `episode` and `time`. A
            `next_observation` only serves to check the order. `None` leaves a field, or a column
            of that name, unread.

    Raises:
        FileNotFoundError: No file has that name, or matches that glob.
    """
    given = read_given({} if columns is None else columns)
    if isinstance(source, NamedLogs):
        return dataclasses.replace(source, columns=source.columns | given)
    patterns = source if isinstance(source, (list, tuple)) and source else [source]
    if all(isinstance(each, (str, os.PathLike)) for each in patterns):
        paths = dict.fromkeys(path for each in patterns for path in _files(each))
        return NamedLogs(list(paths), None, given)
    kinds = "columns", "as_numpy_iterator", "iterate_episodes"
    if not isinstance(source, (Mapping, ReplayPool)) and not any(hasattr(source, x) for x in kinds):
        raise TypeError(
            "logs: expected a ReplayPool, a mapping of arrays, files, a DataFrame, a "
            f"tf.data.Dataset or a Minari data set, got {type(source).__name__}. TensorDict.stack "
            "joins a list of steps into one mapping."
        )
    return NamedLogs([], source, given)


def _files(pattern: files.PathLike) -> list[pathlib.Path]:
    path = files.expand(pattern)
    if path.is_dir():  # Spark and its like leave notes such as _SUCCESS beside the parts.
        found = [each for each in path.iterdir() if each.name[0] not in "._"]
    else:
        names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        found = list(map(pathlib.Path, names))
    if not found:
        raise FileNotFoundError(errno.ENOENT, "No such logs", str(path))
    for each in found:
        if each.is_dir():
            raise ValueError(
                f"{each} is a folder, as in a partitioned data set, and the values in folders' "
                f"names are not read. If no field is among them, pass '{each.parent}/**/*.parquet'"
                "; otherwise load the data set as a DataFrame."
            )
        tables.opener(each)  # Refuses a stray file now, and not after reading the rest.
    return by_name(found)


def by_name(paths: Iterable[pathlib.Path]) -> list[pathlib.Path]:
    """Sorts them, with `part-2` before `part-10`."""
    return sorted(paths, key=lambda each: re.sub(r"\d+", lambda x: x[0].zfill(20), str(each)))


class Reader:
    """Says what some logs have, and reads them.

    Args:
        source: What `read_logs` takes or returns.
        observation: The specs of the observation.

    Attributes:
        paths: The files, if any.
        count: Without files, the number of rows that `read` has found.
    """

    def __init__(self, source: Source, observation: Nest) -> None:
        named = read_logs(source)
        self.paths, self._given, held = named.paths, named.columns, named.held
        self._is_bare, self._observation = held is source, Layout(observation, "observation")
        self._stretches: Logs | None = None
        if isinstance(held, ReplayPool):
            contents = contents_of(held)
            self._stretches = Logs({}, *by_episode(contents.ring, contents.tails))
            rows = held.batch_by_indices(self._stretches.places)
            held = rows if isinstance(rows, Mapping) else {}
        if self.paths:
            self._first = tables.opener(self.paths[0])(self.paths[0])
        elif isinstance(held, Mapping):
            self._first = tables.of_mapping(held)
        elif hasattr(held, "as_numpy_iterator"):
            self._first = tables.of_dataset(held, self._is_batched)
        elif hasattr(held, "iterate_episodes"):
            self._first = tables.of_minari(held, observation)
        else:
            self._first = tables.of_frame(held)
        self._names = Names(self._first.names, self._given, str([*self.paths, "logs"][0]))

    def has(self, field: str) -> bool:
        """Whether any column holds this field."""
        return bool(self._names.find(field))

    def require_episodes(self, longest: int, although: str) -> None:
        """Refuses logs whose episodes have one step each only because nothing marks them."""
        if longest == 1 and not (self.has("first") or self.has("episode")):
            raise ValueError(
                f"logs: each row would be an episode, although {although}. Log `first`, which is "
                "true for the first row of each episode."
            )

    def info_keys(self, likely: Collection[str]) -> set[str]:
        """The entries of a logged `info`; if it has a column for each leaf, those of `likely`."""
        if found := self._names.find("info"):
            info = next(iter(self._first.batches(found, found)), {}).get(found[0])
            return set(info) if isinstance(info, Mapping) else set()
        return {key for key in likely if self._names.has_part("info", key)}

    def holds(self, field: str, space: Space) -> bool:
        """Whether the first rows have this field, in these shapes."""
        try:
            fields = Fields(self._names, {field: space}, has_ids=False)
            fields(next(iter(self._first.batches(fields.used, ())), {}), str)
        except (LookupError, TypeError, ValueError):
            return False
        return True

    def read(
        self,
        specs: Mapping[str, Space],
        needs_marks: bool = True,
        worker: int = 0,
        workers: int = 1,
    ) -> list[Block]:
        """The rows of these fields, whose floats must be finite. The others are left out.

        Rows that are in memory make one block, and so do small files. Large ones make several,
        each an even sample of the episodes.

        Args:
            specs: Those of one row, by field.
            needs_marks: Whether misread episodes would change the result. If not, the order of the
                rows is not checked, and an object that did not pass through `read_logs` may have
                unread columns that look like marks.
            worker: Whose share of the files to read.
            workers: How many share them.
        """
        if self.paths:
            return self._read_files(specs, needs_marks, worker, workers)
        fields = Fields(self._names, specs, has_ids=self._stretches is None)
        if needs_marks or not self._is_bare:
            self._names.require_known_marks(fields.used)
        pool = self._stretches
        evidence = Evidence(self._names, fields, specs["observation"], needs_marks)
        locate = lambda row: f"row {pool.places[row] if pool else row}"
        parts = list(_batches(self._first, fields, evidence, locate))
        if not parts:
            raise ValueError("logs: expected one or more rows, got none.")
        rows, marks = parts[0] if len(parts) == 1 else tree.map_structure(_joined, *parts)
        self.count = _length(rows)
        logs = pool or stretch(rows, np.arange(self.count))
        logs = _episodes(dataclasses.replace(logs, rows=rows), marks, evidence, specs)
        return [lambda: logs]

    def _read_files(
        self, specs: Mapping[str, Space], needs_marks: bool, worker: int, workers: int
    ) -> list[Block]:
        folders = {x for path in self.paths for x in path.parts[:-1] if _PARTITION_BY_ID.match(x)}
        if needs_marks and len(folders) > 1 and not (self.has("episode") or self.has("first")):
            raise ValueError(
                f"logs: the folder {min(folders)} names an episode, and the values in folders' "
                "names are not read. Load the data set as a DataFrame."
            )
        # An id may be in any file, so then all workers read all, and each keeps its own episodes.
        shares_files = not self.has("episode") and len(self.paths) >= workers
        paths = self.paths
        if shares_files:
            paths = paths[len(paths) * worker // workers : len(paths) * (worker + 1) // workers]
        piles, keys, starts = Piles(), _Keys(), []
        for path in paths:
            table = tables.opener(path)(path)
            names = Names(table.names, self._given, str(path))
            if odd := [x for x in _OPTIONAL if bool(names.find(x)) != self.has(x)]:
                raise ValueError(f"logs: only one of {self.paths[0]} and {path} has `{odd[0]}`.")
            fields = Fields(names, specs)
            names.require_known_marks(fields.used)
            starts.append(piles.count)
            evidence = Evidence(names, fields, specs["observation"], needs_marks)
            locate = functools.partial(_in_file, [path], [0])
            for rows, marks in _batches(table, fields, evidence, locate):
                piles.add((rows, marks), keys(marks, _length(rows)))

        def load(block: range) -> Logs:
            (rows, marks), places = piles.read(block)
            logs = stretch(rows, places, has_end=bool(marks) and places[-1] < piles.count - 1)
            logs = dataclasses.replace(logs, locate=functools.partial(_in_file, paths, starts))
            return _episodes(logs, marks, evidence, specs)

        if not (blocks := piles.blocks(*((0, 1) if shares_files else (worker, workers)))):
            whose = f" for worker {worker}" if workers > 1 else ""
            raise ValueError(f"{paths[0]}: expected one or more rows{whose}, got none.")
        return [functools.partial(load, block) for block in blocks]

    def _is_batched(self, tensors: Mapping[str, Nest]) -> bool:
        """Whether the first observed leaf of a data set's elements has an axis to spare."""
        layout = self._observation
        columns, rank = self._names.find("observation", layout.paths[0]), len(layout.specs[0].shape)
        if not columns:
            nest = part_of(tensors[self._names.find("observation")[0]], layout.nest)
            return len(layout.flatten(nest)[0].shape) > rank
        return len(tensors[columns[0]].shape) > (rank if len(columns) == 1 else 0)


class _Keys:
    """For batch after batch, gives each row a number that only its episode has."""

    def __init__(self) -> None:
        self._key, self._has_ended = np.uint64(0), True

    def __call__(self, marks: dict[str, Array], count: int) -> Array:
        if "episode" in marks:
            return marks["episode"]
        is_end = ends_of(marks, count) | (not marks)
        is_new = np.append(self._has_ended, is_end[:-1]) | marks.get("first", False)
        keys = self._key + np.cumsum(is_new, dtype=np.uint64)
        self._key, self._has_ended = keys[-1], is_end[-1]
        return keys


def _batches(
    table: tables.Table, fields: Fields, evidence: Evidence, locate: Callable[[int], str]
) -> Iterator[tuple[dict[str, Nest], dict[str, Array]]]:
    start, used = 0, list(dict.fromkeys(fields.used + evidence.used))
    for batch in table.batches(used, fields.marks.get("episode", []) + evidence.labels):
        rows, marks = fields(batch, lambda row: locate(start + row))  # noqa: B023 - Used at once.
        start += _length(rows)
        yield rows, marks | evidence(batch, rows["observation"])


def _in_file(paths: list[pathlib.Path], starts: list[int], place: int) -> str:
    index = bisect.bisect(starts, place) - 1
    return f"row {place - starts[index] + 1} of {paths[index]}"


def _length(rows: Nest) -> int:
    return len(tree.flatten(rows)[0])


def _joined(*leaves: Array) -> Array:
    return np.concatenate(leaves)


def _episodes(
    logs: Logs, marks: dict[str, Array], evidence: Evidence, specs: Mapping[str, Space]
) -> Logs:
    """Divides the rows into episodes, and checks their order and their bounds."""
    logs, marks = in_episodes(logs, marks)
    evidence.require_order(logs, marks)
    logs, layout = without_final_rows(logs, marks), Layout(dict(specs), "logs")
    for leaf, spec, path in zip(layout.flatten(logs.rows), layout.specs, layout.paths, strict=True):
        # An observed Box may leave its bounds, as it may for a policy.
        if path[0] == "action" or (path[0] == "observation" and spec.kind != "box"):
            slack = _ROUNDING * np.maximum(np.abs(leaf), 1) if spec.is_continuous else 0
            inside = (spec.low <= leaf + slack) & (leaf - slack <= spec.high)
            problem = f"expected {path_name(path)} within {spec}"
            logs.require(inside.all(tuple(range(1, leaf.ndim))), problem, leaf)
    return logs
