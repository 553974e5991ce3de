"""Moves a pool's rows to and from files: the user's own, and those of a checkpoint.

A checkpoint is no save, and leaves `save_latest_experience` its rows. An incremental one holds the
pool's description alone, and names the *segments* that have the rows: pool files that never change.
"""

from __future__ import annotations

import contextlib
import logging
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
_logger = logging.getLogger("tfpolicies")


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
    try:
        pool = _assemble(kind, path, whole, [whole])
    except MemoryError as error:  # A file from anywhere may declare any capacity.
        raise ValueError(str(error)) from None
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
    """The pool as it was, or with the rows that remain if some of its segments are gone.

    Release 0.1 made no `notes`, and then no row counts as saved.
    """
    whole = archive.read(path)
    if "segments" in notes:
        segments = [Segment(*each) for each in notes["segments"]]
        found = [place for each in segments if (place := _find_segment(folder, each.name))]
        if len(found) < len(segments):
            return _salvage(kind, folder, whole, map(_read_segment, found))
        pool = _assemble(kind, folder, whole, map(_read_segment, found))
        pool._ring_segments = {folder: segments}
    else:
        pool = _assemble(kind, path, whole, [whole])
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


def _find_segment(folder: pathlib.Path, name: str) -> pathlib.Path | None:
    """A checkpoint that was copied under another name has its rows in a neighbouring folder."""
    if not _SEGMENT_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a file of rows.")
    if (folder / name).is_file():
        return folder / name
    return min(folder.parent.glob(f"*{folder.suffix}/{name}"), default=None)


def _read_segment(path: pathlib.Path) -> archive.Archive:
    segment = archive.read(path)
    if f"{segment.header.token}.pool" != path.name:
        raise ValueError(f"{path} holds the rows of another file.")
    return segment


def _empty(kind: type[_Pool], path: pathlib.Path, whole: archive.Archive) -> _Pool:
    try:
        return kind(whole.layout.nest, whole.header.capacity)
    except ValueError as error:
        is_too_large = isinstance(error.__cause__, MemoryError)
        raise (MemoryError if is_too_large else ValueError)(f"{path}: {error}") from None


def _salvage(
    kind: type[_Pool], path: pathlib.Path, whole: archive.Archive, parts: Iterable[archive.Archive]
) -> _Pool:
    """A pool to which the rows of `parts` are new. No episode is joined across a gap."""
    pool, end, unbroken = _empty(kind, path, whole), 0, 0
    for part in parts:
        rows = part.header.rows
        unbroken = unbroken if part.header.written - rows == end else 0
        links = np.where(part.links > unbroken + np.arange(rows), ring.LOST, part.links)
        pool._ring.append(part.leaves, links)
        end, unbroken = part.header.written, unbroken + rows
    pool._tails = {
        stream: serial - end + pool._ring.written
        for stream, serial in whole.header.tails
        if end - unbroken <= serial < end
    }
    total = min(whole.header.written, whole.header.capacity)
    _logger.warning(
        f"The pool goes on with {len(pool):,} of its {total:,} rows: the others are not in {path}."
    )
    return pool


def _assemble(
    kind: type[_Pool], path: pathlib.Path, whole: archive.Archive, parts: Iterable[archive.Archive]
) -> _Pool:
    """The pool that `whole` describes, filled with the rows of `parts`."""
    header, pool = whole.header, _empty(kind, path, whole)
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
