"""Lists with Keras the variables that it cannot see: those of `tf.Module`s and Keras 2 layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import keras
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies._system.notices import warn_once


class ForeignWeight(keras.Variable):
    """A Keras variable over the storage of a `tf.Variable`.

    Attributes:
        holder: The layer that uses it. The weight is frozen exactly when that layer is.
    """

    holder: keras.Layer | None = None

    @property
    def trainable(self) -> bool:
        return self.value.trainable and (self.holder is None or self.holder.trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        """Does nothing: whatever freezes this weight also freezes its holder."""


class ForeignWeights(keras.Layer):
    """Holds the weights for a model, since the layer that uses them may be closed to new ones.

    Args:
        found: Each variable, with the layer that uses it.
    """

    def __init__(self, found: list[tuple[tf.Variable, keras.Layer]]) -> None:
        super().__init__(dtype="float32")
        self.held = [ForeignWeight(each, autocast=False, name="foreign") for each, _ in found]
        # The holders come last, so that Keras orders the weights alike, frozen or not.
        for weight, (variable, holder) in zip(self.held, found, strict=True):
            if weight.value is not variable:
                raise TypeError(
                    f"{holder.name} holds the tf.Variable {variable.name}, which Keras "
                    f"{keras.__version__} cannot train or save. Make it with add_weight."
                )
            weight.holder = holder
        self.built = True

    def load_own_variables(self, store: Mapping[str, object]) -> None:
        if len(store.keys()):
            super().load_own_variables(store)
        else:
            warn_once(
                "This file holds no values for the variables of a tf.Module or a Keras 2 layer, "
                "which release 0.1 did not save. They keep their initial values."
            )


def unlisted_variables(model: keras.Layer) -> list[tuple[tf.Variable, keras.Layer]]:
    """Each `tf.Variable` that Keras does not list, with the model's layer that holds it."""
    listed, found = {id(each.value) for each in model.variables}, []
    for layer in compat.all_layers(model):
        for variable in _held_variables(layer):
            if id(variable) not in listed:
                listed.add(id(variable))
                found.append((variable, layer))
    return found


def _held_variables(layer: keras.Layer) -> Iterator[tf.Variable]:
    for leaf in compat.attribute_leaves(layer):
        if isinstance(leaf, tf.Variable):
            yield leaf
        elif isinstance(leaf, tf.Module):
            yield from leaf.variables
