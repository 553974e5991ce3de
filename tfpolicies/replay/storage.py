"""A pool in a learner's checkpoint.

A checkpoint is no save, and leaves `save_latest_experience` its rows. An incremental one holds the
pool's description alone, and names the *segments* that have the rows: pool files that never change.
"""

from __future__ import annotations

import contextlib
import logging
import pathlib
import re
import uuid
from collections.abc import Collection, Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from tfpolicies._system import files
from tfpolicies.replay import archive
from tfpolicies.replay.contents import Contents
from tfpolicies.replay.pool import ReplayPool, contents_of, empty_like
from tfpolicies.replay.ring import LOST

_SEGMENT_NAME = re.compile(r"[0-9a-f]{32}\.pool")
# A segment stays until its last row is overwritten, so none may hold more than this of the pool.
_LARGEST_SEGMENT = 1 / 16
_logger = logging.getLogger("tfpolicies")


class Segment(NamedTuple):
    """A file with some of a pool's rows, which end at the serial `stop`."""

    name: str
    stop: int
    size: int


def write_copy(pool: ReplayPool, file: IO[bytes], folder: pathlib.Path | None) -> dict[str, Any]:
    """Writes a checkpoint's pool. With a `folder`, the rows that it lacks go there as segments.

    Returns:
        JSON data for `read_copy`.
    """
    contents = contents_of(pool)
    contents.write(file, len(pool) if folder is None else 0, with_priorities=True)
    notes: dict[str, Any] = {"saved": [contents.saved, contents.last_file]}
    return notes if folder is None else {**notes, "segments": _write_segments(contents, folder)}


def read_copy(path: pathlib.Path, notes: dict[str, Any], folder: pathlib.Path) -> ReplayPool:
    """The pool as it was, or with the rows that remain if some of its segments are gone.

    Release 0.1 made no `notes`, and then no row counts as saved.
    """
    whole, is_incremental = archive.read(path), "segments" in notes
    segments = [Segment(*each) for each in notes.get("segments", ())]
    found = [place for each in segments if (place := _find_segment(folder, each.name))]
    source, parts = (folder, map(_read_segment, found)) if is_incremental else (path, [whole])
    pool = empty_like(ReplayPool, whole, source)
    contents = contents_of(pool)
    if len(found) < len(segments):
        _salvage(contents, whole.header, parts)
        _logger.warning(
            f"The pool goes on with {len(pool):,} of its {whole.header.stored:,} rows: the others "
            f"are not in {folder}."
        )
        return pool
    if not contents.restore(whole, parts):
        raise ValueError(f"{source} lacks some of the pool's rows.")
    contents.segments[folder] = segments
    marks = notes.get("saved") or [("", 0)] * 2
    contents.saved, contents.last_file = ((token, end) for token, end in marks)
    return pool


def remove_segments(folder: pathlib.Path, but: Collection[str]) -> None:
    """Removes the others, whatever a killed run left half written, and the folder if empty."""
    for path in folder.glob("*"):
        is_ours = _SEGMENT_NAME.fullmatch(path.name) or path.name.startswith(files.PARTIAL)
        if is_ours and path.name not in but:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write_segments(contents: Contents, folder: pathlib.Path) -> list[Segment]:
    """Returns all the segments that the pool needs."""
    ring, written = contents.ring, contents.ring.written
    oldest, most = written - ring.size, max(int(ring.capacity * _LARGEST_SEGMENT), 1)
    segments = [each for each in contents.segments.get(folder, []) if each.stop > oldest]
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.pool")}
    if any(sizes.get(each.name) != each.size for each in segments):
        segments = []
    contents.segments[folder] = segments
    for start in range(segments[-1].stop if segments else oldest, written, most):
        stop, token = min(start + most, written), uuid.uuid4().hex
        header = archive.Header(stop - start, ring.capacity, stop, [], token, "")
        path = folder / f"{token}.pool"
        with files.atomic_path(path) as scratch, scratch.open("wb") as file:
            archive.write(file, header, contents.layout, ring)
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


def _salvage(contents: Contents, whole: archive.Header, parts: Iterable[archive.Archive]) -> None:
    """Adds the rows of `parts` as new ones. No episode is joined across a gap."""
    end = unbroken = 0
    for part in parts:
        rows = part.header.rows
        unbroken = unbroken if part.header.written - rows == end else 0
        links = np.where(part.links > unbroken + np.arange(rows), LOST, part.links)
        contents.ring.append(part.leaves, links)
        end, unbroken = part.header.written, unbroken + rows
    contents.tails = {
        stream: serial - end + contents.ring.written
        for stream, serial in whole.tails
        if end - unbroken <= serial < end
    }
