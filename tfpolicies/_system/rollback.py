"""Takes back what a call did, for when only the call's result is wanted."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import operator
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# The most values to watch, nearest first, and the most numbers in an array. More would be data.
_MOST = 1024
_CONTAINERS = (dict, list, set, collections.deque)
_IMMUTABLE = frozenset({bool, int, float, str, type(None)})


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and on leaving puts back their states."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def undoing_changes(owner: object) -> Iterator[None]:
    """On leaving, puts back the attributes of `owner`, even those that were changed in place.

    It follows containers, inner environments and the objects of the owner's own packages, and
    restores arrays and NumPy generators. A copy would not do: environments hold simulators and
    connections, which cannot be copied.
    """
    saved = _save(owner)
    try:
        yield
    finally:
        for value, before in saved:
            _restore(value, before)


def _save(owner: object) -> list[tuple[Any, Any]]:
    saved: dict[int, tuple[Any, Any]] = {}
    waiting: list[Any] = [owner]
    for value in waiting:
        kinds: tuple[type, type] = type(value), type(owner)
        if _is_part(*kinds):
            value = getattr(value, "__dict__", None)
        if id(value) in saved:
            continue
        if isinstance(value, np.random.Generator):
            saved[id(value)] = value, value.bit_generator.state
        elif isinstance(value, np.ndarray) and value.size <= _MOST:
            saved[id(value)] = value, value.copy()
        elif isinstance(value, _CONTAINERS) and len(value) <= _MOST:
            saved[id(value)] = value, copy.copy(value)
            mutable = [each for each in _members(value) if type(each) not in _IMMUTABLE]
            waiting += mutable[: _MOST - len(waiting)]
    return list(saved.values())


def _restore(value: Any, before: Any) -> None:
    """Writes only what has changed, since a value may be read-only or in use by another thread."""
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = before
    elif isinstance(value, np.ndarray):
        if value.tobytes() != before.tobytes():
            value[...] = before
    elif len(value) != len(before) or any(map(operator.is_not, _members(value), _members(before))):
        value.clear()
        refill = value.update if isinstance(value, (dict, set)) else value.extend
        refill(before)


def _members(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


@functools.lru_cache(maxsize=_MOST)
def _is_part(kind: type, owner: type) -> bool:
    """Whether objects of this class hold the owner's state, and not that of a library."""
    if kind is types.SimpleNamespace or callable(getattr(kind, "step", None)):
        return True
    packages = set(map(_package, owner.__mro__)) - {"gym", "gymnasium", *sys.stdlib_module_names}
    return _package(kind) in packages and not issubclass(kind, _CONTAINERS)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
