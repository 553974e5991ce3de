"""Turns a nest of observations into one vector a row, or into named parts, as its specs say."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import choices
from tfpolicies._core.layers import NotedLayer
from tfpolicies._core.layout import Layout, as_array, find_leaves
from tfpolicies._core.rows import stack_groups, stack_leaves, stack_specs
from tfpolicies._system import migrations
from tfpolicies.networks import encodings as rules
from tfpolicies.networks import inputs, sets
from tfpolicies.networks.feedforward import ConvNet
from tfpolicies.networks.normalizer import Normalizer, NormalizerOptions, as_rows, standardize
from tfpolicies.specs import Array, Nest, Path, Spec

_Values = TypeVar("_Values", tf.Tensor, Array)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class Leaf:
    """How one leaf that is in use becomes features.

    Attributes:
        index: Its place among the observation's leaves.
        name: What errors call it.
        spec: Its spec.
        encoding: As `encodings.choose` returns it.
        preprocessor: The user's layer that reads it, if any.
        valid: For the features of a set, the index of that set's `valid`.
        normalizer: Its running statistics, if any.
        convnet: For an image in the flat vector, the network of all images of its size.
    """

    index: int
    name: str
    spec: Spec
    encoding: str
    preprocessor: keras.Layer | None
    valid: int | None
    normalizer: Normalizer | None = None
    convnet: ConvNet | None = None

    def to_unit_range(self, value: _Values) -> _Values:
        """Pixels and bytes, scaled by their bounds to [-1, 1]; other values as they are."""
        if self.encoding not in ("image", "bytes"):
            return value
        low, high = float(self.spec.low.min()), float(self.spec.high.max())
        value = value if tf.is_tensor(value) else value.astype(np.float32)
        return (value - low) * (2.0 / (high - low or 1.0)) - 1.0


class Reading(NamedTuple):
    """What happens to one leaf, in words and in order, and the layers that do it."""

    steps: list[str]
    layers: list[keras.Layer]


class Encoder(NotedLayer):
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
        by_name: Whether the torso takes `parts`, and so needs no `ConvNet`.
        torso_may_scale: Whether the torso may expect raw units.

    Attributes:
        leaves: Those in use, by index.
    """

    _notes: ClassVar[Mapping[str, float]] = {"_largest": migrations.EARLIER_LARGEST_FEATURE}

    def __init__(
        self,
        layout: Layout,
        chosen: Sequence[int],
        preprocessors: inputs.Preprocessors,
        normalizing: NormalizerOptions | None,
        encodings: rules.Encodings = None,
        masks: Collection[int] = (),
        by_name: bool = False,
        torso_may_scale: bool = False,
    ) -> None:
        super().__init__(dtype="float32")
        self._layout, self._largest = layout, rules.LARGEST_FEATURE
        chosen = [index for index in chosen if layout.specs[index].size]
        self._branches = found = inputs.read_preprocessors(layout, preprocessors, chosen, masks)
        # Keras finds the layers in these three, and stored files name the weights after them.
        self._preprocessors = {str(branch.leaves[0]): branch.layer for branch in found}
        self._normalizers: dict[str, Normalizer] = {}
        self._convnets: dict[str, ConvNet] = {}

        readers = {index: branch.layer for branch in found for index in branch.leaves}
        used = sorted({*chosen, *readers})
        nested = [index for branch in found if not branch.is_bare for index in branch.leaves]
        self._sets = inputs.padded_sets(layout, used if by_name else nested)
        valid = {each.features: each.valid for each in self._sets}
        flags = {*masks, *valid.values()}
        self._given = rules.read(layout, encodings, readers, by_name or torso_may_scale)
        is_asked = normalizing is not None and not normalizing.is_automatic
        self._encodings = [
            "raw" if index in flags else rules.choose(spec, self._given.get(index), is_asked)
            for index, spec in enumerate(layout.specs)
        ]
        self.leaves: dict[int, Leaf] = {}
        for index in used:
            name, spec, encoding = layout.names[index], layout.specs[index], self._encodings[index]
            leaf = Leaf(index, name, spec, encoding, readers.get(index), valid.get(index))
            self.leaves[index] = leaf
            if spec.size and index not in flags:
                self._set_up(leaf, normalizing, is_flat=not by_name and index not in readers)

        plain = [index for index in chosen if index not in readers]
        alone = [[index] for index in plain]
        self._stacks = alone if by_name else stack_groups(layout.specs, plain, self._traits)
        self.built = True

    def _set_up(self, leaf: Leaf, options: NormalizerOptions | None, is_flat: bool) -> None:
        """Makes a leaf's layers. `is_flat` says that it goes straight into the flat vector."""
        spec = leaf.spec
        are_codes = self._given.get(leaf.index) in ("auto", "default") and rules.are_codes(spec)
        if options is not None and leaf.encoding == "numbers":
            # The slots of a set share their statistics, or else their order would matter.
            size = spec.size if leaf.valid is None else spec.shape[-1]
            leaf.normalizer = Normalizer(size, options)
        elif options is not None and are_codes and is_flat:
            leaf.normalizer = Normalizer(spec.size, options._replace(is_automatic=True))
        if leaf.normalizer is not None:
            self._normalizers[str(leaf.index)] = leaf.normalizer
        if leaf.encoding == "image" and is_flat:
            key = "x".join(map(str, rules.image_size(spec)))
            if key not in self._convnets:
                self._convnets[key] = ConvNet()
            leaf.convnet = self._convnets[key]
        if spec.kind == "box":
            is_limited = leaf.preprocessor is None and leaf.normalizer is None
            rules.require_resolvable_bounds(spec, leaf.name, is_limited)
        elif leaf.encoding == "discrete" and leaf.preprocessor is None:
            rules.require_few_choices(spec, leaf.name)

    def _traits(self, index: int) -> Hashable:
        """What leaves must share, besides their shape and dtype, to be encoded as one stack."""
        leaf = self.leaves[index]
        if leaf.encoding == "image":
            return index
        counts = choices.counts(leaf.spec).tobytes() if leaf.encoding == "discrete" else None
        bounds = (leaf.spec.low.min(), leaf.spec.high.max()) if leaf.encoding == "bytes" else None
        return leaf.encoding, counts, bounds, leaf.normalizer is None

    def encode(self, observation: Nest) -> tuple[tf.Tensor, dict[Path, sets.Entities]]:
        """Features `[N, F]` for rows in working dtypes, and each `SetEncoder`'s entities."""
        parts, entities = self.parts(observation)
        vectors = [_flat(part) for i, part in parts.items() if self.leaves[i].convnet is None]
        for convnet in self._convnets.values():
            images = [
                _channels_last(parts[index], leaf.spec)
                for index, leaf in self.leaves.items()
                if leaf.convnet is convnet
            ]
            vectors.append(_flat(convnet(tf.concat(images, axis=-1))))
        if not vectors:  # With nothing to observe, a constant leaves the torso its biases to learn.
            return tf.ones([tf.shape(self._layout.flatten(observation)[0])[0], 1]), entities
        return tf.concat(vectors, -1), entities

    def parts(self, observation: Nest) -> tuple[dict[int, tf.Tensor], dict[Path, sets.Entities]]:
        """The encoded parts `[N, ...]` by their first leaves, and each `SetEncoder`'s entities."""
        values, parts, entities = self._layout.flatten(observation), {}, {}
        for group in self._stacks:
            features = self._features(values, group)
            if len(group) == 1:
                parts[group[0]] = _with_an_axis(features)
            else:
                parts.update(zip(group, tf.split(_flat(features), len(group), 1), strict=True))
        for branch in self._branches:
            output, found = branch.apply([self._features(values, [i]) for i in branch.leaves])
            parts[branch.leaves[0]] = self._limit(_with_an_axis(output))
            if found is not None:
                entities[branch.path] = found
        return dict(sorted(parts.items())), entities

    def _features(self, values: list[tf.Tensor], group: Sequence[int]) -> tf.Tensor:
        """One leaf encoded, or a stack of them, before any preprocessor or `ConvNet`."""
        leaf, spec = self.leaves[group[0]], stack_specs(self._layout.specs, group)
        is_plain, is_discrete = leaf.preprocessor is None, leaf.encoding == "discrete"
        if any(values[index].dtype != values[leaf.index].dtype for index in group):
            values = [tf.cast(each, tf.int64 if is_discrete else tf.float32) for each in values]
        value = stack_leaves(values, group)
        if is_discrete and is_plain:
            return choices.one_hot(value, spec)
        if is_discrete:
            return tf.cast(choices.indices(value, spec), tf.int32)
        value = leaf.to_unit_range(tf.cast(value, tf.float32))
        if leaf.normalizer is None:
            is_limited = spec.dtype != np.uint8 if leaf.encoding == "image" else is_plain
            return self._limit(value) if is_limited else value
        is_earlier = self._largest == migrations.EARLIER_LARGEST_FEATURE
        rows = standardize(
            _flat(value) if leaf.valid is None else value,
            [self._normalizers[str(index)] for index in group],
            largest=self._largest if is_plain else _LARGEST_FLOAT,
            clips_unfed=is_earlier and not leaf.normalizer.is_automatic,
        )
        stays_flat = len(spec.shape) == 1 or len(group) > 1
        return rows if stays_flat else tf.reshape(rows, [-1, *spec.shape])

    def _limit(self, features: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(features, -self._largest, self._largest)

    def update(self, observations: Nest) -> None:
        """Adds observations, with any batch axes, to the running statistics.

        A leaf that is `None` keeps its statistics. So does a frozen encoder, since they are
        part of its function.
        """
        layout = self._layout
        given = layout.flatten(observations)
        arrays = list(map(_finite_array, given, layout.specs, layout.names))
        layout.batch_shape([None if each is None else each.shape for each in arrays])
        changes = []  # None is made until all leaves have passed.
        for leaf in self.leaves.values() if self.trainable else ():
            normalizer, array = leaf.normalizer, arrays[leaf.index]
            valid = ... if leaf.valid is None else arrays[leaf.valid]
            if normalizer is None or array is None or valid is None:
                continue
            kept = ... if valid is ... else valid != 0
            rows = as_rows(leaf.to_unit_range(array[kept]), normalizer.size)
            before = normalizer.moments()
            if before.count >= 0 and len(rows):  # It is not held.
                after, exact = before.merged(rows), np.asarray(given[leaf.index])[kept]
                rules.require_resolved(leaf.spec, leaf.name, exact, before, after)
                changes.append((normalizer, rows, before, after))
        for normalizer, rows, before, after in changes:
            normalizer.update(rows, before, after)

    def normalizers(self) -> dict[Path, Normalizer]:
        """The normaliser of each leaf that has one."""
        return {self._layout.paths[int(index)]: each for index, each in self._normalizers.items()}

    def part_paths(self) -> list[Path]:
        """Where each of `parts` is: a preprocessor's branch, or any other leaf in use."""
        paths = {index: self._layout.paths[index] for group in self._stacks for index in group}
        paths.update({branch.leaves[0]: branch.path for branch in self._branches})
        return [paths[index] for index in sorted(paths)]

    def new_set_encoders(self) -> dict[Path, sets.SetEncoder]:
        """For a critic: a new `SetEncoder` for each branch that is a set and is read as one."""
        readers = {branch.path: branch.layer for branch in self._branches}
        return {
            each.path: sets.new_like(readers.get(each.path))
            for each in self._sets
            if len(find_leaves(self._layout, each.path)) == 2
        }

    def given_encodings(self) -> list[tuple[Path, Spec, str]]:
        """The path, spec and encoding of the Box leaves, for a network that should read alike."""
        if all(name == "dtype" for name in self._given.values()):
            return []
        found = []
        for index, name in self._given.items():
            if name not in ("default", "dtype"):
                name = self._encodings[index] if self._encodings[index] in rules.NAMES else "auto"
            elif index not in self.leaves:
                continue
            found.append((self._layout.paths[index], self._layout.specs[index], name))
        return found

    def readings(self) -> dict[int, Reading]:
        """For a summary: how each leaf in use is read, by its index."""
        found = {}
        for index, leaf in self.leaves.items():
            reader = leaf.convnet if leaf.preprocessor is None else leaf.preprocessor
            words = {"discrete": "one-hot" if reader is None else "index", "bytes": "scaled"}
            is_raw = leaf.normalizer is None or leaf.normalizer.is_held
            steps = [words.get(leaf.encoding, leaf.encoding) if is_raw else "normalised"]
            steps += [] if reader is None else [type(reader).__name__]
            found[index] = Reading(steps, [x for x in (leaf.normalizer, reader) if x is not None])
        return found


def _finite_array(value: object, spec: Spec, name: str) -> Array | None:
    array = None if value is None else as_array(value, spec, name)
    if array is not None and not np.isfinite(array).all():
        raise ValueError(f"{name}: expected finite numbers, got NaN or infinity.")
    return array


def _channels_last(images: tf.Tensor, spec: Spec) -> tf.Tensor:
    axis, (height, width) = rules.height_axis(spec), rules.image_size(spec)
    if axis:
        others = [each for each in range(1, images.shape.rank) if each - axis not in (1, 2)]
        images = tf.transpose(images, [0, axis + 1, axis + 2, *others])
    return tf.reshape(images, [-1, height, width, spec.size // (height * width)])


def _flat(value: tf.Tensor) -> tf.Tensor:
    value = tf.cast(value, tf.float32)
    return value if value.shape.rank == 2 else tf.reshape(value, [-1, math.prod(value.shape[1:])])


def _with_an_axis(value: tf.Tensor) -> tf.Tensor:
    """float32 numbers, with at least one axis after the batch's."""
    return _flat(value) if value.shape.rank < 2 else tf.cast(value, tf.float32)
