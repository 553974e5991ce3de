"""Writes files so that a reader sees the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = "str | os.PathLike[str]"
PARTIAL = ".partial-"  # Starts the name of whatever is still being written.


def expand(path: PathLike) -> pathlib.Path:
    """The path that a user means: a leading `~` is their home."""
    meant = pathlib.Path(os.path.expanduser(path))
    # As a `Path`, "./~" loses its dot, and would be expanded the next time.
    return meant.absolute() if str(meant).startswith("~") else meant


@contextlib.contextmanager
def named_errors(path: PathLike) -> Iterator[None]:
    """Puts `path` into a system error that names no file, as on a full disk, or a scratch one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
        raise


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a scratch path, which replaces `path` if the block succeeds.

    A link is followed, and a file that is replaced passes on its permissions.
    """
    given = expand(path)
    if given.is_dir():
        raise IsADirectoryError(f"{given} is a directory; expected the name of a file.")
    # The suffix stays because Keras and Matplotlib choose the format by it.
    name = f"{PARTIAL}{uuid.uuid4().hex}{given.suffix}"
    write = _copied_into if given.exists() and not given.is_file() else _renamed
    with named_errors(given), write(given, name) as scratch:
        yield scratch


@contextlib.contextmanager
def _renamed(path: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    target = pathlib.Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch, old = target.with_name(name), target.stat() if target.exists() else None
    try:
        if old:
            scratch.touch(0o600)  # A private file is not on show while it is written.
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if old:
            _inherit(scratch, old)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def _copied_into(device: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """For a pipe or a device, which a rename would destroy."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = pathlib.Path(folder, name)
        yield scratch
        with scratch.open("rb") as source, device.open("wb") as sink:
            shutil.copyfileobj(source, sink)


def _inherit(path: pathlib.Path, old: os.stat_result) -> None:
    """As far as allowed: only root gives files away, and some file systems have no modes."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
