"""Finds what each preprocessor reads, and which branches of an observation are padded sets."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import TypeAlias

import keras
import tensorflow as tf

from tfpolicies._core import layers
from tfpolicies._core.layout import Layout, find_leaves, path_name
from tfpolicies.networks import inputs, sets
from tfpolicies.specs import Key, Path, Spec

# A Keras model for each key that has one, or one model for the whole observation.
Preprocessors: TypeAlias = "Mapping[Key, keras.Layer] | keras.Layer | None"


@dataclasses.dataclass(frozen=True)
class Branch:
    """What one preprocessor reads.

    Attributes:
        path: Where it is in the observation.
        leaves: The indices of its leaves.
        is_bare: Whether the layer takes a lone tensor, and not a nest.
        keys: The names by which the layer asks for the parts, if it does.
    """

    path: Path
    leaves: tuple[int, ...]
    is_bare: bool
    keys: list[str] | None = None

    def apply(
        self, layer: keras.Layer, layout: Layout, values: list[tf.Tensor]
    ) -> tuple[tf.Tensor, sets.Entities | None]:
        """The layer's output for the value of each leaf, and a `SetEncoder`'s entities."""
        name = path_name((layout.name, *self.path))
        if self.is_bare:
            output = layers.call(layer, inputs.in_order(layer, values[0]))
        else:
            nest = inputs.at(layout.nest, self.path)
            parts = dict(zip(_below(layout, self.path, self.leaves), values, strict=True))
            given = inputs.gather(nest, parts)
            try:
                if self.keys is None:
                    argument = inputs.in_order(layer, given)
                else:
                    argument = inputs.by_name(layer, self.keys, nest, parts)
                if sets.gives_entities(layer):
                    return sets.embed(layer, argument)
                output = layers.call(layer, argument)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(
                    f"preprocessors: the layer for {name} must take that branch, "
                    f"{inputs.describe(given)}, which is not flattened. For a layer that takes one "
                    f"vector, name a leaf. The cause: {type(error).__name__}: {error}"
                ) from error
        if not tf.is_tensor(output):
            got = type(output).__name__
            raise ValueError(f"preprocessors: expected one tensor for {name}, got a {got}.")
        return output, None


@dataclasses.dataclass(frozen=True)
class PaddedSet:
    """A branch `{"features": [n, F], "valid": [n]}`: its path, and those two leaves' indices."""

    path: Path
    features: int
    valid: int


def read(
    layout: Layout, preprocessors: Preprocessors, chosen: Collection[int], masks: Collection[int]
) -> list[tuple[Branch, keras.Layer]]:
    """Each preprocessor and its branch, which may hold `masks` beside the `chosen` leaves."""
    if preprocessors is not None and not isinstance(preprocessors, Mapping):
        preprocessors = {(): preprocessors}
    found = []
    owners: dict[int, Key] = {}
    for key, layer in (preprocessors or {}).items():
        layers.require_layer(layer, "preprocessors")
        branch = _branch(layout, key, layer, chosen, masks)
        for index in branch.leaves:
            if index in owners:
                raise ValueError(
                    f"preprocessors: {owners[index]!r} and {key!r} overlap in "
                    f"{layout.names[index]}. Keep one, and call the other layer from within it."
                )
            owners[index] = key
        found.append((branch, layer))
    return found


def padded_sets(layout: Layout, leaves: Collection[int]) -> list[PaddedSet]:
    """The sets among these leaves."""
    indices = {layout.paths[index]: index for index in sorted(leaves)}
    found = []
    for path, features in indices.items():
        valid = indices.get((*path[:-1], "valid"))
        if path[-1:] == ("features",) and valid is not None:
            spec = layout.specs[features]
            if len(spec.shape) == 2 and spec.size and layout.specs[valid].shape == spec.shape[:1]:
                found.append(PaddedSet(path[:-1], features, valid))
    return found


def _branch(
    layout: Layout, key: Key, layer: keras.Layer, chosen: Collection[int], masks: Collection[int]
) -> Branch:
    leaves = tuple(find_leaves(layout, key, "preprocessors"))
    paths = [key] if isinstance(key, tuple) else inputs.find(str(key), layout.paths)
    if len(paths) > 1:
        raise ValueError(f"preprocessors: {key!r} could be any of {paths}; give one of these.")
    unused = [index for index in leaves if index not in chosen]
    hidden = [index for index in unused if index not in masks and layout.specs[index].size]
    if hidden or len(unused) == len(leaves):
        raise ValueError(
            "preprocessors: expected one leaf that is in use, or a branch of such leaves, got "
            f"{[layout.names[index] for index in hidden or unused]}. See observation_keys."
        )
    path, keys = paths[0], inputs.names(layer)
    nest = inputs.at(layout.nest, path)
    if len(leaves) == 1 and (keys is None or inputs.lone_input(layer) is not None):
        return Branch(path, leaves, is_bare=True)
    reader = f"preprocessors: the layer for {path_name((layout.name, *path))}"
    if isinstance(nest, Spec):
        raise ValueError(f"{reader} asks for the inputs {keys}, but that is one array.")
    offered, optional = _below(layout, path, leaves), _below(layout, path, unused)
    if keys is not None and isinstance(nest, tuple) and inputs.takes_list(layer):
        if not any(inputs.find(name, offered) for name in keys):
            keys = None  # Inputs that are not named after its indices take a tuple by position.
    if keys is not None:
        fix = "Name one input after each part, or move a part out of the branch."
        inputs.require_names(keys, offered, optional, reader, fix)
    return Branch(path, leaves, False, keys)


def _below(layout: Layout, root: Path, leaves: Collection[int]) -> list[Path]:
    return [layout.paths[index][len(root) :] for index in leaves]
