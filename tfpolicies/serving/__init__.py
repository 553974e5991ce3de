"""Talking to TF Serving. `RemotePolicy` and `export` are at the top of the package."""

from tfpolicies.runtimes.saved_model.client import load_export
from tfpolicies.serving.server_config import model_config

__all__ = ["load_export", "model_config"]
