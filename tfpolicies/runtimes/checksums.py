"""Checksums of a version's files. A damaged graph may still parse, and then act wrongly."""

import hashlib
import json
import pathlib
from typing import Any

from tfpolicies.runtimes import versions

_KEY = "sha256"
# Not the warm-up requests: users may write their own, and each record has a checksum already.
_PATTERNS = (versions.GRAPH, "variables/*", "assets/*")


def record(path: pathlib.Path) -> None:
    """Adds the checksums to the manifest of the version at `path`."""
    file = path / versions.MANIFEST
    manifest = json.loads(file.read_bytes())
    manifest[_KEY] = _digests(path, manifest)
    file.write_text(json.dumps(manifest, separators=(",", ":")) + "\n", encoding="ascii")


def verify(path: pathlib.Path) -> None:
    """Raises `ValueError` if a file has changed. A version without checksums passes."""
    try:
        manifest = json.loads((path / versions.MANIFEST).read_bytes())
        recorded = dict(manifest.pop(_KEY))
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        return  # `versions.read_manifest` reports a manifest that is missing or unreadable.
    found = _digests(path, manifest)
    for name, digest in recorded.items():
        if name not in found:
            raise ValueError(f"The export {path} is incomplete: {name} is missing.")
        if found[name] != digest:
            raise ValueError(
                f"The export {path} is corrupt: {name} does not match its checksum. Copy or "
                f'export it again; if you changed it on purpose, delete "{_KEY}" from '
                f"{versions.MANIFEST}."
            )


def _digests(path: pathlib.Path, manifest: dict[str, Any]) -> dict[str, str]:
    text = json.dumps(manifest, sort_keys=True)
    digests = {versions.MANIFEST: hashlib.sha256(text.encode()).hexdigest()}
    files = (file for pattern in _PATTERNS for file in path.glob(pattern) if file.is_file())
    for file in sorted(files):
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        digests[file.relative_to(path).as_posix()] = digest.hexdigest()
    return digests
