"""Reads gzipped pickles that hold only NumPy arrays and plain containers.

The pickle never reaches NumPy's own constructors, which accept object dtypes and any size.
Inert stand-ins record what it asks for, and arrays are built from the bytes that are there.
"""

from __future__ import annotations

import gzip
import io
import pickle
import pickletools
import re
import zlib
from typing import Any

import numpy as np

from tfpolicies._system import files
from tfpolicies.replay.ring import Array


class _Call:
    """Records the arguments and state of a NumPy object."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Call):
    def build(self) -> np.dtype[Any]:
        code, order = self.arguments[0], self.state[1]
        if not re.fullmatch(r"[<>|=][biuf]\d+", order + code):
            raise ValueError(f"its dtype {code} is not boolean or numeric")
        return np.dtype(order + code)


class _Array(_Call):
    def build(self) -> Array:
        if hasattr(self, "state"):
            _, shape, dtype, is_fortran, data = self.state
        else:  # Protocol 5.
            data, dtype, shape, order = self.arguments
            is_fortran = order == "F"
        return np.frombuffer(data, _Dtype.build(dtype)).reshape(
            shape, order="F" if is_fortran else "C"
        )


_ADMITTED = {
    ("collections", "OrderedDict"): dict,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Call,
    ("numpy.core.multiarray", "scalar"): _Call,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.numeric", "_frombuffer"): _Array,
}
# What malformed opcodes, arguments and states raise.
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ADMITTED:
            raise ValueError(f"it holds {module}.{name}, not only arrays and plain containers")
        return _ADMITTED[key]


def load(path: files.PathLike, max_bytes: int) -> Any:
    """The pickled containers. Pass their leaves to `to_array`.

    Raises:
        ValueError: The file is damaged, foreign, or unpacks to more than `max_bytes`.
    """
    try:
        data = _unpack(path, max_bytes)
        _check_sizes(data)
        data.seek(0)
        return _Unpickler(data).load()
    except (*_MALFORMED, pickle.UnpicklingError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as pickled arrays: {error}") from None


def to_array(leaf: object, name: str) -> Array:
    """The array that a leaf of `load`'s result stands for."""
    if not isinstance(leaf, _Array):
        raise ValueError(f"{name}: expected a pickled array, got {type(leaf).__name__}.")
    try:
        return leaf.build()
    except _MALFORMED as error:
        raise ValueError(f"{name}: not a usable array: {error}.") from None


def _unpack(path: files.PathLike, max_bytes: int) -> io.BytesIO:
    data = io.BytesIO()
    with gzip.open(path) as file:
        if file.peek(1)[:1] != pickle.PROTO:
            raise ValueError("it is not a binary pickle")
        while chunk := file.read(1 << 20):
            data.write(chunk)
            if data.tell() > max_bytes:
                raise ValueError(f"it unpacks to over {max_bytes} bytes; use a larger pool")
    return data


def _check_sizes(data: io.BytesIO) -> None:
    """The unpickler allocates what a length or a memo index declares; this scan does not."""
    size = data.tell()
    data.seek(0)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        limit = count if opcode.name.endswith("PUT") else size if opcode.name == "FRAME" else None
        if limit is not None and (argument or 0) > limit:
            raise ValueError(f"it declares an impossible size, {argument}")
