"""The pool's file format.

    magic | version (uint32) | header length (uint64) | JSON | links | leaves | priorities | CRC-32

Numbers are little-endian. The int64 links and each leaf are raw arrays, oldest row first. The
header fixes the file's length, so a false size is found before anything is allocated.

A leaf with an entry `[axis, count]` in the header's `frames` is cut into frames. It is stored as
the `count` frames that are new to the file, and then int64 `[rows, frames in a row]`: the index of
each frame among the file's. The header's `priorities` counts the float64 numbers of
`Priorities.to_array`. Version 1 is the same without these two entries.
"""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies._system import files, formats
from tfpolicies.replay.frames import Column, Frames
from tfpolicies.replay.priorities import are_priorities
from tfpolicies.replay.ring import LOST, Ring
from tfpolicies.specs import Array

VERSION = 2
_MAGIC = b"tfpolicies pool\n"
_PREFIX = struct.Struct("<16sIQ")
_CHECKSUM = struct.Struct("<I")
_INDEX, _PRIORITY = np.dtype("<i8"), np.dtype("<f8")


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

    @property
    def stored(self) -> int:
        """How many rows the pool held."""
        return min(self.written, self.capacity)


class Archive(NamedTuple):
    """A checked file. The arrays are read-only views of it."""

    header: Header
    layout: Layout
    links: Array
    leaves: list[Column]
    priorities: Array


def write(
    file: IO[bytes], header: Header, layout: Layout, ring: Ring, priorities: Array | None = None
) -> None:
    """Writes the ring's `header.rows` rows that came before the serial `header.written`."""
    start = header.written - header.rows
    slots = np.arange(start, header.written) % ring.capacity
    body: list[Any] = [ring.links(slots)]
    cuts: list[tuple[int | None, int] | None] = []
    table: dict[bytes, int] = {}
    for column in ring.columns:
        if isinstance(column, Frames):
            before, held = len(table), column.held[slots].flat
            indices = np.fromiter((table.setdefault(frame, len(table)) for frame in held), np.int64)
            body += [*list(table)[before:], indices]
            cuts.append((column.axis, len(table) - before))
        else:
            body += [column[span] for span in ring.spans(start, header.written)]
            cuts.append(None)
    priorities = np.zeros(0) if priorities is None else priorities
    more = {"fields": specs.to_json(layout.nest), "frames": cuts, "priorities": len(priorities)}
    text, checksum = json.dumps({**header._asdict(), **more}).encode(), 0
    for part in (_PREFIX.pack(_MAGIC, VERSION, len(text)), text, *body, priorities):
        if isinstance(part, np.ndarray):
            part = part.astype(part.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8).data
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(_CHECKSUM.pack(checksum))


def read(path: files.PathLike) -> Archive:
    """Checks a file and maps it into memory.

    Raises:
        ValueError: The file is foreign, newer, truncated or damaged.
    """
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise formats.FormatError(f"{path} is not a replay pool file.")
        data = np.asarray(np.memmap(file, np.uint8, "r"))
    with formats.reading(path, "has a damaged header", repr):
        _, version, length = _PREFIX.unpack_from(data.data)
        formats.check_version(version, VERSION, path)
        offset = _PREFIX.size + length
        described = json.loads(data[_PREFIX.size : offset].tobytes())
        header, layout = _parse(described)
        cuts = described.get("frames") or [None] * len(layout.specs)
        sections = list(_sections(header, layout, cuts, described.get("priorities", 0)))
    with formats.reading(path, "is truncated or damaged"):
        lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in sections]
        end = offset + sum(lengths)
        if end + _CHECKSUM.size != len(data):
            raise ValueError(f"it declares {end + _CHECKSUM.size} bytes and has {len(data)}.")
        if _CHECKSUM.pack(zlib.crc32(data[:end].data)) != data[end:].tobytes():
            raise ValueError("its checksum does not match.")
        parts = np.split(data[offset:end], np.cumsum(lengths[:-1]))
        links, *stored, priorities = (
            part.view(dtype).reshape(shape) for part, (shape, dtype) in zip(parts, sections)
        )
        if links.min(initial=0) < LOST:
            raise ValueError("its episode links are invalid.")
        if not are_priorities(priorities).all():
            raise ValueError("its priorities are invalid.")
        return Archive(header, layout, links, _leaves(layout, cuts, iter(stored)), priorities)


def _sections(
    header: Header, layout: Layout, cuts: list[Any], priorities: int
) -> Iterator[tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and the dtype of each array in the file."""
    yield (header.rows,), _INDEX
    for spec, cut in zip(layout.specs, cuts, strict=True):
        if cut is None:
            yield (header.rows, *spec.shape), spec.dtype.newbyteorder("<")
            continue
        axis, count = cut
        if axis not in (None, 0, -1) or not isinstance(count, int) or count < 0 or not spec.size:
            raise ValueError(f"frames {cut} for {spec}")
        column = Frames(spec, axis, 0)
        yield (count, column.frame_bytes), np.dtype(np.uint8)
        yield (header.rows, column.held.shape[1]), _INDEX
    if not isinstance(priorities, int) or priorities not in (0, header.stored + 1):
        raise ValueError(f"{priorities} priorities for {header.stored} rows")
    yield (priorities,), _PRIORITY


def _leaves(layout: Layout, cuts: list[Any], arrays: Iterator[Array]) -> list[Column]:
    leaves: list[Column] = []
    table: list[bytes] = []
    for spec, cut in zip(layout.specs, cuts):
        if cut is None:
            leaves.append(next(arrays))
            continue
        table += [frame.tobytes() for frame in next(arrays)]
        indices = next(arrays)
        column, sizes = Frames(spec, cut[0], len(indices)), np.fromiter(map(len, table), np.int64)
        is_listed = ((indices >= 0) & (indices < len(table))).all()
        if not is_listed or (sizes[indices] != column.frame_bytes).any():
            raise ValueError("its rows name frames that it lacks.")
        column.held = np.array(table, object)[indices]
        leaves.append(column)
    return leaves


def _parse(data: dict[str, Any]) -> tuple[Header, Layout]:
    header = Header(*(data[name] for name in Header._fields))
    tails = [(stream, serial) for stream, serial in header.tails]
    numbers = [header.rows, header.capacity, header.written, *(n for tail in tails for n in tail)]
    if not all(isinstance(number, int) for number in numbers):
        raise TypeError("its sizes must be integers")
    if not 0 <= header.rows <= header.stored or header.written >= 2**62:
        raise ValueError(f"{header.rows} of {header.written} rows, capacity {header.capacity}")
    if not all(0 <= serial < header.written for _, serial in tails):
        raise ValueError("an open episode lies outside the pool")
    return header._replace(tails=tails), Layout(specs.from_json(data["fields"]), "rows")
