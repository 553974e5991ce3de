"""Turns a nest of observations into one vector a row, as its specs say."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import choices
from tfpolicies.layout import Layout
from tfpolicies.networks import layer
from tfpolicies.networks.feedforward import ConvNet
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.specs import Nest, Path, Spec

# A string such as "arm/angle", an index, or a tuple of keys and indices.
Key = Any

# Beyond this, a network's outputs could overflow when the distribution squares them.
_LARGEST_FEATURE = 1e6


class Encoder(keras.layers.Layer):
    """Encodes each chosen leaf and joins the results.

    Discrete leaves become one-hot and uint8 leaves are scaled to [-1, 1]. Images of one
    size are joined on channels and pass through a `ConvNet`. Other numbers are
    normalised if that is asked for. A leaf's preprocessor takes its scaled or normalised
    value (a discrete leaf's index from 0) in place of the one-hot or the `ConvNet`.
    """

    def __init__(
        self,
        layout: Layout,
        chosen: Sequence[int],
        preprocessors: Mapping[Key, keras.layers.Layer] | keras.layers.Layer | None,
        normalize: bool,
    ) -> None:
        super().__init__(dtype="float32")
        self._layout = layout
        self._chosen = [index for index in chosen if layout.specs[index].size]
        self._preprocessors = {}
        if preprocessors is not None and not isinstance(preprocessors, Mapping):
            preprocessors = {(): preprocessors}
        for key, preprocessor in (preprocessors or {}).items():
            layer.require_layer(preprocessor, "preprocessors")
            found = find_leaves(layout, key, "preprocessors")
            if len(found) != 1 or found[0] not in self._chosen:
                names = [layout.names[index] for index in found]
                raise ValueError(f"preprocessors: expected one leaf that is in use, got {names}.")
            self._preprocessors[str(found[0])] = preprocessor
        self._normalizers: dict[str, Normalizer] = {}
        self._convnets: dict[str, ConvNet] = {}
        for index in self._chosen:
            spec = layout.specs[index]
            if normalize and spec.kind == "box" and spec.dtype != np.uint8:
                self._normalizers[str(index)] = Normalizer(spec.size)
            if str(index) in self._preprocessors:
                continue
            if _is_image(spec) and _image_size(spec) not in self._convnets:
                self._convnets[_image_size(spec)] = ConvNet()
            if spec.kind == "discrete":
                _require_few_choices(spec, layout.names[index])
        self.built = True

    def encode(self, observation: Nest) -> tf.Tensor:
        """Features `[N, F]` for rows in working dtypes."""
        leaves = self._layout.flatten(observation)
        vectors = []
        images: dict[str, list[tf.Tensor]] = {size: [] for size in self._convnets}
        for index in self._chosen:
            spec = self._layout.specs[index]
            value = self._scale(index, leaves[index])
            if str(index) in self._preprocessors:
                vectors.append(_limit(_flat(layer.call(self._preprocessors[str(index)], value))))
            elif _is_image(spec):
                images[_image_size(spec)].append(_channels_last(value, spec))
            elif spec.kind == "discrete":
                vectors.append(choices.one_hot(leaves[index], spec))
            else:
                vectors.append(_limit(_flat(value)))
        for size, group in images.items():
            vectors.append(_flat(self._convnets[size](tf.concat(group, axis=-1))))
        # With nothing to observe, a constant input leaves the torso its biases to learn.
        return tf.concat(vectors, -1) if vectors else tf.ones([tf.shape(leaves[0])[0], 1])

    def update(self, leaves: Mapping[Path, np.ndarray]) -> None:
        """Adds the leaves given, with any batch axes, to their running statistics."""
        for index, normalizer in self._normalizers.items():
            path, spec = self._layout.paths[int(index)], self._layout.specs[int(index)]
            if path in leaves:
                normalizer.update(leaves[path].reshape(-1, spec.size))

    def _scale(self, index: int, value: tf.Tensor) -> tf.Tensor:
        spec = self._layout.specs[index]
        if spec.kind == "discrete":
            return tf.cast(choices.indices(value, spec), tf.int32)
        value = tf.cast(value, tf.float32)
        if spec.kind == "box" and spec.dtype == np.uint8:
            low, high = float(spec.low.min()), float(spec.high.max())
            return (value - low) * (2.0 / max(high - low, 1.0)) - 1.0
        if str(index) in self._normalizers:
            return tf.reshape(self._normalizers[str(index)](_flat(value)), [-1, *spec.shape])
        return value


def find_leaves(layout: Layout, key: Key, argument: str | None = None) -> list[int]:
    """The leaves at or below `key`. None is an error if `argument` names who asked."""

    def matches(path: Path) -> bool:
        if isinstance(key, tuple):
            return path[: len(key)] == key
        return any("/".join(map(str, path[: n + 1])) == str(key) for n in range(len(path)))

    found = [index for index, path in enumerate(layout.paths) if matches(path)]
    if not found and argument:
        known = ["/".join(map(str, path)) for path in layout.paths if path]
        raise ValueError(
            f"{argument}: {key!r} is not in the {layout.name}, whose keys are {known}."
        )
    return found


def _is_image(spec: Spec) -> bool:
    return spec.kind == "box" and spec.dtype == np.uint8 and len(spec.shape) in (2, 3, 4)


def _height_axis(spec: Spec) -> int:
    """Axes before the height are stacked frames or channels; one after the width is colour."""
    if len(spec.shape) == 3:
        return int(spec.shape[0] < spec.shape[2] and spec.shape[1] > spec.shape[0])
    return 0 if len(spec.shape) == 2 else 1 + int(spec.shape[1] < min(spec.shape[2:]))


def _image_size(spec: Spec) -> str:
    axis = _height_axis(spec)
    return f"{spec.shape[axis]}x{spec.shape[axis + 1]}"


def _channels_last(images: tf.Tensor, spec: Spec) -> tf.Tensor:
    axis = _height_axis(spec)
    height, width = spec.shape[axis : axis + 2]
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
    return tf.clip_by_value(features, -_LARGEST_FEATURE, _LARGEST_FEATURE)
