"""The head that puts several different items in order."""

from __future__ import annotations

from typing import Any, Literal

import keras
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies._system import checks
from tfpolicies.distributions.categorical import PlackettLuce, item_count
from tfpolicies.heads.head import Head
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Key, Spec


@register
class Ranking(Head):
    """Draws `k` different items of `n`, in order, for the action `MultiDiscrete([n] * k)`.

    Each item gets one score, which temperature divides. Each place is then filled by the softmax
    over the items that are left (Plackett, 1975). The greedy action is the top `k`. Its mask is
    `[n]`, one for all places, and must leave `k` items.

    Args:
        entities: The key of a set that a `networks.SetEncoder` reads. One small network then scores
            each valid entity, as for `Pointer`. Items beyond its slots are always valid. With
            `False`, a dense layer scores the items from the torso's features. Default: the set
            that has from `n - k` to `n` slots, if there is one.
        hidden_size: The width of that network's hidden layer.
        **kwargs: For `Head`.

    Attributes:
        entity_size: The width of an item's embedding, or 0 without a set. The `n` embeddings follow
            the torso's among the features. It is set before `set_up` runs.
    """

    entity_size = 0

    def __init__(
        self, entities: Key | Literal[False] | None = None, *, hidden_size: int = 64, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.entities, self.hidden_size = entities, checks.integer(hidden_size, "hidden_size")

    def set_up(self, spec: Spec, feature_size: int) -> None:
        self._count = item_count(spec)
        self._context_size = feature_size - self._count * self.entity_size
        if not self.entity_size:
            self.dense = output_layer(self._count, feature_size, cells=self.cells)
            return
        self.hidden = keras.layers.Dense(self.hidden_size, use_bias=False, dtype="float32")
        self.context = keras.layers.Dense(self.hidden_size, dtype="float32")
        self.query = output_layer(self.entity_size, self._context_size)
        self.dense = output_layer(1, self.hidden_size)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        scores = self._score_entities(features) if self.entity_size else self.dense(features)
        scores = scores if temperature is None else scores / temperature
        return PlackettLuce(scores, None if mask is None else mask[:, 0], spec=self.spec)

    def _score_entities(self, features: tf.Tensor) -> tf.Tensor:
        """The context passes its layers once, and not once for each of a thousand items."""
        context, items = features[:, : self._context_size], features[:, self._context_size :]
        items = tf.reshape(items, [-1, self._count, self.entity_size])
        hidden = tf.nn.relu(self.hidden(items) + self.context(context)[:, None])
        # How well an item suits the context is often a product, which a sum learns only slowly.
        match = tf.matmul(items, self.query(context)[:, :, None])
        return (self.dense(hidden) + match)[:, :, 0]
