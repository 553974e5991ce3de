"""Refuses to train layers whose losses, dropout or batch statistics would be lost."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfpolicies._core import training
from tfpolicies._system import compat

# What `fit`, `evaluate` and `predict` leave behind in a Keras model, and `call` never uses.
_LEFT_BY_KERAS = ("train_function", "test_function", "predict_function")


def check(model: keras.Layer) -> None:
    """Raises `ValueError` if the training pass that is running cannot reach all of the model."""
    trainable = [layer for layer in compat.all_layers(model) if layer.trainable]
    for layer in trainable:
        if not isinstance(layer, keras.layers.Lambda):  # That has nothing to lose.
            _require_untraced(layer)
    for layer in filter(_has_training_mode, trainable if training.is_training() else ()):
        _require_in_network(layer, model)


def _require_untraced(layer: keras.Layer) -> None:
    """A `tf.function` runs its first trace for ever, so its losses never even appear."""
    for name, member in (x for each in (layer, *type(layer).__mro__) for x in vars(each).items()):
        is_traced = isinstance(member, tf.types.experimental.PolymorphicFunction)
        if is_traced and name not in _LEFT_BY_KERAS:
            raise ValueError(
                f"{type(layer).__name__}.{name} is a tf.function of its own, which losses, batch "
                "statistics and dropout seeds cannot leave. Remove the decorator, since the whole "
                "update is traced anyway, or freeze the layer."
            )


def _require_in_network(layer: keras.Layer, model: keras.Layer) -> None:
    """Only our networks pass the mode on. A head and a policy's `forward` are not told of it."""
    for part in compat.all_layers(model):
        if type(part).__module__.startswith("tfpolicies.networks."):
            if any(layer is each for each in compat.all_layers(part)):
                return
    raise ValueError(
        f"A head or a policy's own code calls {layer.name} in inference mode, so its dropout or "
        "batch statistics would do nothing. Move it into a torso, or freeze it."
    )


def _has_training_mode(layer: keras.Layer) -> bool:
    rates = ("rate", "stddev", "dropout", "recurrent_dropout")
    has_seed = isinstance(getattr(layer, "seed_generator", None), keras.random.SeedGenerator)
    is_random = has_seed and any(getattr(layer, name, 0) for name in rates)
    return is_random or isinstance(layer, keras.layers.BatchNormalization)
