"""The checkpoint file: one zip archive of JSON, NumPy arrays and the replay pool."""

from __future__ import annotations

import json
import pathlib
import tempfile
import zipfile
from typing import Any

import numpy as np

from tfpolicies._system import files
from tfpolicies.replay.pool import ReplayPool

FORMAT_VERSION = 1
_INDEX, _POOL = "checkpoint.json", "pool"


def write(path: files.PathLike, state: dict[str, Any]) -> None:
    """Writes JSON data that may hold arrays and pools, whole or not at all."""
    with files.atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def store(value: object) -> dict[str, str]:
            if isinstance(value, ReplayPool):
                name = f"{_POOL}-{len(archive.filelist)}" if _POOL in archive.namelist() else _POOL
                with tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch.parent) as folder:
                    value.save(pathlib.Path(folder, _POOL))
                    archive.write(pathlib.Path(folder, _POOL), name)
                return {"__pool__": name}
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
    if not pathlib.Path(path).is_file():
        raise FileNotFoundError(f"{path}: there is no such checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:
            index = archive.read(_INDEX)
            version = json.loads(index)["format_version"]
            if version <= FORMAT_VERSION:
                return json.loads(index, object_hook=lambda entry: _fetch(archive, entry))
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, MemoryError) as error:
        raise ValueError(f"{path} is not a checkpoint, or is damaged: {error}") from None
    raise ValueError(
        f"{path} has the newer format version {version}; this release reads up to "
        f"{FORMAT_VERSION}. Upgrade tfpolicies."
    )


def _fetch(archive: zipfile.ZipFile, entry: dict[str, Any]) -> Any:
    if "__array__" in entry:
        with archive.open(entry["__array__"]) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    if "__pool__" in entry:
        with tempfile.TemporaryDirectory() as folder:
            return ReplayPool.load(archive.extract(entry["__pool__"], folder))
    return entry
