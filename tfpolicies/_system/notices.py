"""What the user is told while work goes on. None of it can end the program."""

import contextlib
import functools
import logging
import sys
from typing import Any, TextIO

_logger = logging.getLogger("tfpolicies")


@functools.cache
def warn_once(message: str) -> None:
    """Logs the warning, unless this process has logged it before."""
    _logger.warning(message)


class Forgiving:
    """A stream that drops what cannot be written, as when the `tee` that read it is killed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The latter if it is closed.
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        """Each write has been."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def tell(line: str, stream: TextIO | None = None) -> None:
    """Writes a line at once, by default to standard output, if that can be done."""
    Forgiving(stream or sys.stdout).write(f"{line}\n")
