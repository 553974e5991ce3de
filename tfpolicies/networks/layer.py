"""A Keras layer whose configuration is its constructor's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import specs, tracing

register = keras.saving.register_keras_serializable(package="tfpolicies")


class Layer(keras.layers.Layer):
    """Remembers how it was made, so that subclasses need no `get_config`.

    Arguments may be numbers, strings, arrays, Keras objects, spaces, and nests of these.
    """

    built: bool
    trainable: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__new__(cls, *args, **kwargs)
        signature = inspect.signature(cls.__init__)
        given = dict(list(signature.bind_partial(layer, *args, **kwargs).arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given.update(given.pop(name, {}))
            elif parameter.default is not parameter.empty:
                # A stored layer must not change when a later release changes a default.
                given.setdefault(name, parameter.default)
        layer._cache = tracing.Cache()
        layer._cache.get("arguments", lambda: given)
        return layer

    @property
    def _arguments(self) -> dict[str, Any]:
        return self._cache.get("arguments", dict)

    def _pass_on_freezing(self) -> None:
        """Keras does not apply a constructor's `trainable=False` to the layers made after it."""
        if not self.trainable:
            self.trainable = True  # TensorFlow skips an assignment that changes nothing.
            self.trainable = False

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """What `tf.train.Checkpoint` stores. By itself it misses layers in lists and dicts."""
        return {f"variable_{index}": each.value for index, each in enumerate(self.variables)}

    def get_config(self) -> dict[str, Any]:
        config = {name: _encode(value) for name, value in self._arguments.items()}
        return {**config, "name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{name: _decode(value) for name, value in config.items()})


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):  # As pairs, since JSON would turn every key into a string.
        _refuse_keras_config(value)
        return {"pairs": [[_encode(key), _encode(part)] for key, part in value.items()]}
    if isinstance(value, (tuple, list)):
        return {"items": [_encode(part) for part in value]}
    if isinstance(value, specs.Spec):
        return {"spec": specs.to_json(value)}
    if isinstance(value, np.ndarray):  # Keras would lose the shape of an empty one.
        return {
            "array": value.ravel().tolist(),
            "shape": list(value.shape),
            "dtype": value.dtype.name,
        }
    # Keras marks a shared layer from its second sighting on, and the mark that it then adds to
    # the first is lost when configurations are nested. After this pass, none is the first.
    keras.saving.serialize_keras_object(value)
    return _without_training(keras.saving.serialize_keras_object(value))


def _without_training(config: Any) -> Any:
    """Leaves out the optimiser, loss and metrics of a model that was once compiled."""
    if isinstance(config, dict):
        return {key: _without_training(config[key]) for key in config if key != "compile_config"}
    if isinstance(config, list):
        return list(map(_without_training, config))
    return config


def _refuse_keras_config(mapping: Mapping[Any, Any]) -> None:
    """As pairs, an object's configuration would hide from the checks that loading makes."""
    if "class_name" in mapping and any(isinstance(part, str) for part in mapping.values()):
        raise ValueError(f"Expected a Keras object as an argument, got its config: {mapping}.")


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        mapping = {_decode(key): _decode(part) for key, part in value["pairs"]}
        _refuse_keras_config(mapping)
        return mapping
    if "items" in value:
        return tuple(_decode(part) for part in value["items"])
    if "spec" in value:
        return specs.from_json(value["spec"])
    if "array" in value:
        return np.array(value["array"], value["dtype"]).reshape(value["shape"])
    found = keras.saving.deserialize_keras_object(value)
    if isinstance(found, keras.Sequential) and not found.built and "build_config" in value:
        # Keras would build it later; by then, our example row would contradict its `Input`.
        found.build_from_config(value["build_config"])
    return found


def require_layer(value: Any, name: str) -> None:
    """Refuses anything but a Keras 3 layer or `None`."""
    if value is not None and not isinstance(value, keras.layers.Layer):
        raise TypeError(
            f"{name}: expected a Keras 3 layer or model (from `import keras`), "
            f"got {type(value).__module__}.{type(value).__name__}."
        )


def call(layer: keras.layers.Layer, *inputs: Any) -> Any:
    """Calls a user's layer in inference mode, so that a step stays a pure function."""
    # A private class's layers have names that TensorFlow allows only inside another scope.
    with tf.name_scope("layer"):
        return layer(*inputs, training=False)
