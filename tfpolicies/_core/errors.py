"""Checks on the values of tensors, which become `ValueError`s wherever they can."""

from __future__ import annotations

import re

import tensorflow as tf

from tfpolicies._system import compat

_FAILED_ASSERTION = re.compile(r"assertion failed: \[(.*)\]")


def require(condition: tf.Tensor, message: str) -> None:
    """Fails with `message` unless `condition` holds everywhere.

    XLA and LiteRT cannot run assertions, so callers also turn bad rows into NaN.
    """
    if tf.executing_eagerly():
        if not tf.reduce_all(condition):
            raise ValueError(message)
    elif not compat.under_xla():
        # The raw op, since tf.debugging.Assert wraps it in a slow conditional.
        tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])


def may_drop_assertions() -> bool:
    """Whether the graph that is being traced is, or may be, for XLA."""
    return compat.under_xla() is not False


def as_value_error(error: tf.errors.InvalidArgumentError) -> Exception:
    """The `ValueError` that a failed `require` in a graph stands for, else `error`."""
    match = _FAILED_ASSERTION.search(error.message)
    return ValueError(match[1]) if match else error
