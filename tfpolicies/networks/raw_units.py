"""Tells a user's networks that may count on raw observations, which no default may then scale."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies.networks.encoder import Leaf
from tfpolicies.networks.encodings import are_pixels
from tfpolicies.networks.feedforward import MLP, ConvNet
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.sets import AttentionBlock, SetEncoder
from tfpolicies.specs import Array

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
# A new network learns badly from numbers of this size, if it would also magnify them to this.
_LARGE_INPUT, _LARGE_OUTPUT = 100.0, 30.0
_PROBE_ROWS = 16
# For a torso or preprocessor, the normalisers before it in each network that it is part of.
_feeders: weakref.WeakKeyDictionary[keras.Layer, list[list[Normalizer]]]
_feeders = weakref.WeakKeyDictionary()


def spare(leaves: Sequence[Leaf], torso: keras.Layer) -> frozenset[int]:
    """Gives a new network's torso and preprocessors the units that they may count on.

    Returns:
        The leaves that stay raw only because an untrained network might scale them.
    """
    for reader in {torso, *(leaf.preprocessor for leaf in leaves)} - {None}:
        read = [leaf for leaf in leaves if reader is torso or reader is leaf.preprocessor]
        _share_statistics(reader, [x.normalizer for x in read if x.normalizer is not None])
    doubted = []
    for leaf in leaves:
        normalizer, readers = leaf.normalizer, (torso, leaf.preprocessor)
        if normalizer is None or not normalizer.is_automatic or _is_fed(normalizer):
            continue
        if any(map(_is_pretrained, readers)):
            normalizer.hold()
        elif any(map(may_scale, readers)):
            normalizer.hold()
            doubted.append(leaf.index)
    return frozenset(doubted)


def proves_scaled(leaf: Leaf, values: Any, embed: Callable[[Array], Array]) -> bool:
    """Whether a leaf's values are large, and the network that gets them raw scales them down.

    Args:
        leaf: One that `spare` returned.
        values: Its observations, with any batch axes, or `None`.
        embed: Maps rows of the leaf to the network's embeddings.

    Raises:
        ValueError: They are large, and the network does not scale them.
    """
    if values is None or not np.size(values) or are_pixels(leaf.spec):
        return False
    usual = np.median(np.reshape(values, (-1, *leaf.spec.shape)), axis=0)
    if (size := np.abs(usual).max()) <= _LARGE_INPUT:
        return False
    # It was made for ordinary numbers if, shrunk to that size, they give ordinary embeddings.
    embedded = embed(np.multiply.outer(np.linspace(0, 1 / size, _PROBE_ROWS), usual))
    if np.abs(embedded).max() < _LARGE_OUTPUT < size * np.ptp(embedded, axis=0).max():
        raise ValueError(
            f"{leaf.name}: its numbers are near {size:.3g}, and its network does not seem to "
            "scale them. The default cannot standardise them, since a layer there may count on "
            "their units. Pass normalize=True, or else normalize=False."
        )
    return True


def may_scale(reader: keras.Layer | None) -> bool:
    """Whether the network scales or looks up its input, or holds code that might.

    Stored files depend on this rule: it decides whether float pixels get a `ConvNet`.
    """
    return any(isinstance(each, _WITH_UNITS) or _is_own_code(each) for each in _layers(reader))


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


def _is_pretrained(reader: keras.Layer | None) -> bool:
    """Whether the network has a frozen kernel, or has learned."""
    frozen = [weight for each in _layers(reader) if not each.trainable for weight in each.weights]
    return any(len(weight.shape) > 1 for weight in frozen) or has_learned(reader)


def _share_statistics(reader: keras.Layer, normalizers: list[Normalizer]) -> None:
    """A network that has learned from standardised numbers brings their statistics along."""
    known = [each for layer in _layers(reader) for each in _feeders.get(layer, ())]
    fed = [group for group in known if any(map(_is_fed, group))]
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


def _is_fed(normalizer: Normalizer) -> bool:
    return tf.executing_eagerly() and normalizer.is_fed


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
