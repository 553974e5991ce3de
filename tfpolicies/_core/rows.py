"""A call's arguments as flat rows, which is all that policies, networks and heads ever see."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import errors, examples, stacks, tensors, timeline
from tfpolicies._core.arguments import Arguments, Call, batch_sizes
from tfpolicies._core.layout import Layout
from tfpolicies._core.timeline import Timeline
from tfpolicies._math import seeds
from tfpolicies._system import compat
from tfpolicies.specs import Nest, Path, Space, Spec
from tfpolicies.step import Step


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
    """

    observation: Nest
    state: Nest = ()
    temperature: Nest = None
    info: Nest = None
    timeline: Timeline | None = None

    @property
    def size(self) -> int | tf.Tensor:
        """`N`, as an int if it is known."""
        return tensors.shape(tree.flatten(self.observation)[0])[0]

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
        return timeline.scan(step, inputs, state, self.timeline)


class Unpacked(NamedTuple):
    """A checked call, with its batch axes flattened.

    Attributes:
        rows: What the policy or critic sees.
        arguments: Every argument that was given, as rows, by name.
        is_valid: bool `[N]`, false where an assertion refuses the row; `None` if none can.
        batch_shape: The call's batch shape.
    """

    rows: Rows
    arguments: dict[str, Nest]
    is_valid: tf.Tensor | None
    batch_shape: list[int | tf.Tensor]

    def unflatten(self, nest: Nest) -> Nest:
        """Rows `[N, ...]` as `[*batch_shape, ...]`."""
        return tensors.rebatch(nest, 1, self.batch_shape)

    def mark_invalid(self, values: tf.Tensor) -> tf.Tensor:
        """Puts NaN in the invalid rows, for the runtimes that drop assertions."""
        if self.is_valid is None or not values.dtype.is_floating:
            return values
        return tensors.select(self.is_valid, values, tf.constant(np.nan, values.dtype))

    def noise(self, size: int) -> tf.Tensor | None:
        """Standard normal noise `[N, size]`: from the call's seeds, or else fresh."""
        if not size:
            return None
        if "seed" in self.arguments:
            return seeds.normal(self.arguments["seed"], size)
        return seeds.fresh_normal([self.rows.size, size])

    def step(
        self, pure_step: Callable[[Rows, tf.Tensor | None], Step], noise: tf.Tensor | None
    ) -> Step:
        """A policy's step, greedy in the rows that ask for it and NaN in the invalid ones."""
        step = pure_step(self.rows, noise)
        if "deterministic" in self.arguments:
            step = tensors.select(self.arguments["deterministic"], pure_step(self.rows, None), step)
        action, log_prob = tree.map_structure(self.mark_invalid, (step.action, step.log_prob))
        return step._replace(action=action, log_prob=log_prob)


def unpack(arguments: Arguments, call: Call) -> Unpacked:
    """Flattens the batch axes, fills in and resets the state, and checks the values."""
    shape = batch_sizes(call)
    given = {}
    for name, leaves in call.leaves.items():
        rank = call.batch_rank(name)
        flat = tensors.rebatch(leaves, rank, [math.prod(shape[:rank])])
        given[name] = arguments.working[name].unflatten(flat)
    state = given.get("state")
    if state is None:
        size = math.prod(shape[: call.batch_rank("state")])
        state = arguments.working["state"].map(lambda s: tf.zeros([size, *s.shape], s.dtype))
    sequences = None
    if call.sequence:
        first, valid = (given.get(name) for name in ("first", "valid"))
        first = tf.zeros(shape, tf.bool) if first is None else tf.reshape(first, shape)
        sequences = Timeline(first, None if valid is None else tf.reshape(valid, shape))
        if valid is not None:  # Padding may hold anything, so a valid row takes its place.
            for name in given.keys() & {"observation", "action"}:
                bounded = arguments.bounded if name == "observation" else None
                row = _one_row(arguments.spaces[name], bounded)
                given[name] = tensors.select(valid, given[name], row)
    elif "first" in given and "state" in given:
        state = tensors.reset(given["first"], state)
    temperature = given.get("temperature", given.get("temperatures"))
    observation, is_valid = _check_values(arguments.spaces["observation"], given["observation"])
    rows = Rows(observation, state, temperature, given.get("info"), sequences)
    if "state" in given:
        is_valid = _both(is_valid, _check_state(arguments.spaces["state"], state, sequences))
    if temperature is not None and compat.under_xla():  # Else it is refused by now.
        for leaf in tree.flatten(temperature):
            is_valid = _both(is_valid, (leaf > 0) & (leaf < np.inf))
    return Unpacked(rows, given, is_valid, shape)


