"""What the clients of a TF-Agents `PolicySaver` call a policy's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfpolicies._core.layers import Layer, register
from tfpolicies.specs import Path, Spec

ACTION, INITIAL_STATE = "action", "get_initial_state"


@register
class SaverNames(Layer):
    """An identity that keeps an imported policy's old names, through training and in its file.

    Args:
        observation: The input for each of the policy's leaves.
        action: The output for each leaf.
        state: The input and the output for each leaf.
        step_type: The input that marks an episode's first step.
        unread: The other inputs, such as the reward.
        batch_size: If it was fixed, `get_initial_state` takes no input.
        draws: Whether the old `action` drew its action, and was not greedy.
        unmatched: What else it did that ours cannot, if anything, as the end of a sentence.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        observation: Sequence[str],
        action: Sequence[str],
        state: Sequence[tuple[str, str]],
        step_type: str,
        unread: Mapping[str, Spec],
        batch_size: int | None = None,
        draws: bool = False,
        unmatched: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.observation, self.action, self.state = observation, action, state
        self.step_type, self.unread, self.batch_size = step_type, unread, batch_size
        self.draws, self.unmatched = draws, unmatched

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs


def joined(root: str, paths: Iterable[Path]) -> list[str]:
    """The names that `PolicySaver` gives by default, such as `0/observation/goal`."""
    return ["/".join(map(str, (root, *path))) for path in paths]
