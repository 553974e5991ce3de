"""Works out, once, which parts of an observation a torso or a preprocessor takes, and how."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf
import tree

from tfpolicies._core import calls, layers
from tfpolicies._core.layout import Layout, find_leaves, path_name
from tfpolicies.networks import sets
from tfpolicies.specs import Key, Nest, Path, Spec

# A Keras model for each key that has one, or one model for the whole observation.
Preprocessors: TypeAlias = "Mapping[Key, keras.Layer] | keras.Layer | None"

# The names of a torso's inputs that have no key: an observation of one part, and a critic's action.
_WHOLE, _ACTION = "observation", "action"


@dataclasses.dataclass(frozen=True)
class Argument:
    """What a layer is called with. `template` has each tensor's index in its place."""

    template: Nest

    def fill(self, values: Sequence[tf.Tensor]) -> Nest:
        return tree.map_structure(lambda i: None if i is None else values[i], self.template)


@dataclasses.dataclass(frozen=True)
class Branch:
    """A preprocessor, and what it reads.

    Attributes:
        layer: The preprocessor.
        name: What errors call the branch.
        path: Where it is in the observation.
        leaves: The indices of its leaves.
        argument: The layer's, from those leaves.
        is_bare: Whether the layer takes a lone tensor, and not a nest.
    """

    layer: keras.Layer
    name: str
    path: Path
    leaves: Sequence[int]
    argument: Argument
    is_bare: bool

    def apply(self, values: Sequence[tf.Tensor]) -> tuple[tf.Tensor, sets.Entities | None]:
        """The layer's output for the value of each leaf, and a `SetEncoder`'s entities."""
        argument = self.argument.fill(values)
        try:
            if sets.gives_entities(self.layer):
                return sets.embed(self.layer, argument)
            output = calls.call_layer(self.layer, argument)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if self.is_bare:
                raise
            raise ValueError(
                f"preprocessors: the layer for {self.name} must take that branch, "
                f"{describe(argument)}, which is not flattened. For a layer that takes one "
                f"vector, name a leaf. The cause: {type(error).__name__}: {error}"
            ) from error
        if not tf.is_tensor(output):
            got = type(output).__name__
            raise ValueError(f"preprocessors: expected one tensor for {self.name}, got a {got}.")
        return output, None


@dataclasses.dataclass(frozen=True)
class PaddedSet:
    """A branch `{"features": [n, F], "valid": [n]}`: its path, and those two leaves' indices."""

    path: Path
    features: int
    valid: int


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


def read_preprocessors(
    layout: Layout, preprocessors: Preprocessors, chosen: Collection[int], masks: Collection[int]
) -> list[Branch]:
    """Each preprocessor's branch, which may hold `masks` beside the `chosen` leaves."""
    if preprocessors is not None and not isinstance(preprocessors, Mapping):
        preprocessors = {(): preprocessors}
    found = []
    owners: dict[int, Key] = {}
    for key, layer in (preprocessors or {}).items():
        layers.require_layer(layer, "preprocessors")
        found.append(_branch(layout, key, layer, chosen, masks))
        for index in found[-1].leaves:
            if owners.setdefault(index, key) != key:
                raise ValueError(
                    f"preprocessors: {owners[index]!r} and {key!r} overlap in "
                    f"{layout.names[index]}. Keep one, and call the other layer from within it."
                )
    return found


def torso_keys(torso: keras.Layer | None, layout: Layout) -> list[str] | None:
    """The keys that a torso asks for; `None` if it takes the flat vector."""
    inputs = _Inputs(torso)
    if inputs.lone is None:
        return inputs.keys
    if len(inputs.lone.shape) == 2:  # One vector is the flat vector, whatever its name.
        return None
    return inputs.keys or ([inputs.lone.name] if find_leaves(layout, inputs.lone.name) else None)


def torso_argument(
    torso: keras.Layer | None, layout: Layout, parts: Sequence[Path], has_action: bool
) -> Argument | None:
    """A torso's, from the flat vector or else from these parts and then any action.

    It is `None` for a torso that takes the flat vector as it is.
    """
    inputs, keys = _Inputs(torso), torso_keys(torso, layout)
    if keys is None:
        return None if inputs.structure is None else inputs.in_order(0, "torso")
    offered = [path or (_WHOLE,) for path in parts]
    if has_action:
        if _find(_ACTION, offered):
            raise ValueError(
                f"torso: the input {_ACTION!r} is the critic's action, but the observation has "
                "that key too. Rename it, or leave it out with observation_keys."
            )
        offered.append((_ACTION,))
    fix = "Name one input after each part, or leave parts out with observation_keys."
    _require_names(keys, offered, (), "torso", fix)
    return inputs.by_name(keys, layout.nest, offered, "torso")


def describe(argument: Nest) -> str:
    """The shapes of a layer's argument for a message, such as `{'goal': (N, 2)}`."""
    shapes = tree.map_structure(
        lambda each: each if each is None else (..., *each.shape[1:]), argument
    )
    return str(shapes).replace("Ellipsis", "N")


