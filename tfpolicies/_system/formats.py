"""What all stored formats share: a version, and one way to report a file that cannot be read."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator

VERSION_KEY = "format_version"


class FormatError(ValueError):
    """A file is damaged, of another kind, or from a newer release. The message names it."""


def check_version(found: object, newest: int, name: object) -> int:
    """The version that the file `name` states, if this release reads it."""
    if type(found) is not int or found < 1:
        raise FormatError(f"{name} is damaged: its format version is {found!r}.")
    if found > newest:
        raise FormatError(
            f"{name} has the newer format version {found}; this release reads up to {newest}. "
            "Upgrade tfpolicies."
        )
    return found


@contextlib.contextmanager
def reading(
    name: object, verdict: str = "is damaged", cause: Callable[[Exception], str] = str
) -> Iterator[None]:
    """Marks a block whose errors are the file's fault, and become a `FormatError`.

    Bad bytes make zipfile, json, h5py and NumPy raise a dozen classes, so all count. Only the
    machine's own failures pass, such as too little memory or a full disk.

    Args:
        name: What the message calls the file.
        verdict: What it says of the file.
        cause: Gives the rest of the message.
    """
    try:
        yield
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        # A damaged offset makes a seek fail with EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise FormatError(f"{name} {verdict}: {cause(error) or type(error).__name__}") from error
