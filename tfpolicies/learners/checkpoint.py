"""The checkpoint file: one zip archive of JSON, NumPy arrays and the replay pool."""

from __future__ import annotations

import errno
import json
import os
import pathlib
import tempfile
import zipfile
from typing import Any

import numpy as np

from tfpolicies._system import files
from tfpolicies.policies.policy import Policy
from tfpolicies.replay import copies
from tfpolicies.replay.pool import ReplayPool

FILE = "checkpoint.zip"
FORMAT_VERSION = 1
_INDEX, _POOL = "checkpoint.json", "pool"


def write(path: files.PathLike, state: dict[str, Any], policy: Policy | None = None) -> None:
    """Writes JSON data that may hold arrays and pools, whole or not at all."""
    with files.atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def store(value: object) -> dict[str, Any]:
            if isinstance(value, ReplayPool):
                name = f"{_POOL}-{len(archive.filelist)}" if _POOL in archive.namelist() else _POOL
                with tempfile.TemporaryDirectory(
                    prefix=files.PARTIAL, dir=scratch.parent
                ) as folder:
                    marks = copies.write(value, pathlib.Path(folder, _POOL))
                    archive.write(pathlib.Path(folder, _POOL), name)
                return {"__pool__": name, "saved": marks}
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
            return {"__array__": name}

        index = json.dumps({"format_version": FORMAT_VERSION, **state}, default=store)
        archive.writestr(_INDEX, index)


def read(path: files.PathLike) -> dict[str, Any]:
    """The data of a checkpoint, with its arrays and its pool loaded and lists for tuples.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or from a newer release.
    """
    path = files.expand(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:
            index = archive.read(_INDEX)
            version = json.loads(index)["format_version"]
            if version <= FORMAT_VERSION:
                return json.loads(index, object_hook=lambda entry: _fetch(archive, entry))
    except Exception as error:  # Bad bytes make zipfile and NumPy raise a dozen classes.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The system's trouble, not the file's.
        cause = str(error) or type(error).__name__
        raise ValueError(f"{path} is not a checkpoint, or is damaged: {cause}") from error
    raise ValueError(
        f"{path} has the newer format version {version}; this release reads up to "
        f"{FORMAT_VERSION}. Upgrade tfpolicies."
    )


def _fetch(archive: zipfile.ZipFile, entry: dict[str, Any]) -> Any:
    if "__array__" in entry:
        with archive.open(entry["__array__"]) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is compared only at a member's end.
                raise ValueError(f"{member.name} is longer than its header says.")
            return array
    if "__pool__" in entry:
        with tempfile.TemporaryDirectory() as folder, files.named_errors(folder):
            return copies.read(archive.extract(entry["__pool__"], folder), entry.get("saved"))
    return entry


class OwnCheckpoints:
    """The files that one learner wrote or started from, which are the ones it may replace."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...]] = {}

    def add(self, path: pathlib.Path, seen: tuple[int, ...] | None = None) -> None:
        """Notes the file as it is now, or as it was when it had the `stamp` that was `seen`."""
        self._stamps[os.path.realpath(path)] = seen or stamp(path)

    def require_replaceable(self, path: pathlib.Path, steps: int) -> None:
        """Raises `FileExistsError` if a checkpoint at `steps` would undo another's work."""
        if not path.exists():
            return
        seen = self._stamps.get(os.path.realpath(path))
        if seen is None:
            raise FileExistsError(f"{path.parent} holds a run; restore its {path.name} to go on.")
        if seen != stamp(path) and (reached := read(path)["steps"]) > steps:
            raise FileExistsError(
                f"Another run has taken {path} to step {reached:,}, and this learner is at "
                f"{steps:,}. Restore it again to go on."
            )


def stamp(path: pathlib.Path) -> tuple[int, ...]:
    """What changes whenever the file is replaced; empty if there is none."""
    if not path.exists():
        return ()
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
