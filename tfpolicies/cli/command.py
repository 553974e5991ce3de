"""What a command is, and how it reports a user's mistake.

A command is a module of this package that is listed in `main.COMMANDS` and has:

- a docstring, which is its `--help` text;
- `ARGUMENTS`, the names of its positional arguments, such as `("DIR",)`; a last name such as
  `DIR...` takes one or more;
- `define_flags(options)`, which defines absl flags with `flag_values=options`;
- `run(options, *arguments)`, which does the work or raises `UserError`.

It imports TensorFlow, and anything else that is slow, inside `run`, so that `--help` is quick.
"""

import contextlib
from collections.abc import Iterator

from tfpolicies._system import origins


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
        if origins.in_environment(error):
            raise
        raise UserError(str(error)) from error
