"""Holds what a policy file declares to what it contains, before anything large is built."""

from __future__ import annotations

import contextlib
import math
import pathlib
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tree

_WEIGHTS = "model.weights.h5"
# HDF5 spends over a thousand bytes on each layer that it stores.
_BYTES_A_LAYER = 256
# The arguments of ours that make a layer for each of their items.
_LAYER_LISTS = ("convolutions", "hidden_sizes", "units")
# A leaf of a space has no weights of its own, but one example of it is built.
_LARGEST_LEAF = 2**26
# Room for seeds, and for variables that an earlier release did not store.
_SPARE_BYTES = 2**22


def stored_bytes(path: pathlib.Path) -> int:
    """The size of the archive's weights file."""
    with zipfile.ZipFile(path) as archive:
        return archive.getinfo(_WEIGHTS).file_size


def check_config(config: Any, available: int) -> None:
    """Raises if the config has more layers, or a larger space, than `available` bytes explain."""
    layers, largest = 0, 0

    def visit(node: Any) -> None:
        nonlocal layers, largest
        if isinstance(node, dict):
            layers += node.get("module") == "keras.layers"
            lists = [node[name] for name in _LAYER_LISTS if isinstance(node.get(name), dict)]
            layers += sum(len(each.get("items", ())) for each in lists)
            if node.keys() >= {"shape", "dtype", "kind"}:
                largest = max(largest, math.prod(map(int, node["shape"])))

    tree.traverse(visit, config)
    if layers * _BYTES_A_LAYER > available:
        raise ValueError(f"it declares {layers} layers, and has {available} bytes of weights.")
    if largest > max(_LARGEST_LEAF, available):
        raise ValueError(f"it declares a space of {largest} numbers, and has {available} bytes.")


@contextlib.contextmanager
def variables_within(available: int) -> Iterator[None]:
    """A context that refuses to make variables beyond about `available` bytes in all."""
    declared = count = 0

    def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        nonlocal declared, count
        shape = options.get("shape")
        if shape is None and callable(options.get("initial_value")):
            # In a graph the initializer gives a shape, and no numbers. A user's may not run there.
            with tf.Graph().as_default(), contextlib.suppress(Exception):
                shape = options["initial_value"]().shape
        # A file may hold narrower floats than the model, so each number counts as two bytes.
        declared += 2 * (tf.TensorShape(shape).num_elements() or 0)
        count += 1
        if declared > available + _SPARE_BYTES or count * _BYTES_A_LAYER // 2 > available:
            raise ValueError(
                f"it declares {count} weights of {declared} bytes or more, and holds {available}."
            )
        return next_creator(**options)

    with tf.variable_creator_scope(create):
        yield
