"""Writes the file that TF Serving takes as `--model_config_file`."""

import os
import re
from collections.abc import Mapping

from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tfpolicies._system.files import PathLike
from tfpolicies.runtimes.saved_model import versions


def model_config(models: Mapping[str, PathLike], *, all_versions: bool = False) -> str:
    """The text of a model config for TF Serving.

    Args:
        models: Each model's name, and its base directory as the server will see it. The
            directory of one existing version, as `export` returns it, pins that version.
        all_versions: Serve every version in a base directory, so that clients can pin one.
            By default the server keeps only the newest.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models: expected a mapping from names to directories, got {models!r}.")
    if not models:
        raise ValueError("models: expected at least one model.")
    server = model_server_config_pb2.ModelServerConfig()
    for name, directory in models.items():
        versions.require_model_name(name)
        config = server.model_config_list.config.add(name=name, model_platform="tensorflow")
        config.base_path = os.fspath(directory)
        if not re.match(r"\w\w+://", config.base_path):  # The server can read cloud storage.
            base, pinned = versions.base_and_pin(directory)
            if versions.reads_as_pattern(base):
                raise ValueError(
                    f"models: TF Serving cannot load weights from {base}, since it reads a path "
                    "with [ or \\ as a pattern. Rename the directory, or give a link to it."
                )
            config.base_path = str(base)
            if pinned is not None:
                config.model_version_policy.specific.versions.append(pinned)
                continue
        if all_versions:
            config.model_version_policy.all.SetInParent()
    return str(text_format.MessageToString(server))
