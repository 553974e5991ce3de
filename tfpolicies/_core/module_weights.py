"""Lists with Keras the variables that it cannot see: those of `tf.Module`s and Keras 2 layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from tfpolicies._system import compat, migrations

Held = tuple[tf.Variable, list["keras.Layer | tf.Module"]]
_NAME = "foreign_variable"


class ModuleWeight(keras.Variable):
    """A Keras variable over the storage of a `tf.Variable`.

    Attributes:
        holders: The layer that uses it, and the modules in between. It is frozen if one of them is.
    """

    holders: Sequence[keras.Layer | tf.Module] = ()

    @property
    def trainable(self) -> bool:
        return self.value.trainable and all(
            getattr(each, "trainable", True) for each in self.holders
        )

    @trainable.setter
    def trainable(self, value: bool) -> None:
        """Does nothing: whatever freezes this weight also freezes a holder."""


class ForeignWeights(keras.Layer):
    """Holds the weights for a model, since the layer that uses them may be closed to new ones.

    Its class's name is part of the policy format.

    Args:
        found: Each variable, with its holders.
    """

    def __init__(self, found: list[Held]) -> None:
        super().__init__(dtype="float32")
        self.held = [ModuleWeight(each, autocast=False, name=_NAME) for each, _ in found]
        # The holders come last, so that Keras orders the weights alike, frozen or not.
        for weight, (variable, holders) in zip(self.held, found, strict=True):
            if weight.value is not variable:
                raise TypeError(
                    f"{holders[0].name} holds the tf.Variable {variable.name}, which Keras "
                    f"{keras.__version__} cannot train or save. Make it with add_weight."
                )
            weight.holders = holders
        self.built = True

    def load_own_variables(self, store: Mapping[str, object]) -> None:
        if migrations.holds_module_weights(store):
            super().load_own_variables(store)


def unlisted_variables(model: keras.Layer) -> list[Held]:
    """Each `tf.Variable` that Keras does not list, with the layer and modules that hold it."""
    listed, found = {id(each.value) for each in model.variables}, []
    for layer in compat.all_layers(model):
        for variable, modules in _held_variables(layer):
            if id(variable) not in listed:
                listed.add(id(variable))
                found.append((variable, [layer, *modules]))
    return found


def is_module_weight(variable: keras.Variable | tf.Variable) -> bool:
    """Whether it is such a weight, or an optimizer's moment for one, which is named after it."""
    return _NAME in variable.name


def _held_variables(layer: keras.Layer) -> Iterator[Held]:
    for leaf in compat.attribute_leaves(layer):
        if isinstance(leaf, tf.Variable):
            yield leaf, []
        elif _is_template(leaf):
            yield from ((variable, []) for variable in leaf.variables)
        elif isinstance(leaf, tf.Module):
            # Freezing a Keras 2 layer does not show in its variables, so ask each part.
            parts = [(part, set(map(id, _variables(part)))) for part in (leaf, *leaf.submodules)]
            for variable in _variables(leaf):
                yield variable, [part for part, held in parts if id(variable) in held]
            for part, _ in parts:
                for template in filter(_is_template, vars(part).values()):
                    yield from ((variable, [part]) for variable in template.variables)


def _is_template(value: object) -> bool:
    """Whether it is from `make_template`, as TFP's default networks for flows are."""
    kind = type(value)
    return kind.__name__.endswith("Template") and kind.__module__.startswith("tensorflow.")


def _variables(module: tf.Module) -> Sequence[tf.Variable]:
    """In an order that freezing does not change, unlike that of a Keras 2 layer's own list."""
    try:
        return tf.Module.variables.fget(module)
    except ValueError:  # A Keras 2 model that has not been built.
        return ()
