"""Reads other projects' pickles without importing or calling anything that they name.

A pickle never reaches NumPy's own constructors, which accept object dtypes and any size.
Inert stand-ins record what it asks for, and arrays are built from the bytes that are there.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

# What malformed opcodes, arguments and states raise.
MALFORMED = (
    *(ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError),
    *(EOFError, pickle.UnpicklingError),
)


class Inert:
    """Stands for an object. Its class stands for the class or function that would have made it.

    Attributes:
        name: That class or function, as `module.name`.
        arguments: What it would have been called with.
        state: What would then have been set, usually a dict of attributes; or `None`.
    """

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> Inert:
        return Inert(*arguments)  # cloudpickle calls the result of a call.

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _Dict(dict[Any, Any]):
    """For an `OrderedDict`, whose attributes are dropped."""

    def __setstate__(self, state: Any) -> None:
        pass


class _Dtype(Inert):
    def build(self) -> np.dtype[Any]:
        code, order = self.arguments[0], self.state[1]
        if not re.fullmatch(r"[<>|=][biuf]\d+", order + code):
            raise ValueError(f"its dtype {code} is not boolean or numeric")
        return np.dtype(order + code)


class _Scalar(Inert):
    def build(self) -> npt.NDArray[Any]:
        dtype, data = self.arguments
        return np.frombuffer(data, _Dtype.build(dtype)).reshape(())


class _Array(Inert):
    def build(self) -> npt.NDArray[Any]:
        if self.state is not None:
            _, shape, dtype, is_fortran, data = self.state
        else:  # Protocol 5.
            data, dtype, shape, order, *axes = self.arguments
            is_fortran = order == "F"
            if order == "K":  # Stored in the order of its memory, which is neither C's nor F's.
                return np.frombuffer(data, _Dtype.build(dtype)).reshape(shape).transpose(axes[0])
        return np.frombuffer(data, _Dtype.build(dtype)).reshape(
            shape, order="F" if is_fortran else "C"
        )


_KNOWN: dict[str, type] = {
    "collections.OrderedDict": _Dict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Inert,
    "numpy.core.multiarray.scalar": _Scalar,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _Array,
}
_MOST_NAMES = 1000


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: io.BytesIO, objects: bool, persistent: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(data)
        self._objects, self._persistent = objects, persistent
        self._stand_ins: dict[str, type] = {}

    def persistent_load(self, reference: Any) -> Any:
        if self._persistent is None:
            raise ValueError("it refers to data outside itself")
        return self._persistent(reference)

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if path not in _KNOWN and not self._objects:
            raise ValueError(f"it holds {module}.{name}, not only arrays and plain containers")
        if len(self._stand_ins) > _MOST_NAMES:
            raise ValueError(f"it names over {_MOST_NAMES} classes and functions")
        if path not in self._stand_ins:
            # A class of this pickle's own, so that nothing that it does to the class outlives it.
            self._stand_ins[path] = type("Inert", (_KNOWN.get(path, Inert),), {"name": path})
        return self._stand_ins[path]


def load(
    data: io.BytesIO, *, objects: bool = False, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle in `data`, as plain containers. Pass their leaves to `to_array`.

    Args:
        data: It is left at the end of that pickle.
        objects: Whether other objects become `Inert` ones. By default they are refused.
        persistent: What a reference to data outside the pickle becomes.

    Raises:
        ValueError: The pickle is damaged or refused. The message is a clause that says why.
    """
    try:
        start = data.tell()
        end = _scan(data)
        data.seek(start)
        loaded = _Unpickler(data, objects, persistent).load()
        data.seek(end)
        return loaded
    except MALFORMED as error:
        raise ValueError(str(error)) from None


def to_array(leaf: object, name: str) -> npt.NDArray[Any]:
    """The array that a leaf of `load`'s result stands for."""
    if not isinstance(leaf, _Array):
        raise ValueError(f"{name}: expected a pickled array, got {type(leaf).__name__}.")
    try:
        return leaf.build()
    except MALFORMED as error:
        raise ValueError(f"{name}: not a usable array: {error}.") from None


def plain(leaf: Any) -> Any:
    """A NumPy array, number or dtype for its stand-in. Anything else stays as it is."""
    if isinstance(leaf, _Scalar):
        return leaf.build().item()
    return leaf.build() if isinstance(leaf, (_Array, _Dtype)) else leaf


def _scan(data: io.BytesIO) -> int:
    """Finds the pickle's end. The unpickler allocates what a size declares; this scan does not."""
    size = len(data.getbuffer())
    if data.getbuffer()[data.tell() : data.tell() + 1] != pickle.PROTO:
        raise ValueError("it is not a binary pickle")
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        limit = count if opcode.name.endswith("PUT") else size if opcode.name == "FRAME" else None
        if limit is not None and (argument or 0) > limit:
            raise ValueError(f"it declares an impossible size, {argument}")
        if opcode.name.startswith("EXT"):  # The unpickler may answer these from a global cache.
            raise ValueError("it uses the extension registry")
    return data.tell()
