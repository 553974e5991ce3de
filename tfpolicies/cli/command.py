"""What a command is, and how it reports a user's mistake.

A command is a module of this package that is listed in `main.COMMANDS` and has:

- a docstring, which is its `--help` text;
- `add_arguments(parser)`, for its `argparse` parser;
- `run(options)`, which does the work or raises `UserError`.

It imports TensorFlow, and anything else that is slow, inside `run`, so that `--help` is quick.
"""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from tfpolicies._system import tracebacks
from tfpolicies.cli import literals

SWITCH = argparse.BooleanOptionalAction


class UserError(Exception):
    """A failure that the user can mend. It is shown without a traceback, as is an `OSError`."""


@contextlib.contextmanager
def user_input() -> Iterator[None]:
    """Marks a block in which a `ValueError` or `TypeError` is about what the user gave.

    One from an environment's own code passes: its author needs the traceback.
    """
    try:
        yield
    except (ValueError, TypeError) as error:
        if tracebacks.in_environment(error):
            raise
        raise UserError(str(error)) from error


def flag_type(read: Callable[..., Any], *arguments: Any) -> Callable[[str], Any]:
    """A function of `literals` as the type of a flag, so that argparse shows its message."""

    def convert(text: str) -> Any:
        try:
            return read(text, *arguments)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    """The type of a flag that takes a whole number."""
    return flag_type(literals.whole, least, most)
