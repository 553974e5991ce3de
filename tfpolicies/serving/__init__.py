"""Runs a policy outside Python's training loop: in TF Serving, from an export, or in LiteRT.

`export`, `export_litert`, `RemotePolicy` and `CompiledPolicy` are at the top of the package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfpolicies.serving.exported import load_export
    from tfpolicies.serving.server_config import model_config

__all__ = ["load_export", "model_config"]

# Loaded on first use, so that looking at an export directory does not import TensorFlow.
_HOMES = {"load_export": "exported", "model_config": "server_config"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
