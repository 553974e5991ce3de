"""A constructor's arguments as the JSON of a Keras config. This is part of the policy format."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping
from typing import Any

import keras
import numpy as np
import tree

from tfpolicies import specs
from tfpolicies._system import compat

# Functions of TensorFlow that Keras has too, with the same name and the same result.
_ACTIVATIONS = "elu gelu leaky_relu log_softmax relu relu6 selu sigmoid silu softmax softplus"
_SAME_IN_KERAS = {
    **dict.fromkeys(f"{_ACTIVATIONS} softsign swish tanh".split(), "keras.activations"),
    **dict.fromkeys("abs cos exp log log1p negative sin sqrt square".split(), "keras.ops"),
}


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
    config = _without_training(keras.saving.serialize_keras_object(value))
    if not isinstance(value, keras.Layer):
        return config
    # Keras 3.12 does not record a function's module, so look at the functions themselves.
    held = [each for layer in compat.all_layers(value) for each in compat.attribute_leaves(layer)]
    functions = filter(inspect.isfunction, held)
    names = {each.__name__ for each in functions if str(each.__module__).startswith("tensorflow.")}
    return _with_vocabularies(with_keras_functions(config, names), value)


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
    found = keras.saving.deserialize_keras_object(with_keras_functions(value))
    if isinstance(found, keras.Sequential) and not found.built and "build_config" in value:
        # Keras would build it later; by then, our example row would contradict its `Input`.
        found.build_from_config(value["build_config"])
    return found


def with_keras_functions(config: Any, from_tensorflow: Container[str] = ()) -> Any:
    """The config with Keras's function for each one like `tf.nn.relu`, which it cannot load.

    Args:
        config: A Keras config.
        from_tensorflow: The names of functions that are TensorFlow's, whatever module it states.
    """

    def replace(node: Any) -> Any:
        if isinstance(node, dict) and node.get("class_name") == "function":
            name, module = str(node.get("config")), str(node.get("module"))
            if (
                module.startswith("tensorflow.") or name in from_tensorflow
            ) and name in _SAME_IN_KERAS:
                name = "silu" if name == "swish" else name  # Keras loads only this spelling.
                return dict(node, module=_SAME_IN_KERAS[name], config=name, registered_name=name)
        return None

    return tree.traverse(replace, config)


def own_objects(model: keras.Layer) -> dict[str, object]:
    """By name, the classes and functions from outside Keras that the model's config may need."""
    found: dict[str, object] = {}
    for layer in compat.all_layers(model):
        for each in (layer, *compat.attribute_leaves(layer)):
            named = each if inspect.isfunction(each) else type(each)
            library = str(named.__module__).partition(".")[0]
            if (named is each or hasattr(each, "get_config")) and library != "keras":
                if library != "tensorflow" or named.__name__ not in _SAME_IN_KERAS:
                    found[named.__name__] = named
    return found


def reason(error: Exception) -> str:
    """The cause alone. Keras puts the whole config into its messages, and the cause at the end."""
    cause = str(error).rpartition("Exception encountered: ")[2].strip()
    return cause.partition("\n")[0][:300] or type(error).__name__


def _with_vocabularies(config: Any, model: keras.Layer) -> Any:
    """Adds what lookup layers have adapted. Keras would load it only after our example row."""
    lookups = {
        layer.name: layer
        for layer in compat.all_layers(model)
        if isinstance(layer, keras.layers.IntegerLookup) and layer.output_mode != "tf_idf"
    }

    def complete(node: Any) -> Any:
        if isinstance(node, dict) and node.get("vocabulary", ()) is None:
            if (layer := lookups.get(node.get("name"))) is not None:
                tokens = layer.get_vocabulary(include_special_tokens=False)
                return {**node, "vocabulary": list(map(int, tokens)) or None}
        return None

    return tree.traverse(complete, config) if lookups else config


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
