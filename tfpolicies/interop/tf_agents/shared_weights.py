"""The base of the TF-Agents networks that stand for a policy or a critic."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras
import tensorflow as tf
from tf_agents.networks import Network

from tfpolicies._core import training
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import compat
from tfpolicies.specs import Nest


class SharedWeights(Network):
    """A `Network` whose weights, and their regularisers, are those of a Keras 3 model."""

    _activity: ActivityLoss

    def __init__(self, model: keras.Layer, input_spec: Nest, state_spec: Nest, name: str) -> None:
        super().__init__(input_spec, state_spec, name)
        # Checkpoints and SavedModels must track the variables alone, so a function hides the model.
        self._model = lambda: model
        self._weights = tf_variables(model.variables)
        for variable in model.variables:
            if variable.regularizer is not None:
                self.add_loss(functools.partial(_weight_loss, variable))
        self.built = True

    @property
    def has_losses(self) -> bool:
        """Whether the model has anything to add to an agent's loss."""
        variables = self._model().trainable_variables
        return self._activity.is_needed or any(each.regularizer is not None for each in variables)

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
    """The losses that a model's layers add, from a pass of its own if there are any.

    Args:
        model: The policy or critic.
        run: Calls it.
        example: Valid arguments for `run`.
    """

    def __init__(self, model: keras.Layer, run: Callable[..., object], *example: Nest) -> None:
        def total(*inputs: Nest) -> tf.Tensor:
            with keras.StatelessScope(collect_losses=True) as scope:
                run(*inputs)
            return sum(scope.losses, tf.constant(0.0))

        _refuse_training_mode(model, lambda: run(*example))
        with training.training_pass() as losses:
            run(*example)
        self.is_needed = bool(losses)
        # Called eagerly, the model would replay a graph, which reports no losses.
        self.compute = tf.function(total, autograph=False, reduce_retracing=True)


def _refuse_training_mode(model: keras.Layer, run: Callable[[], object]) -> None:
    """A network always runs in inference mode, where dropout and batch statistics do nothing."""
    with training.dry_run(model) as changed:
        run()
    changing = set(map(id, changed))
    for layer in compat.all_layers(model):
        is_leaf = not compat.held_layers(layer)
        if is_leaf and layer.trainable and changing & set(map(id, layer.variables)):
            raise ValueError(
                f"Under TF-Agents {layer.name} would never run in training mode, so it would do "
                "nothing. Remove it, freeze it, or train with tfpolicies.learners."
            )


def _weight_loss(variable: keras.Variable) -> tf.Tensor | None:
    return variable.regularizer(variable.value) if variable.trainable else None
