"""Our specs as TF-Agents' specs. `specs.from_space` goes the other way."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import tree
from tf_agents.specs import BoundedTensorSpec

from tfpolicies._core.layout import Layout
from tfpolicies.specs import Nest, Space, Spec

# TF-Agents builds its networks by sampling from their specs, and cannot sample these.
_WIDER = {
    "float16": "float32",
    "int8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
}


def as_tensor_spec(space: Space, name: str = "value") -> Nest:
    """Any space or nest of specs as TF-Agents tensor specs, named by their paths.

    Dtypes that TF-Agents cannot sample are widened: int8 (MultiBinary), int16 and uint16
    to int32, uint32 to int64, and float16 to float32.

    Args:
        space: Whatever `specs.from_space` takes.
        name: The root of the leaves' names.
    """
    layout = Layout(space, name)
    return layout.unflatten(map(_leaf, layout.specs, layout.names))


def checked_spec(given: Nest, layout: Layout, owner: str = "policy") -> Nest:
    """`given` once it is known to have the shapes of `layout`; by default, `layout` converted."""
    if given is None:
        return as_tensor_spec(layout.nest, layout.name)
    theirs = layout.flatten(Layout(given, layout.name).nest)
    for ours, other, name in zip(layout.specs, theirs, layout.names, strict=True):
        if not isinstance(other, Spec) or other.shape != ours.shape:
            raise ValueError(f"{name}: the {owner} has {ours}, but the spec given is {other}.")
    return given


def conform(spec: Nest, value: Nest) -> Nest:
    """`value` in the containers and dtypes of a TF-Agents spec."""
    pairs = zip(tree.flatten(value), tree.flatten(spec), strict=True)
    return tree.unflatten_as(spec, [tf.cast(leaf, each.dtype) for leaf, each in pairs])


def _leaf(spec: Spec, name: str) -> tf.TensorSpec:
    dtype = tf.as_dtype(_WIDER.get(spec.dtype.name, spec.dtype.name))
    unbounded = spec == Spec(spec.shape, spec.dtype) and spec.dtype != np.uint8
    if unbounded or dtype == tf.bool or not spec.size:
        return tf.TensorSpec(spec.shape, dtype, name)
    low, high = spec.low, spec.high
    # TF-Agents wants scalar bounds where it can have them, but never one of each kind.
    if np.all(low == low.item(0)) and np.all(high == high.item(0)):
        low, high = low.flat[0], high.flat[0]
        # Under NumPy 2, its sampler overflows on a scalar uint8 bound of 255.
        if spec.dtype == np.uint8 and spec.shape:
            low, high = low[None], high[None]
    low, high = low.astype(dtype.as_numpy_dtype), high.astype(dtype.as_numpy_dtype)
    return BoundedTensorSpec(spec.shape, dtype, low, high, name)
