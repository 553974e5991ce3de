"""Critics that read learned embeddings of the state and the action (Fujimoto et al., 2023).

A reward is one number a step, and the next observation is many. A network that learns to predict
it finds out what each action does much sooner than a critic could.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
import tree

from tfpolicies._core import models
from tfpolicies._core.layers import Layer, register
from tfpolicies._core.rows import Rows
from tfpolicies.specs import Nest
from tfpolicies.values.critics import ActionValue


@register
class Embedder(Layer):
    """Embeds encoded rows `[N, observation_size + action_size]` as `[N, 2 * width]`.

    The first half is the state's embedding. The second predicts the next state's, given the action.
    """

    def __init__(self, observation_size: int, action_size: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.observation_size, self.width = observation_size, width
        self._state = _stack(observation_size, width, width, width)
        self._successor = _stack(width + action_size, width, width, width)
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.concat(self._embed(inputs), axis=1)

    def errors(self, inputs: tf.Tensor, next_inputs: tf.Tensor) -> tf.Tensor:
        """The mean squared error `[N]` of each row's prediction."""
        wanted = tf.stop_gradient(self._embed(next_inputs)[0])
        return tf.reduce_mean(tf.square(self._embed(inputs)[1] - wanted), axis=1)

    def _embed(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        observation, action = inputs[:, : self.observation_size], inputs[:, self.observation_size :]
        state = _of_unit_size(_through(self._state, observation))
        return state, _through(self._successor, tf.concat([state, action], axis=1))


@register
class EmbeddedValue(ActionValue):
    """`Q(s, a)`, from an `Embedder`'s embeddings and a linear map of the row itself.

    Args:
        reader: A critic without hidden layers, whose embedding is thus the encoded row.
        embedder: SAC keeps it frozen while the critic learns.
        unit: Multiplies the last layer's output. A small one makes Adam's steps as small beside
            the values, which must be far more exact than they are large.
        **kwargs: For `keras.Layer`.
    """

    def __init__(self, reader: ActionValue, embedder: Embedder, unit: float, **kwargs: Any) -> None:
        models.Model.__init__(self, **kwargs)  # The reader has the trunk.
        self.reader, self.embedder, self.unit, width = reader, embedder, unit, embedder.width
        self._direct = _stack(reader.embedding_size, width)
        # One layer in two parts, so that no gradient is worked out for the frozen embeddings.
        self._from_direct = _dense(width, width, fan_in=3 * width, use_bias=False)
        self._from_embeddings = _dense(2 * width, width, fan_in=3 * width)
        self._joined = _stack(width, width, 1)
        self.set_layouts(reader.observation_spec, reader.action_spec, ())

    @classmethod
    def on(cls, reader: ActionValue, width: int, unit: float) -> EmbeddedValue:
        """With a new embedder, for a reader of continuous actions."""
        size = sum(spec.size for spec in tree.flatten(reader.action_spec))
        return cls(reader, Embedder(reader.embedding_size - size, size, width), unit)

    @property
    def embedding_size(self) -> int:
        return 2 * self.embedder.width

    def twin(self) -> EmbeddedValue:
        """A critic with fresh weights, on the same reader and embedder."""
        return EmbeddedValue(self.reader, self.embedder, self.unit)

    def encode(self, observations: Nest, actions: Nest) -> tf.Tensor:
        """The rows that the embedder takes."""
        return self.reader.values_and_embeddings(observations, actions)[1]

    def update_normalizer(self, observations: Nest) -> None:
        self.reader.update_normalizer(observations)

    def values_of(
        self, twins: Sequence[EmbeddedValue], observations: Nest, actions: Nest
    ) -> list[tf.Tensor]:
        """Each twin's values of rows `[N, ...]`, from one pass through what they share."""
        inputs = self.encode(observations, actions)
        embeddings = self.embedder(inputs)
        return [each._values(inputs, embeddings) for each in twins]

    def _forward(self, rows: Rows, action: Nest) -> Any:
        inputs = self.encode(rows.observation, action)
        embeddings = self.embedder(inputs)
        return self._values(inputs, embeddings), embeddings, ()

    def _values(self, inputs: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
        direct = _of_unit_size(_through(self._direct, inputs))
        hidden = _elu(self._from_direct(direct) + self._from_embeddings(embeddings))
        return self.unit * _through(self._joined, hidden)[:, 0]


def _dense(inputs: int, outputs: int, fan_in: int, use_bias: bool = True) -> keras.layers.Dense:
    kernel, bias = (keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5) for _ in "kb")
    layer = keras.layers.Dense(outputs, None, use_bias, kernel, bias, dtype="float32")
    layer.build((None, inputs))
    return layer


def _stack(*sizes: int) -> list[keras.layers.Dense]:
    """Linear layers from each size to the next."""
    return [_dense(inputs, outputs, inputs) for inputs, outputs in zip(sizes, sizes[1:])]


def _through(layers: Sequence[keras.Layer], inputs: tf.Tensor) -> tf.Tensor:
    for layer in layers[:-1]:
        inputs = _elu(layer(inputs))
    return layers[-1](inputs)


def _elu(inputs: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own takes `expm1`, which is slow under XLA."""
    return tf.nn.relu(inputs) + (tf.exp(tf.minimum(inputs, 0.0)) - 1)


def _of_unit_size(features: tf.Tensor) -> tf.Tensor:
    """With a mean absolute value of 1, so that they can neither vanish nor grow."""
    return features / tf.maximum(tf.reduce_mean(tf.abs(features), axis=1, keepdims=True), 1e-8)
