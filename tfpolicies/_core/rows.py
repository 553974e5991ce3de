"""Rows, which are all that policies, networks and heads ever see: tensors with one batch axis.

Here are what is done to any rows, and the one rule for a valid one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import examples
from tfpolicies._core.layout import Layout, working_dtype, working_layout
from tfpolicies._system import compat
from tfpolicies.specs import Array, Nest, Path, Space, Spec

# The size of an axis: a scalar tensor where it is unknown while tracing.
Size: TypeAlias = "int | tf.Tensor"
# A checked value. Arrays stay arrays, which spares eager calls a conversion.
Leaf: TypeAlias = "Array | tf.Tensor"
# A graph takes time to trace, optimise and convert for each of its operations. So many small leaves
# that are alike are stacked, and share a few operations.
_FEWEST = 4  # For fewer leaves, stacking saves next to nothing.
_LARGEST = 1024  # Copying a larger leaf would slow each step.
_MOST_AXES = 2  # With the batch and the stack, that is the four that all of LiteRT's kernels take.


class Timeline(NamedTuple):
    """`N` rows are `B` sequences of `T` steps: step `t` of sequence `b` is row `b T + t`.

    Feed-forward layers thus need no time axis, and a recurrent one recovers it from this.

    Attributes:
        first: bool `[B, T]`; the state is reset before these steps.
        valid: bool `[B, T]` or `None`; the state stands still over the other steps.
        every_state: Whether `scan` returns the state after each step, `[N, ...]`.
    """

    first: tf.Tensor
    valid: tf.Tensor | None
    every_state: bool = False


class RowChecks(tuple[()]):
    """What the rows of one call must satisfy.

    A live call asserts these conditions. XLA and LiteRT cannot, so there a bad row gets NaN, and
    an export may give each row's verdict as an output.

    One that `collecting` did not make asserts each condition at once. It is an empty tuple, so
    that a wrapper can map over its `Rows`, and such a copy is one of those.

    Attributes:
        conditions: Pairs of messages and of booleans: `[N]` for one message, `[N, K]` for `K`.
        observed: The leaves of the call's observation.
    """

    conditions: list[tuple[Sequence[str], tf.Tensor]]
    observed: Sequence[tf.Tensor] = ()
    _graph: tf.Graph | None = None

    @classmethod
    def collecting(cls) -> RowChecks:
        """One that leaves the conditions to its caller."""
        checks = cls()
        checks.conditions, checks._graph = [], tf.compat.v1.get_default_graph()
        return checks

    def about(self, leaves: Iterable[tf.Tensor]) -> RowChecks:
        """The checks for a condition on these leaves, whose rows a wrapper may have changed."""
        return self if {*map(id, leaves)} <= {*map(id, self.observed)} else RowChecks()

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


class Rows(NamedTuple):
    """What a policy's pure methods take: checked tensors with one batch axis, `[N, ...]`.

    Floats are float32. Booleans, uint8 and int32 keep their dtype, and other integers are int64.

    Attributes:
        observation: The observations, in the space's structure.
        state: The state before them, already reset where an episode starts: `[N, ...]`, or
            `[B, ...]` with a timeline.
        temperature: `None` for 1, a tensor `[N]`, or a nest of them like the action.
        info: The `Step.info` of steps that are being scored again, if it was given.
        timeline: `None` if the rows are separate steps. Under `unroll`, it says that they are
            `B` sequences of `T` steps; `scan` deals with both.
        checks: Where the step notes the rows that it refuses, for its caller.
    """

    observation: Nest
    state: Nest = ()
    temperature: Nest = None
    info: Nest = None
    timeline: Timeline | None = None
    checks: RowChecks = RowChecks()

    @property
    def size(self) -> int | tf.Tensor:
        """`N`, as an int if it is known."""
        return shape_of(tree.flatten(self.observation)[0])[0]

    def scan(
        self, step: Callable[[Nest, Nest], tuple[Nest, Nest]], inputs: Nest, state: Nest
    ) -> tuple[Nest, Nest]:
        """Carries a state through the rows, with the resets and the padding of `unroll`.

        Args:
            step: `step(inputs, state) -> (outputs, state)` for one step of each sequence.
            inputs: Tensors `[N, ...]`.
            state: All of `rows.state`, or a part of it.

        Returns:
            The outputs `[N, ...]`, and the state after the last step.
        """
        return scan_sequences(step, inputs, state, self.timeline)


def example_rows(
    observation: Space, state: Space = (), bounded: Mapping[Path, Spec] | None = None
) -> Rows:
    """One valid row in the initial state, to build weights and to learn shapes from.

    `bounded` is as for `examples.with_valid_bounds`.
    """
    zeros = working_layout(Layout(state, "state")).zeros([1])
    row = valid_row(Layout(observation, "observation"), bounded)
    return Rows(row, tree.map_structure(tf.constant, zeros))


def valid_row(layout: Layout, bounded: Mapping[Path, Spec] | None = None) -> Nest:
    """Tensors `[1, ...]` in working dtypes, in which every mask allows everything."""
    return layout.map(
        lambda spec, leaf: tf.constant(leaf.astype(working_dtype(spec))),
        examples.with_valid_bounds(layout, examples.example(layout, [1]), bounded or {}),
    )


def shape_of(tensor: Leaf) -> list[Size]:
    """The sizes of the axes: ints where they are known, else scalar tensors."""
    known = list(tensor.shape)
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(known)]


def rebatch(nest: Nest, rank: int, batch_shape: Sequence[Size]) -> Nest:
    """Reshapes the first `rank` axes of every leaf to `batch_shape`."""

    def reshape(leaf: Leaf) -> tf.Tensor:
        if rank == len(batch_shape) == 1:
            return tf.convert_to_tensor(leaf)
        return tf.reshape(leaf, [*batch_shape, *leaf.shape[rank:]])

    return tree.map_structure(reshape, nest)


def select_rows(condition: tf.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """Row by row, `chosen` where the `[N]` condition holds and `otherwise` elsewhere."""

    def where(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        if first.dtype == tf.uint8:  # LiteRT cannot select these.
            return tf.cast(where(tf.cast(first, tf.int32), tf.cast(second, tf.int32)), tf.uint8)
        rank = max(len(first.shape), len(second.shape))
        aligned = tf.reshape(condition, [-1, *[1] * (rank - 1)]) if rank > 1 else condition
        return tf.where(aligned, first, second)

    return tree.map_structure(where, chosen, otherwise)


def reset_state(first: tf.Tensor, state: Nest) -> Nest:
    """Puts the initial state, which is all zeros, in the rows that are `first`."""
    return select_rows(first, tree.map_structure(tf.zeros_like, state), state)


def scan_sequences(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    inputs: Nest,
    state: Nest,
    timeline: Timeline | None,
) -> tuple[Nest, Nest]:
    """Runs `step(inputs, state) -> (outputs, state)` along time in one graph loop.

    Inputs and outputs are flat rows `[N, ...]`, and the state is `[B, ...]`. Without a
    timeline, each row is a sequence of one step. Returns every step's outputs, and the state
    after the last step.
    """
    if timeline is None:
        return step(inputs, state)

    def swap_batch_and_time(leaf: tf.Tensor) -> tf.Tensor:
        return tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])

    def advance(carried: tuple[Nest, Nest], now: dict[str, Nest]) -> tuple[Nest, Nest]:
        before = carried[1]
        outputs, after = step(now["inputs"], reset_state(now["first"], before))
        return outputs, select_rows(now["valid"], after, before) if "valid" in now else after

    steps = {"inputs": rebatch(inputs, 1, shape_of(timeline.first))}
    steps["first"] = timeline.first
    if timeline.valid is not None:
        steps["valid"] = timeline.valid
    steps = tree.map_structure(swap_batch_and_time, steps)
    # tf.scan needs initial outputs of the right structure, which one extra step supplies.
    example, _ = step(tree.map_structure(lambda leaf: leaf[0], steps["inputs"]), state)
    start = tree.map_structure(tf.zeros_like, example), state
    outputs, states = tf.scan(advance, steps, start)
    rows = [tf.size(timeline.first) if None in timeline.first.shape else -1]

    def as_rows(nest: Nest) -> Nest:
        return rebatch(tree.map_structure(swap_batch_and_time, nest), 2, rows)

    if timeline.every_state:
        return as_rows(outputs), as_rows(states)
    return as_rows(outputs), tree.map_structure(lambda leaf: leaf[-1], states)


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
    for group in stack_groups(layout.specs, checked):
        spec, values = stack_specs(layout.specs, group), stack_leaves(leaves, group)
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
            for index, leaf in zip(group, unstack_leaves(safe, group), strict=True):
                leaves[index] = leaf
    return layout.unflatten(leaves)


def stack_groups(
    specs: Sequence[Spec], indices: Iterable[int], key: Callable[[int], Hashable] = lambda _: None
) -> list[list[int]]:
    """Splits `indices` into groups to stack, in the order of their first leaves.

    A group's leaves share their shape, dtype, kind and `key`. Any other leaf is a group of one.
    """
    alike: dict[Hashable, list[int]] = {}
    for index in indices:
        spec = specs[index]
        is_small = spec.size <= _LARGEST and len(spec.shape) <= _MOST_AXES
        traits = (spec.shape, spec.dtype, spec.kind, key(index)) if is_small else index
        alike.setdefault(traits, []).append(index)
    found = []
    for group in alike.values():
        found += [group] if len(group) >= _FEWEST else [[index] for index in group]
    return sorted(found)


def stack_leaves(leaves: Sequence[tf.Tensor], group: Sequence[int]) -> tf.Tensor:
    """A group's rows as `[N, len(group), ...]`. A lone leaf stays as it is."""
    return leaves[group[0]] if len(group) == 1 else tf.stack([leaves[i] for i in group], axis=1)


def stack_specs(specs: Sequence[Spec], group: Sequence[int]) -> Spec:
    """The spec of a row of `stack_leaves`."""
    first = specs[group[0]]
    if len(group) == 1:
        return first
    low, high = np.stack([specs[i].low for i in group]), np.stack([specs[i].high for i in group])
    return Spec(low.shape, first.dtype, low, high, first.kind)


def unstack_leaves(stacked: tf.Tensor, group: Sequence[int]) -> list[tf.Tensor]:
    """Reverses `stack_leaves`."""
    if len(group) == 1:
        return [stacked]
    # LiteRT cannot unstack int64, nor split it unless it is given the sizes.
    return [tf.squeeze(part, [1]) for part in tf.split(stacked, [1] * len(group), axis=1)]


def _require_columns(passes: tf.Tensor, messages: Sequence[str]) -> None:
    if len(messages) == 1:
        require(passes, messages[0])
        return
    # One assertion could look its message up, but then XLA could not compile a loaded export.
    columns = tf.unstack(tf.reduce_all(passes, 0), len(messages))
    for column, message in zip(columns, messages, strict=True):
        require(column, message)
