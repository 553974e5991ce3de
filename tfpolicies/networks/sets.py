"""Attention over a padded set of entities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._core.attributes import FixedOnceMade
from tfpolicies._core.layers import Layer, pass_on_freezing, register
from tfpolicies._core.layout import Shape, compatible
from tfpolicies._system.checks import integer
from tfpolicies.networks.encodings import LARGEST_FEATURE
from tfpolicies.specs import Nest


class Entities(NamedTuple):
    """A set after attention. Reordering the entities reorders these alike.

    Attributes:
        embeddings: `[N, n, D]` float32, with zeros in the padding.
        valid: `[N, n]` bool.
    """

    embeddings: tf.Tensor
    valid: tf.Tensor


@register
class SetEncoder(FixedOnceMade, Layer):
    """Maps a padded set, `{"features": [N, n, F], "valid": [N, n]}`, to one vector `[N, size]`.

    A slot holds an entity where `valid` is nonzero. The entities attend to each other (Lee et
    al., 2019), and the result is made from their mean, their maximum and their number. It does
    not depend on their order or on what the padding holds, and is finite for an empty set.

    Under `normalize`, all slots share each feature's statistics, which count only valid entities.
    The same holds for a layer of your own that takes such a branch whole.

    Args:
        size: The width of each entity's embedding, and of the result.
        num_heads: The number of attention heads, which must divide `size`.
        num_layers: The rounds of attention, each of which costs `n * n`. With 0, each entity
            is embedded by itself (Zaheer et al., 2017).
        **kwargs: For `keras.Layer`.
    """

    input_keys = ("features", "valid")

    def __init__(
        self, size: int = 64, *, num_heads: int = 2, num_layers: int = 1, **kwargs: Any
    ) -> None:
        # On the last layer it also applies when a policy goes through `embed`.
        regularizer = kwargs.pop("activity_regularizer", None)
        super().__init__(**kwargs)
        self.size = integer(size, "size", 1)
        self.num_heads = integer(num_heads, "num_heads", 1)
        self.num_layers = integer(num_layers, "num_layers", 0)
        if num_layers and size % num_heads:
            raise ValueError(f"size: expected a multiple of num_heads={num_heads}, got {size}.")
        dtype = self.dtype_policy
        self.first = keras.layers.Dense(self.size, "relu", dtype=dtype)
        self.blocks = [
            AttentionBlock(self.size, self.num_heads, dtype) for _ in range(self.num_layers)
        ]
        self.last = keras.layers.Dense(self.size, activity_regularizer=regularizer, dtype=dtype)
        pass_on_freezing(self)

    def build(self, input_shape: Mapping[str, Shape]) -> None:
        _require_set(input_shape)
        self.first.build(input_shape["features"])
        self.last.build((None, 2 * self.size + 1))

    def compute_output_shape(self, input_shape: Mapping[str, Shape]) -> Shape:
        return input_shape["features"][0], self.size

    def call(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return self._pool(self._attend(inputs))

    def _attend(self, inputs: Mapping[str, tf.Tensor]) -> Entities:
        _require_set(_shapes(inputs))
        valid = tf.cast(inputs["valid"], tf.bool)
        # Selecting, unlike multiplying by zero, keeps NaN out of the values and the gradients.
        features = tf.where(valid[:, :, None], tf.cast(inputs["features"], tf.float32), 0.0)
        hidden = self.first(tf.clip_by_value(features, -LARGEST_FEATURE, LARGEST_FEATURE))
        for block in self.blocks:
            hidden = block(hidden, valid)
        return Entities(tf.where(valid[:, :, None], tf.cast(hidden, tf.float32), 0.0), valid)

    def _pool(self, entities: Entities) -> tf.Tensor:
        count = tf.reduce_sum(tf.cast(entities.valid, tf.float32), axis=1, keepdims=True)
        mean = tf.reduce_sum(entities.embeddings, axis=1) / tf.maximum(count, 1.0)
        # With a floor of zero, the padding's zeros cannot change the maximum.
        largest = tf.nn.relu(tf.reduce_max(entities.embeddings, axis=1))
        return self.last(tf.concat([mean, largest, tf.math.log(1.0 + count)], axis=-1))


def gives_entities(layer: keras.Layer) -> bool:
    """Whether it is a `SetEncoder` whose `call` no subclass has replaced."""
    return isinstance(layer, SetEncoder) and type(layer).call is SetEncoder.call


def new_like(layer: keras.Layer | None) -> SetEncoder:
    """A `SetEncoder` with new weights: of the layer's sizes if that is one, else the default."""
    if isinstance(layer, SetEncoder):
        return SetEncoder(layer.size, num_heads=layer.num_heads, num_layers=layer.num_layers)
    return SetEncoder()


def embed(layer: SetEncoder, inputs: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Entities]:
    """What calling the layer returns, and the entities from the same pass."""
    if not layer.built:
        layer.build(_shapes(inputs))
    entities = layer._attend(inputs)
    return layer._pool(entities), entities


class AttentionBlock(keras.Layer):
    """Self-attention among the valid entities, then two dense layers, added to the input."""

    def __init__(self, size: int, num_heads: int, dtype: keras.DTypePolicy) -> None:
        super().__init__(dtype=dtype)
        self._num_heads, self._head_size = num_heads, size // num_heads
        self.projection = keras.layers.Dense(3 * size, use_bias=False, dtype=dtype)
        self.mix = keras.layers.Dense(size, "relu", dtype=dtype)
        self.output_dense = keras.layers.Dense(size, dtype=dtype)
        self.projection.build((None, None, size))
        self.mix.build((None, None, 2 * size))
        self.output_dense.build((None, None, size))
        self.built = True

    def call(self, hidden: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        slots, heads, width = rows.shape_of(hidden)[1], self._num_heads, self._head_size
        projected = tf.reshape(self.projection(hidden), [-1, slots, 3 * heads, width])
        query, key, value = tf.split(tf.transpose(projected, [0, 2, 1, 3]), 3, axis=1)
        scores = tf.cast(tf.matmul(query, key, transpose_b=True), tf.float32) * width**-0.5
        # A finite floor gives an empty set even weights, where -inf would give NaN.
        weights = tf.nn.softmax(tf.where(valid[:, None, None, :], scores, -1e30))
        attended = tf.transpose(tf.matmul(tf.cast(weights, value.dtype), value), [0, 2, 1, 3])
        attended = tf.reshape(attended, [-1, slots, heads * width])
        return hidden + self.output_dense(self.mix(tf.concat([hidden, attended], axis=-1)))


def _shapes(inputs: Nest) -> Nest:
    return keras.tree.map_structure(lambda each: tuple(each.shape), inputs)


def _require_set(shapes: Nest) -> None:
    if isinstance(shapes, Mapping) and shapes.keys() == {"features", "valid"}:
        features, valid = tuple(shapes["features"]), tuple(shapes["valid"])
        if len(features) == 3 and compatible(features[:2], valid) and 0 not in features[1:]:
            return
    raise ValueError(
        "SetEncoder: expected {'features': (N, n, F), 'valid': (N, n)} with n and F at least 1, "
        f"got the shapes {shapes}."
    )
