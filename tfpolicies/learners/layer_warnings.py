"""Says which features of a user's Keras layers a learner cannot apply."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow_probability as tfp
import tree

from tfpolicies._core import examples, models, training
from tfpolicies._core.foreign import ForeignWeight
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies._system.notices import warn_once
from tfpolicies.networks import Recurrent
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values import StateValue


def warn_of_inference_mode(model: Policy | StateValue, learner: str) -> None:
    """Warns of layers that would act otherwise in training mode, which ratios rule out.

    Args:
        model: The policy, or a critic that shares layers with it.
        learner: The learner's name.
    """
    layout, bounded = Layout(model.observation_spec, "observation"), models.arguments(model).bounded
    observation = examples.with_valid_bounds(layout, examples.example(layout, [2]), bounded)
    owner = "critic" if isinstance(model, StateValue) else "policy"

    def run() -> Nest:
        if isinstance(model, StateValue):
            return model(observation)
        return model.distribution(observation).draw(None)[:2]

    with training.training_pass():
        usual = tree.flatten(run())
    with training.dry_run(model) as changed:
        differs = not all(map(np.array_equal, tree.flatten(run()), usual))
    changing = set(map(id, changed))
    layers = [each for each in compat.all_layers(model) if not compat.held_layers(each)]
    kinds = {type(each).__name__ for each in layers if changing & set(map(id, each.variables))}
    if changed or differs:
        warn_once(
            f"{learner} runs the {owner}'s {' and '.join(sorted(kinds)) or 'layers'} in inference "
            "mode, since its ratios need the very function that acted: dropout is off, and batch "
            "statistics stay as they are. Use normalize=True or LayerNormalization."
        )


def warn_of_cells(*parts: keras.Layer) -> None:
    """Warns of recurrent cells with dropout or an activity regulariser."""
    layers = [layer for model in parts for layer in compat.all_layers(model)]
    cells = [cell for layer in layers if isinstance(layer, Recurrent) for cell in layer.cells]
    for layer in (each for cell in cells for each in compat.all_layers(cell)):
        options = ("dropout", "recurrent_dropout", "activity_regularizer")
        found = [name for name in options if getattr(layer, name, None)]
        if found or isinstance(layer, (keras.layers.BatchNormalization, keras.layers.Dropout)):
            warn_once(
                f"Recurrent cells always run in inference mode, so {layer.name}'s "
                f"{' and '.join(found) or 'training mode'} has no effect. Put such layers in "
                "Recurrent's `before` or `after`."
            )


def warn_of_keras_2(*parts: keras.Layer) -> None:
    """Warns of the regularisers and constraints of Keras 2 layers."""
    for weight in (each for model in parts for each in model.trainable_variables):
        if isinstance(weight, ForeignWeight):
            modules = weight.holders[1:]
            # `Transformed` applies such a network's masks, which are constraints, as it reads them.
            is_mask = any(isinstance(each, tfp.bijectors.AutoregressiveNetwork) for each in modules)
            is_constrained = weight.value.constraint and not is_mask
            if is_constrained or any(getattr(each, "losses", ()) for each in modules):
                warn_once(
                    f"The regularisers and constraints inside {weight.holders[0].name} belong to "
                    "Keras 2 or TensorFlow, and are not applied. Use Keras 3 layers for them."
                )


def warn_of_constraints(policy: Policy, learner: str) -> None:
    """Warns of weight constraints, for a learner that has no optimizer to apply them."""
    if constrained := [each for each in policy.trainable_variables if each.constraint is not None]:
        warn_once(
            f"{learner} cannot apply the constraint on {constrained[0].path}: it would undo the "
            "trust region's step. PPO and SAC apply constraints."
        )
