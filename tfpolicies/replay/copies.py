"""A pool inside a checkpoint. Unlike a save, it leaves `save_latest_experience` its rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfpolicies._system.files import PathLike
from tfpolicies.replay.pool import ReplayPool


def write(pool: ReplayPool, path: PathLike) -> list[Any]:
    """Writes the whole pool. Returns how far the user's own files reach, as JSON data."""
    marks = pool._saved, pool._last_file
    try:
        pool.save(path)
    finally:
        pool._saved, pool._last_file = marks
    return list(marks)


def read(path: PathLike, marks: Sequence[Any] | None) -> ReplayPool:
    """The pool as it was. Without `marks`, which release 0.1 lacks, no row counts as saved."""
    pool = ReplayPool.load(path)
    pool._saved, pool._last_file = ((token, end) for token, end in marks or [("", 0)] * 2)
    return pool
