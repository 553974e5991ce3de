"""Policy and critic files: Keras archives with a version, which load without running code."""

from __future__ import annotations

import json
import pathlib
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from typing import Any

import keras

from tfpolicies._core import configs
from tfpolicies._system import files, formats, migrations
from tfpolicies._system.notices import warn_once
from tfpolicies.policies.files import allowlist, limits
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.values.critics import Critic

FORMAT_VERSION = 2
MANIFEST, _CONFIG = "tfpolicies.json", "config.json"
# The member by which a learner's checkpoint is known.
CHECKPOINT_INDEX = "checkpoint.json"


def save(policy: Policy | Critic, path: files.PathLike) -> None:
    """Writes a policy or a critic to a `.keras` file, whole or not at all, with no pickle.

    Raises:
        ValueError: The policy holds Python code, such as a `Lambda` layer.
    """
    if not isinstance(policy, Critic):
        require_policy(policy, "policy")
    if pathlib.Path(path).suffix != ".keras":
        raise ValueError(f"{path}: expected a file name that ends in .keras.")
    with files.atomic_path(path) as scratch:
        _warn_of_library_functions(policy, write(policy, scratch))


def write(policy: Policy | Critic, path: pathlib.Path) -> Any:
    """Writes the archive straight to `path`, and returns its config."""
    keras.saving.save_model(policy, path)
    with zipfile.ZipFile(path, "a") as archive:
        config = configs.with_keras_functions(json.loads(archive.read(_CONFIG)))
        allowlist.refuse_code(config, "The policy")
        archive.writestr(MANIFEST, json.dumps({formats.VERSION_KEY: FORMAT_VERSION}))
    return config


def load(path: files.PathLike, custom_objects: Mapping[str, object] | None = None) -> Any:
    """Reads the policy or critic that `save` wrote. Nothing in the file is imported or run.

    Shared layers stay shared, and frozen ones frozen. TensorFlow's usual activations, such as
    `tf.nn.relu`, load as Keras's. Keras's own layers may not load in an older Keras.

    Args:
        path: The file.
        custom_objects: Your own classes and functions in it, by name, unless they are
            registered with `keras.saving.register_keras_serializable`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is not a policy, is damaged, names code, or is from a newer release.
    """
    path = files.expand(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such policy file.")
    return read(path, str(path), custom_objects)


def read(path: pathlib.Path, name: str, custom_objects: Mapping[str, object] | None) -> Any:
    """`load`, for a file that errors call `name`."""
    known = {**keras.saving.get_custom_objects(), **(custom_objects or {})}
    with tempfile.TemporaryDirectory() as scratch:
        # Keras picks its reader by the file's name, and must read the bytes that were checked.
        copy = shutil.copyfile(path, pathlib.Path(scratch, "policy.keras"))
        version, config = _read_config(copy, name)
        try:
            allowlist.refuse_code(config, name)
            allowlist.refuse_unknown(configs.with_keras_functions(config), known, name)
        except RecursionError:
            raise ValueError(f"{name} is damaged: its config is nested too deeply.") from None
        verdict = f"is damaged, or needs a newer Keras than {keras.__version__}"
        with formats.reading(name, verdict, configs.reason):
            available = limits.stored_bytes(copy)
            limits.check_config(config, available)
            with keras.saving.custom_object_scope(known), limits.variables_within(available):
                with migrations.flat_pixels(version == 1):
                    policy = keras.saving.load_model(copy, compile=False, safe_mode=True)
    if not isinstance(policy, (Policy, Critic)):
        raise ValueError(f"{name} is not a policy file: it holds a {type(policy).__name__}.")
    return policy


def _warn_of_library_functions(policy: keras.Layer, config: Any) -> None:
    """Users know to pass their own classes to `load`, but not a function of TensorFlow's."""
    known = set(keras.saving.get_custom_objects()) | {
        name
        for name, each in configs.own_objects(policy).items()
        if not each.__module__.startswith("tensorflow.")
    }
    try:
        allowlist.refuse_unknown(config, known, "To load again, this policy")
    except ValueError as error:
        warn_once(str(error))


def _read_config(path: pathlib.Path, name: str) -> tuple[int, Any]:
    """The version of the format, and the config."""
    with path.open("rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise ValueError(f"{name} is not a policy file: expected a .keras archive.")
    with formats.reading(name, "is cut short or damaged"), zipfile.ZipFile(path) as archive:
        _require_policy_members(archive.namelist(), name)
        if member := archive.testzip():
            raise zipfile.BadZipFile(f"{member} fails its checksum.")
        stated = json.loads(archive.read(MANIFEST))[formats.VERSION_KEY]
        version = formats.check_version(stated, FORMAT_VERSION, name)
        return version, json.loads(archive.read(_CONFIG))


def _require_policy_members(members: list[str], name: str) -> None:
    """Says what to do with the other archives that people pass."""
    if CHECKPOINT_INDEX in members:
        raise formats.FormatError(
            f"{name} is not a policy file, but a learner's checkpoint. Take the policy from it "
            "with learners.load_policy."
        )
    if MANIFEST not in members:
        is_sb3 = "policy.pth" in members
        hint = " For a Stable-Baselines3 model, run `tfpolicies import-sb3`." if is_sb3 else ""
        raise formats.FormatError(
            f"{name} is not a policy file: tfpolicies.save did not write it.{hint}"
        )
