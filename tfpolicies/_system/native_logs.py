"""Holds back what native code prints. No setting silences all of oneDNN, XLA and LiteRT."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def held() -> Iterator[IO[bytes]]:
    """Diverts descriptor 2 into the file that it yields.

    That takes the output of every thread, so it is for the command alone, never the library.
    """
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield file
        finally:
            os.dup2(original, 2)
            os.close(original)
