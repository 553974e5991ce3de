"""A call's arguments as flat rows, which is all that networks and heads ever see."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpolicies import errors, tensors
from tfpolicies.arguments import Arguments, Call, batch_sizes
from tfpolicies.layout import Layout
from tfpolicies.networks.timeline import Timeline
from tfpolicies.specs import Nest, Spec


class Rows(NamedTuple):
    """Tensors in working dtypes with one batch axis, `[N, ...]`.

    Attributes:
        observation: The observations.
        state: The state before them: `[N, ...]`, or `[B, ...]` with a timeline.
        temperature: `None` for 1, a tensor `[N]`, or a nest of them like the action.
        info: The `info` of the steps that are being scored again, if it was given.
        timeline: How the rows make up sequences, or `None` if they are separate steps.
    """

    observation: Nest
    state: Nest = ()
    temperature: Nest = None
    info: Nest = None
    timeline: Timeline | None = None

    @property
    def size(self) -> Any:
        """`N`, as an int if it is known."""
        return tensors.shape(tf.nest.flatten(self.observation)[0])[0]


class Unpacked(NamedTuple):
    """A call as rows, with all its arguments by name and which rows' observations are sound."""

    rows: Rows
    arguments: dict[str, Nest]
    sound: tf.Tensor | None
    batch_shape: list[Any]

    def restore(self, nest: Nest) -> Nest:
        """Gives rows the call's batch shape back."""
        return tensors.rebatch(nest, 1, self.batch_shape)

    def spoil(self, values: tf.Tensor) -> tf.Tensor:
        """NaN in the rows that an assertion refuses, for runtimes that drop assertions."""
        if self.sound is None or not values.dtype.is_floating:
            return values
        return tensors.select(self.sound, values, tf.constant(np.nan, values.dtype))


def unpack(arguments: Arguments, call: Call) -> Unpacked:
    """Flattens the batch axes, fills in and resets the state, and checks the observations."""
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
    timeline = None
    if call.sequence:
        first, valid = (given.get(name) for name in ("first", "valid"))
        first = tf.zeros(shape, tf.bool) if first is None else tf.reshape(first, shape)
        timeline = Timeline(first, None if valid is None else tf.reshape(valid, shape))
        if valid is not None:
            for name in given.keys() & {"observation", "action"}:
                harmless = arguments.spaces[name].map(_harmless)
                given[name] = tensors.select(valid, given[name], harmless)
    elif "first" in given and "state" in given:
        state = tensors.reset(given["first"], state)
    temperature = given.get("temperature", given.get("temperatures"))
    rows = Rows(given["observation"], state, temperature, given.get("info"), timeline)
    sound = _sound(arguments.spaces["observation"], rows.observation)
    if temperature is not None and errors.under_xla():  # Elsewhere it has been refused by now.
        for leaf in tf.nest.flatten(temperature):
            fine = (leaf > 0) & (leaf < np.inf)
            sound = fine if sound is None else sound & fine
    return Unpacked(rows, given, sound, shape)


def example_rows(observation: Layout, state: Nest = ()) -> Rows:
    """One valid row, to build weights and to learn shapes from."""
    zeros = tensors.working_layout(Layout(state, "state")).zeros([1])
    return Rows(observation.map(_harmless), tf.nest.map_structure(tf.constant, zeros))


def _harmless(spec: Spec) -> tf.Tensor:
    """What padding is replaced with: in range, and as a mask it allows everything."""
    return tf.constant(np.clip(1, spec.low, spec.high)[None].astype(tensors.working_dtype(spec)))


def _sound(layout: Layout, observation: Nest) -> tf.Tensor | None:
    sound = None
    for leaf, spec, name in zip(
        layout.flatten(observation), layout.specs, layout.names, strict=True
    ):
        if not spec.size or leaf.dtype == tf.bool or not (spec.is_continuous or spec.kind != "box"):
            continue
        axes = list(range(1, leaf.shape.rank))
        if spec.is_continuous:
            # Summing is much faster than reducing booleans, and the factor rules out overflow.
            fine = tf.math.is_finite(tf.reduce_sum(leaf * 2.0**-32, axes) if axes else leaf)
            expected = "finite numbers, got NaN or infinity"
        else:
            leaf = tf.cast(leaf, tf.int64)
            fine = (leaf >= spec.low.astype(np.int64)) & (leaf <= spec.high.astype(np.int64))
            fine = tf.reduce_all(fine, axes) if axes else fine
            expected = f"values from {spec.low.min()} to {spec.high.max()}, within {spec}"
        errors.require(fine, f"{name}: expected {expected}.")
        sound = fine if sound is None else sound & fine
    return sound
