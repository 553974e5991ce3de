"""Imports the modules that the user names."""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import sys
from collections.abc import Iterable
from types import ModuleType

from tfpolicies._system import files
from tfpolicies.cli.command import UserError


def add_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--import`."""
    text = "A module or .py file that has your own layers or environments; may be repeated."
    parser.add_argument("--import", dest="imports", metavar="MODULE", action="append", help=text)


def import_module(name: str) -> ModuleType:
    """A module by its name, also from the working directory, or by the path of its file."""
    folder = os.getcwd()
    if name.endswith(".py"):
        path = files.expand(name).absolute()
        folder, name = str(path.parent), path.stem
    if folder not in sys.path:
        sys.path.append(folder)  # As `python -m` does, for a module beside the user.
    return importlib.import_module(name)


def import_all(names: Iterable[str]) -> dict[str, object]:
    """Imports the modules. Returns their own classes and functions, as Keras's `custom_objects`."""
    found: dict[str, object] = {}
    for name in names:
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import {name}: {error}.") from None
        if name.endswith(".py") and not files.expand(name).samefile(module.__file__ or os.curdir):
            raise UserError(f"Cannot import {name}: {module.__file__} has that name. Rename yours.")
        package = module.__name__.partition(".")[0]
        for key, value in vars(module).items():
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and value.__module__.partition(".")[0] == package:
                found[key] = value
    return found
