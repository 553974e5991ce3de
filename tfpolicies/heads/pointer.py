"""The head that picks one entity of a set."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core import choices
from tfpolicies._core.layers import register
from tfpolicies._system import checks
from tfpolicies.heads.head import Head
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Key, Spec


@register
class Pointer(Head):
    """Picks one of the valid entities of a set that a `networks.SetEncoder` reads.

    The action is `Discrete(n)` for a set with `n` slots. One small network scores every entity,
    from its embedding and the torso's, so reordering the entities reorders the probabilities
    (Vinyals et al., 2015). With `Discrete(n + k)`, the last `k` choices point at nothing and are
    always valid: use them for "wait", and wherever the set can be empty.

    A leaf that depends on this one sees the chosen entity's embedding. Temperature divides the
    scores.

    Args:
        entities: The set's key in the observation. Default: the only set.
        hidden_size: The width of the scoring network's hidden layer.
        **kwargs: For `Head`.
    """

    def __init__(
        self, entities: Key | None = None, *, hidden_size: int = 64, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.entities, self.hidden_size = entities, checks.integer(hidden_size, "hidden_size")

    def set_up(self, spec: Spec, feature_size: int) -> None:
        """The features are those of each choice in turn, side by side."""
        if spec.is_continuous or spec.size != 1:
            raise ValueError(f"expected one Discrete choice, got {spec}.")
        self._count = int(choices.counts(spec).item())
        self._width = feature_size // self._count
        self.hidden = keras.layers.Dense(self.hidden_size, "relu", dtype="float32")
        self.hidden.build((None, self._width))
        self.dense = output_layer(1, self.hidden_size)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        scores = self.dense(self.hidden(tf.reshape(features, [-1, self._width])))
        logits = tf.reshape(scores, [-1, self._count])
        logits = logits if temperature is None else logits / temperature
        return distributions.Categorical(choices.pad(logits, self.spec), mask=mask, spec=self.spec)
