"""Reads the tensors that `torch.save` wrote, in its zip format or in the one before it."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._system import pickles
from tfpolicies.specs import Array

_DTYPES = {
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.HalfStorage": "<f2",
    "torch.LongStorage": "<i8",
}
_REBUILD = "torch._utils._rebuild_tensor_v2"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C


class _Storage(NamedTuple):
    """The numbers that one or more tensors are views of."""

    key: str
    dtype: np.dtype[Any]


def read(data: bytes, max_bytes: int) -> dict[str, Array]:
    """A state dict's tensors, as read-only views of the file's bytes.

    Raises:
        ValueError: It is damaged, or the tensors hold more than `max_bytes`. Other errors of
            `pickles.MALFORMED` and of `zipfile` also mean damage.
    """
    storages: dict[str, _Storage] = {}

    def note_storage(reference: Any) -> _Storage:
        _, kind, key, *_ = reference
        if kind.name not in _DTYPES:
            raise ValueError(f"it holds a {kind.name}, and not float tensors")
        return storages.setdefault(key, _Storage(key, np.dtype(_DTYPES[kind.name])))

    def unpickle(stream: io.BytesIO) -> Any:
        return pickles.load(stream, objects=True, persistent=note_storage)

    if data.startswith(b"PK"):
        state, buffers = _read_zip(data, unpickle, storages, max_bytes)
    else:
        state, buffers = _read_stream(io.BytesIO(data), unpickle, storages)
    tensors = {str(name): _view(tensor, buffers) for name, tensor in state.items()}
    if sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
        raise ValueError(f"its tensors hold over {max_bytes:,} bytes")
    return tensors


def _read_zip(
    data: bytes,
    unpickle: Callable[[io.BytesIO], Any],
    storages: dict[str, _Storage],
    max_bytes: int,
) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise ValueError(f"it unpacks to over {max_bytes:,} bytes")
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "byteorder" in names and read_member(archive, names["byteorder"]) != b"little":
            raise ValueError("it is from a big-endian machine")
        state = unpickle(io.BytesIO(read_member(archive, names["data.pkl"])))
        return state, {key: read_member(archive, names[f"data/{key}"]) for key in storages}


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """No more than the size that the member declares, which a plain `read` would unpack past."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is packed with another method than deflate")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _read_stream(
    stream: io.BytesIO, unpickle: Callable[[io.BytesIO], Any], storages: dict[str, _Storage]
) -> tuple[Any, dict[str, bytes]]:
    """Five pickles, and then each storage as its length and its numbers."""
    magic, _, machine, state, keys = (unpickle(stream) for _ in range(5))
    if magic != _OLD_MAGIC or not machine["little_endian"]:
        raise ValueError("it is not a little-endian PyTorch file")
    buffers = {}
    for key in keys:
        length = int.from_bytes(stream.read(8), "little")
        buffers[key] = stream.read(length * storages[key].dtype.itemsize)
    return state, buffers


def _view(tensor: Any, buffers: dict[str, bytes]) -> Array:
    if not isinstance(tensor, pickles.Inert) or tensor.name != _REBUILD:
        raise ValueError(f"it holds a {getattr(tensor, 'name', type(tensor))}, and not a tensor")
    storage, offset, shape, strides, *_ = tensor.arguments
    buffer, width = buffers[storage.key], storage.dtype.itemsize
    if not all(type(each) is int and each >= 0 for each in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is not made of sizes")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if max(last + 1, math.prod(shape)) * width > len(buffer):
        raise ValueError("a tensor is larger than its data")
    in_bytes = [stride * width for stride in strides]
    return np.ndarray(shape, storage.dtype, buffer, offset * width, in_bytes)
