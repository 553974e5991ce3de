"""A constructor's arguments as the JSON of a Keras config. This is part of the policy format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfpolicies import specs


def encode(value: object) -> Any:
    """One argument as JSON data; `decode` reverses it. A space comes back as its specs."""
    if specs.is_space(value):
        value = specs.from_space(value)
    if isinstance(value, Mapping):  # As pairs, since JSON would turn every key into a string.
        _refuse_keras_config(value)
        return {"pairs": [[encode(key), encode(part)] for key, part in value.items()]}
    if isinstance(value, (tuple, list)):
        return {"items": [encode(part) for part in value]}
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


def decode(value: Any) -> Any:
    """The argument that `encode` described."""
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        mapping = {decode(key): decode(part) for key, part in value["pairs"]}
        _refuse_keras_config(mapping)
        return mapping
    if "items" in value:
        return tuple(decode(part) for part in value["items"])
    if "spec" in value:
        return specs.from_json(value["spec"])
    if "array" in value:
        return np.array(value["array"], value["dtype"]).reshape(value["shape"])
    found = keras.saving.deserialize_keras_object(value)
    if isinstance(found, keras.Sequential) and not found.built and "build_config" in value:
        # Keras would build it later; by then, our example row would contradict its `Input`.
        found.build_from_config(value["build_config"])
    return found


def reason(error: Exception) -> str:
    """The cause alone. Keras puts the whole config into its messages, and the cause at the end."""
    cause = str(error).rpartition("Exception encountered: ")[2].strip()
    return cause.partition("\n")[0][:300] or type(error).__name__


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
