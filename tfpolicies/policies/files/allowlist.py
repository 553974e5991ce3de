"""What a policy file may name: classes and functions that compute, and nothing else.

Keras's safe mode is not enough. A global switch turns it off, it lets a file import other
Keras packages, and what it refuses differs from release to release.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator
from typing import Any

import keras

_RUNS_CODE = frozenset(
    {"__lambda__", "FlaxLayer", "JaxLayer", "Lambda", "TFSMLayer", "TorchModuleWrapper"}
)
_PLAIN_DATA = frozenset(
    f"__{name}__" for name in "bytes ellipsis keras_tensor numpy slice tensor tuple".split()
)
_CLASSES = (
    keras.DTypePolicy,
    keras.Operation,
    keras.constraints.Constraint,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
)
# Where a function may come from. Keras writes "builtins" for its own activations.
_FUNCTIONS = {
    "builtins": keras.activations,
    "keras.activations": keras.activations,
    **dict.fromkeys(("keras.ops", "keras.ops.nn", "keras.ops.numpy"), keras.ops),
}


def refuse_code(config: Any, subject: str) -> None:
    """Raises if the Keras configuration holds a function's bytecode, or a layer that runs some."""
    for entry in _entries(config):
        if (name := str(entry["class_name"])) in _RUNS_CODE:
            raise ValueError(
                f"{subject} holds Python code ({name}), which policy files never run. "
                "Write it as a keras.layers.Layer subclass."
            )


def refuse_unknown(config: Any, known: Container[str], subject: str) -> None:
    """Raises if it names anything but `known` objects and the parts of Keras that compute."""
    for entry in _entries(config):
        kind, module = str(entry["class_name"]), str(entry.get("module"))
        if kind in _PLAIN_DATA:
            continue
        if kind == "function":
            name = str(entry.get("config"))
            allowed = name in known or _is_keras_function(module, name)
        else:
            name = str(entry.get("registered_name") or kind)
            # Without a module, Keras would ignore the registered name and look up the class.
            ours = "module" in entry and entry.get("registered_name") == name and name in known
            allowed = not kind.startswith("__") and (ours or _is_keras_class(module, kind))
        if not allowed:
            raise ValueError(
                f"{subject} needs {name!r}, which is not a part of Keras or tfpolicies that a "
                f"policy may use. If it is yours, pass custom_objects={{{name!r}: ...}} or "
                "register it with Keras."
            )


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    """Each part of the configuration that loading would turn into an object."""
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, (dict, list)):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _entries(part)


def _is_keras_function(module: str, name: str) -> bool:
    reflective = name.startswith("_") or name in ("deserialize", "get", "serialize")
    return module in _FUNCTIONS and not reflective and hasattr(_FUNCTIONS[module], name)


def _is_keras_class(module: str, name: str) -> bool:
    if module.partition(".")[0] != "keras":
        return False
    found = getattr(sys.modules.get(module), name, None)  # Nothing is imported to find out.
    return (
        isinstance(found, type)
        and issubclass(found, _CLASSES)
        and _RUNS_CODE.isdisjoint(base.__name__ for base in found.__mro__)
    )
