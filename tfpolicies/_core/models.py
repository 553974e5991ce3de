"""What policies and critics have in common: specs, state, and calls that are traced once."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tfpolicies._core import attributes, layers, module_weights
from tfpolicies._core.calls import Caller, as_batch_shape, require_eager_execution
from tfpolicies._system import compat, forks, migrations
from tfpolicies.specs import MAX_DEPTH, BatchSize, Nest, Path, Space


class Model(attributes.FixedOnceMade, layers.Layer):
    """A Keras layer whose inputs and state are described by specs."""

    _foreign: Sequence[module_weights.ForeignWeights] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        require_eager_execution()
        try:
            return super().__new__(cls, *args, **kwargs)
        except RecursionError:  # Keras walks the arguments before any of our checks can.
            raise ValueError(f"Expected spaces nested at most {MAX_DEPTH} levels deep.") from None

    def set_layouts(
        self,
        observation: Space,
        action: Space,
        state: Space,
        info: Space = (),
        bounds_paths: Mapping[Path, Path] | None = None,
    ) -> None:
        """Gives the model its `caller`, and marks it as built. Its weights must exist by now."""
        # Not by assignment, for which TensorFlow would first read the property.
        self.__dict__["caller"] = Caller(self, observation, action, state, info, bounds_paths)
        self.list_weights()
        layers.pass_on_freezing(self)
        self.built = True
        layers.remember_weights(self)

    def list_weights(self) -> None:
        """Makes sure that every variable that the model holds is trained and saved."""
        if unlisted := module_weights.unlisted_variables(self):
            self._foreign = [*self._foreign, module_weights.ForeignWeights(unlisted)]

    @functools.cached_property
    def caller(self) -> Caller:
        """What checks, traces and runs the model's calls."""
        raise TypeError(f"{type(self).__name__} has no specs: its constructor must call set_specs.")

    @property
    def observation_spec(self) -> Nest:
        """The observation's nest of `specs.Spec`."""
        return self.caller.spaces["observation"].nest

    @property
    def action_spec(self) -> Nest:
        """The action's nest of specs; `()` for a critic of states."""
        return self.caller.spaces["action"].nest

    @property
    def state_spec(self) -> Nest:
        """The state's nest of specs; `()` without memory."""
        return self.caller.spaces["state"].nest

    def initial_state(self, batch_size: BatchSize = None) -> Nest:
        """The state before the first step, which is all zeros: `[*batch_shape, ...]`.

        Args:
            batch_size: An int, a batch shape, or `None` for one unbatched observation.
        """
        forks.use_tensorflow()
        layout, batch_shape = self.caller.spaces["state"], as_batch_shape(batch_size)
        return layout.map(lambda spec: tf.zeros([*batch_shape, *spec.shape], spec.dtype))

    def create_variables(self, *args: Any, **kwargs: Any) -> NoReturn:
        """A TF-Agents agent first asks a network for this, or for `copy`."""
        raise TypeError(
            f"This {type(self).__name__} is no TF-Agents network. Wrap a policy in "
            "as_actor_network, and a critic, or a QPolicy's `critic`, in as_critic_network."
        )

    copy = create_variables

    def get_config(self) -> dict[str, Any]:
        # A constructor's `trainable` cannot say that only some of the parts are frozen.
        config = super().get_config()
        flags = [each.trainable for each in _freezable(self)]
        return config if all(flags) else {**config, "trainable_parts": flags}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        flags = config.pop("trainable_parts", None)
        with migrations.rebuilding():
            model = super().from_config(config)
        if flags is not None:
            _set_trainable(_freezable(model), flags)
        return model


def _freezable(model: Model) -> list[keras.Layer | keras.Variable]:
    """The layers, and then the weights, whose `trainable` decides what is learned."""
    parts = [
        layer
        for layer in compat.all_layers(model)
        if layer.weights and type(layer) is not module_weights.ForeignWeights
    ]
    return parts + [weight for layer in parts for weight in compat.own_trainable_weights(layer)]


def _set_trainable(parts: list[keras.Layer | keras.Variable], flags: list[bool]) -> None:
    if len(flags) != len(parts):
        raise ValueError(f"trainable_parts: expected {len(parts)} flags, got {len(flags)}.")

    def size(pair: tuple[Any, bool]) -> int:
        return len(compat.all_layers(pair[0])) if isinstance(pair[0], keras.Layer) else 0

    # Setting a layer's flag also sets those of all that it holds, so the outermost go first.
    for part, flag in sorted(zip(parts, flags, strict=True), key=size, reverse=True):
        part.trainable = bool(flag)
