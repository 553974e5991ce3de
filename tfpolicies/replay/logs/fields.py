"""Makes checked arrays for a policy's leaves from a table's columns."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sized
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import Layout, as_array, path_name
from tfpolicies._core.partial import part_of
from tfpolicies.replay.logs.names import Names
from tfpolicies.replay.logs.rows import FLAGS
from tfpolicies.specs import Array, Nest, Space, Spec

Locate: TypeAlias = Callable[[int], str]
# Odd, and 2**64 over the golden ratio, so that its multiples spread evenly.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NUMBERS = int, float, Decimal, np.generic, Sized  # What a cell may hold, unless it is text.
_BLANKS = {b"", b"None", b"nan", b"NaN", b"NA", b"<NA>", b"NULL", b"null"}
_WHOLE = re.compile(rb"(0|-?[1-9]\d{0,19})(\.0)?")


class Fields:
    """Which columns of one table hold the fields, and the marks of its episodes.

    Args:
        names: The table's.
        fields: The specs of one row, by name.
        has_ids: Whether to look for an episode's id and a time.

    Attributes:
        marks: The columns of each mark that the table has.
        used: All the columns that are read.
    """

    def __init__(self, names: Names, fields: Mapping[str, Space], has_ids: bool = True) -> None:
        self._layout = Layout(dict(fields), "logs")
        self._layouts = {name: Layout(space, f"logs/{name}") for name, space in fields.items()}
        # For each field, the column with its whole nest, or the columns of each leaf.
        self._places: dict[str, str | list[list[str]]] = {}
        self._is_propensity = "log_prob" in fields and names.has_propensities()
        for name, layout in self._layouts.items():
            field = "propensity" if name == "log_prob" and self._is_propensity else name
            found = self._places[name] = [names.find(field, path) for path in layout.paths]
            leaves = zip(layout.paths, layout.specs, found)
            lacks = [path for path, spec, columns in leaves if spec.size and not columns]
            if lacks and len(whole := names.find(field)) == 1:
                self._places[name] = whole[0]
            elif lacks:
                needed = ", ".join(fields).replace("log_prob", "log_prob or propensity")
                reason = f"each row needs {needed}, and `columns` can say where they are"
                raise names.missing(path_name((name, *lacks[0])) if any(found) else name, reason)
        seen, taken = (tree.flatten(self._places.get(x, [])) for x in ("observation", "action"))
        if both := [column for column in taken if column in seen]:
            raise ValueError(
                f"logs: {both[0]!r} would be both observation and action. Say in `columns` where "
                "each is."
            )
        # RLDS may flag the step before the last as terminal too, and that ends nothing.
        flags = ("first", "last") if names.find("last") else FLAGS
        self.marks = {name: names.find(name) for name in flags if names.find(name)}
        if has_ids and names.find("episode"):
            self.marks |= {x: names.find(x) for x in ("episode", "time") if names.find(x)}
        if "last" in self.marks and names.find("reward"):
            self.marks["reward"] = names.find("reward")
        self.used = sorted(set(tree.flatten([self._places, self.marks])), key=str)

    def __call__(
        self, batch: Mapping[str, Nest], locate: Locate
    ) -> tuple[dict[str, Nest], dict[str, Array]]:
        """A batch's fields and its marks, as arrays `[N, ...]`. `locate` names one of its rows."""
        layout = self._layout
        leaves = [x for name in layout.nest for x in self._leaves(name, batch, locate)]
        _require_one_row_axis(layout, leaves)
        shape = layout.batch_shape([leaf if leaf is None else leaf.shape for leaf in leaves])
        if len(shape) != 1 or not shape[0]:
            raise ValueError(f"logs: expected one or more rows, got the batch shape {shape}.")
        marks = {x: read_mark(x, at, batch, shape[0], locate) for x, at in self.marks.items()}
        for index in (index for index, leaf in enumerate(leaves) if leaf is None):
            leaves[index] = np.zeros(shape + layout.specs[index].shape, layout.specs[index].dtype)
        return layout.unflatten(leaves), marks

    def _leaves(self, name: str, batch: Mapping[str, Nest], locate: Locate) -> list[Any]:
        """A field's arrays, with `None` for a leaf that has no numbers, and so no column."""
        layout, place = self._layouts[name], self._places[name]
        if isinstance(place, str):
            is_observed = name.endswith("observation")
            nest = part_of(batch[place], layout.nest) if is_observed else batch[place]
            leaves = zip(layout.paths, layout.flatten(nest))
            parts = [{path_name((place, *path)): leaf} for path, leaf in leaves]
        else:
            parts = [{column: batch[column] for column in columns} for columns in place]
        arrays: list[Any] = []
        for columns, spec, leaf in zip(parts, layout.specs, layout.names, strict=True):
            expected = f"a finite {leaf.removeprefix('logs/')}"
            numbers = {x: _numbers(cells, x, expected, locate) for x, cells in columns.items()}
            arrays.append(as_array(_joined(numbers, spec, leaf), spec, leaf) if numbers else None)
        if name == "log_prob" and self._is_propensity:
            _require(arrays[0] > 0, arrays[0], place[0][0], "a propensity above 0", locate)
            return [np.log(arrays[0])]
        return arrays


def _require_one_row_axis(layout: Layout, leaves: list[Any]) -> None:
    for leaf, spec, name in zip(leaves, layout.specs, layout.names, strict=True):
        if np.ndim(leaf) >= len(spec.shape) + 2 and math.prod(leaf.shape[2:]) == spec.size:
            raise ValueError(
                f"{name}: expected rows of shape {spec.shape} along one axis, got {leaf.shape}. If "
                "one axis is for environments, as in Stable-Baselines3's buffers, merge the first "
                "two axes of the filled rows, add each row's `env_id`, and give `columns` "
                "{'episode': 'env_id'}. Put a collector's rollouts into a ReplayPool."
            )


