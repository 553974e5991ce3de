"""Refuses the features of a user's Keras layers that a learner could not apply.

Learners ask at their first step, and not when they are made, so that a stored run goes on.
"""

from __future__ import annotations

import keras
import numpy as np
import tensorflow_probability as tfp
import tree

from tfpolicies._core import examples, models, training
from tfpolicies._core.foreign import ForeignWeight
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.networks import Recurrent
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values import StateValue

_CELL_OPTIONS = ("dropout", "recurrent_dropout", "activity_regularizer")
_OR_FREEZE = "or set its trainable=False to keep it as it is."


def require_applied(*parts: keras.Layer) -> None:
    """Refuses what no learner applies: training mode in a cell, and Keras 2's penalties."""
    for model in parts:
        _require_plain_cells(model)
        _require_no_keras_2_penalties(model)


def require_one_mode(model: Policy | StateValue, learner: str) -> None:
    """Refuses layers that act otherwise in training mode, which likelihood ratios rule out.

    Args:
        model: The policy, or a critic that shares layers with it.
        learner: The learner's name.
    """
    layout, bounded = Layout(model.observation_spec, "observation"), models.arguments(model).bounded
    observation = examples.with_valid_bounds(layout, examples.example(layout, [2]), bounded)

    def run() -> Nest:
        if isinstance(model, StateValue):
            return model(observation)
        return model.distribution(observation).draw(None)[:2]

    with training.training_pass():
        usual = tree.flatten(run())
    with training.dry_run(model) as changed:
        differs = not all(map(np.array_equal, tree.flatten(run()), usual))
    changing = set(map(id, changed))
    leaves = [each for each in compat.all_layers(model) if not compat.held_layers(each)]
    causes = [each for each in leaves if changing & set(map(id, each.variables))]
    kinds = sorted({type(each).__name__ for each in causes if each.trainable})
    if kinds or ((differs or changed) and not causes):
        raise ValueError(
            f"{learner} cannot run the {'critic' if isinstance(model, StateValue) else 'policy'}'s "
            f"{' and '.join(kinds) or 'layers'} in training mode, since its ratios need the very "
            f"function that acted. Use LayerNormalization, remove the layer, {_OR_FREEZE}"
        )


def require_no_constraints(policy: Policy, learner: str) -> None:
    """For a learner that has no optimizer to apply them."""
    if constrained := [each for each in policy.trainable_variables if each.constraint is not None]:
        raise ValueError(
            f"{learner} cannot apply the constraint on {constrained[0].path}: it would undo the "
            "trust region's step. PPO and SAC apply constraints."
        )


def _require_plain_cells(model: keras.Layer) -> None:
    recurrent = [each for each in compat.all_layers(model) if isinstance(each, Recurrent)]
    layers = [x for each in recurrent for cell in each.cells for x in compat.all_layers(cell)]
    for layer in (each for each in layers if each.trainable):
        found = [name for name in _CELL_OPTIONS if getattr(layer, name, None)]
        if found or isinstance(layer, (keras.layers.BatchNormalization, keras.layers.Dropout)):
            raise ValueError(
                f"Recurrent cells always run in inference mode, so {layer.name}'s "
                f"{' and '.join(found) or 'training mode'} would have no effect. Put such a layer "
                f"in Recurrent's `before` or `after`, {_OR_FREEZE}"
            )


def _require_no_keras_2_penalties(model: keras.Layer) -> None:
    for weight in (each for each in model.trainable_variables if isinstance(each, ForeignWeight)):
        modules = weight.holders[1:]
        # `Transformed` applies such a network's masks, which are constraints, as it reads them.
        is_mask = any(isinstance(each, tfp.bijectors.AutoregressiveNetwork) for each in modules)
        is_constrained = weight.value.constraint and not is_mask
        if is_constrained or any(getattr(each, "losses", ()) for each in modules):
            raise ValueError(
                f"The regularisers and constraints inside {weight.holders[0].name} belong to "
                "Keras 2 or TensorFlow, and cannot be applied. Use Keras 3 layers for them."
            )
