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
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies._system import files
from tfpolicies.replay import inputs
from tfpolicies.replay.frames import Column, Frames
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
        size = os.fstat(file.fileno()).st_size
        prefix = file.read(_PREFIX.size)
        if not prefix.startswith(_MAGIC):
            raise ValueError(f"{path} is not a replay pool file.")
        if len(prefix) < _PREFIX.size:
            raise ValueError(f"{path} is truncated: it has only {size} bytes.")
        _, version, length = _PREFIX.unpack(prefix)
        if not 1 <= version <= VERSION:
            raise ValueError(
                f"{path} has format version {version}; this tfpolicies reads up to {VERSION}."
            )
        offset = _PREFIX.size + length
        _check_size(path, size, offset, fits=offset <= size)
        try:
            described = json.loads(file.read(length))
            header, layout = _parse(described)
            cuts = described.get("frames") or [None] * len(layout.specs)
            sections = list(_sections(header, layout, cuts, described.get("priorities", 0)))
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{path} has a damaged header: {error!r}") from None
        lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in sections]
        declared = offset + sum(lengths) + _CHECKSUM.size
        _check_size(path, size, declared, fits=declared == size)
        data = np.asarray(np.memmap(file, np.uint8, "r"))

    end = size - _CHECKSUM.size
    if _CHECKSUM.pack(zlib.crc32(data[:end].data)) != data[end:].tobytes():
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    arrays = []
    for (shape, dtype), length in zip(sections, lengths):
        arrays.append(data[offset : offset + length].view(dtype).reshape(shape))
        offset += length
    links, *stored, priorities = arrays
    if links.min(initial=0) < LOST:
        raise ValueError(f"{path} is damaged: its episode links are invalid.")
    if not inputs.are_priorities(priorities).all():
        raise ValueError(f"{path} is damaged: its priorities are invalid.")
    return Archive(header, layout, links, _leaves(path, layout, cuts, iter(stored)), priorities)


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
    stored = min(header.written, header.capacity)
    if not isinstance(priorities, int) or priorities not in (0, stored + 1):
        raise ValueError(f"{priorities} priorities for {stored} rows")
    yield (priorities,), _PRIORITY


def _leaves(
    path: files.PathLike, layout: Layout, cuts: list[Any], arrays: Iterator[Array]
) -> list[Column]:
    leaves: list[Column] = []
    table: list[bytes] = []
    for spec, cut in zip(layout.specs, cuts):
        if cut is None:
            leaves.append(next(arrays))
            continue
        table += [frame.tobytes() for frame in next(arrays)]
        indices = next(arrays)
        column, sizes = Frames(spec, cut[0], len(indices)), np.fromiter(map(len, table), np.int64)
        if ((indices < 0) | (indices >= len(table))).any() or (
            sizes[indices] != column.frame_bytes
        ).any():
            raise ValueError(f"{path} is damaged: its rows name frames that it lacks.")
        column.held = np.array(table, object)[indices]
        leaves.append(column)
    return leaves


def _check_size(path: files.PathLike, size: int, declared: int, fits: bool) -> None:
    if not fits:
        raise ValueError(
            f"{path} is truncated or damaged: it declares {declared} bytes and has {size}."
        )


def _parse(data: dict[str, Any]) -> tuple[Header, Layout]:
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
