"""Writes files so that a reader sees the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import os
import pathlib
import uuid
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = "str | os.PathLike[str]"


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a scratch path, which replaces `path` if the block succeeds."""
    target = pathlib.Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory; expected the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays because Keras and Matplotlib choose the format by it.
    scratch = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
