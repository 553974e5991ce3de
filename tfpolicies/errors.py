"""Checks on the values of tensors, which become `ValueError`s wherever they can."""

from __future__ import annotations

import re

import tensorflow as tf

_FAILED_ASSERTION = re.compile(r"assertion failed: \[(.*)\]")


def require(condition: tf.Tensor, message: str) -> None:
    """Fails with `message` unless `condition` holds everywhere.

    XLA and LiteRT cannot run assertions, so callers also turn bad rows into NaN.
    """
    if tf.executing_eagerly():
        if not tf.reduce_all(condition):
            raise ValueError(message)
    elif not under_xla():
        # The raw op, since tf.debugging.Assert wraps it in a slow conditional.
        tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])


def under_xla() -> bool:
    """Whether the graph that is being traced is for XLA, which drops assertions."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def as_value_error(error: tf.errors.InvalidArgumentError) -> Exception:
    """The `ValueError` that a failed `require` in a graph stands for, else `error`."""
    match = _FAILED_ASSERTION.search(error.message)
    return ValueError(match[1]) if match else error
