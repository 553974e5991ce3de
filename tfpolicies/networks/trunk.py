"""The encoder and the torso: what policies and critics have below their last layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import layers
from tfpolicies._core.layout import Layout, find_leaves
from tfpolicies._core.rows import example_rows
from tfpolicies._core.timeline import Timeline
from tfpolicies._system import compat
from tfpolicies.networks import inputs, raw_units
from tfpolicies.networks.branches import Preprocessors
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.encodings import Encodings, looks_like_pixels
from tfpolicies.networks.feedforward import MLP
from tfpolicies.networks.normalizer import NormalizerOptions
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.sets import Entities
from tfpolicies.specs import Array, Key, Nest, Path

# The names of the inputs that have no key: an observation of one part, and `extra`.
_WHOLE, _EXTRA = "observation", "action"
# A new network learns badly from numbers of this size, if it would also magnify them to this.
_LARGE_INPUT, _LARGE_OUTPUT = 100.0, 30.0
_PROBE_ROWS = 16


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
        extra_size: The width of a critic's encoded action, which is joined to the observation.
        encodings: How to encode the Box leaves that should not follow their dtype.
    """

    def __init__(
        self,
        layout: Layout,
        torso: keras.Layer | None,
        keys: Sequence[Key] | None,
        masks: Collection[Path],
        preprocessors: Preprocessors,
        normalizing: NormalizerOptions | None,
        extra_size: int = 0,
        encodings: Encodings = None,
    ) -> None:
        super().__init__(dtype="float32")
        layers.require_layer(torso, "torso")
        self._layout = layout
        self._keys = _input_keys(_first_layer(torso), layout)
        unseen = []
        if keys is None:
            unseen = [index for index, path in enumerate(layout.paths) if path in masks]
            named = {index for key in self._keys or () for index in find_leaves(layout, key)}
            chosen = {i for i in range(len(layout.paths)) if i not in unseen or i in named}
        else:
            keys = [keys] if isinstance(keys, str) else keys
            chosen = {i for key in keys for i in find_leaves(layout, key, "observation_keys")}
        self.encoder = Encoder(
            layout, sorted(chosen), preprocessors, normalizing, encodings, unseen,
            by_name=self._keys is not None, torso=torso,
        )  # fmt: skip
        self.torso = MLP() if torso is None else torso
        if self._keys is not None:
            self._check_keys(self._keys, extra_size)
        self._create_weights(layout, extra_size)
        self._extra_size = extra_size
        self._doubted = frozenset(self.encoder.fit_readers(self.torso))
        self.built = True

    @property
    def entity_shapes(self) -> dict[Path, tuple[int, int]]:
        """For the path of each `SetEncoder`'s branch, its slots and its embeddings' width."""
        return {tuple(path): (shape[0], shape[1]) for path, shape in self._entity_shapes}

    @property
    def embedding_sizes(self) -> dict[str | None, int]:
        """The width of each of the torso's embeddings, under its name or `None` for a lone one."""
        return dict(self._sizes)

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
    ) -> tuple[dict[str | Path | None, Any], Nest]:
        """The embeddings, and the next state.

        The torso's are `[N, F]`, under their names or `None` for a lone one. Under the path of
        each `SetEncoder`'s branch are its `Entities`.
        """
        features, entities = self._encode(observation, extra)
        embeddings, state = self._run_torso(features, state, timeline)
        return dict([*embeddings.items(), *entities.items()]), state

    def embedding_size(self, name: str | None, reader: str) -> int:
        """The width of the embedding that `reader` asks for."""
        sizes = self.embedding_sizes
        if name not in sizes:
            offered = "one unnamed embedding" if None in sizes else f"the embeddings {list(sizes)}"
            raise ValueError(f"{reader}: asks for embedding={name!r}; the torso returns {offered}.")
        return sizes[name]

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
            self._require_scaled(index, self._layout.flatten(observations)[index])

    def _require_scaled(self, index: int, leaf: Any) -> None:
        """Refuses large numbers that were left to a network which does not scale them."""
        spec = self._layout.specs[index]
        if leaf is None or not np.size(leaf) or looks_like_pixels(spec):
            return
        usual = np.median(np.reshape(leaf, (-1, *spec.shape)), axis=0)
        if (size := np.abs(usual).max()) <= _LARGE_INPUT:
            return
        # It was made for ordinary numbers if, shrunk to that size, they give ordinary embeddings.
        shrunk = np.multiply.outer(np.linspace(0, 1 / size, _PROBE_ROWS), usual)
        embedded = self._probe(index, shrunk)
        if np.abs(embedded).max() < _LARGE_OUTPUT < size * np.ptp(embedded, axis=0).max():
            raise ValueError(
                f"{self._layout.names[index]}: its numbers are near {size:.3g}, and its network "
                "does not seem to scale them. The default cannot standardise them, since a layer "
                "there may count on their units. Pass normalize=True, or else normalize=False."
            )
        self._doubted -= {index}

    def _probe(self, index: int, values: Array) -> Array:
        """All embeddings side by side, for example rows that have these values in one leaf."""
        row = example_rows(self._layout.nest, self.state_spec)
        leaves, state = tree.map_structure(
            lambda each: tf.repeat(each, len(values), axis=0),
            (self._layout.flatten(row.observation), row.state),
        )
        leaves[index] = tf.constant(values, tf.float32)
        extra = tf.zeros([len(values), self._extra_size]) if self._extra_size else None
        features, _ = self._encode(self._layout.unflatten(leaves), extra)
        return np.hstack(list(self._run_torso(features, state, None)[0].values()))

    def _encode(
        self, observation: Nest, extra: tf.Tensor | None
    ) -> tuple[Nest, dict[Path, Entities]]:
        """The torso's argument, and the entities."""
        first = _first_layer(self.torso)
        if self._keys is None:
            features, entities = self.encoder.encode(observation)
            if extra is not None:
                features = tf.concat([features, extra], axis=-1)
            return inputs.in_order(first, features), entities
        parts, entities = self.encoder.parts(observation)
        parts = {path or (_WHOLE,): value for path, value in parts.items()}
        if extra is not None:
            parts[(_EXTRA,)] = extra
        return inputs.by_name(first, list(self._keys), self._layout.nest, parts), entities

    def _run_torso(
        self, features: Nest, state: Nest, timeline: Timeline | None
    ) -> tuple[dict[str | None, tf.Tensor], Nest]:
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

    def _check_keys(self, keys: Sequence[str], extra_size: int) -> None:
        offered = [path or (_WHOLE,) for path in self.encoder.part_paths()]
        if extra_size:
            if inputs.find(_EXTRA, offered):
                raise ValueError(
                    f"torso: the input {_EXTRA!r} is the critic's action, but the observation has "
                    "that key too. Rename it, or leave it out with observation_keys."
                )
            offered.append((_EXTRA,))
        fix = "Name one input after each part, or leave parts out with observation_keys."
        inputs.require_names(list(keys), offered, (), "torso", fix)

    def _create_weights(self, layout: Layout, extra_size: int) -> None:
        observation, state, *_ = example_rows(layout.nest, self.state_spec)
        extra = tf.zeros([1, extra_size]) if extra_size else None
        features, entities = self._encode(observation, extra)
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
                f"torso: it must take the encoded observation, shape {inputs.describe(features)}. "
                "A model for one leaf, such as an image, goes in `preprocessors`. Float pixels "
                "stay flat with encodings='numbers'. "
                f"The cause: {error}"
            ) from error
        self._sizes = [(name, embedding.shape[-1]) for name, embedding in embeddings.items()]
        self._entity_shapes = [
            (path, list(each.embeddings.shape[1:])) for path, each in entities.items()
        ]


def _first_layer(torso: keras.Layer | None) -> keras.Layer | None:
    return torso.before if isinstance(torso, Recurrent) else torso


def _input_keys(layer: keras.Layer | None, layout: Layout) -> list[str] | None:
    """The keys that the layer asks for; `None` if it takes the flat vector."""
    keys, lone = inputs.names(layer), inputs.lone_input(layer)
    if lone is None:
        return keys
    if len(lone.shape) == 2:  # One vector is the flat vector, whatever its name.
        return None
    return keys or ([lone.name] if find_leaves(layout, lone.name) else None)
