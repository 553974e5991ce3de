"""A Keras layer whose configuration is its constructor's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import keras

from tfpolicies import specs, tracing

register = keras.saving.register_keras_serializable(package="tfpolicies")


class Layer(keras.layers.Layer):
    """Remembers how it was made, so that subclasses need no `get_config`.

    Arguments may be numbers, strings, arrays, Keras objects, spaces, and nests of these.
    """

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

    def get_config(self) -> dict[str, Any]:
        config = {name: _encode(value) for name, value in self._arguments.items()}
        return {**config, "name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{name: _decode(value) for name, value in config.items()})


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):  # As pairs, since JSON would turn every key into a string.
        return {"pairs": [[_encode(key), _encode(part)] for key, part in value.items()]}
    if isinstance(value, (tuple, list)):
        return {"items": [_encode(part) for part in value]}
    if isinstance(value, specs.Spec):
        return {"spec": specs.to_json(value)}
    return keras.saving.serialize_keras_object(value)


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        return {_decode(key): _decode(part) for key, part in value["pairs"]}
    if "items" in value:
        return tuple(_decode(part) for part in value["items"])
    if "spec" in value:
        return specs.from_json(value["spec"])
    return keras.saving.deserialize_keras_object(value)


def call(layer: keras.layers.Layer, *inputs: Any) -> Any:
    """Calls a user's layer in inference mode, so that a step stays a pure function."""
    return layer(*inputs, training=False)
