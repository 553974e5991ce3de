"""The parts of Keras layers that only training uses: losses, dropout and batch statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import module_weights
from tfpolicies._core.calls import TrainingPass, current_pass
from tfpolicies._system import compat

# What `fit`, `evaluate` and `predict` leave behind in a Keras model, and `call` never uses.
_LEFT_BY_KERAS = ("train_function", "test_function", "predict_function")


@contextlib.contextmanager
def training_pass(*training: keras.Layer) -> Iterator[list[tf.Tensor]]:
    """A context for the forward pass of a loss, which yields the losses that the layers add.

    Those are the activity regularisers and `add_loss` calls; add `sum(losses)` to your loss.
    Weight regularisers and constraints need nothing, since `Optimizer` applies them.

    Args:
        *training: The policies or critics that the block calls, if they are to run in training
            mode: with dropout on, and batch normalisation using and updating its statistics.
            That makes a row's result random, so give none where likelihood ratios are taken.
    """
    with _in_mode(bool(training)) as scope:
        yield scope.losses
    updates = [(each, scope.get_current_value(each)) for each in _changed(scope, training)]
    _require_at_hand([*scope.losses, *(value for _, value in updates)])
    for variable, value in updates:
        variable.assign(value)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """Suspends a training pass: layers run in inference mode, and their losses are dropped."""
    with contextlib.nullcontext() if not in_pass() else _in_mode(False):
        yield


def in_pass() -> bool:
    """Whether the caller is inside `training_pass`."""
    return current_pass.get() is not None


def weight_penalty(variables: Sequence[keras.Variable | tf.Variable]) -> tf.Tensor | None:
    """The sum of the variables' regularisers; `None` if they have none."""
    penalties = [
        tf.cast(each.regularizer(each.value), tf.float32)
        for each in variables
        if getattr(each, "regularizer", None) is not None
    ]
    return tf.add_n(penalties) if penalties else None


@contextlib.contextmanager
def dry_run(model: keras.Layer) -> Iterator[list[keras.Variable]]:
    """A pass in training mode that changes nothing. Afterwards, the list has what it would have."""
    changed: list[keras.Variable] = []
    # Keras cannot hold back what a Keras 2 layer does to its own variables.
    before = [
        (each, each.numpy()) for each in model.variables if module_weights.is_module_weight(each)
    ]
    with _in_mode(True) as scope:
        yield changed
    changed += _changed(scope, [model])
    for variable, value in before:
        if not np.array_equal(variable.numpy(), value):
            changed.append(variable)
            variable.assign(value)


@contextlib.contextmanager
def _in_mode(training: bool) -> Iterator[keras.StatelessScope]:
    token = current_pass.set(TrainingPass(training, _require_reachable))
    try:
        with keras.StatelessScope(collect_losses=True) as scope:
            yield scope
    finally:
        current_pass.reset(token)


def _require_at_hand(tensors: Sequence[tf.Tensor]) -> None:
    here = None, tf.compat.v1.get_default_graph()
    if any(getattr(each, "graph", None) not in here for each in tensors):
        raise ValueError(
            "A layer runs in a tf.function or a graph loop of its own, which its losses, batch "
            "statistics and dropout seeds cannot leave. Call it directly, or do without them."
        )


def _changed(scope: keras.StatelessScope, models: Sequence[keras.Layer]) -> list[keras.Variable]:
    variables = {id(each): each for model in models for each in model.variables}
    return [each for each in variables.values() if scope.get_current_value(each) is not None]


def _require_reachable(model: keras.Layer, is_training: bool) -> None:
    """Raises `ValueError` if the training pass that is running cannot reach all of the model."""
    trainable = [layer for layer in compat.all_layers(model) if layer.trainable]
    for layer in trainable:
        if not isinstance(layer, keras.layers.Lambda):  # That has nothing to lose.
            _require_untraced(layer)
    for layer in filter(_has_training_mode, trainable if is_training else ()):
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
