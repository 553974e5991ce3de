"""The base of the TF-Agents networks that stand for a policy or a critic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tf_agents.networks import Network

from tfpolicies._core import tensors, training
from tfpolicies._core.graphs import no_autograph
from tfpolicies._core.layers import tf_variables
from tfpolicies._core.models import Model
from tfpolicies._system import compat
from tfpolicies.interop.tf_agents.bridge import Inputs, Reader
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec, conform
from tfpolicies.specs import Nest


class SharedWeights(Network):
    """A `Network` whose weights and losses are those of a Keras 3 model.

    Args:
        model: The policy or critic.
        read: Checks its calls.
        run: `run(model, inputs)` passes once through each of its layers.
        name: The network's name.
    """

    def __init__(
        self, model: Model, read: Reader, run: Callable[[Any, Inputs], object], name: str
    ) -> None:
        state_spec = as_tensor_spec(model.state_spec, "state")
        super().__init__(checked_spec(None, read.layout), state_spec, name)
        # Checkpoints and SavedModels must track the variables alone, so a function hides the model.
        self._model, self._read = lambda: model, read
        self._weights = tf_variables(model.variables)
        for variable in model.variables:
            if variable.regularizer is not None:
                self.add_loss(functools.partial(_weight_loss, variable))
        self._activity = _ActivityLoss(model, run, read.example())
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

    @no_autograph
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        # Our reader takes any containers and dtypes, and its errors name the leaf.
        leaves, _ = tensors.read(self._read.layout, inputs)
        return super().__call__(conform(self.input_tensor_spec, leaves), *args, **kwargs)

    def call(
        self,
        inputs: Nest,
        step_type: tf.Tensor | None = None,
        network_state: Nest = (),
        training: bool = False,
    ) -> tuple[Nest, Nest]:
        return self._forward(inputs, step_type, network_state)

    @no_autograph
    def _forward(self, given: Nest, step_type: tf.Tensor | None, state: Nest) -> tuple[Nest, Nest]:
        inputs = self._read(given, step_type, state)
        if self._activity.is_needed:
            self.add_loss(self._activity.compute(inputs))
        outputs, state = self._outputs(inputs)
        return outputs, conform(self.state_spec, state)

    def _outputs(self, inputs: Inputs) -> tuple[Nest, Nest]:
        """What the network returns, and the next state."""
        raise NotImplementedError


class _ActivityLoss:
    """The losses that a model's layers add, from a pass of its own if there are any."""

    def __init__(self, model: Model, run: Callable[[Any, Inputs], object], example: Inputs) -> None:
        def total(inputs: Inputs) -> tf.Tensor:
            with keras.StatelessScope(collect_losses=True) as scope:
                run(model, inputs)
            return sum(scope.losses, tf.constant(0.0))

        _refuse_training_mode(model, lambda: run(model, example))
        with training.training_pass() as losses:
            run(model, example)
        self.is_needed = bool(losses)
        # Called eagerly, the model would replay a graph, which reports no losses.
        self.compute = tf.function(total, autograph=False, reduce_retracing=True)


def refuse_constraints(model: Model, name: str) -> None:
    """The optimisers of TF-Agents know nothing of Keras 3."""
    for variable in model.trainable_variables:
        if variable.constraint is not None:
            raise ValueError(
                f"{name}: {variable.path} has a Keras 3 constraint, which the optimisers of "
                "TF-Agents would ignore."
            )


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
