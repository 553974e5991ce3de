"""A second task for critics: to predict how an action changes the observation."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfpolicies._core.layout import Layout
from tfpolicies.learners import defaults
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Nest
from tfpolicies.values import ActionValue

# A jump that nothing predicts must not drown the other rows.
_LARGEST_CHANGE = 5.0
# A number that moves in a smaller share of the rows, such as a contact force, is mostly jumps.
_LEAST_MOVING = 0.9


class DynamicsHeads(keras.Layer):
    """One linear layer on each critic's embedding.

    A reward is one number a step, and the change of the observation is many. Predicting it
    teaches a critic much sooner what each action does (Ota et al., 2020; Fujimoto et al., 2023).
    Only floats that are no pictures, and that change at nearly every step, are predicted. If there
    are none, the errors are zero.
    """

    def __init__(self, critics: Sequence[ActionValue]) -> None:
        super().__init__(dtype="float32")
        self._layout = layout = Layout(critics[0].observation_spec, "observation")
        self._leaves = [
            index
            for index, spec in enumerate(layout.specs)
            if spec.is_continuous and spec.size and not defaults.is_large_grid(spec)
        ]
        size = sum(layout.specs[index].size for index in self._leaves)
        self._heads = [output_layer(size, q.embedding_size, gain=1.0) for q in critics if size]
        self.built = True

    def errors(
        self, embeddings: Sequence[tf.Tensor], observation: Nest, next_observation: Nest
    ) -> tf.Tensor:
        """Each row's squared error `[N]`, averaged over the critics and the numbers."""
        if not self._heads:
            return tf.zeros_like(embeddings[0][:, 0])
        change = self._change(observation, next_observation)
        errors = [head(x) - change for head, x in zip(self._heads, embeddings, strict=True)]
        moving = tf.reduce_mean(tf.cast(change != 0, tf.float32), axis=0)
        counted = tf.cast(moving > _LEAST_MOVING, tf.float32)
        weights = counted / tf.maximum(tf.reduce_sum(counted), 1.0) / len(errors)
        return tf.reduce_sum(weights * sum(map(tf.square, errors)), axis=1)

    def _change(self, observation: Nest, next_observation: Nest) -> tf.Tensor:
        """`[N, size]`, each number in units of its own root mean square over the rows."""
        before, after = self._layout.flatten(observation), self._layout.flatten(next_observation)
        parts = [
            tf.reshape(after[index] - before[index], [-1, self._layout.specs[index].size])
            for index in self._leaves
        ]
        change = tf.concat([tf.cast(part, tf.float32) for part in parts], axis=1)
        # Scaled first, since the square of a huge or a tiny unit would leave float32.
        change = tf.math.divide_no_nan(change, tf.reduce_max(tf.abs(change), axis=0))
        scale = tf.sqrt(tf.reduce_mean(tf.square(change), axis=0))
        change = tf.math.divide_no_nan(change, scale)
        return tf.clip_by_value(change, -_LARGEST_CHANGE, _LARGEST_CHANGE)
