"""Says how to install an optional part of the package."""

import importlib


class ExtraMissing(ImportError):
    """The packages of an extra are not installed."""


def require(extra: str, purpose: str, *modules: str) -> None:
    """Imports the modules, or raises `ExtraMissing` with the line that installs them."""
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise ExtraMissing(
            f"{purpose} needs an extra ({error}). In a clone, run: pip install '.[{extra}]'"
        ) from None
