"""The SavedModel that TF Serving takes: writing it, its directories, and running it here."""

from typing import TYPE_CHECKING

from tfpolicies._system import lazy as _lazy

if TYPE_CHECKING:
    from tfpolicies.runtimes.saved_model.writing import export

__all__ = ["export"]

# Loaded on first use, since reading an export needs no policy, and finding one no TensorFlow.
__getattr__ = _lazy.loader(__name__, {"export": "writing"})
