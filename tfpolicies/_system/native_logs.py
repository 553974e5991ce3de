"""Holds back what native code prints. No setting silences all of oneDNN, XLA and LiteRT."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

_lock = threading.RLock()


@contextlib.contextmanager
def held() -> Iterator[IO[bytes]]:
    """Diverts descriptor 2, for the whole process, into the file that it yields."""
    with tempfile.TemporaryFile() as file:
        # Two threads at once would each put back the other's file.
        diverting = _lock.acquire(blocking=False)
        with contextlib.ExitStack() as undo:
            if diverting:
                undo.callback(_lock.release)
                original = os.dup(2)
                undo.callback(os.close, original)
                undo.callback(os.dup2, original, 2)
                os.dup2(file.fileno(), 2)
            yield file
