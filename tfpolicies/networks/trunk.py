"""The encoder and the torso: what policies and critics have below their last layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import calls, layers
from tfpolicies._core.layers import has_moved
from tfpolicies._core.layout import Layout, find_leaves
from tfpolicies._core.rows import Timeline, example_rows
from tfpolicies._system import compat
from tfpolicies.networks import raw_units, recurrent
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.feedforward import MLP
from tfpolicies.networks.inputs import Preprocessors, describe, torso_argument, torso_keys
from tfpolicies.networks.normalizer import NormalizerOptions
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.sets import Entities
from tfpolicies.specs import Array, Key, Nest, Path


class Trunk(keras.Layer):
    """Maps observation rows to one embedding, or to named ones, and carries the state.

    Args:
        layout: The observation's.
        torso: Any Keras model from `[N, F]` or from named inputs to embeddings, a `Recurrent`,
            or `None` for an `MLP`.
        keys: The leaves to use. Default: all but `masks`.
        masks: The paths of the action's masks, and of any tables of bounds to leave out.
        preprocessors: A Keras model for each leaf or branch that has one.
        normalizing: How to normalise with running statistics, or `None` not to.
        action_size: The width of a critic's encoded action, which is joined to the observation.
        encodings: How to encode the Box leaves that should not follow their dtype.

    Attributes:
        embedding_shapes: A row's shape for each of the torso's embeddings, under its name or
            `None` for a lone one.
        embedding_sizes: The width of those that are vectors.
        entity_shapes: For the path of each `SetEncoder`'s branch, its slots and their width.
    """

    def __init__(
        self,
        layout: Layout,
        torso: keras.Layer | None,
        keys: Sequence[Key] | None,
        masks: Collection[Path],
        preprocessors: Preprocessors,
        normalizing: NormalizerOptions | None,
        action_size: int = 0,
        encodings: Encodings = None,
    ) -> None:
        super().__init__(dtype="float32")
        layers.require_layer(torso, "torso")
        first = torso.before if isinstance(torso, Recurrent) else torso
        names, unseen = torso_keys(first, layout), []
        if keys is None:
            unseen = [index for index, path in enumerate(layout.paths) if path in masks]
            named = {index for name in names or () for index in find_leaves(layout, name)}
            chosen = {i for i in range(len(layout.paths)) if i not in unseen or i in named}
        else:
            keys = [keys] if isinstance(keys, str) else keys
            chosen = {i for key in keys for i in find_leaves(layout, key, "observation_keys")}
        self._layout, self._action_size, self._by_name = layout, action_size, names is not None
        self.encoder = Encoder(
            layout, sorted(chosen), preprocessors, normalizing, encodings, unseen,
            self._by_name, raw_units.may_scale(torso),
        )  # fmt: skip
        self.torso = MLP() if torso is None else torso
        parts = self.encoder.part_paths()
        self._argument = torso_argument(first, layout, parts, action_size > 0)
        self._create_weights()
        self._doubted = raw_units.spare(list(self.encoder.leaves.values()), self.torso)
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
        action: tf.Tensor | None = None,
    ) -> tuple[dict[str | Path | None, Any], Nest]:
        """The embeddings, and the next state.

        The torso's are `[N, F]` or maps, under their names or `None` for a lone one. Under the path
        of each `SetEncoder`'s branch are its `Entities`.
        """
        features, entities = self._encode(observation, action)
        embeddings, state = self._run_torso(features, state, timeline)
        return dict([*embeddings.items(), *entities.items()]), state

    def embedding_shape(self, name: str | None, reader: str) -> tuple[int, ...]:
        """The shape of one row of the embedding that `reader` asks for."""
        known = self.embedding_shapes
        if name not in known:
            offered = "one unnamed embedding" if None in known else f"the embeddings {list(known)}"
            raise ValueError(f"{reader}: asks for embedding={name!r}; the torso returns {offered}.")
        return known[name]

    def embedding_size(self, name: str | None, reader: str) -> int:
        """The width of that embedding, for a reader that takes no map."""
        shape = self.embedding_shape(name, reader)
        if len(shape) != 1:
            raise ValueError(f"torso: expected one embedding (N, F) for the {reader}, got {shape}.")
        return shape[0]

    def hold_statistics(self, asked_too: bool) -> None:
        """For a trained network: turns off each normaliser that nobody has fed.

        One that was asked for is turned off only with `asked_too`, and on signs of real training.
        """
        self._doubted = frozenset()
        asked_too = asked_too and raw_units.has_learned(self)
        for each in self.encoder.normalizers().values():
            if not each.is_fed and (each.is_automatic or asked_too):
                each.hold()

    def feed(self, observations: Nest, is_trained: Callable[[], bool]) -> None:
        """Adds observations to the statistics, unless the default ones come too late to help."""
        normalizers = self.encoder.normalizers().values()
        may_begin = any(each.is_automatic and not each.is_held for each in normalizers)
        is_first = may_begin and not any(each.is_fed for each in normalizers)
        if (is_first or self._doubted) and is_trained():
            self.hold_statistics(asked_too=False)
        self.encoder.update(observations)
        for index in self._doubted:
            leaf, values = self.encoder.leaves[index], self._layout.flatten(observations)[index]
            if raw_units.proves_scaled(leaf, values, functools.partial(self._probe, index)):
                self._doubted -= {index}

    def _encode(
        self, observation: Nest, action: tf.Tensor | None
    ) -> tuple[Nest, dict[Path, Entities]]:
        """The torso's argument, and the entities."""
        if self._by_name:
            parts, entities = self.encoder.parts(observation)
            inputs = [*parts.values(), action]
        else:
            features, entities = self.encoder.encode(observation)
            inputs = [features if action is None else tf.concat([features, action], axis=-1)]
        return inputs[0] if self._argument is None else self._argument.fill(inputs), entities

    def _run_torso(
        self, features: Nest, state: Nest, timeline: Timeline | None
    ) -> tuple[dict[str | None, tf.Tensor], Nest]:
        if isinstance(self.torso, Recurrent):
            output, state = recurrent.advance(self.torso, features, state, timeline)
        else:
            output = calls.call_layer(self.torso, features)
        named = output if isinstance(output, Mapping) else {None: output}
        for embedding in named.values():
            if not tf.is_tensor(embedding) or embedding.shape.rank < 2:
                raise ValueError(
                    "torso: expected one embedding (N, F) or a dict of them, "
                    f"got {tree.map_structure(np.shape, output)}."
                )
        return {name: tf.cast(each, tf.float32) for name, each in named.items()}, state

    def _create_weights(self) -> None:
        observation, state, *_ = example_rows(self._layout.nest, self.state_spec)
        features, entities = self._encode(observation, self._zero_action(1))
        try:
            embeddings, _ = self._run_torso(features, state, None)
        except (NotImplementedError, ValueError) as error:
            inner = [each for each in compat.all_layers(self.torso) if each is not self.torso]
            if any(isinstance(each, Recurrent) for each in inner):
                raise ValueError(
                    "torso: a Recurrent must be the torso itself, since the policy carries its "
                    "state. Put other layers around it with before= and after=."
                ) from error
            if isinstance(error, NotImplementedError):
                raise
            raise ValueError(
                "torso: it must take the encoded observation, shape "
                f"{describe(features)}. A model for one leaf, such as an image, goes in "
                "`preprocessors`. Float pixels stay flat with encodings='numbers'. "
                f"The cause: {error}"
            ) from error
        # As read-only views, since Keras would wrap and track a dict.
        shapes = {name: tuple(each.shape[1:]) for name, each in embeddings.items()}
        self.embedding_shapes = MappingProxyType(shapes)
        self.embedding_sizes = MappingProxyType({k: x[0] for k, x in shapes.items() if len(x) == 1})
        self.entity_shapes = MappingProxyType(
            {path: tuple(each.embeddings.shape[1:]) for path, each in entities.items()}
        )

    def _probe(self, index: int, values: Array) -> Array:
        """All embeddings side by side, for example rows that have these values in one leaf."""
        row = example_rows(self._layout.nest, self.state_spec)
        leaves, state = tree.map_structure(
            lambda each: tf.repeat(each, len(values), axis=0),
            (self._layout.flatten(row.observation), row.state),
        )
        leaves[index] = tf.constant(values, tf.float32)
        features, _ = self._encode(self._layout.unflatten(leaves), self._zero_action(len(values)))
        embeddings = self._run_torso(features, state, None)[0].values()
        return np.hstack([np.reshape(each, (len(values), -1)) for each in embeddings])

    def _zero_action(self, rows: int) -> tf.Tensor | None:
        return tf.zeros([rows, self._action_size]) if self._action_size else None


def is_trained(model: keras.Layer) -> bool:
    """Whether any network in a policy or critic has other kernels than it was made with.

    A copy or a file of an untrained model is untrained. One from a file of 0.1 or 0.2 is not.
    """
    return any(map(has_moved, compat.all_layers(model)))


def hold_if_trained(model: keras.Layer) -> None:
    """Turns off each normaliser that nobody has fed, and whose own network is trained.

    A learner calls this before its first update, and before it first feeds the statistics.
    """
    for network in filter(has_moved, compat.all_layers(model)):
        for part in compat.held_layers(network):
            if isinstance(part, Trunk):
                part.hold_statistics(asked_too=True)