def _joined(columns: dict[str, Array], spec: Spec, leaf: str) -> Array:
    """One leaf from its column, in which it may be flattened, or from several side by side."""
    arrays = list(columns.values())
    if len(arrays) > 1:
        if len({len(np.atleast_1d(each)) for each in arrays}) > 1:
            raise ValueError(f"{leaf}: its columns {list(columns)} differ in length.")
        arrays = [np.column_stack(arrays)]
    (array,) = arrays
    if array.ndim not in (1, 2) or array.shape[1:] == spec.shape:
        return array
    if array.size != len(array) * spec.size and (len(columns) > 1 or array.ndim == 1):
        raise ValueError(
            f"{leaf}: expected {spec.size} numbers in a row, got {array.size // max(len(array), 1)}"
            f", from {list(columns)}."
        )
    return array.reshape(-1, *spec.shape) if array.size == len(array) * spec.size else array


def read_mark(
    name: str, columns: list[str], batch: Mapping[str, Nest], count: int, locate: Locate
) -> Array:
    """Several columns of flags add up, and several ids make one."""
    read = {"episode": _ids, "time": _times, "reward": _is_paid}.get(name, _flags)
    arrays = [read(batch[column], column, locate).reshape(-1) for column in columns]
    for column, array in zip(columns, arrays):
        if len(array) != count:
            kind = "flags" if read is _flags else "values"
            raise ValueError(f"logs/{column}: expected {count} {kind}, got {len(array)}.")
    if name == "time" and len(arrays) > 1:
        raise ValueError(f"logs: expected one column for the time, got {columns}.")
    if name == "episode":
        return functools.reduce(lambda key, more: key * GOLDEN + more, arrays)
    return functools.reduce(np.logical_or, arrays)


def _flags(cells: Any, column: str, locate: Locate) -> Array:
    flags = _numbers(cells, column, "0 or 1", locate).reshape(-1)
    _require((flags == 0) | (flags == 1), flags, column, "0 or 1", locate)
    return flags != 0


def _is_paid(cells: Any, column: str, locate: Locate) -> Array:
    return _numbers(cells, column, "a finite reward", locate) != 0


def _ids(cells: Any, column: str, locate: Locate) -> Array:
    """As uint64. An id has one code, whether a file holds it as a number, as text or as bytes."""
    cells = np.asarray(cells).reshape(-1)
    if cells.dtype.kind in "biu":
        return cells.astype(np.uint64)
    values = cells.tolist()
    texts = {x: x if isinstance(x, bytes) else str(x).encode() for x in set(values)}
    if not _BLANKS.isdisjoint(texts.values()):
        is_given = np.array([texts[value] not in _BLANKS for value in values])
        _require(is_given, cells, column, "an id", locate)
    codes = {value: _code(text) for value, text in texts.items()}
    return np.array([codes[value] for value in values], np.uint64)


def _code(text: bytes) -> int:
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1]) % 2**64
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _times(cells: Any, column: str, locate: Locate) -> Array:
    cells = np.asarray(cells)
    if cells.dtype.kind in "OSU" and not any(isinstance(x, (int, float)) for x in cells.flat):
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the time zones are turned into UTC.
            cells = cells.astype("datetime64[us]")
    if cells.dtype.kind in "Mm":
        cells = cells.astype(f"{cells.dtype.kind}8[us]")  # One unit, whatever each file's is.
        cells = np.where(np.isnat(cells), np.nan, cells.astype(np.int64))
    return _numbers(cells, column, "a number or an ISO date", locate).astype(np.float64)


def _numbers(cells: Any, column: str, expected: str, locate: Locate) -> Array:
    """Also stacks lists, as from JSON, and arrays of arrays, as from Parquet."""
    if isinstance(cells, Mapping):
        raise TypeError(f"logs/{column}: expected one array, got a mapping of {list(cells)}.")
    if not isinstance(cells, list):
        cells = np.asarray(cells)
    if isinstance(cells, list) or (cells.ndim and cells.dtype.kind in "OSU"):
        is_number = [isinstance(x, _NUMBERS) and not isinstance(x, (str, bytes)) for x in cells]
        _require(np.array(is_number, bool), cells, column, expected, locate)
        try:
            cells = np.array(_as_lists(cells))
        except ValueError:
            sizes = np.array([len(x) if hasattr(x, "__len__") else -1 for x in cells])
            _require(sizes == np.median(sizes), cells, column, f"{expected} like the rest", locate)
            raise ValueError(f"logs/{column}: its rows have different shapes.") from None
    if cells.dtype.kind not in "biuf":
        raise TypeError(f"logs/{column}: expected numbers, got {cells.dtype}.")
    if cells.dtype.kind == "f" and cells.ndim and not np.isfinite(cells).all():
        is_finite = np.isfinite(cells).reshape(len(cells), -1).all(axis=1)
        _require(is_finite, cells, column, expected, locate)
    return cells


def _as_lists(value: Any) -> Any:
    """NumPy stacks arrays that are in lists, but not those in an array of objects."""
    if isinstance(value, Decimal):  # As databases export money.
        return float(value)
    holds_objects = getattr(value, "dtype", None) == np.dtype(object)
    return list(map(_as_lists, value)) if holds_objects else value


def _require(passes: Array, cells: Any, column: str, expected: str, locate: Locate) -> None:
    if not passes.all():
        row = int(passes.argmin())
        got = repr(str(cells[row])) if isinstance(cells[row], str) else cells[row]
        raise ValueError(
            f"logs/{column}: {locate(row)} is blank or wrong; expected {expected}, got {got}."
        )
