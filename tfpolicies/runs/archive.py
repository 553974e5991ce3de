"""Opens a checkpoint's zip archive: an index in JSON, and the members that it names."""

from __future__ import annotations

import contextlib
import json
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfpolicies._system import formats

FORMAT_VERSION = 3
INDEX = "checkpoint.json"
NOT_A_CHECKPOINT = "is not a checkpoint, or is damaged"
_POLICY_MANIFEST = "tfpolicies.json"


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """The archive and its index. An error in the block counts as damage to the file.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or from a newer release.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such checkpoint.")
    with formats.reading(path, NOT_A_CHECKPOINT), zipfile.ZipFile(path) as archive:
        if _POLICY_MANIFEST in archive.namelist():
            raise ValueError("it is a policy file, which tfpolicies.load reads.")
        index = json.loads(archive.read(INDEX))
        formats.check_version(index[formats.VERSION_KEY], FORMAT_VERSION, path)
        try:
            yield archive, index
        except MemoryError:  # A damaged header may also ask for too much.
            if member := archive.testzip():
                raise ValueError(f"{member} fails its checksum.") from None
            raise


def write_array(archive: zipfile.ZipFile, value: object) -> dict[str, str]:
    """Adds a member, and returns the entry that stands for it in the index."""
    name = f"arrays/{len(archive.filelist)}.npy"
    with archive.open(name, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
    return {"__array__": name}


def read_array(archive: zipfile.ZipFile, entry: dict[str, Any]) -> np.ndarray:
    """The array that `write_array` gave this entry for."""
    with archive.open(entry["__array__"]) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The checksum is compared only at a member's end.
            raise ValueError(f"{member.name} is longer than its header says.")
        return array


def policy_weights(path: pathlib.Path) -> list[np.ndarray]:
    """The policy's weights, and nothing else of the checkpoint."""
    with opened(path) as (archive, index):
        return [read_array(archive, each) for each in index["variables"]["policy"]]


def fingerprint(path: pathlib.Path) -> int:
    """A number that a copy of the checkpoint shares, and no other; 0 if it is no archive."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return hash(tuple(member.CRC for member in archive.infolist()))
    return 0
