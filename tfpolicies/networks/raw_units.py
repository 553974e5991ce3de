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


def may_scale(reader: keras.Layer | None) -> bool:
    """Whether the network scales or looks up its input, or holds code that might.

    Stored files depend on this rule: it decides whether float pixels get a `ConvNet`.
    """
    return any(isinstance(each, _WITH_UNITS) or _is_own_code(each) for each in _layers(reader))


def is_pretrained(reader: keras.Layer | None) -> bool:
    """Whether the network has a frozen kernel, or has learned."""
    frozen = [weight for each in _layers(reader) if not each.trainable for weight in each.weights]
    return any(len(weight.shape) > 1 for weight in frozen) or has_learned(reader)


def has_learned(reader: keras.Layer | None) -> bool:
    """Whether a weight that starts at zero has moved, as it does in any training."""
    for layer in _layers(reader) if tf.executing_eagerly() else ():
        for name in ("bias", "beta", "moving_mean"):
            weight, start = getattr(layer, name, None), getattr(layer, f"{name}_initializer", None)
            was_zero = isinstance(start, keras.initializers.Zeros)
            if was_zero and weight is not None and not getattr(layer, "unit_forget_bias", False):
                if weight.numpy().any():
                    return True
    return False


def _is_own_code(layer: keras.Layer) -> bool:
    """Whether the layer may compute anything."""
    kind = type(layer)
    if kind is keras.layers.Lambda or not (kind in _OURS or kind.__module__.startswith("keras.")):
        return True
    steps = layer.operations if isinstance(layer, keras.Function) else ()
    operations = {type(step).__name__ for step in steps if not isinstance(step, keras.Layer)}
    return not operations <= _PLAIN_OPERATIONS


def _layers(reader: keras.Layer | None) -> list[keras.Layer]:
    return [] if reader is None else compat.all_layers(reader)
