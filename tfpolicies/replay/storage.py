"""Moves a pool's rows to and from files: the user's own, and those of a checkpoint.

A checkpoint is no save, and leaves `save_latest_experience` its rows. An incremental one holds the
pool's description alone, and names the *segments* that have the rows: pool files that never change.
"""

from __future__ import annotations

import contextlib
import errno
import pathlib
import re
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from tfpolicies._system import files
from tfpolicies.replay import archive, ring, softlearning
from tfpolicies.replay.priorities import Priorities

if TYPE_CHECKING:
    from tfpolicies.replay.pool import ReplayPool

_Pool = TypeVar("_Pool", bound="ReplayPool")
_SEGMENT_NAME = re.compile(r"[0-9a-f]{32}\.pool")
# A segment stays until its last row is overwritten, so none may hold more than this of the pool.
_LARGEST_SEGMENT = 1 / 16


class Segment(NamedTuple):
    """A file with some of a pool's rows, which end at the serial `stop`."""

    name: str
    stop: int
    size: int


def save(pool: ReplayPool, path: files.PathLike, rows: int) -> None:
    """Writes the newest `rows` rows atomically, and notes that they are saved."""
    with files.atomic_path(path) as scratch, scratch.open("wb") as file:
        header = _write(pool, file, rows, with_priorities=rows == len(pool))
    pool._saved = pool._last_file = (header.token, header.written)


def load(kind: type[_Pool], path: pathlib.Path) -> _Pool:
    """The pool in a file that holds all its rows."""
    whole = archive.read(path)
    if whole.header.rows < min(whole.header.written, whole.header.capacity):
        raise ValueError(f"{path} holds only part of a pool; read it with load_experience.")
    pool = _assemble(kind, path, whole, [whole])
    pool._saved = pool._last_file = (whole.header.token, whole.header.written)
    return pool


def append(pool: ReplayPool, path: pathlib.Path) -> None:
    """`ReplayPool.load_experience`."""
    leaves: Sequence[Any]
    if softlearning.is_gzip(path):
        # Room for a full pool in wider dtypes, and for fields that this pool leaves out.
        size = pool.capacity * ring.row_bytes(pool._layout.specs)
        rows, links = softlearning.read(path, pool._layout, 8 * size + 2**28)
        header, leaves = None, pool._checked(rows)
    else:
        header, layout, links, leaves, _ = archive.read(path)
        if layout.nest != pool._layout.nest:
            leaves = pool._checked(layout.unflatten(leaf[:] for leaf in leaves))
    if len(links) != len(leaves[0]):
        raise ValueError(f"{path}: expected {len(links)} rows a field, got {len(leaves[0])}.")
    start = header and (header.follows, pool._ring.written)
    if start == pool._last_file:
        pool.end_episodes()  # They go on in the file.
    else:
        links = np.where(links > np.arange(len(links)), ring.LOST, links)
    with pool._lock:
        pool._ring.append(leaves, links)
    if header:
        pool._last_file = (header.token, pool._ring.written)
        if start == pool._saved:
            pool._saved = pool._last_file


def write_copy(pool: ReplayPool, file: IO[bytes], folder: pathlib.Path | None) -> dict[str, Any]:
    """Writes a checkpoint's pool. With a `folder`, the rows that it lacks go there as segments.

    Returns:
        JSON data for `read_copy`.
    """
    _write(pool, file, len(pool) if folder is None else 0, with_priorities=True)
    notes: dict[str, Any] = {"saved": [pool._saved, pool._last_file]}
    return notes if folder is None else {**notes, "segments": _write_segments(pool, folder)}


def read_copy(
    kind: type[_Pool], path: pathlib.Path, notes: dict[str, Any], folder: pathlib.Path
) -> _Pool:
    """The pool as it was. Release 0.1 made no `notes`, and then no row counts as saved."""
    if "segments" in notes:
        segments = [Segment(*each) for each in notes["segments"]]
        parts = (_read_segment(folder, each.name) for each in segments)
        pool = _assemble(kind, folder, archive.read(path), parts)
        pool._ring_segments = {folder: segments}
    else:
        pool = load(kind, path)
    marks = notes.get("saved") or [("", 0)] * 2
    pool._saved, pool._last_file = ((token, end) for token, end in marks)
    return pool


def remove_segments(folder: pathlib.Path, but: Collection[str]) -> None:
    """Removes the others, whatever a killed run left half written, and the folder if empty."""
    for path in folder.glob("*"):
        is_ours = _SEGMENT_NAME.fullmatch(path.name) or path.name.startswith(files.PARTIAL)
        if is_ours and path.name not in but:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write(pool: ReplayPool, file: IO[bytes], rows: int, with_priorities: bool) -> archive.Header:
    written, tails = pool._ring.written, sorted(pool._tails.items())
    follows = pool._saved[0] if rows < written else ""
    header = archive.Header(rows, pool.capacity, written, tails, uuid.uuid4().hex, follows)
    priorities = (
        pool._ring_priorities.to_array() if with_priorities and pool._ring_priorities else None
    )
    archive.write(file, header, pool._layout, pool._ring, priorities)
    return header


def _write_segments(pool: ReplayPool, folder: pathlib.Path) -> list[Segment]:
    """Returns all the segments that the pool needs."""
    written = pool._ring.written
    oldest, most = written - len(pool), max(int(pool.capacity * _LARGEST_SEGMENT), 1)
    segments = [each for each in pool._ring_segments.get(folder, []) if each.stop > oldest]
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.pool")}
    if any(sizes.get(each.name) != each.size for each in segments):
        segments = []
    pool._ring_segments = {**pool._ring_segments, folder: segments}
    for start in range(segments[-1].stop if segments else oldest, written, most):
        stop, token = min(start + most, written), uuid.uuid4().hex
        header = archive.Header(stop - start, pool.capacity, stop, [], token, "")
        path = folder / f"{token}.pool"
        with files.atomic_path(path) as scratch, scratch.open("wb") as file:
            archive.write(file, header, pool._layout, pool._ring)
        segments.append(Segment(path.name, stop, path.stat().st_size))
    return segments


def _read_segment(folder: pathlib.Path, name: str) -> archive.Archive:
    if not _SEGMENT_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a file of rows.")
    if not (folder / name).is_file():
        advice = "An incremental checkpoint must be copied or moved with its folder of rows"
        raise FileNotFoundError(errno.ENOENT, f"{advice}. Missing", str(folder / name))
    segment = archive.read(folder / name)
    if f"{segment.header.token}.pool" != name:
        raise ValueError(f"{folder / name} holds the rows of another file.")
    return segment


def _assemble(
    kind: type[_Pool], path: pathlib.Path, whole: archive.Archive, parts: Iterable[archive.Archive]
) -> _Pool:
    """The pool that `whole` describes, filled with the rows of `parts`."""
    header = whole.header
    try:
        pool = kind(whole.layout.nest, header.capacity)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for part in parts:
        if not len(pool):
            pool._ring.written = part.header.written - part.header.rows
        pool._ring.append(part.leaves, part.links)
    if (pool._ring.written, len(pool)) != (header.written, min(header.written, header.capacity)):
        raise ValueError(f"{path} lacks some of the pool's rows.")
    pool._tails = dict(header.tails)
    if len(whole.priorities):
        pool._ring_priorities = Priorities.from_array(pool._ring, whole.priorities)
    return pool
