"""The checkpoint file: one zip archive of JSON, NumPy arrays, the replay pool and the policy.

An incremental checkpoint keeps its pools' rows in a folder beside it. New rows are written first,
then the archive is replaced, and only then are old rows removed. So a kill leaves a whole one.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pathlib
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

from tfpolicies._system import files, formats, migrations
from tfpolicies.learners import parts
from tfpolicies.policies.files import saving
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay import storage
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.runs import archive
from tfpolicies.runs.directory import Run

_POOL, _POLICY = "pool", "policy.keras"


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
    with files.atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as file:

        def store(value: object) -> dict[str, Any]:
            if not isinstance(value, ReplayPool):
                return archive.write_array(file, value)
            name = f"{_POOL}-{len(file.filelist)}" if _POOL in file.namelist() else _POOL
            with file.open(name, "w", force_zip64=True) as member:
                notes = storage.write_copy(value, member, folder if incremental else None)
            segments.update(each.name for each in notes.get("segments", ()))
            return {"__pool__": name, **notes}

        index = json.dumps({formats.VERSION_KEY: archive.FORMAT_VERSION, **state}, default=store)
        file.writestr(archive.INDEX, index)
        if policy is not None and parts.config_of(policy) is not None:
            _add_policy(file, policy, scratch.parent)
    storage.remove_segments(folder, but=segments)


def read(path: files.PathLike) -> dict[str, Any]:
    """The data of a checkpoint, with its arrays and its pool loaded and lists for tuples.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or from a newer release.
    """
    with archive.opened(files.expand(path)) as (file, _):
        return json.loads(file.read(archive.INDEX), object_hook=lambda entry: _fetch(file, entry))


def policy_configs(path: pathlib.Path) -> parts.Configs:
    """Those of the policy file in a checkpoint; none if it holds only the weights."""
    with archive.opened(path) as (file, _):
        if _POLICY not in file.namelist():
            return {}
        config = json.loads(zipfile.ZipFile(io.BytesIO(file.read(_POLICY))).read("config.json"))
    return dict(parts.entries(config, "policy"))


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
            that `tfpolicies.save` refuses. Only the weights' shapes are checked.
        custom_objects: As for `tfpolicies.load`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is not a checkpoint, is damaged, or is from a newer release; or `policy` is
            needed, or does not fit.
    """
    path = Run(path).checkpoint if files.expand(path).is_dir() else files.expand(path)
    if policy is None:
        return _rebuild_policy(path, custom_objects)
    require_policy(policy, "policy")
    with archive.opened(path) as (_, index):
        version = index[formats.VERSION_KEY]
    stored = {"policy": archive.policy_weights(path)}
    parts.assign({"policy": policy.weights}, stored, str(path), version)
    migrations.after_checkpoint(policy, version)
    return policy


def _rows_folder(path: files.PathLike) -> pathlib.Path:
    return pathlib.Path(f"{os.path.realpath(path)}.rows")


def _guard_alike(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Opens the rows' folder only to those who may read the checkpoint, if there is one yet."""
    with contextlib.suppress(OSError):
        mode = path.stat().st_mode & 0o666
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700 | mode | (mode & 0o444) >> 2)


def _add_policy(file: zipfile.ZipFile, policy: Policy, parent: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(prefix=files.PARTIAL, dir=parent) as folder:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras's are about a file that nobody asked for.
            try:
                saving.write(policy, pathlib.Path(folder, _POLICY))
            except ValueError:  # It holds code, so the checkpoint has only its weights.
                return
        file.write(pathlib.Path(folder, _POLICY), _POLICY)


def _rebuild_policy(path: pathlib.Path, custom_objects: Mapping[str, object] | None) -> Policy:
    with tempfile.TemporaryDirectory() as folder:
        with archive.opened(path) as (file, _), files.named_errors(folder):
            member = file.extract(_POLICY, folder) if _POLICY in file.namelist() else None
        if member is None:
            raise ValueError(
                f"{path} holds only the policy's weights: it is from release 0.1, or the policy "
                "is one that tfpolicies.save refuses. Build a policy in the same way, and pass "
                "it: learners.load_policy(path, policy)."
            )
        policy = saving.read(pathlib.Path(member), f"The policy in {path}", custom_objects)
    if not isinstance(policy, Policy):
        raise ValueError(f"{path} is damaged: its policy is a {type(policy).__name__}.")
    return policy


def _fetch(file: zipfile.ZipFile, entry: dict[str, Any]) -> Any:
    if "__array__" in entry:
        return archive.read_array(file, entry)
    if "__pool__" in entry:
        with tempfile.TemporaryDirectory() as folder, files.named_errors(folder):
            path = pathlib.Path(file.extract(entry["__pool__"], folder))
            return storage.read_copy(path, entry, _rows_folder(str(file.filename)))
    return entry
