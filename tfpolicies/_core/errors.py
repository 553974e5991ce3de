"""Checks on the values of tensors, which become `ValueError`s wherever they can."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfpolicies._system import compat

_FAILED_ASSERTION = re.compile(r"assertion failed: \[(.*)\]")
_collected: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar(
    "collected", default=None
)
_unasserted: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar(
    "unasserted", default=None
)


def require(condition: tf.Tensor, message: str) -> None:
    """Fails with `message` unless `condition` holds everywhere.

    XLA and LiteRT cannot run assertions, so callers also turn bad rows into NaN.
    """
    if tf.executing_eagerly():
        if not tf.reduce_all(condition):
            raise ValueError(message)
    elif _keeps_assertions():
        # The raw op, since tf.debugging.Assert wraps it in a slow conditional.
        tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])


def require_each(conditions: tf.Tensor, messages: Sequence[str]) -> None:
    """`require` for each column of `conditions` `[N, K]`, with a message of its own."""
    if tf.executing_eagerly():
        holds = tf.reduce_all(conditions, 0).numpy()
        if not holds.all():
            raise ValueError(messages[holds.argmin()])
    elif _keeps_assertions():
        # One assertion could look its message up, but then XLA could not compile a loaded export.
        columns = tf.unstack(tf.reduce_all(conditions, 0), len(messages))
        for column, message in zip(columns, messages, strict=True):
            tf.raw_ops.Assert(condition=column, data=[message])


def require_rows(is_valid: tf.Tensor, message: str) -> None:
    """`require` for a condition `[N]` on the rows, which `collecting_rows` may take instead."""
    collected = _collected.get()
    if collected is None:
        require(is_valid, message)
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


@contextlib.contextmanager
def without_assertions() -> Iterator[None]:
    """Leaves them out of the graph being traced, for a converter that would only remove them.

    An inner `tf.function` keeps its own, since its trace may be used again.
    """
    token = _unasserted.set(tf.compat.v1.get_default_graph())
    try:
        yield
    finally:
        _unasserted.reset(token)


def _keeps_assertions() -> bool:
    return not compat.under_xla() and _unasserted.get() is not tf.compat.v1.get_default_graph()


def as_value_error(error: tf.errors.InvalidArgumentError) -> Exception:
    """The `ValueError` that a failed `require` in a graph stands for, else `error`."""
    match = _FAILED_ASSERTION.search(error.message)
    return ValueError(match[1]) if match else error
