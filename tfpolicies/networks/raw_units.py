"""Tells a user's networks that may count on raw observations, which no default may then scale."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies.networks.feedforward import MLP, ConvNet
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.sets import AttentionBlock, SetEncoder

_OURS = (MLP, ConvNet, Recurrent, SetEncoder, AttentionBlock)
# Keras's layers whose settings are in the units of their input.
_WITH_UNITS = (
    keras.layers.CategoryEncoding,
    keras.layers.Discretization,
    keras.layers.Embedding,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
    keras.layers.Normalization,
    keras.layers.Rescaling,
)
# The operations of a functional model that are known to scale nothing.
_PLAIN_OPERATIONS = frozenset(
    "Add Concatenate ExpandDims GetItem Relu Reshape Split Squeeze Stack Tanh Transpose".split()
)


def expects_raw(reader: keras.Layer | None) -> bool:
    """Whether normalising the input of a torso or preprocessor might wreck it."""
    return may_scale(reader) or _is_pretrained(reader)


def may_scale(reader: keras.Layer | None) -> bool:
    """Whether the network scales or looks up its input, or holds code that might.

    Stored files depend on this rule: it decides whether float pixels get a `ConvNet`.
    """
    layers = [] if reader is None else compat.all_layers(reader)
    return any(isinstance(each, _WITH_UNITS) for each in layers) or bool(own_code(reader))


def own_code(reader: keras.Layer | None) -> str | None:
    """The name of a part of the network that may compute anything, if it has one."""
    for layer in [] if reader is None else compat.all_layers(reader):
        kind = type(layer)
        is_known = kind in _OURS or kind.__module__.startswith("keras.")
        if not is_known or kind is keras.layers.Lambda:
            return kind.__name__
        for step in layer.operations if isinstance(layer, keras.Function) else ():
            if not isinstance(step, keras.Layer) and type(step).__name__ not in _PLAIN_OPERATIONS:
                return type(step).__name__
    return None


def _is_pretrained(reader: keras.Layer | None) -> bool:
    """Whether the network has frozen weights, or a bias that has moved from its zeros."""
    for layer in [] if reader is None else compat.all_layers(reader):
        if layer.weights and not layer.trainable:
            return True
        bias, start = getattr(layer, "bias", None), getattr(layer, "bias_initializer", None)
        was_zero = isinstance(start, keras.initializers.Zeros)
        if was_zero and bias is not None and not getattr(layer, "unit_forget_bias", False):
            if tf.executing_eagerly() and bias.numpy().any():
                return True
    return False
