"""The pool's file format.

    magic | version (uint32) | header length (uint64) | JSON header | links | leaves | CRC-32

Numbers are little-endian. The int64 links and each leaf are raw arrays, oldest row first. The
header fixes the file's length, so a false size is found before anything is allocated.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies._system import files
from tfpolicies.replay.ring import LOST, Array, Ring

VERSION = 1
_MAGIC = b"tfpolicies pool\n"
_PREFIX = struct.Struct("<16sIQ")
_CHECKSUM = struct.Struct("<I")
_LINK = specs.Spec((), np.int64)


class Header(NamedTuple):
    """What a file says about its rows.

    Attributes:
        rows: How many the file holds.
        capacity: The pool's capacity.
        written: How many rows the pool had taken in all.
        tails: `(stream, serial)` of the newest row of each open episode.
        token: Identifies this file.
        follows: The token of the file saved before, or `""` if this one starts at row 0.
    """

    rows: int
    capacity: int
    written: int
    tails: list[tuple[int, int]]
    token: str
    follows: str


class Archive(NamedTuple):
    """A checked file. The arrays are read-only views of it."""

    header: Header
    layout: Layout
    links: Array
    leaves: list[Array]


def write(path: files.PathLike, header: Header, layout: Layout, ring: Ring) -> None:
    """Writes the ring's newest `header.rows` rows atomically."""
    text = json.dumps({**header._asdict(), "fields": specs.to_json(layout.nest)}).encode()
    arrays = [ring.links(ring.newest_slots(header.rows))]
    arrays += [column[span] for column in ring.columns for span in ring.newest_spans(header.rows)]
    parts: list[Any] = [_PREFIX.pack(_MAGIC, VERSION, len(text)), text]
    for array in arrays:
        parts.append(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8))
    checksum = 0
    with files.atomic_path(path) as scratch, scratch.open("wb") as file:
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


def read(path: files.PathLike) -> Archive:
    """Checks a file and maps it into memory.

    Raises:
        ValueError: The file is foreign, newer, truncated or damaged.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        prefix = file.read(_PREFIX.size)
        if not prefix.startswith(_MAGIC):
            raise ValueError(f"{path} is not a replay pool file.")
        if len(prefix) < _PREFIX.size:
            raise ValueError(f"{path} is truncated: it has only {size} bytes.")
        _, version, length = _PREFIX.unpack(prefix)
        if version != VERSION:
            raise ValueError(
                f"{path} has format version {version}; this tfpolicies reads version {VERSION}."
            )
        offset = _PREFIX.size + length
        _check_size(path, size, offset, fits=offset <= size)
        try:
            header, layout = _parse(file.read(length))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} has a damaged header: {error!r}") from None
        columns = [_LINK, *layout.specs]
        lengths = [header.rows * spec.size * spec.dtype.itemsize for spec in columns]
        declared = offset + sum(lengths) + _CHECKSUM.size
        _check_size(path, size, declared, fits=declared == size)
        data = np.asarray(np.memmap(file, np.uint8, "r"))

    end = size - _CHECKSUM.size
    if _CHECKSUM.pack(zlib.crc32(data[:end].data)) != data[end:].tobytes():
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    arrays = []
    for spec, length in zip(columns, lengths):
        flat = data[offset : offset + length].view(spec.dtype.newbyteorder("<"))
        arrays.append(flat.reshape(header.rows, *spec.shape))
        offset += length
    if arrays[0].min(initial=0) < LOST:
        raise ValueError(f"{path} is damaged: its episode links are invalid.")
    return Archive(header, layout, arrays[0], arrays[1:])


def _check_size(path: files.PathLike, size: int, declared: int, fits: bool) -> None:
    if not fits:
        raise ValueError(
            f"{path} is truncated or damaged: it declares {declared} bytes and has {size}."
        )


def _parse(text: bytes) -> tuple[Header, Layout]:
    data = json.loads(text)
    header = Header(*(data[name] for name in Header._fields))
    tails = [(stream, serial) for stream, serial in header.tails]
    numbers = [header.rows, header.capacity, header.written, *(n for tail in tails for n in tail)]
    if not all(isinstance(number, int) for number in numbers):
        raise TypeError("its sizes must be integers")
    if not 0 <= header.rows <= min(header.capacity, header.written) or header.written >= 2**62:
        raise ValueError(f"{header.rows} of {header.written} rows, capacity {header.capacity}")
    if not all(0 <= serial < header.written for _, serial in tails):
        raise ValueError("an open episode lies outside the pool")
    return header._replace(tails=tails), Layout(specs.from_json(data["fields"]), "rows")
