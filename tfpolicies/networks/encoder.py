"""Turns a nest of observations into one vector a row, as its specs say."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, layers
from tfpolicies._core.layout import Layout, as_array, find_leaves
from tfpolicies.networks import encodings as rules
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.feedforward import ConvNet
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.specs import Array, Key, Nest, Path, Spec

# A Keras model for each key that has one, or one model for an observation of one array.
Preprocessors: TypeAlias = "Mapping[Key, keras.Layer] | keras.Layer | None"


class Encoder(keras.Layer):
    """Encodes each chosen leaf and joins the results.

    Discrete leaves become one-hot; images and uint8 leaves are scaled to [-1, 1]. Images of
    one size are joined on channels and pass through a `ConvNet`. Other numbers are
    normalised if that is asked for. A leaf's preprocessor takes its scaled or normalised
    value (a discrete leaf's index from 0) in place of the one-hot or the `ConvNet`.
    """

    def __init__(
        self,
        layout: Layout,
        chosen: Sequence[int],
        preprocessors: Preprocessors,
        normalize: bool,
        encodings: Encodings = None,
    ) -> None:
        super().__init__(dtype="float32")
        self._layout = layout
        self._chosen = [index for index in chosen if layout.specs[index].size]
        self._preprocessors = {}
        if preprocessors is not None and not isinstance(preprocessors, Mapping):
            preprocessors = {(): preprocessors}
        for key, preprocessor in (preprocessors or {}).items():
            layers.require_layer(preprocessor, "preprocessors")
            found = find_leaves(layout, key, "preprocessors")
            if len(found) != 1 or found[0] not in self._chosen:
                names = [layout.names[index] for index in found]
                raise ValueError(f"preprocessors: expected one leaf that is in use, got {names}.")
            self._preprocessors[str(found[0])] = preprocessor
        given = rules.read(layout, encodings)
        # A preprocessor may do its own scaling, so "auto" leaves its input alone.
        given = {i: n for i, n in given.items() if n != "auto" or str(i) not in self._preprocessors}
        self._given = sorted(given)
        self._encodings = [
            rules.choose(spec, given.get(index), normalize)
            for index, spec in enumerate(layout.specs)
        ]
        self._normalizers: dict[str, Normalizer] = {}
        self._convnets: dict[str, ConvNet] = {}
        for index in self._chosen:
            spec, encoding = layout.specs[index], self._encodings[index]
            if normalize and encoding == "numbers":
                self._normalizers[str(index)] = Normalizer(spec.size)
            if str(index) in self._preprocessors:
                continue
            if encoding == "image" and _image_size(spec) not in self._convnets:
                self._convnets[_image_size(spec)] = ConvNet()
            if encoding == "discrete":
                _require_few_choices(spec, layout.names[index])
        for index in self._chosen:
            if layout.specs[index].kind == "box":
                self._warn_of_surprises(index, normalize)
        self.built = True

    def given_encodings(self) -> list[tuple[Path, Spec, str]]:
        """The path, spec and encoding of each leaf that the `encodings` argument covers."""
        layout, names = self._layout, self._encodings
        return [
            (layout.paths[i], layout.specs[i], names[i] if names[i] in rules.NAMES else "auto")
            for i in self._given
        ]

    def encode(self, observation: Nest) -> tf.Tensor:
        """Features `[N, F]` for rows in working dtypes."""
        leaves = self._layout.flatten(observation)
        vectors = []
        images: dict[str, list[tf.Tensor]] = {size: [] for size in self._convnets}
        for index in self._chosen:
            spec = self._layout.specs[index]
            value = self._scale(index, leaves[index])
            if str(index) in self._preprocessors:
                vectors.append(_limit(_flat(layers.call(self._preprocessors[str(index)], value))))
            elif self._encodings[index] == "image":
                images[_image_size(spec)].append(_channels_last(value, spec))
            elif spec.kind == "discrete":
                vectors.append(choices.one_hot(leaves[index], spec))
            else:
                vectors.append(_limit(_flat(value)))
        for size, group in images.items():
            vectors.append(_flat(self._convnets[size](tf.concat(group, axis=-1))))
        # With nothing to observe, a constant input leaves the torso its biases to learn.
        return tf.concat(vectors, -1) if vectors else tf.ones([tf.shape(leaves[0])[0], 1])

    def update(self, observations: Nest) -> None:
        """Adds observations, with any batch axes, to the running statistics.

        A leaf that is `None` keeps its statistics. So does a frozen encoder, since they are
        part of its function.
        """
        layout, arrays = self._layout, {}
        leaves = layout.flatten(observations)
        for index, leaf in enumerate(leaves):
            if leaf is not None:
                arrays[index] = as_array(leaf, layout.specs[index], layout.names[index])
                if not np.isfinite(arrays[index]).all():
                    raise ValueError(
                        f"{layout.names[index]}: expected finite numbers, got NaN or infinity."
                    )
        layout.batch_shape(
            [arrays[i].shape if i in arrays else None for i in range(len(layout.specs))]
        )
        for index, array in arrays.items():
            if self.trainable and str(index) in self._normalizers:
                self._update_leaf(index, array, np.asarray(leaves[index]))

    def _update_leaf(self, index: int, array: Array, given: Array) -> None:
        """`array` is `given` in the spec's dtype. Warns if float32 blurs what was given."""
        spec, name = self._layout.specs[index], self._layout.names[index]
        mean, variance = self._normalizers[str(index)].update(array.reshape(-1, spec.size))
        if spec.dtype != np.float32:
            rules.check_resolution(name, mean, np.sqrt(variance))
        elif given.dtype != np.float32 and given.size:  # The statistics saw it already rounded.
            with np.errstate(over="ignore"):
                rules.check_resolution(name, mean, given.reshape(-1, spec.size).std(axis=0))

    def _warn_of_surprises(self, index: int, normalize: bool) -> None:
        layout, spec = self._layout, self._layout.specs[index]
        preprocessed = str(index) in self._preprocessors
        is_limited = not preprocessed and str(index) not in self._normalizers
        rules.check_bounds(spec, layout.names[index], is_limited)
        if index in self._given:
            return
        if not preprocessed and rules.looks_like_pixels(spec):
            rules.warn_flattened(layout, index)
        # Beside leaves that are normalised, nobody expects it of a picture.
        if normalize and spec.dtype == np.uint8:
            if rules.looks_like_codes(spec) or not self._normalizers:
                rules.warn_not_normalized(layout, index)

    def _scale(self, index: int, value: tf.Tensor) -> tf.Tensor:
        spec = self._layout.specs[index]
        if spec.kind == "discrete":
            return tf.cast(choices.indices(value, spec), tf.int32)
        value = tf.cast(value, tf.float32)
        if self._encodings[index] in ("image", "bytes"):
            low, high = float(spec.low.min()), float(spec.high.max())
            value = (value - low) * (2.0 / (high - low or 1.0)) - 1.0
            return value if spec.dtype == np.uint8 else _limit(value)
        if str(index) in self._normalizers:
            return tf.reshape(self._normalizers[str(index)](_flat(value)), [-1, *spec.shape])
        return value


def _image_size(spec: Spec) -> str:
    height, width = rules.image_size(spec)
    return f"{height}x{width}"


def _channels_last(images: tf.Tensor, spec: Spec) -> tf.Tensor:
    axis, (height, width) = rules.height_axis(spec), rules.image_size(spec)
    if axis:
        others = [each for each in range(1, images.shape.rank) if each - axis not in (1, 2)]
        images = tf.transpose(images, [0, axis + 1, axis + 2, *others])
    return tf.reshape(images, [-1, height, width, spec.size // (height * width)])


def _require_few_choices(spec: Spec, name: str) -> None:
    try:
        choices.counts(spec)
    except ValueError as error:
        raise ValueError(
            f"{name}: {error} Give it a preprocessor, such as keras.layers.Embedding."
        ) from None


def _flat(value: tf.Tensor) -> tf.Tensor:
    value = tf.cast(value, tf.float32)
    return value if value.shape.rank == 2 else tf.reshape(value, [-1, math.prod(value.shape[1:])])


def _limit(features: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(features, -rules.LARGEST_FEATURE, rules.LARGEST_FEATURE)