def example_rows(
    observation: Space, state: Space = (), bounded: Mapping[Path, Spec] | None = None
) -> Rows:
    """One valid row in the initial state, to build weights and to learn shapes from.

    `bounded` is as for `examples.with_valid_bounds`.
    """
    zeros = tensors.working_layout(Layout(state, "state")).zeros([1])
    row = _one_row(Layout(observation, "observation"), bounded)
    return Rows(row, tree.map_structure(tf.constant, zeros))


def _one_row(layout: Layout, bounded: Mapping[Path, Spec] | None = None) -> Nest:
    return layout.map(
        lambda spec, leaf: tf.constant(leaf.astype(tensors.working_dtype(spec))),
        examples.with_valid_bounds(layout, examples.example(layout, [1]), bounded or {}),
    )


def _both(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _check_state(layout: Layout, state: Nest, sequences: Timeline | None) -> tf.Tensor | None:
    """Asserts that the floats of the state are finite, and returns the rows that pass."""
    # Only floats are checked: the initial zeros need not lie within a category's range.
    floats = Layout(layout.map(lambda spec: Spec(spec.shape, spec.dtype)), layout.name)
    if sequences is None:
        return _check_values(floats, state)[1]
    _, passes = _check_values(floats, tensors.reset(sequences.first[:, 0], state))
    if passes is None:
        return None
    return tf.reshape(tf.broadcast_to(passes[:, None], tensors.shape(sequences.first)), [-1])


def _check_values(layout: Layout, observation: Nest) -> tuple[Nest, tf.Tensor | None]:
    """Asserts that floats are finite and categories in range.

    Returns:
        The observation, and the rows that pass. Categories are clipped: their rows are refused
        anyway, but a lookup out of range would crash first.
    """
    leaves, is_valid = layout.flatten(observation), None
    checked = [
        index
        for index, (leaf, spec) in enumerate(zip(leaves, layout.specs, strict=True))
        if spec.size and leaf.dtype != tf.bool and (spec.is_continuous or spec.kind != "box")
    ]
    for group in stacks.groups(layout.specs, checked):
        spec, values = stacks.stack_specs(layout.specs, group), stacks.stack(leaves, group)
        axes = list(range(1 if len(group) == 1 else 2, values.shape.rank))
        if spec.is_continuous:
            # Summing is much faster than reducing booleans, and the factor rules out overflow.
            passes = tf.math.is_finite(tf.reduce_sum(values * 2.0**-32, axes) if axes else values)
        else:
            wide = tf.cast(values, tf.int64)
            low, high = spec.low.astype(np.int64), spec.high.astype(np.int64)
            passes = (wide >= low) & (wide <= high)
            passes = tf.reduce_all(passes, axes) if axes else passes
            if spec.kind == "discrete":
                clipped = tf.cast(tf.minimum(tf.maximum(wide, low), high), values.dtype)
                for index, leaf in zip(group, stacks.unstack(clipped, group), strict=True):
                    leaves[index] = leaf
        messages = [_expectation(layout.names[index], layout.specs[index]) for index in group]
        if len(group) == 1:
            errors.require(passes, messages[0])
        else:
            errors.require_each(passes, messages)
            passes = tf.reduce_all(passes, 1)
        is_valid = _both(is_valid, passes)
    return layout.unflatten(leaves), is_valid


def _expectation(name: str, spec: Spec) -> str:
    if spec.is_continuous:
        return f"{name}: expected finite numbers, got NaN or infinity."
    return f"{name}: expected values from {spec.low.min()} to {spec.high.max()}, within {spec}."
