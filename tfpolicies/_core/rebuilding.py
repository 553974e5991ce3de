"""Tells a new model from one that is made again from its config, as a stored one is."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

_is_rebuilding = contextvars.ContextVar("is_rebuilding", default=False)


@contextlib.contextmanager
def from_config() -> Iterator[None]:
    """The context in which a model is loaded or cloned."""
    token = _is_rebuilding.set(True)
    try:
        yield
    finally:
        _is_rebuilding.reset(token)


def refuse(error: Exception) -> None:
    """Raises `error` for a new model. One that was stored before the check existed must open."""
    if not _is_rebuilding.get():
        raise error
