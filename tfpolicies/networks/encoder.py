"""Turns a nest of observations into one vector a row, or into named parts, as its specs say."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, stacks
from tfpolicies._core.layout import Layout, as_array, find_leaves
from tfpolicies.networks import branches, sets
from tfpolicies.networks import encodings as rules
from tfpolicies.networks.branches import Preprocessors
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.feedforward import ConvNet
from tfpolicies.networks.inputs import Parts
from tfpolicies.networks.normalizer import Normalizer, NormalizerOptions, standardize
from tfpolicies.specs import Array, Nest, Path, Spec


class Reading(NamedTuple):
    """What happens to one leaf, in words and in order, and the layers that do it."""

    steps: list[str]
    layers: list[keras.Layer]


class Encoder(keras.Layer):
    """Encodes each chosen leaf and joins the results.

    Discrete leaves become one-hot; images and uint8 leaves are scaled to [-1, 1]. Images of
    one size are joined on channels and pass through a `ConvNet`. Other numbers are
    normalised if that is asked for. A preprocessor takes the scaled or normalised values of its
    leaves (a discrete leaf's index from 0) in place of the one-hot or the `ConvNet`.

    Args:
        layout: The observation's.
        chosen: The indices of the leaves to use.
        preprocessors: A Keras model for each leaf or branch that has one.
        normalizing: How to normalise with running statistics, or `None` not to.
        encodings: How to encode the Box leaves that should not follow their dtype.
        masks: The indices of masks, which are not scaled. A branch may hold ones not chosen.
        by_name: Whether the reader takes `parts`, and so needs no `ConvNet`.
    """

    def __init__(
        self,
        layout: Layout,
        chosen: Sequence[int],
        preprocessors: Preprocessors,
        normalizing: NormalizerOptions | None,
        encodings: Encodings = None,
        masks: Collection[int] = (),
        by_name: bool = False,
    ) -> None:
        super().__init__(dtype="float32")
        self._layout, normalize = layout, normalizing is not None
        chosen = [index for index in chosen if layout.specs[index].size]
        found = branches.read(layout, preprocessors, chosen, masks)
        # Both are keyed by the branch's first leaf. Stored files name the weights so.
        self._preprocessors = {str(branch.leaves[0]): layer for branch, layer in found}
        self._branches = {str(branch.leaves[0]): branch for branch, _ in found}
        preprocessed = {index for branch, _ in found for index in branch.leaves}
        self._plain = [index for index in chosen if index not in preprocessed]
        used = [index for index in sorted({*chosen, *preprocessed}) if layout.specs[index].size]
        nested = [index for branch, _ in found if not branch.is_bare for index in branch.leaves]
        self._sets = branches.padded_sets(layout, used if by_name else nested)
        given = rules.read(layout, encodings)
        # A preprocessor may do its own scaling, so "auto" leaves its input alone.
        given = {i: name for i, name in given.items() if name != "auto" or i not in preprocessed}
        self._given = sorted(given)
        flags = {*masks, *(each.valid for each in self._sets)}
        self._encodings = [
            "raw" if index in flags else rules.choose(spec, given.get(index), normalize)
            for index, spec in enumerate(layout.specs)
        ]
        self._normalizers: dict[str, Normalizer] = {}
        self._convnets: dict[str, ConvNet] = {}
        for index in used:
            spec, encoding = layout.specs[index], self._encodings[index]
            if normalizing is not None and encoding == "numbers":
                # The slots of a set share their statistics, or else their order would matter.
                size = spec.size if self._valid_leaf(index) is None else spec.shape[-1]
                self._normalizers[str(index)] = Normalizer(size, *normalizing)
            if index in preprocessed:
                continue
            if encoding == "image" and not by_name and _image_size(spec) not in self._convnets:
                self._convnets[_image_size(spec)] = ConvNet()
            if encoding == "discrete":
                _require_few_choices(spec, layout.names[index])
        for index in used:
            if layout.specs[index].kind == "box" and index not in flags:
                self._warn_of_surprises(index, normalize, by_name)
        self.built = True

    def part_paths(self) -> list[Path]:
        """The keys of `parts`: each preprocessor's path, and those of the other leaves in use."""
        paths = {index: self._layout.paths[index] for index in self._plain}
        paths.update({int(first): branch.path for first, branch in self._branches.items()})
        return [paths[index] for index in sorted(paths)]

    def new_set_encoders(self) -> dict[Path, sets.SetEncoder]:
        """For a critic: a new `SetEncoder` for each branch that is a set and is read as one."""
        readers = {branch.path: self._preprocessors[key] for key, branch in self._branches.items()}
        return {
            each.path: sets.new_like(readers.get(each.path))
            for each in self._sets
            if len(find_leaves(self._layout, each.path)) == 2
        }

    def given_encodings(self) -> list[tuple[Path, Spec, str]]:
        """The path, spec and encoding of each leaf that the `encodings` argument covers."""
        layout, names = self._layout, self._encodings
        return [
            (layout.paths[i], layout.specs[i], names[i] if names[i] in rules.NAMES else "auto")
            for i in self._given
        ]

    def normalizers(self) -> dict[Path, Normalizer]:
        """The normaliser of each leaf that has one."""
        return {self._layout.paths[int(index)]: each for index, each in self._normalizers.items()}

    def readings(self) -> dict[int, Reading]:
        """For a summary: how each leaf in use is read, by its index."""
        readers = {
            index: self._preprocessors[key]
            for key, branch in self._branches.items()
            for index in branch.leaves
        }
        found = {}
        for index in sorted({*self._plain, *readers}):
            encoding, reader = self._encodings[index], readers.get(index)
            normalizer = self._normalizers.get(str(index))
            if reader is None and encoding == "image":
                reader = self._convnets.get(_image_size(self._layout.specs[index]))
            words = {"discrete": "one-hot" if reader is None else "index", "bytes": "scaled"}
            steps = [words.get(encoding, encoding) if normalizer is None else "normalised"]
            steps += [] if reader is None else [type(reader).__name__]
            found[index] = Reading(steps, [x for x in (normalizer, reader) if x is not None])
        return found

    def encode(self, observation: Nest) -> tuple[tf.Tensor, dict[Path, sets.Entities]]:
        """Features `[N, F]` for rows in working dtypes, and each `SetEncoder`'s entities."""
        layout = self._layout
        leaves = layout.flatten(observation)
        parts, entities = self._parts(leaves, self._encode_stacks(leaves))
        pictures = {layout.paths[i]: layout.specs[i] for i in self._plain if self._is_image(i)}
        vectors = []
        images: dict[str, list[tf.Tensor]] = {size: [] for size in self._convnets}
        for path, value in parts.items():
            if path in pictures:
                images[_image_size(pictures[path])].append(_channels_last(value, pictures[path]))
            else:
                vectors.append(_flat(value))
        for size, group in images.items():
            vectors.append(_flat(self._convnets[size](tf.concat(group, axis=-1))))
        if not vectors:  # With nothing to observe, a constant leaves the torso its biases to learn.
            return tf.ones([tf.shape(leaves[0])[0], 1]), entities
        return tf.concat(vectors, -1), entities

    def parts(self, observation: Nest) -> tuple[Parts, dict[Path, sets.Entities]]:
        """The encoded parts `[N, ...]`, not yet flattened, and each `SetEncoder`'s entities."""
        return self._parts(self._layout.flatten(observation), {})

    def _parts(
        self, leaves: list[tf.Tensor], ready: dict[int, tf.Tensor]
    ) -> tuple[Parts, dict[Path, sets.Entities]]:
        layout = self._layout
        parts, entities = {}, {}
        for index in self._plain:
            if index in ready:
                value = ready[index]
            elif self._encodings[index] == "discrete":
                value = choices.one_hot(leaves[index], layout.specs[index])
            else:
                value = self._scale(index, leaves[index])
                value = value if self._is_image(index) else _as_features(value)
            parts[layout.paths[index]] = value
        for key, branch in self._branches.items():
            layer = self._preprocessors[key]
            values = [self._scale(index, leaves[index]) for index in branch.leaves]
            output, found = branch.apply(layer, layout, values)
            parts[branch.path] = _as_features(output)
            if found is not None:
                entities[branch.path] = found
        return {path: parts[path] for path in self.part_paths()}, entities

    def _encode_stacks(self, leaves: list[tf.Tensor]) -> dict[int, tf.Tensor]:
        """The flat features of the leaves that are alike, in a few operations for each group."""
        specs, encodings = self._layout.specs, self._encodings

        def traits(index: int) -> Hashable:
            spec, leaf = specs[index], leaves[index]
            if self._is_image(index) or tuple(leaf.shape[1:]) != spec.shape:
                return index  # It stays alone.
            counts = choices.counts(spec).tobytes() if encodings[index] == "discrete" else None
            bounds = (spec.low.min(), spec.high.max()) if encodings[index] == "bytes" else None
            return tf.as_dtype(leaf.dtype), encodings[index], counts, bounds

        found: dict[int, tf.Tensor] = {}
        for group in stacks.groups(specs, self._plain, traits):
            if len(group) == 1:
                continue
            value = stacks.stack(leaves, group)
            if encodings[group[0]] == "discrete":
                value = choices.one_hot(value, stacks.stack_specs(specs, group))
            elif str(group[0]) in self._normalizers:
                normalizers = [self._normalizers[str(index)] for index in group]
                shift = tf.concat([each.shift for each in normalizers], 0)
                gain = tf.concat([each.gain for each in normalizers], 0)
                value = standardize(_flat(value), shift, gain, normalizers[0].clip)
            else:
                value = _limit(_flat(self._scale(group[0], value)))
            found.update(zip(group, tf.split(value, len(group), axis=1), strict=True))
        return found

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
            if not self.trainable or str(index) not in self._normalizers:
                continue
            given, valid = np.asarray(leaves[index]), self._valid_leaf(index)
            if valid is None:
                self._update_leaf(index, array, given)
            elif valid in arrays:
                self._update_leaf(index, array[arrays[valid] != 0], given[arrays[valid] != 0])

    def _update_leaf(self, index: int, array: Array, given: Array) -> None:
        """`array` is `given` in the spec's dtype. Warns if float32 blurs what was given."""
        spec, name = self._layout.specs[index], self._layout.names[index]
        normalizer = self._normalizers[str(index)]
        mean, variance = normalizer.update(array.reshape(-1, normalizer.size))
        if spec.dtype != np.float32:
            rules.check_resolution(name, mean, np.sqrt(variance))
        elif given.dtype != np.float32 and given.size:  # The statistics saw it already rounded.
            with np.errstate(over="ignore"):
                rules.check_resolution(name, mean, given.reshape(-1, len(mean)).std(axis=0))

    def _valid_leaf(self, index: int) -> int | None:
        """For the features of a set, the index of its `valid`."""
        return next((each.valid for each in self._sets if each.features == index), None)

    def _is_image(self, index: int) -> bool:
        return self._encodings[index] == "image"

    def _warn_of_surprises(self, index: int, normalize: bool, by_name: bool) -> None:
        layout, spec = self._layout, self._layout.specs[index]
        preprocessed = index not in self._plain
        is_limited = not preprocessed and str(index) not in self._normalizers
        rules.check_bounds(spec, layout.names[index], is_limited)
        if index in self._given:
            return
        if not preprocessed and not by_name and rules.looks_like_pixels(spec):
            rules.warn_flattened(layout, index)
        # Beside leaves that are normalised, nobody expects it of a picture.
        if normalize and spec.dtype == np.uint8:
            if rules.looks_like_codes(spec) or not self._normalizers:
                rules.warn_not_normalized(layout, index)

    def _scale(self, index: int, value: tf.Tensor) -> tf.Tensor:
        spec = self._layout.specs[index]
        if self._encodings[index] == "discrete":
            return tf.cast(choices.indices(value, spec), tf.int32)
        value = tf.cast(value, tf.float32)
        if self._encodings[index] in ("image", "bytes"):
            low, high = float(spec.low.min()), float(spec.high.max())
            value = (value - low) * (2.0 / (high - low or 1.0)) - 1.0
            return value if spec.dtype == np.uint8 else _limit(value)
        if str(index) in self._normalizers:
            normalizer = self._normalizers[str(index)]
            rows = _flat(value) if self._valid_leaf(index) is None else value
            return tf.reshape(normalizer(rows), [-1, *spec.shape])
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


def _as_features(value: tf.Tensor) -> tf.Tensor:
    """Limited float32 numbers, with at least one axis after the batch's."""
    return _limit(_flat(value) if value.shape.rank < 2 else tf.cast(value, tf.float32))


def _limit(features: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(features, -rules.LARGEST_FEATURE, rules.LARGEST_FEATURE)
