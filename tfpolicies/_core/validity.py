"""The one rule for a valid row, and the conditions that a step collects for its caller.

A live call asserts them. XLA and LiteRT cannot, so there a bad row gets NaN, and an export may
give each row's verdict as an output.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfpolicies._core import stacks
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.specs import Nest, Spec

_FAILED_ASSERTION = re.compile(r"assertion failed: \[(.*)\]")


class RowChecks:
    """What the rows of one call must satisfy.

    Attributes:
        conditions: Pairs of messages and of booleans: `[N]` for one message, `[N, K]` for `K`.
    """

    def __init__(self) -> None:
        self.conditions: list[tuple[Sequence[str], tf.Tensor]] = []
        self._graph = tf.compat.v1.get_default_graph()

    def add(self, passes: tf.Tensor, *messages: str) -> None:
        """Notes a condition. One from an inner loop or function cannot leave it, so is asserted."""
        if tf.compat.v1.get_default_graph() is self._graph:
            self.conditions.append((messages, passes))
        else:
            _require_columns(passes, messages)

    def passed(self) -> tf.Tensor | None:
        """bool `[N]`: the rows that meet every condition so far; `None` if there is none."""
        rows = [x if len(texts) == 1 else tf.reduce_all(x, 1) for texts, x in self.conditions]
        return functools.reduce(operator.and_, rows) if rows else None

    def require(self) -> None:
        """Fails with the message of the first condition that some row breaks."""
        for messages, passes in self.conditions:
            _require_columns(passes, messages)


def require(condition: tf.Tensor, message: str) -> None:
    """Fails with `message` unless `condition` holds everywhere. Under XLA it does nothing."""
    if tf.executing_eagerly():
        if not tf.reduce_all(condition):
            raise ValueError(message)
    elif not compat.under_xla():
        # The raw op, since tf.debugging.Assert wraps it in a slow conditional.
        condition = tf.convert_to_tensor(condition)
        holds = condition if condition.shape.rank == 0 else tf.reduce_all(condition)
        tf.raw_ops.Assert(condition=holds, data=[message])


def require_rows(checks: RowChecks | None, passes: tf.Tensor, message: str) -> None:
    """Leaves a condition `[N]` to the caller, or asserts it for rows that came from no call."""
    if checks is None:
        require(passes, message)
    else:
        checks.add(passes, message)


def as_value_error(error: tf.errors.InvalidArgumentError) -> Exception:
    """The `ValueError` that a failed `require` in a graph stands for, else `error`."""
    match = _FAILED_ASSERTION.search(error.message)
    return ValueError(match[1]) if match else error


def is_checked(spec: Spec) -> bool:
    """Whether the rule covers a leaf: floats must be finite, and categories in range."""
    return bool(spec.size) and spec.dtype != bool and (spec.is_continuous or spec.kind != "box")


def expectation(name: str, spec: Spec) -> str:
    """The message for a leaf that breaks the rule."""
    if spec.is_continuous:
        return f"{name}: expected finite numbers, got NaN or infinity."
    return f"{name}: expected values from {spec.low.min()} to {spec.high.max()}, within {spec}."


def check_values(layout: Layout, rows: Nest, checks: RowChecks, mend: bool = False) -> Nest:
    """Adds the rule for each leaf to `checks`, and returns rows that are safe to compute with.

    Categories are clipped: their rows are refused anyway, but a lookup out of range would crash
    first. With `mend`, floats that are not finite become 1, so that a bad row's choice is legal.
    """
    leaves = layout.flatten(rows)
    checked = [index for index, spec in enumerate(layout.specs) if is_checked(spec)]
    for group in stacks.groups(layout.specs, checked):
        spec, values = stacks.stack_specs(layout.specs, group), stacks.stack(leaves, group)
        axes, safe = list(range(1 if len(group) == 1 else 2, values.shape.rank)), None
        if spec.is_continuous:
            # Summing is much faster than reducing booleans, and the factor rules out overflow.
            passes = tf.math.is_finite(tf.reduce_sum(values * 2.0**-32, axes) if axes else values)
            if mend:
                safe = tf.where(tf.math.is_finite(values), values, 1.0)
        else:
            wide = tf.cast(values, tf.int64)
            low, high = spec.low.astype(np.int64), spec.high.astype(np.int64)
            passes = (wide >= low) & (wide <= high)
            passes = tf.reduce_all(passes, axes) if axes else passes
            if spec.kind == "discrete":
                safe = tf.cast(tf.minimum(tf.maximum(wide, low), high), values.dtype)
        checks.add(passes, *(expectation(layout.names[i], layout.specs[i]) for i in group))
        if safe is not None:
            for index, leaf in zip(group, stacks.unstack(safe, group), strict=True):
                leaves[index] = leaf
    return layout.unflatten(leaves)


def _require_columns(passes: tf.Tensor, messages: Sequence[str]) -> None:
    if len(messages) == 1:
        require(passes, messages[0])
        return
    # One assertion could look its message up, but then XLA could not compile a loaded export.
    columns = tf.unstack(tf.reduce_all(passes, 0), len(messages))
    for column, message in zip(columns, messages, strict=True):
        require(column, message)
