"""The recurrent torso."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
import tree

from tfpolicies._core import attributes, calls, layers, rows, training
from tfpolicies.specs import Nest, Spec

_CELLS = {"gru": keras.layers.GRUCell, "lstm": keras.layers.LSTMCell}


@layers.register
class Recurrent(attributes.FixedOnceMade, layers.Layer):
    """A torso with memory, for policies and critics. Its state starts as zeros.

    Args:
        units: The cell's size, or one size for each cell of a stack.
        cell: `"gru"` or `"lstm"`; or, in place of `units`, a Keras cell or several.
        before: An optional Keras model between the observation and the cells. Like a torso, it
            may take named inputs.
        after: An optional Keras model after the cells; it may return named embeddings.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        units: int | Sequence[int] | None = None,
        cell: str | keras.Layer | Sequence[keras.Layer] = "gru",
        *,
        before: keras.Layer | None = None,
        after: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        layers.require_layer(before, "before")
        layers.require_layer(after, "after")
        if isinstance(cell, str):
            if cell not in _CELLS or not units:
                raise ValueError(
                    f"Recurrent: expected units and cell 'gru' or 'lstm', got {units} and {cell!r}."
                )
            self.cells = [
                _CELLS[cell](size, dtype=self.dtype_policy) for size in tree.flatten(units)
            ]
        else:
            self.cells = tree.flatten(cell)
            if units is not None or not all(hasattr(each, "state_size") for each in self.cells):
                raise TypeError(
                    f"Recurrent: expected Keras cells with a state_size and no units, got {cell}."
                )
        self.before, self.after = before, after
        layers.pass_on_freezing(self)
        self.built = True

    @property
    def state_spec(self) -> tuple[Spec, ...]:
        """One float32 vector for each state of each cell."""
        sizes = tree.flatten([each.state_size for each in self.cells])
        return tuple(Spec((size,)) for size in sizes)

    def _step(self, features: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
        before, after = iter(state), []
        for cell in self.cells:
            own = [next(before) for _ in tree.flatten(cell.state_size)]
            if tree.is_nested(cell.state_size):
                own = tree.unflatten_as(cell.state_size, own)
            features, own = calls.call_layer(cell, features, own)
            after += tree.flatten(own)
        return tf.cast(features, tf.float32), tuple(tf.cast(each, tf.float32) for each in after)


def advance(
    torso: Recurrent, features: Nest, state: Nest, steps: rows.Timeline | None
) -> tuple[Nest, Nest]:
    """How a trunk runs the torso, which has no `call` since Keras could not carry its state."""
    if torso.before is not None:
        features = tf.cast(calls.call_layer(torso.before, features), tf.float32)
    with training.inference():  # Neither a loss nor a new seed could leave the loop.
        features, state = rows.scan_sequences(torso._step, features, state, steps)
    return features if torso.after is None else calls.call_layer(torso.after, features), state
