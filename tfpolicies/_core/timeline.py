"""Runs a recurrent step over sequences that are stored as flat rows.

Layers see `N = B * T` rows, with step `t` of sequence `b` in row `b * T + t`. Feed-forward
layers thus need no time axis, and a recurrent one recovers it from a `Timeline`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
import tree

from tfpolicies._core import tensors
from tfpolicies.specs import Nest


class Timeline(NamedTuple):
    """Says that `N` rows are `B` sequences of `T` steps.

    Attributes:
        first: bool `[B, T]`; the state is reset before these steps.
        valid: bool `[B, T]` or `None`; the state stands still over the other steps.
        every_state: Whether `scan` returns the state after each step, `[N, ...]`.
    """

    first: tf.Tensor
    valid: tf.Tensor | None
    every_state: bool = False


def scan(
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
        outputs, after = step(now["inputs"], tensors.reset(now["first"], before))
        return outputs, tensors.select(now["valid"], after, before) if "valid" in now else after

    steps = {"inputs": tensors.rebatch(inputs, 1, tensors.shape(timeline.first))}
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
        return tensors.rebatch(tree.map_structure(swap_batch_and_time, nest), 2, rows)

    if timeline.every_state:
        return as_rows(outputs), as_rows(states)
    return as_rows(outputs), tree.map_structure(lambda leaf: leaf[-1], states)
