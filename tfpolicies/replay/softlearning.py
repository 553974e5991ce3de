"""Fits the experience files of softlearning's replay pools to a pool's fields."""

from __future__ import annotations

import gzip
import io
import zlib

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._system import files, pickles
from tfpolicies.replay.ring import FIRST, LOST
from tfpolicies.specs import Array, Nest, Spec

_THEIR_NAMES = {
    "observation": "observations",
    "next_observation": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "done": "terminals",
}
_FORWARDS = "episode_index_forwards"


def is_gzip(path: files.PathLike) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"\x1f\x8b"


def read(path: files.PathLike, layout: Layout, max_bytes: int) -> tuple[Nest, Array]:
    """The file's rows, shaped like `layout`, and their links. Other fields are left out."""
    data = _load(path, max_bytes)
    if not isinstance(data, dict) or not isinstance(layout.nest, dict):
        raise ValueError(f"{path}: softlearning's experience and the pool's fields must be dicts.")

    def column(name: str, nest: Nest) -> Nest:
        key = name if name in data else _THEIR_NAMES.get(name, name)
        if key not in data:
            raise ValueError(f"{path} has no field {name!r}; it has {list(data)}.")
        return _fit(data[key], nest, f"{path}: {key}")

    terminals = column("terminals", Spec()) != 0
    if terminals.ndim != 1:
        raise ValueError(f"{path}: expected one terminal flag a row, got {terminals.shape}.")
    links = np.full(len(terminals), FIRST)
    links[1:] = ~terminals[:-1]
    if _FORWARDS in data:
        index = column(_FORWARDS, Spec()).astype(np.int64)
        if index.shape != terminals.shape:
            raise ValueError(f"{path}: expected {_FORWARDS} {terminals.shape}, got {index.shape}.")
        # Only `add_path` counts steps. Rows from `add_samples` keep the field's default.
        counts_on = (np.diff(index) == 1) & (index[1:] > 0)
        uncounted = (index <= 0) & ~np.append(counts_on, False)[: len(index)]
        links[1:] &= counts_on | (uncounted[:-1] & uncounted[1:])
        links[:1] = np.where(index[:1] <= 0, FIRST, LOST)

    rows = {}
    for name, nest in layout.nest.items():
        if name == "truncated" and name not in data:
            # softlearning saves whole episodes, so the last row ends one too.
            rows[name] = np.append(links, FIRST)[1:] == FIRST
            rows[name] &= ~terminals
        else:
            rows[name] = column(name, nest)
    return rows, links


def _load(path: files.PathLike, max_bytes: int) -> object:
    data = io.BytesIO()
    try:
        with gzip.open(path) as file:
            while chunk := file.read(1 << 20):
                data.write(chunk)
                if data.tell() > max_bytes:
                    raise ValueError(f"it unpacks to over {max_bytes} bytes; use a larger pool")
        data.seek(0)
        return pickles.load(data)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as pickled arrays: {error}") from None


def _fit(value: object, nest: Nest, name: str) -> Nest:
    if isinstance(nest, Spec):
        # softlearning wraps a lone observation in a dict and gives scalars the shape (1,).
        if isinstance(value, dict) and len(value) == 1:
            (value,) = value.values()
        array = pickles.to_array(value, name)
        return array[:, 0] if nest.shape == () and array.shape[1:] == (1,) else array
    if isinstance(nest, dict):
        if not isinstance(value, dict) or not nest.keys() <= value.keys():
            raise ValueError(f"{name}: expected a dict with the keys {list(nest)}.")
        return {key: _fit(value[key], part, f"{name}/{key}") for key, part in nest.items()}
    if not isinstance(value, (tuple, list)) or len(value) != len(nest):
        raise ValueError(f"{name}: expected a tuple of {len(nest)}.")
    return tuple(_fit(value[i], part, f"{name}/{i}") for i, part in enumerate(nest))
