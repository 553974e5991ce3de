"""Turns a nest of observations into one vector a row, or into named parts, as its specs say."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, stacks
from tfpolicies._core.layers import NotedLayer
from tfpolicies._core.layout import Layout, as_array, find_leaves
from tfpolicies._system import compat, migrations
from tfpolicies.networks import branches, raw_units, sets
from tfpolicies.networks import encodings as rules
from tfpolicies.networks.branches import Preprocessors
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.feedforward import ConvNet
from tfpolicies.networks.inputs import Parts
from tfpolicies.networks.moments import Moments
from tfpolicies.networks.normalizer import Normalizer, NormalizerOptions, as_rows, standardize
from tfpolicies.specs import Array, Nest, Path, Spec

_Values = TypeVar("_Values", tf.Tensor, Array)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# For a torso or preprocessor, the normalisers before it in each network that it is part of.
_feeders: weakref.WeakKeyDictionary[keras.Layer, list[list[Normalizer]]]
_feeders = weakref.WeakKeyDictionary()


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
        by_name: Whether the reader takes `parts`, and so needs no `ConvNet`.
        torso: The reader, of which the defaults must know whether it expects raw units.
    """

    _notes: ClassVar[Mapping[str, float]] = {"_largest": migrations.EARLIER_LARGEST_FEATURE}

    def __init__(
        self,
        layout: Layout,
        chosen: Sequence[int],
        preprocessors: Preprocessors,
        normalizing: NormalizerOptions | None,
        encodings: Encodings = None,
        masks: Collection[int] = (),
        by_name: bool = False,
        torso: keras.Layer | None = None,
    ) -> None:
        super().__init__(dtype="float32")
        self._layout, self._largest = layout, rules.LARGEST_FEATURE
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
        self._given = _given_encodings(
            layout,
            encodings,
            preprocessed,
            torso_takes_pixels=by_name or raw_units.may_scale(torso),
        )
        flags = {*masks, *(each.valid for each in self._sets)}
        normalize = normalizing is not None and not normalizing.is_automatic
        self._encodings = [
            "raw" if index in flags else rules.choose(spec, self._given.get(index), normalize)
            for index, spec in enumerate(layout.specs)
        ]
        self._normalizers: dict[str, Normalizer] = {}
        self._convnets: dict[str, ConvNet] = {}
        for index in used:
            spec, encoding = layout.specs[index], self._encodings[index]
            if normalizing is not None and index not in flags:
                self._add_normalizer(index, normalizing, is_ours=not by_name)
            if spec.kind == "box" and index not in flags:
                is_limited = index not in preprocessed and str(index) not in self._normalizers
                try:
                    rules.require_resolvable_bounds(spec, layout.names[index], is_limited)
                except ValueError as error:
                    migrations.refuse_if_new(error)
            if index in preprocessed:
                continue
            if encoding == "image" and not by_name and _image_size(spec) not in self._convnets:
                self._convnets[_image_size(spec)] = ConvNet()
            if encoding == "discrete":
                _require_few_choices(spec, layout.names[index])
        self.built = True

    def _add_normalizer(self, index: int, options: NormalizerOptions, is_ours: bool) -> None:
        """For numbers; and, after their scaling, for uint8 codes that go to no layer by name."""
        spec = self._layout.specs[index]
        if self._encodings[index] == "numbers":
            # The slots of a set share their statistics, or else their order would matter.
            size = spec.size if self._valid_leaf(index) is None else spec.shape[-1]
            self._normalizers[str(index)] = Normalizer(size, options)
        elif self._given.get(index) in ("auto", "default") and rules.looks_like_codes(spec):
            if is_ours and index in self._plain:
                automatic = options._replace(is_automatic=True)
                self._normalizers[str(index)] = Normalizer(spec.size, automatic)

    def fit_readers(self, torso: keras.Layer) -> list[int]:
        """Gives the torso and the preprocessors the units that they may count on.

        Returns:
            The leaves that stay raw only because a new network might scale them.
        """
        readers, doubted = self._readers(), []
        for reader in {*readers.values(), torso}:
            indices = [int(key) for key in self._normalizers]
            indices = [i for i in indices if reader is torso or reader is readers.get(i)]
            _share_statistics(reader, [self._normalizers[str(index)] for index in indices])
        for key, normalizer in self._normalizers.items():
            networks = torso, readers.get(int(key))
            if not normalizer.is_automatic or (tf.executing_eagerly() and normalizer.is_fed):
                continue
            if any(map(raw_units.is_pretrained, networks)):
                normalizer.hold()
            elif any(map(raw_units.may_scale, networks)):
                normalizer.hold()
                doubted.append(int(key))
        return doubted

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
        """The path, spec and encoding of the Box leaves, for a network that should read alike."""
        layout, found = self._layout, []
        in_use = {*self._plain, *self._readers()}
        if all(name == "dtype" for name in self._given.values()):
            return []
        for index, name in self._given.items():
            chosen = self._encodings[index]
            if name not in ("default", "dtype"):
                name = chosen if chosen in rules.NAMES else "auto"
            elif index not in in_use:
                continue
            found.append((layout.paths[index], layout.specs[index], name))
        return found

    def normalizers(self) -> dict[Path, Normalizer]:
        """The normaliser of each leaf that has one."""
        return {self._layout.paths[int(index)]: each for index, each in self._normalizers.items()}

    def readings(self) -> dict[int, Reading]:
        """For a summary: how each leaf in use is read, by its index."""
        readers = self._readers()
        found = {}
        for index in sorted({*self._plain, *readers}):
            encoding, reader = self._encodings[index], readers.get(index)
            normalizer = self._normalizers.get(str(index))
            if reader is None and encoding == "image":
                reader = self._convnets.get(_image_size(self._layout.specs[index]))
            words = {"discrete": "one-hot" if reader is None else "index", "bytes": "scaled"}
            is_raw = normalizer is None or normalizer.is_held
            steps = [words.get(encoding, encoding) if is_raw else "normalised"]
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
                if not self._is_image(index):
                    value = _with_an_axis(value)
                    value = value if str(index) in self._normalizers else self._limit(value)
            parts[layout.paths[index]] = value
        for key, branch in self._branches.items():
            layer = self._preprocessors[key]
            values = [self._scale(index, leaves[index]) for index in branch.leaves]
            output, found = branch.apply(layer, layout, values)
            parts[branch.path] = self._limit(_with_an_axis(output))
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
            is_normalized = str(index) in self._normalizers
            return tf.as_dtype(leaf.dtype), encodings[index], counts, bounds, is_normalized

        found: dict[int, tf.Tensor] = {}
        for group in stacks.groups(specs, self._plain, traits):
            if len(group) == 1:
                continue
            value = stacks.stack(leaves, group)
            if encodings[group[0]] == "discrete":
                value = choices.one_hot(value, stacks.stack_specs(specs, group))
            elif str(group[0]) in self._normalizers:
                value = self._standardize(group, _flat(self._to_unit_range(group[0], value)))
            else:
                value = self._limit(_flat(self._scale(group[0], value)))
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
        if not self.trainable:
            return
        changes = []  # None is made until all leaves have passed.
        for key, normalizer in self._normalizers.items():
            index, valid = int(key), self._valid_leaf(int(key))
            if index not in arrays or (valid is not None and valid not in arrays):
                continue
            array, given = arrays[index], np.asarray(leaves[index])
            if valid is not None:
                array, given = array[arrays[valid] != 0], given[arrays[valid] != 0]
            rows = as_rows(self._to_unit_range(index, array), normalizer.size)
            before = normalizer.moments()
            if before.count >= 0 and len(rows):  # It is not held.
                after = before.merged(rows)
                self._require_resolved(index, given, before, after)
                changes.append((normalizer, rows, before, after))
        for normalizer, rows, before, after in changes:
            normalizer.update(rows, before, after)

    def _require_resolved(self, index: int, given: Array, before: Moments, after: Moments) -> None:
        """Refuses values that rounding to float32 blurs, unless a stored run had them already."""
        if self._layout.specs[index].dtype == np.float32:
            if given.dtype == np.float32:
                return
            # The statistics saw them already rounded.
            after = Moments.empty(len(after.mean)).merged(as_rows(given, len(after.mean)))
        if np.any(rules.is_blurred(after) & ~rules.is_blurred(before)):
            raise rules.blur_error(self._layout.names[index])

    def _readers(self) -> dict[int, keras.Layer]:
        """The preprocessor of each leaf that has one."""
        return {
            index: self._preprocessors[key]
            for key, branch in self._branches.items()
            for index in branch.leaves
        }

    def _valid_leaf(self, index: int) -> int | None:
        """For the features of a set, the index of its `valid`."""
        return next((each.valid for each in self._sets if each.features == index), None)

    def _is_image(self, index: int) -> bool:
        return self._encodings[index] == "image"

    def _scale(self, index: int, value: tf.Tensor) -> tf.Tensor:
        spec = self._layout.specs[index]
        if self._encodings[index] == "discrete":
            return tf.cast(choices.indices(value, spec), tf.int32)
        value = self._to_unit_range(index, tf.cast(value, tf.float32))
        if str(index) in self._normalizers:
            rows = _flat(value) if self._valid_leaf(index) is None else value
            rows = self._standardize([index], rows)
            return rows if len(spec.shape) == 1 else tf.reshape(rows, [-1, *spec.shape])
        return self._limit(value) if self._is_image(index) and spec.dtype != np.uint8 else value

    def _to_unit_range(self, index: int, value: _Values) -> _Values:
        """Pixels and bytes, scaled by their bounds to [-1, 1]; other values as they are."""
        if self._encodings[index] not in ("image", "bytes"):
            return value
        spec = self._layout.specs[index]
        low, high = float(spec.low.min()), float(spec.high.max())
        value = tf.cast(value, tf.float32) if tf.is_tensor(value) else value.astype(np.float32)
        return (value - low) * (2.0 / (high - low or 1.0)) - 1.0

    def _standardize(self, group: Sequence[int], rows: tf.Tensor) -> tf.Tensor:
        normalizers = [self._normalizers[str(index)] for index in group]
        is_earlier = self._largest == migrations.EARLIER_LARGEST_FEATURE
        if is_earlier and not normalizers[0].is_automatic:
            rows = standardize(rows, normalizers, unfed_clip=normalizers[0].clip)
        else:
            largest = self._largest if group[0] in self._plain else _LARGEST_FLOAT
            rows = standardize(rows, normalizers, unfed_clip=largest)
        is_wide = normalizers[0].clip > self._largest and group[0] in self._plain
        return self._limit(rows) if is_wide else rows

    def _limit(self, features: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(features, -self._largest, self._largest)


def _given_encodings(
    layout: Layout, encodings: Encodings, preprocessed: Collection[int], torso_takes_pixels: bool
) -> dict[int, str]:
    """The name of each Box's encoding. A user's layer may do its own scaling, so it is spared."""
    given = rules.read(layout, encodings)
    for index, name in given.items():
        if name == "auto" and index in preprocessed:
            given[index] = "dtype"
        elif name == "default" and rules.looks_like_pixels(layout.specs[index]):
            is_spared = torso_takes_pixels or index in preprocessed
            given[index] = "dtype" if is_spared or migrations.keeps_pixels_flat() else name
    return given


def _share_statistics(reader: keras.Layer, normalizers: list[Normalizer]) -> None:
    """A network that has learned from standardised numbers brings their statistics along."""
    known = [each for layer in compat.all_layers(reader) for each in _feeders.get(layer, ())]
    fed = [group for group in known if tf.executing_eagerly() and any(x.is_fed for x in group)]
    sizes = [each.size for each in normalizers]
    if source := next((group for group in fed if [x.size for x in group] == sizes), None):
        for own, other in zip(normalizers, source, strict=True):
            own.copy(other)
    elif fed and any(each.is_automatic for each in normalizers):
        raise ValueError(
            f"{reader.name} has read standardised numbers in another network, whose statistics do "
            "not fit these observations. Pass normalize=True for new ones, or normalize=False."
        )
    _feeders.setdefault(reader, []).append(normalizers)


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


def _with_an_axis(value: tf.Tensor) -> tf.Tensor:
    """float32 numbers, with at least one axis after the batch's."""
    return _flat(value) if value.shape.rank < 2 else tf.cast(value, tf.float32)
