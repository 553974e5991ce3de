"""Writes the file that TF Serving takes as `--model_config_file`."""

import os
import re
from collections.abc import Mapping

from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tfpolicies._system.files import PathLike
from tfpolicies.runtimes.saved_model import versions


def model_config(
    models: Mapping[str, PathLike],
    *,
    all_versions: bool = False,
    labels: Mapping[str, Mapping[str, int]] | None = None,
) -> str:
    """The text of a model config for TF Serving.

    Args:
        models: Each model's name, and its base directory as the server will see it. The
            directory of one existing version, as `export` returns it, pins that version.
        all_versions: Serve every version in a base directory, so that clients can pin one.
            By default the server keeps only the newest.
        labels: For any of the models, the version of each label, as in
            `{"policy": {"stable": 1, "canary": 2}}`. The server keeps those versions.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models: expected a mapping from names to directories, got {models!r}.")
    if not models:
        raise ValueError("models: expected at least one model.")
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not labels.keys() <= models.keys():
        raise ValueError(
            f"labels: expected a mapping with keys among {list(models)}, got {labels}."
        )
    server = model_server_config_pb2.ModelServerConfig()
    for name, directory in models.items():
        versions.require_model_name(name)
        config = server.model_config_list.config.add(name=name, model_platform="tensorflow")
        config.base_path = os.fspath(directory)
        config.version_labels.update(versions.checked_labels(labels.get(name, {})))
        kept, pinned = set(config.version_labels.values()), None
        if not re.match(r"\w\w+://", config.base_path):  # The server can read cloud storage.
            base, pinned = versions.base_and_pin(directory)
            if versions.reads_as_pattern(base):
                raise ValueError(
                    f"models: TF Serving cannot load weights from {base}, since it reads a path "
                    "with [ or \\ as a pattern. Rename the directory, or give a link to it."
                )
            config.base_path = str(base)
            if base.is_dir():
                versions.require_labelled(base, config.version_labels)
        if all_versions and pinned is None:
            config.model_version_policy.all.SetInParent()
        elif kept := kept if pinned is None else kept | {pinned}:
            config.model_version_policy.specific.versions.extend(sorted(kept))
    return str(text_format.MessageToString(server))
