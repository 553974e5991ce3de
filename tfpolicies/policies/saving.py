"""Policy files: Keras archives with a format version, which load without running code."""

from __future__ import annotations

import importlib
import json
import pathlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tfpolicies import files
from tfpolicies.policies.policy import Policy, require_policy

FORMAT_VERSION = 1
_MANIFEST = "tfpolicies.json"
# Importing these registers every class of ours that a file can name.
_MODULES = ("actor", "constant", "latent", "smoothed", "uniform")
# All of Keras that a file may name: things that compute, and nothing that reaches outside.
_KERAS_MODULES = frozenset(
    {"keras", "keras.src.models.functional"}
    | {f"keras.{name}" for name in ("activations", "constraints", "initializers", "layers")}
    | {f"keras.{name}" for name in ("regularizers", "dtype_policies", "models")}
)
_RUNS_CODE = frozenset({"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer"})


def save(policy: Policy, path: files.PathLike) -> None:
    """Writes the policy to a `.keras` file, whole or not at all, with no pickle.

    Raises:
        ValueError: The policy holds Python code, such as a `Lambda` layer.
    """
    require_policy(policy, "policy")
    if pathlib.Path(path).suffix != ".keras":
        raise ValueError(f"{path}: expected a file name that ends in .keras.")
    with files.atomic_path(path) as scratch:
        keras.saving.save_model(policy, scratch)
        with zipfile.ZipFile(scratch, "a") as archive:
            _refuse_code(json.loads(archive.read("config.json")), "The policy")
            archive.writestr(_MANIFEST, json.dumps({"format_version": FORMAT_VERSION}))


def load(path: files.PathLike, custom_objects: Mapping[str, Any] | None = None) -> Policy:
    """Reads a policy that `save` wrote. Nothing in the file is imported or executed.

    Args:
        path: The `.keras` file.
        custom_objects: Your own classes and functions in it, by name, unless they are
            registered with `keras.saving.register_keras_serializable`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is not a policy, is damaged, or is from a newer release.
    """
    for module in _MODULES:
        importlib.import_module(f"tfpolicies.policies.{module}")
    known = {**keras.saving.get_custom_objects(), **(custom_objects or {})}
    config = _read_config(pathlib.Path(path))
    _refuse_code(config, str(path))
    for module, name in _named_objects(config):
        if name not in known and not _is_keras(module, name):
            raise ValueError(
                f"{path} needs {name!r}, which is not part of Keras or tfpolicies. If it is "
                f"yours, pass custom_objects={{{name!r}: ...}} or register it with Keras."
            )
    try:
        with open(path, "rb") as file, keras.saving.custom_object_scope(known):
            policy = keras.src.saving.saving_lib.load_model(file, compile=False, safe_mode=True)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {str(error).splitlines()[-1]}") from error
    require_policy(policy, str(path))
    return policy


def _read_config(path: pathlib.Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such policy file.")
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a policy file: expected a .keras archive.")
    try:
        with zipfile.ZipFile(path) as archive:
            if _MANIFEST not in archive.namelist():
                raise ValueError(f"{path} is not a policy file: tfpolicies.save did not write it.")
            version = json.loads(archive.read(_MANIFEST))["format_version"]
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has the newer format version {version}; this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade tfpolicies."
                )
            if member := archive.testzip():
                raise ValueError(f"{path} is damaged: {member} fails its checksum.")
            return json.loads(archive.read("config.json"))
    except (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None


def _named_objects(config: Any) -> Iterator[tuple[Any, str]]:
    """The module and the name of each class and function that loading would look up."""
    if isinstance(config, dict):
        name = config.get("class_name")
        if name == "function":
            yield config.get("module"), str(config.get("config"))
        elif name is not None and (name in _RUNS_CODE or not str(name).startswith("__")):
            yield config.get("module"), str(config.get("registered_name") or name)
            if name in _RUNS_CODE:
                yield config.get("module"), name
    if isinstance(config, (dict, list)):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _named_objects(part)


def _is_keras(module: Any, name: str) -> bool:
    if module in ("keras", "keras.models"):
        return name in ("Sequential", "Model", "DTypePolicy", "FloatDTypePolicy")
    if module == "builtins":
        return hasattr(keras.activations, name)
    return module in _KERAS_MODULES or str(module).startswith("keras.src.ops.")


def _refuse_code(config: Any, subject: str) -> None:
    for _, name in _named_objects(config):
        if name in _RUNS_CODE:
            raise ValueError(
                f"{subject} holds Python code ({name}), which policy files never run. "
                "Write it as a keras.layers.Layer subclass."
            )
