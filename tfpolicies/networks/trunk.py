"""The encoder and the torso: what policies and critics have below their last layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import layers
from tfpolicies._core.layout import Layout, find_leaves
from tfpolicies._core.rows import example_rows
from tfpolicies._core.timeline import Timeline
from tfpolicies.networks.encoder import Encoder, Preprocessors
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.feedforward import MLP
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.specs import Key, Nest, Path


class Trunk(keras.Layer):
    """Maps observation rows to one embedding, or to named ones, and carries the state.

    Args:
        layout: The observation's.
        torso: Any Keras model from `[N, F]` to embeddings, a `Recurrent`, or `None` for
            an `MLP`.
        keys: The leaves to use. Default: all but `masks`.
        masks: The paths of the leaves that are action masks.
        preprocessors: A Keras model for each leaf that has one.
        normalize: Whether to keep running statistics.
        extra_size: The width of other features that are joined to the observation's.
        encodings: How to encode the Box leaves that should not follow their dtype.
    """

    def __init__(
        self,
        layout: Layout,
        torso: keras.Layer | None,
        keys: Sequence[Key] | None,
        masks: Collection[Path],
        preprocessors: Preprocessors,
        normalize: bool,
        extra_size: int = 0,
        encodings: Encodings = None,
    ) -> None:
        super().__init__(dtype="float32")
        layers.require_layer(torso, "torso")
        if keys is None:
            chosen = {index for index, path in enumerate(layout.paths) if path not in masks}
        else:
            keys = [keys] if isinstance(keys, str) else keys
            chosen = {i for key in keys for i in find_leaves(layout, key, "observation_keys")}
        self.encoder = Encoder(layout, sorted(chosen), preprocessors, normalize, encodings)
        self.torso = MLP() if torso is None else torso
        self._sizes = self._create_weights(layout, extra_size)
        self.built = True

    @property
    def state_spec(self) -> Nest:
        """The torso's state, or `()`."""
        return self.torso.state_spec if isinstance(self.torso, Recurrent) else ()

    def embed(
        self,
        observation: Nest,
        state: Nest = (),
        timeline: Timeline | None = None,
        extra: tf.Tensor | None = None,
    ) -> tuple[dict[str | None, tf.Tensor], Nest]:
        """The embeddings `[N, F]` by name (`None` for a lone one), and the next state."""
        features = self.encoder.encode(observation)
        if extra is not None:
            features = tf.concat([features, extra], axis=-1)
        if isinstance(self.torso, Recurrent):
            output, state = self.torso._advance(features, state, timeline)
        else:
            output = layers.call(self.torso, features)
        named = output if isinstance(output, Mapping) else {None: output}
        for embedding in named.values():
            if not tf.is_tensor(embedding) or embedding.shape.rank != 2:
                raise ValueError(
                    "torso: expected one embedding (N, F) or a dict of them, "
                    f"got {tree.map_structure(np.shape, output)}."
                )
        return {name: tf.cast(each, tf.float32) for name, each in named.items()}, state

    def embedding_size(self, name: str | None, reader: str) -> int:
        """The width of the embedding that `reader` asks for."""
        sizes = dict(self._sizes)
        if name not in sizes:
            offered = "one unnamed embedding" if None in sizes else f"the embeddings {list(sizes)}"
            raise ValueError(f"{reader}: asks for embedding={name!r}; the torso returns {offered}.")
        return sizes[name]

    def _create_weights(self, layout: Layout, extra_size: int) -> list[tuple[str | None, int]]:
        observation, state, *_ = example_rows(layout.nest, self.state_spec)
        features = self.encoder.encode(observation).shape[-1] + extra_size
        try:
            embeddings, _ = self.embed(observation, state, None, tf.zeros([1, extra_size]))
        except ValueError as error:
            raise ValueError(
                f"torso: it must take the encoded observation, shape (N, {features}). A model "
                f"for one leaf, such as an image, goes in `preprocessors`. The cause: {error}"
            ) from error
        return [(name, embedding.shape[-1]) for name, embedding in embeddings.items()]
