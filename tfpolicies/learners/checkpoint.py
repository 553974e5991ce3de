"""The checkpoint file: one zip archive of JSON, NumPy arrays, the replay pool and the policy.

An incremental checkpoint keeps its pools' rows in a folder beside it. New rows are written first,
then the archive is replaced, and only then are old rows removed. So a kill leaves a whole one.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import pathlib
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfpolicies._system import files
from tfpolicies.learners import tracking
from tfpolicies.policies import saving
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay import storage
from tfpolicies.replay.pool import ReplayPool

FILE = "checkpoint.zip"
FORMAT_VERSION = 2
_INDEX, _POOL, _POLICY = saving.CHECKPOINT_INDEX, "pool", "policy.keras"
_logger = logging.getLogger(__name__)


def write(
    path: files.PathLike,
    state: dict[str, Any],
    policy: Policy | None = None,
    incremental: bool = False,
) -> None:
    """Writes JSON data that may hold arrays and pools, whole or not at all.

    The `policy` goes in as a policy file, if it can be saved as one. Only `load_policy` reads it.
    """
    folder, segments = _rows_folder(files.expand(path)), set[str]()
    if incremental:
        _guard_alike(folder, files.expand(path))
    with files.atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def store(value: object) -> dict[str, Any]:
            if isinstance(value, ReplayPool):
                name = f"{_POOL}-{len(archive.filelist)}" if _POOL in archive.namelist() else _POOL
                with archive.open(name, "w", force_zip64=True) as member:
                    notes = storage.write_copy(value, member, folder if incremental else None)
                segments.update(each.name for each in notes.get("segments", ()))
                return {"__pool__": name, **notes}
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
            return {"__array__": name}

        index = json.dumps({"format_version": FORMAT_VERSION, **state}, default=store)
        archive.writestr(_INDEX, index)
        if policy is not None:
            _add_policy(archive, policy, scratch.parent)
    storage.remove_segments(folder, but=segments)


def read(path: files.PathLike) -> dict[str, Any]:
    """The data of a checkpoint, with its arrays and its pool loaded and lists for tuples.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or from a newer release.
    """
    with _opened(files.expand(path)) as (archive, index):
        return json.loads(index, object_hook=lambda entry: _fetch(archive, entry))


def load_policy(
    path: files.PathLike,
    policy: Policy | None = None,
    *,
    custom_objects: Mapping[str, object] | None = None,
) -> Policy:
    """The policy in a learner's checkpoint. As with `tfpolicies.load`, nothing in the file is run.

    Args:
        path: The checkpoint, or the directory of a run. Its replay pool is not read.
        policy: A policy built like the one that was trained, which then gets all the weights or
            none, and is returned. It is needed for a checkpoint of release 0.1, and for a policy
            that `tfpolicies.save` refuses. Only the weights' shapes can be checked.
        custom_objects: As for `tfpolicies.load`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is not a checkpoint, is damaged, or is from a newer release; or `policy` is
            needed, or does not fit.
    """
    path = files.expand(path)
    path = path / FILE if path.is_dir() else path
    if policy is None:
        return _rebuild_policy(path, custom_objects)
    require_policy(policy, "policy")
    with _opened(path) as (archive, index):
        weights = [_fetch(archive, each) for each in json.loads(index)["variables"]["policy"]]
    tracking.assign({"policy": policy.weights}, {"policy": weights}, str(path))
    return policy


def _rows_folder(path: files.PathLike) -> pathlib.Path:
    return pathlib.Path(f"{os.path.realpath(path)}.rows")


def _guard_alike(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Opens the rows' folder only to those who may read the checkpoint, if there is one yet."""
    with contextlib.suppress(OSError):
        mode = path.stat().st_mode & 0o666
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700 | mode | (mode & 0o444) >> 2)


def _add_policy(archive: zipfile.ZipFile, policy: Policy, parent: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(prefix=files.PARTIAL, dir=parent) as folder:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Keras's are about a file that nobody asked for.
                saving.write(policy, pathlib.Path(folder, _POLICY))
        except Exception as error:  # noqa: BLE001 - A user's get_config may raise anything.
            _logger.debug("The checkpoint holds only the policy's weights: %s", error)
        else:
            archive.write(pathlib.Path(folder, _POLICY), _POLICY)


def _rebuild_policy(path: pathlib.Path, custom_objects: Mapping[str, object] | None) -> Policy:
    with tempfile.TemporaryDirectory() as folder:
        with _opened(path) as (archive, _), files.named_errors(folder):
            file = archive.extract(_POLICY, folder) if _POLICY in archive.namelist() else None
        if file is None:
            raise ValueError(
                f"{path} holds only the policy's weights: it is from release 0.1, or the policy "
                "is one that tfpolicies.save refuses. Build a policy in the same way, and pass "
                "it: learners.load_policy(path, policy)."
            )
        policy = saving.read(pathlib.Path(file), f"The policy in {path}", custom_objects)
    if not isinstance(policy, Policy):
        raise ValueError(f"{path} is damaged: its policy is a {type(policy).__name__}.")
    return policy


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[tuple[zipfile.ZipFile, bytes]]:
    """The archive and its index. An error in the block counts as damage to the file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:
            if saving.MANIFEST in archive.namelist():
                raise ValueError("it is a policy file, which tfpolicies.load reads.")
            index = archive.read(_INDEX)
            version = json.loads(index)["format_version"]
            if version <= FORMAT_VERSION:
                yield archive, index
                return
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
            path = pathlib.Path(archive.extract(entry["__pool__"], folder))
            return storage.read_copy(ReplayPool, path, entry, _rows_folder(str(archive.filename)))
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
