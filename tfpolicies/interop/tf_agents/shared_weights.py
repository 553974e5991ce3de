"""The base of the TF-Agents networks that stand for a policy or a critic."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras
import tensorflow as tf
from tf_agents.networks import Network

from tfpolicies._core.layers import tf_variables
from tfpolicies._system import compat
from tfpolicies.specs import Nest


class SharedWeights(Network):
    """A `Network` whose weights, and their regularisers, are those of a Keras 3 model."""

    def __init__(self, model: keras.Layer, input_spec: Nest, state_spec: Nest, name: str) -> None:
        super().__init__(input_spec, state_spec, name)
        # Checkpoints and SavedModels must track the variables alone, so a function hides the model.
        self._model = lambda: model
        self._weights = tf_variables(model.variables)
        for variable in model.variables:
            if variable.regularizer is not None:
                self.add_loss(functools.partial(_weight_loss, variable))
        self.built = True

    # Keras 3 knows what is frozen; the variables inside it do not.
    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return tf_variables(self._model().trainable_variables) if self.trainable else []

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        trainable = set(map(id, self.trainable_weights))
        return [each for each in self._weights if id(each) not in trainable]

    @property
    def weights(self) -> list[tf.Variable]:
        return list(self._weights)


class ActivityLoss:
    """The sum of a model's activity regularisers, from a pass of its own if there are any."""

    def __init__(self, model: keras.Layer, run: Callable[..., object]) -> None:
        def total(*inputs: Nest) -> tf.Tensor:
            with keras.StatelessScope(collect_losses=True) as scope:
                run(*inputs)
            return sum(scope.losses, tf.constant(0.0))

        layers = compat.all_layers(model)
        self.is_needed = any(layer.activity_regularizer is not None for layer in layers)
        # Called eagerly, the model would replay a graph, which reports no losses.
        self.compute = tf.function(total, autograph=False, reduce_retracing=True)


def _weight_loss(variable: keras.Variable) -> tf.Tensor | None:
    return variable.regularizer(variable.value) if variable.trainable else None
