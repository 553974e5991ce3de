"""Keras layers that save their constructor's arguments, and what is done to any layer."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import configs
from tfpolicies._system import compat, forks, migrations

_LayerT = TypeVar("_LayerT", bound=keras.Layer)

register = keras.saving.register_keras_serializable(package="tfpolicies")


class Cache:
    """A dict that Keras and `tf.Module` neither wrap, walk nor save."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The item for `key`, made on first use."""
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]


class NotedLayer(keras.Layer):
    """A layer with numbers that are saved and cloned, but take no place among its weights."""

    # The attributes that hold them, and what each becomes if a file lacks it.
    _notes: ClassVar[Mapping[str, float]] = {}

    def save_own_variables(self, store: dict[str, Any]) -> None:
        super().save_own_variables(store)
        for name in filter(vars(self).__contains__, self._notes):
            store[name] = np.array(getattr(self, name), np.float64)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        stored = {name: store[name] for name in store.keys()}
        for name, missing in self._notes.items():
            note = float(np.array(stored.pop(name, missing)))
            if name in vars(self):
                setattr(self, name, note)
        super().load_own_variables(stored)


class Layer(compat.CheckpointsWeights, NotedLayer):
    """A Keras layer whose config is its constructor's arguments: it needs no `get_config`.

    Arguments may be numbers, strings, arrays, spaces, Keras objects, and nests of these.
    """

    built: bool
    trainable: bool
    _cache: Cache
    _first_checksum: float  # See `remember_weights`. No weights have a negative one.
    _notes: ClassVar[Mapping[str, float]] = {"_first_checksum": -1.0}

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        forks.use_tensorflow()
        layer = super().__new__(cls, *args, **kwargs)
        signature = inspect.signature(cls.__init__)
        given = dict(list(signature.bind_partial(layer, *args, **kwargs).arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given.update(given.pop(name, {}))
            elif parameter.default is not parameter.empty:
                # A stored layer must not change when a later release changes a default.
                given.setdefault(name, parameter.default)
        layer._cache = Cache()
        layer._cache.get(migrations.FLAT_PIXELS, migrations.flat_pixels_note)
        saved_arguments(layer).update(given)
        return layer

    @property
    def _arguments(self) -> dict[str, Any]:
        # Part of the file format: Keras finds the layers among the arguments here, and stores
        # their weights under this name and a count of the dicts and tuples before them.
        return self._cache.get("arguments", dict)

    @property
    def weights(self) -> list[keras.Variable]:
        return sorted(super().weights, key=migrations.is_automatic)

    @property
    def variables(self) -> list[keras.Variable]:
        return sorted(super().variables, key=migrations.is_automatic)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """As in Keras. A list without the statistics of `normalize="auto"` turns those off."""
        own, given = self.weights, list(weights)
        automatic = list(filter(migrations.is_automatic, own))
        if automatic and len(given) + len(automatic) == len(own):
            super().set_weights(given + [each.numpy() for each in automatic])
            migrations.hold_automatic(self)
        else:
            super().set_weights(given)

    def get_config(self) -> dict[str, Any]:
        config = {name: configs.encode(value) for name, value in saved_arguments(self).items()}
        if self._cache.get(migrations.FLAT_PIXELS, list):
            config[migrations.FLAT_PIXELS] = True
        return {**config, "name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stored = {name: configs.decode(value) for name, value in config.items()}
        parameters = inspect.signature(cls.__init__).parameters
        defaults = {name: each.default for name, each in parameters.items()}
        with migrations.flat_pixels(stored.pop(migrations.FLAT_PIXELS, False)):
            layer = cls(**migrations.with_earlier_defaults(stored, defaults))
        # Back into the order in which they were saved, on which the weights' names depend.
        for name in filter(layer._arguments.__contains__, config):
            layer._arguments[name] = layer._arguments.pop(name)
        return layer


def saved_arguments(layer: Layer) -> dict[str, Any]:
    """The arguments that the layer's config will hold. A constructor may fill in defaults."""
    return layer._arguments


def remember_weights(layer: Layer) -> None:
    """Notes a checksum of a new network's kernels. Biases are often set by hand before training."""
    parts = compat.all_layers(layer)
    learned = {id(each): each for part in parts for each in compat.own_trainable_weights(part)}
    layer._cache.get("learned", list)[:] = [x for x in learned.values() if len(x.shape) > 1]
    layer._first_checksum = _checksum(layer) if tf.executing_eagerly() else -1.0


def has_moved(layer: keras.Layer) -> bool:
    """Whether the weights differ from those that `remember_weights` saw, if it saw this layer."""
    return "_first_checksum" in vars(layer) and layer._first_checksum != _checksum(layer)


def _checksum(layer: Layer) -> float:
    weights = layer._cache.get("learned", list)
    return float(sum(zlib.crc32(each.numpy().tobytes()) for each in weights))


def pass_on_freezing(layer: keras.Layer) -> None:
    """Applies a constructor's `trainable=False` to the layers made after it, as Keras does not."""
    if not layer.trainable:
        layer.trainable = True  # TensorFlow skips an assignment that changes nothing.
        layer.trainable = False


def clone(model: _LayerT, *, reinitialize: bool = False) -> _LayerT:
    """An independent copy of a policy, a critic or any Keras layer, made from its config.

    With equal weights it is a target network (Mnih et al., 2015); with new ones it is a twin
    critic (Fujimoto et al., 2018).

    Args:
        model: What to copy. Your own layers in it need not be registered with Keras.
        reinitialize: Whether the copy's trainable weights are drawn anew. Frozen ones, such as
            a pretrained encoder's, are always copied.

    Raises:
        ValueError: A layer cannot be rebuilt from its config.
    """
    try:
        with keras.saving.custom_object_scope(configs.own_objects(model)), compat.sharing_objects():
            # The config is made here from live objects, so it is safe, even with a Lambda in it.
            config = configs.with_keras_functions(keras.saving.serialize_keras_object(model))
            config["config"]["name"] = None
            copy = keras.saving.deserialize_keras_object(config, safe_mode=False)
        if reinitialize:
            copy_frozen_weights(model, copy)
        else:
            copy.set_weights(model.get_weights())
        _copy_notes(model, copy, reinitialize)
        for layer in compat.all_layers(copy):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with constants that it makes from its weights.
    except (NameError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot copy this {type(model).__name__}, since it cannot be rebuilt from its Keras "
            "config. Give your own layers a get_config, and write a Lambda as a layer. The cause: "
            f"{configs.reason(error)}"
        ) from error
    return copy


def _copy_notes(source: keras.Layer, copy: keras.Layer, is_new: bool) -> None:
    noted = (
        [each for each in compat.all_layers(model) if isinstance(each, NotedLayer)]
        for model in (source, copy)
    )
    for old, new in zip(*noted, strict=False):  # A head makes its layers only once it is attached.
        for name in old._notes.keys() & vars(old) & vars(new).keys():
            setattr(new, name, getattr(old, name))
        if is_new and "_first_checksum" in vars(new):
            remember_weights(new)


def copy_frozen_weights(source: keras.Layer, copy: keras.Layer) -> None:
    """Gives a copy the weights that training could never give it, where their shapes agree."""
    if len(source.weights) == len(copy.weights):
        for old, new in zip(source.weights, copy.weights, strict=True):
            if not old.trainable and old.shape == new.shape:
                new.assign(old)


def tf_variables(variables: Sequence[keras.Variable | tf.Variable]) -> list[tf.Variable]:
    """The TensorFlow variables inside Keras 3 ones, which `tf.Module` and tapes need."""
    return [each.value if isinstance(each, keras.Variable) else each for each in variables]


def require_layer(value: object, name: str) -> None:
    """Refuses anything but a Keras 3 layer or `None`."""
    if value is not None and not isinstance(value, keras.Layer):
        raise TypeError(
            f"{name}: expected a Keras 3 layer or model (from `import keras`), "
            f"got {type(value).__module__}.{type(value).__name__}."
        )
