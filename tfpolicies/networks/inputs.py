"""Hands the parts of an observation to a layer, under the names that it asks for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

import keras
import tensorflow as tf
import tree

from tfpolicies._core.layout import path_name
from tfpolicies.specs import Nest, Path

# Tensors by their paths, in the order of the observation's leaves.
Parts: TypeAlias = "dict[Path, tf.Tensor]"


def names(layer: keras.Layer | None) -> list[str] | None:
    """The keys that the layer asks for, or `None` if it takes what it is given.

    They are its `input_keys`, or the keys of a functional model's dict of inputs, or the names
    in its list of several. A `Sequential` asks for what its first layer does.
    """
    layer = _reader(layer)
    if (keys := getattr(layer, "input_keys", None)) is not None:
        if not isinstance(keys, (list, tuple)) or not all(isinstance(key, str) for key in keys):
            raise TypeError(f"input_keys: expected a tuple of strings, got {keys!r}.")
        return list(keys)
    if not isinstance(layer, keras.Function):
        return None
    if isinstance(layer.input, Mapping):
        return [path_name(path) for path, _ in tree.flatten_with_path(layer.input)]
    return [each.name for each in layer.inputs] if len(layer.inputs) > 1 else None


def lone_input(layer: keras.Layer | None) -> keras.KerasTensor | None:
    """The input of a functional model that has only one."""
    layer = _reader(layer)
    return layer.inputs[0] if isinstance(layer, keras.Function) and len(layer.inputs) == 1 else None


def takes_list(layer: keras.Layer | None) -> bool:
    """Whether it is a functional model whose inputs are a list or a tuple."""
    layer = _reader(layer)
    return isinstance(layer, keras.Function) and isinstance(layer.input, (list, tuple))


def in_order(layer: keras.Layer | None, values: Nest) -> Nest:
    """The values in the structure of a functional model's inputs; as they are for other layers."""
    layer, flat = _reader(layer), tree.flatten(values)
    if not isinstance(layer, keras.Function):
        return values
    if len(flat) != len(layer.inputs):
        raise ValueError(f"Expected a model with {len(flat)} inputs, got {len(layer.inputs)}.")
    return tree.unflatten_as(layer.input, flat)


def by_name(layer: keras.Layer | None, keys: list[str], nest: Nest, parts: Parts) -> Nest:
    """The layer's argument: for each key, the part or the branch of `nest` that it names."""
    values = [gather(nest, parts, find(key, parts)[0]) for key in keys]
    if getattr(_reader(layer), "input_keys", None) is not None:
        return dict(zip(keys, values, strict=True))
    for key, value in zip(keys, values, strict=True):
        if tree.is_nested(value):
            raise ValueError(
                f"The input {key!r} is one tensor, but that key is a branch. Give the model a dict "
                "of inputs there, or give the branch a preprocessor."
            )
    return in_order(layer, values)


def find(key: str, paths: Collection[Path]) -> list[Path]:
    """The paths of the leaves or branches that are spelled as `key`."""
    prefixes = (path[: n + 1] for path in paths for n in range(len(path)))
    return list(dict.fromkeys(prefix for prefix in prefixes if path_name(prefix) == key))


def is_within(path: Path, branch: Path) -> bool:
    """Whether the path is the branch's, or lies below it."""
    return path[: len(branch)] == branch


def require_names(
    keys: list[str], offered: Collection[Path], optional: Collection[Path], reader: str, fix: str
) -> None:
    """Each key must name one thing on offer, and all that is not optional must be asked for."""
    found = {key: find(key, offered) for key in keys}
    unknown = [key for key, paths in found.items() if len(paths) != 1]
    asked = [path for paths in found.values() for path in paths]
    unread = [
        path_name(path)
        for path in offered
        if path not in optional and not any(is_within(path, branch) for branch in asked)
    ]
    if unknown or unread:
        problem = f"nothing is named {unknown}" if unknown else f"it would not see {unread}"
        raise ValueError(
            f"{reader}: its inputs are named {keys} and the parts in use are "
            f"{[path_name(path) for path in offered]}, so {problem}. {fix}"
        )


def gather(nest: Nest, parts: Parts, root: Path = ()) -> Nest:
    """The parts below `root`, nested as in `nest`. A tuple has `None` for a part not in use."""
    if root in parts:
        return parts[root]
    if not any(is_within(path, root) for path in parts):
        return None
    branch = at(nest, root)
    if isinstance(branch, dict):
        found = {key: gather(nest, parts, (*root, key)) for key in branch}
        return {key: value for key, value in found.items() if value is not None}
    make = getattr(branch, "_make", tuple)
    return make([gather(nest, parts, (*root, index)) for index in range(len(branch))])


def at(nest: Nest, path: Path) -> Nest:
    """The leaf or the branch at the path."""
    for key in path:
        nest = nest[key]
    return nest


def describe(argument: Nest) -> str:
    """The shapes of a layer's argument for a message, such as `{'goal': (N, 2)}`."""

    shapes = tree.map_structure(
        lambda each: each if each is None else (..., *each.shape[1:]), argument
    )
    return str(shapes).replace("Ellipsis", "N")


def _reader(layer: keras.Layer | None) -> keras.Layer | None:
    """The layer that receives the input."""
    if isinstance(layer, keras.Sequential) and layer.layers and not hasattr(layer, "input_keys"):
        first = _reader(layer.layers[0])
        if lone_input(first) is None:
            return first
    return layer
