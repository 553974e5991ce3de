"""The numbered directories that TF Serving watches: publishing, finding and checking them.

The server takes any child with an integer name for a version, whole or not. So a version is
written under another name and renamed into place, and is renamed away before it is deleted.
"""

import contextlib
import errno
import hashlib
import json
import os
import pathlib
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfpolicies._system import checks, files
from tfpolicies._system.files import PathLike
from tfpolicies._system.notices import warn_once
from tfpolicies.runtimes.interface import Interface

GRAPH = "saved_model.pb"
MANIFEST = "assets.extra/tfpolicies.json"
WARMUP = "assets.extra/tf_serving_warmup_requests"

_CHECKSUMS = "sha256"
# Not the warm-up requests: users may write their own, and each record has a checksum already.
_CHECKSUMMED = (GRAPH, "variables/*", "assets/*")
_SCRATCH = ".partial-export-"
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60


def reads_as_pattern(path: PathLike) -> bool:
    """Whether TensorFlow, which takes the weights' path for a glob pattern, would miss them."""
    return bool(re.search(r"[\[\\]", pathlib.Path(path).as_posix()))


@contextlib.contextmanager
def loadable(directory: pathlib.Path) -> Iterator[pathlib.Path]:
    """The absolute directory or, if it `reads_as_pattern`, a temporary link to it."""
    if not reads_as_pattern(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as scratch:
        if reads_as_pattern(scratch):
            raise ValueError(f"TensorFlow cannot load from {directory}: remove its [ or \\.")
        link = pathlib.Path(scratch, "model")
        link.symlink_to(directory, target_is_directory=True)
        yield link


def warn_if_pattern(base: pathlib.Path) -> None:
    """Warns of a directory that works here and that a server could not load."""
    if reads_as_pattern(base):
        warn_once(
            f"TF Serving cannot load weights from {base}: it reads a path with [ or \\ as a "
            "pattern. Give it a link to the directory, as `tfpolicies serve` does, or rename it."
        )


def number(path: pathlib.Path) -> int | None:
    """The version that the server would take `path` for, if any."""
    return int(path.name) if re.fullmatch("[0-9]+", path.name) else None


def under(base: pathlib.Path) -> dict[int, pathlib.Path]:
    """The versions in a base directory, oldest first."""
    found = ((number(child), child) for child in base.iterdir())
    return dict(sorted((version, path) for version, path in found if version is not None))


def is_version(path: pathlib.Path) -> bool:
    """Whether `path` holds one SavedModel, or what is left of one, rather than versions."""
    return any((path / name).exists() for name in (GRAPH, MANIFEST, "variables"))


def find(directory: PathLike) -> pathlib.Path:
    """The version directory itself, or the newest version in a base directory."""
    path = files.expand(directory)
    if not path.exists():
        raise FileNotFoundError(f"The export {path} is missing: there is no such directory.")
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; expected an export directory.")
    if is_version(path):
        return path
    if found := under(path):
        return found[max(found)]
    hint = f" Did you mean {path / 'export'}?" if (path / "export").is_dir() else ""
    raise FileNotFoundError(
        f"The export is missing from {path}: it has no {GRAPH} and no numbered version.{hint}"
    )


def base_and_pin(directory: PathLike) -> tuple[pathlib.Path, int | None]:
    """The absolute base directory for a server, and the version if `directory` is just one."""
    path = pathlib.Path(os.path.abspath(files.expand(directory)))
    if not is_version(path):
        return path, None
    if number(path) is None:
        raise ValueError(
            f"TF Serving needs a version's directory to be named by a number: move {directory} "
            "to a path such as models/policy/1."
        )
    return path.parent, number(path)


def require_whole(path: pathlib.Path) -> None:
    """Raises unless the version has the files of a SavedModel."""
    for pattern in (GRAPH, "variables/variables.index", "variables/variables.data-*"):
        if not any(path.glob(pattern)):
            raise ValueError(f"The export {path} is incomplete: {pattern} is missing.")


def read_manifest(path: pathlib.Path) -> Interface:
    """The interface of a whole version that this release can read."""
    if not (path / MANIFEST).is_file():
        require_whole(path)
        raise ValueError(
            f"The export {path} is incomplete, or was not made by tfpolicies: "
            f"{MANIFEST} is missing."
        )
    # First, because a newer format may have other files.
    interface = Interface.from_json((path / MANIFEST).read_bytes(), f"The export {path}")
    require_whole(path)
    return interface


def write_manifest(path: pathlib.Path, interface: Interface) -> None:
    """Stores the interface, and checksums: a damaged graph may still parse, and act wrongly."""
    manifest = json.loads(interface.to_json())
    manifest[_CHECKSUMS] = _digests(path, manifest)
    (path / MANIFEST).parent.mkdir(exist_ok=True)
    (path / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")) + "\n", "ascii")


def require_unchanged(path: pathlib.Path) -> None:
    """Raises `ValueError` if a file has changed. A version without checksums passes."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        recorded = dict(manifest.pop(_CHECKSUMS))
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        return  # `read_manifest` reports a manifest that is missing or unreadable.
    found = _digests(path, manifest)
    for name, digest in recorded.items():
        if name not in found:
            raise ValueError(f"The export {path} is incomplete: {name} is missing.")
        if found[name] != digest:
            raise ValueError(
                f"The export {path} is corrupt: {name} does not match its checksum. Copy or "
                f'export it again; if you changed it on purpose, delete "{_CHECKSUMS}" from '
                f"{MANIFEST}."
            )


def publish(
    write: Callable[[pathlib.Path], None],
    base_dir: PathLike,
    version: int | None = None,
    keep: int | None = None,
) -> pathlib.Path:
    """Has `write` fill a scratch directory, which becomes a version if it succeeds."""
    version = None if version is None else checks.integer(version, "version", least=0)
    keep = None if keep is None else checks.integer(keep, "keep")
    base = _base(base_dir)
    base.mkdir(parents=True, exist_ok=True)
    _target(base, version)  # A clash is reported before the slow part.
    scratch = _scratch(base)
    try:
        scratch.mkdir()
    except OSError as error:  # Named for the directory that the user knows.
        raise OSError(error.errno, error.strerror, str(base)) from None
    try:
        write(scratch)
        for path in (*scratch.rglob("*"), scratch):
            _sync(path)
        target = _rename_into_place(scratch, base, version)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _sync(base)
    if keep is not None:
        _prune(base, keep, spare=target)
    _sweep(base)
    return target


def require_model_name(name: object) -> None:
    """Raises unless `name` can be a model's name."""
    if not isinstance(name, str):
        raise TypeError(f"Expected a model's name as a string, got {name!r}.")
    if not name:
        raise ValueError("A model's name cannot be empty.")


def require_label(label: object) -> None:
    """Raises unless `label` can be a version's label."""
    if not isinstance(label, str) or not label:
        raise ValueError(f"Expected a version label such as 'stable', got {label!r}.")


def checked_labels(labels: Mapping[str, int]) -> dict[str, int]:
    """The version that each label stands for."""
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels: expected a mapping such as {{'stable': 1}}, got {labels!r}.")
    for label in labels:
        require_label(label)
    return {x: checks.integer(version, f"labels/{x}", least=0) for x, version in labels.items()}


def require_labelled(base: pathlib.Path, labels: Mapping[str, int]) -> None:
    """Raises unless the base directory has each label's version."""
    if missing := set(labels.values()) - under(base).keys():
        raise ValueError(f"labels: {base} has no version {min(missing)}.")


def _digests(path: pathlib.Path, manifest: dict[str, Any]) -> dict[str, str]:
    text = json.dumps(manifest, sort_keys=True)
    digests = {MANIFEST: hashlib.sha256(text.encode()).hexdigest()}
    files = (file for pattern in _CHECKSUMMED for file in path.glob(pattern) if file.is_file())
    for file in sorted(files):
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        digests[file.relative_to(path).as_posix()] = digest.hexdigest()
    return digests


def _base(base_dir: PathLike) -> pathlib.Path:
    text = os.fspath(base_dir)
    if not text or re.match(r"\w\w+://", text):
        raise ValueError(f"base_dir: expected a local directory, got {text!r}.")
    base = files.expand(text)
    if base.is_file():
        raise NotADirectoryError(f"{base} is a file; expected a directory for versions.")
    if (base / GRAPH).exists():
        raise ValueError(f"{base} is one version; expected the directory that holds versions.")
    return base


def _target(base: pathlib.Path, version: int | None) -> pathlib.Path:
    existing = under(base)
    if version is None:
        version = max(existing, default=0) + 1
        checks.integer(version, "The next version")  # The server reads versions as int64.
    elif version in existing:
        raise FileExistsError(
            f"Version {version} already exists in {base}, and versions are never overwritten."
        )
    return base / str(version)


def _rename_into_place(
    scratch: pathlib.Path, base: pathlib.Path, version: int | None
) -> pathlib.Path:
    while True:
        target = _target(base, version)
        try:
            return scratch.rename(target)
        except OSError as error:
            # A rename cannot replace a directory that has files: another exporter won.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _prune(base: pathlib.Path, keep: int, spare: pathlib.Path) -> None:
    ours = [path for path in under(base).values() if (path / MANIFEST).exists()]
    for path in ours[:-keep]:
        if path != spare:
            with contextlib.suppress(FileNotFoundError):  # Another exporter pruned it.
                _remove(path.rename(_scratch(base)))


def _sweep(base: pathlib.Path) -> None:
    """Removes what killed exporters left, once it is too old to be a live one's."""
    for path in base.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                _remove(path)


def _remove(path: pathlib.Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _scratch(base: pathlib.Path) -> pathlib.Path:
    return base / f"{_SCRATCH}{uuid.uuid4().hex}"


def _sync(path: pathlib.Path) -> None:
    """Flushes to disk, so that a power cut cannot leave a version of empty files."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