class _Inputs:
    """What a layer says of its inputs. A `Sequential` asks for what its first layer does.

    Attributes:
        structure: A functional model's nest of inputs; `None` for other layers.
        lone: The input of a functional model that has only one.
        keys: Its `input_keys`, or the keys of a functional model's dict of inputs, or the names in
            its list of several. `None` if it takes what it is given.
    """

    lone: keras.KerasTensor | None

    def __init__(self, layer: keras.Layer | None) -> None:
        while isinstance(layer, keras.Sequential) and not hasattr(layer, "input_keys"):
            first = layer.layers[0] if layer.layers else None
            layer = first if _Inputs(first).lone is None else None
        self.structure, self._flat = None, []
        if isinstance(layer, keras.Function):
            self.structure, self._flat = layer.input, layer.inputs
        self.lone = self._flat[0] if len(self._flat) == 1 else None
        keys = self._declared = getattr(layer, "input_keys", None)
        if keys is not None:
            if not isinstance(keys, (list, tuple)) or not all(isinstance(x, str) for x in keys):
                raise TypeError(f"input_keys: expected a tuple of strings, got {keys!r}.")
        elif isinstance(self.structure, Mapping):
            keys = [path_name(path) for path, _ in tree.flatten_with_path(self.structure)]
        elif len(self._flat) > 1:
            keys = [each.name for each in self._flat]
        self.keys = None if keys is None else list(keys)

    def in_order(self, indices: Nest, reader: str) -> Argument:
        """In the structure of a functional model's inputs; as they are for other layers."""
        if self.structure is None:
            return Argument(indices)
        flat = tree.flatten(indices)
        if len(flat) != len(self._flat):
            raise ValueError(
                f"{reader}: expected a model with {len(flat)} inputs, got {len(self._flat)}."
            )
        return Argument(tree.unflatten_as(self.structure, flat))

    def by_name(self, keys: list[str], nest: Nest, offered: list[Path], reader: str) -> Argument:
        """For each key, the part or the branch of `nest` that it names."""
        named = {key: _gather(nest, offered, _find(key, offered)[0]) for key in keys}
        if self._declared is not None:
            return Argument(named)
        for key in filter(lambda key: tree.is_nested(named[key]), keys):
            raise ValueError(
                f"{reader}: the input {key!r} is one tensor, but that key is a branch. Give the "
                "model a dict of inputs there, or give the branch a preprocessor."
            )
        return self.in_order([named[key] for key in keys], reader)


def _branch(
    layout: Layout, key: Key, layer: keras.Layer, chosen: Collection[int], masks: Collection[int]
) -> Branch:
    leaves = find_leaves(layout, key, "preprocessors")
    paths = [key] if isinstance(key, tuple) else _find(str(key), layout.paths)
    if len(paths) > 1:
        raise ValueError(f"preprocessors: {key!r} could be any of {paths}; give one of these.")
    unused = [index for index in leaves if index not in chosen]
    hidden = [index for index in unused if index not in masks and layout.specs[index].size]
    if hidden or len(unused) == len(leaves):
        raise ValueError(
            "preprocessors: expected one leaf that is in use, or a branch of such leaves, got "
            f"{[layout.names[index] for index in hidden or unused]}. See observation_keys."
        )
    path, inputs = paths[0], _Inputs(layer)
    name, nest, keys = path_name((layout.name, *path)), _at(layout.nest, path), inputs.keys
    reader = f"preprocessors: the layer for {name}"
    if len(leaves) == 1 and (keys is None or inputs.lone is not None):
        return Branch(layer, name, path, leaves, inputs.in_order(0, reader), is_bare=True)
    if isinstance(nest, Spec):
        raise ValueError(f"{reader} asks for the inputs {keys}, but that is one array.")
    offered = [layout.paths[index][len(path) :] for index in leaves]
    # Inputs that are not named after a tuple's indices take it by position.
    both_are_ordered = isinstance(nest, tuple) and isinstance(inputs.structure, (list, tuple))
    if keys is None or (both_are_ordered and not any(_find(each, offered) for each in keys)):
        argument = inputs.in_order(_gather(nest, offered, ()), reader)
    else:
        optional = [layout.paths[index][len(path) :] for index in unused]
        fix = "Name one input after each part, or move a part out of the branch."
        _require_names(keys, offered, optional, reader, fix)
        argument = inputs.by_name(keys, nest, offered, reader)
    return Branch(layer, name, path, leaves, argument, is_bare=False)


def _require_names(
    keys: list[str], offered: list[Path], optional: Collection[Path], reader: str, fix: str
) -> None:
    """Each key must name one thing on offer, and all that is not optional must be asked for."""
    unknown = [key for key in keys if len(_find(key, offered)) != 1]
    unread = [
        path_name(path)
        for path in offered
        if path not in optional and not any(_find(key, [path]) for key in keys)
    ]
    if unknown or unread:
        problem = f"nothing is named {unknown}" if unknown else f"it would not see {unread}"
        raise ValueError(
            f"{reader}: its inputs are named {keys} and the parts in use are "
            f"{[path_name(path) for path in offered]}, so {problem}. {fix}"
        )


def _find(key: str, paths: Collection[Path]) -> list[Path]:
    """The paths of the leaves or branches that are spelled as `key`."""
    prefixes = (path[: n + 1] for path in paths for n in range(len(path)))
    return list(dict.fromkeys(prefix for prefix in prefixes if path_name(prefix) == key))


def _gather(nest: Nest, offered: list[Path], root: Path) -> Nest:
    """The indices of the parts below `root`, nested as in `nest`. A tuple has `None` for others."""
    if root in offered:
        return offered.index(root)
    if not any(path[: len(root)] == root for path in offered):
        return None
    branch = _at(nest, root)
    if isinstance(branch, dict):
        found = {key: _gather(nest, offered, (*root, key)) for key in branch}
        return {key: part for key, part in found.items() if part is not None}
    make = getattr(branch, "_make", tuple)
    return make([_gather(nest, offered, (*root, index)) for index in range(len(branch))])


def _at(nest: Nest, path: Path) -> Nest:
    for key in path:
        nest = nest[key]
    return nest
