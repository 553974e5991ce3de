"""A call's arguments as flat rows, which is all that policies, networks and heads ever see."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf
import tree

from tfpolicies._core import examples, tensors, timeline
from tfpolicies._core.layout import Layout
from tfpolicies._core.timeline import Timeline
from tfpolicies._core.validity import RowChecks
from tfpolicies.specs import Nest, Path, Space, Spec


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
        checks: Where the step notes the rows that it refuses, for its caller. Pass it on, as
            `_replace` does.
    """

    observation: Nest
    state: Nest = ()
    temperature: Nest = None
    info: Nest = None
    timeline: Timeline | None = None
    checks: RowChecks | None = None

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


def example_rows(
    observation: Space, state: Space = (), bounded: Mapping[Path, Spec] | None = None
) -> Rows:
    """One valid row in the initial state, to build weights and to learn shapes from.

    `bounded` is as for `examples.with_valid_bounds`.
    """
    zeros = tensors.working_layout(Layout(state, "state")).zeros([1])
    row = valid_row(Layout(observation, "observation"), bounded)
    return Rows(row, tree.map_structure(tf.constant, zeros))


def valid_row(layout: Layout, bounded: Mapping[Path, Spec] | None = None) -> Nest:
    """Tensors `[1, ...]` in working dtypes, in which every mask allows everything."""
    return layout.map(
        lambda spec, leaf: tf.constant(leaf.astype(tensors.working_dtype(spec))),
        examples.with_valid_bounds(layout, examples.example(layout, [1]), bounded or {}),
    )
