"""Loads a package's public names on first use, since TensorFlow takes seconds to import."""

import importlib
import sys
from collections.abc import Callable, Mapping


def loader(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module-level `__getattr__` for the names in the package's `__all__`.

    Args:
        package: The package's `__name__`.
        homes: The module that defines each name, relative to the package. A name that is
            not listed here is itself a submodule.
    """

    def load(name: str) -> object:
        if name not in sys.modules[package].__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        value = getattr(module, name) if name in homes else module
        setattr(sys.modules[package], name, value)
        return value

    return load
