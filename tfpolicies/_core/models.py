"""What policies and critics have in common: specs, state, and calls that are traced once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import keras
import tensorflow as tf

from tfpolicies._core import attributes, foreign, graphs, layers, trainability, training
from tfpolicies._core.arguments import Arguments, Call, as_batch_shape
from tfpolicies._core.rows import Unpacked, unpack
from tfpolicies._system import compat, forks, migrations
from tfpolicies.specs import MAX_DEPTH, BatchSize, Nest

_T = TypeVar("_T")


class Model(attributes.FixedOnceMade, layers.Layer):
    """A Keras layer whose inputs and state are described by specs."""

    _checker: Arguments | None = None
    _foreign: Sequence[foreign.ForeignWeights] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _require_eager_execution()
        try:
            return super().__new__(cls, *args, **kwargs)
        except RecursionError:  # Keras walks the arguments before any of our checks can.
            raise ValueError(f"Expected spaces nested at most {MAX_DEPTH} levels deep.") from None

    @property
    def observation_spec(self) -> Nest:
        """The observation's nest of `specs.Spec`."""
        return arguments(self).spaces["observation"].nest

    @property
    def action_spec(self) -> Nest:
        """The action's nest of specs; `()` for a critic of states."""
        return arguments(self).spaces["action"].nest

    @property
    def state_spec(self) -> Nest:
        """The state's nest of specs; `()` without memory."""
        return arguments(self).spaces["state"].nest

    def initial_state(self, batch_size: BatchSize = None) -> Nest:
        """The state before the first step, which is all zeros: `[*batch_shape, ...]`.

        Args:
            batch_size: An int, a batch shape, or `None` for one unbatched observation.
        """
        forks.use_tensorflow()
        layout, batch_shape = arguments(self).spaces["state"], as_batch_shape(batch_size)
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


def set_arguments(model: Model, checker: Arguments) -> None:
    """Gives the model its specs, and marks it as built. Its weights must exist by now."""
    model._checker = checker
    list_weights(model)
    layers.pass_on_freezing(model)
    model.built = True
    layers.remember_weights(model)


def list_weights(model: Model) -> None:
    """Makes sure that every variable that the model holds is trained and saved."""
    if unlisted := foreign.unlisted_variables(model):
        model._foreign = [*model._foreign, foreign.ForeignWeights(unlisted)]


def arguments(model: Model) -> Arguments:
    """What checks the model's calls against its specs."""
    if model._checker is None:
        raise TypeError(
            f"{type(model).__name__} has no specs: its constructor must call set_specs."
        )
    return model._checker


def run(model: Model, key: Hashable, function: Callable[[Unpacked], _T], call: Call) -> _T:
    """Runs `function` on the call's rows: in the caller's graph, or else in one of its own.

    That graph is traced once for each `key`, batch rank and set of arguments.
    """

    def inline(call: Call) -> _T:
        return function(unpack(arguments(model), call))

    if training.in_pass():  # A stored graph would add no losses.
        trainability.check(model)
        return inline(call)
    if not graphs.should_trace():
        _require_eager_execution()
        return inline(call)
    key = (key, len(call.batch_shape), *call.leaves)
    if not (graphs.may_trace() or model._cache.has(key)):
        return inline(call)
    return model._cache.get(key, lambda: graphs.Graph(inline, call))(call)


def _require_eager_execution() -> None:
    if compat.is_eager_execution_disabled():
        raise ValueError(
            "tfpolicies needs eager execution. Do not call disable_eager_execution(); for a "
            "Session, load what tfpolicies.export writes."
        )


def _freezable(model: Model) -> list[keras.Layer | keras.Variable]:
    """The layers, and then the weights, whose `trainable` decides what is learned."""
    parts = [
        layer
        for layer in compat.all_layers(model)
        if layer.weights and type(layer) is not foreign.ForeignWeights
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
