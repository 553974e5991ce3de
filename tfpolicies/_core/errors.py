"""Names that `validity.py` replaces."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from tfpolicies._core import validity

require, without_assertions = validity.require, contextlib.nullcontext
_collected: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar(
    "collected", default=None
)


def require_rows(
    is_valid: tf.Tensor, message: str, checks: validity.RowChecks | None = None
) -> None:
    """`require` for a condition `[N]` on the rows, which `collecting_rows` may take instead."""
    collected = _collected.get()
    if collected is None:
        validity.require_rows(checks, is_valid, message)
    else:
        collected.append(is_valid)


@contextlib.contextmanager
def collecting_rows() -> Iterator[list[tf.Tensor]]:
    """A context that lists the conditions of `require_rows`, so that one bad row fails no other."""
    collected: list[tf.Tensor] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
