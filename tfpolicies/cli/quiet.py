"""Keeps TensorFlow's logs off the terminal."""

import contextlib
import faulthandler
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from tfpolicies._system import native_logs


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Holds back what native code writes to descriptor 2, and shows it if the block raises.

    `sys.stderr` still reaches the terminal: give it to any child process that should be heard.
    A user who sets `TF_CPP_MIN_LOG_LEVEL` gets the logs as TensorFlow writes them.
    """
    original = sys.__stderr__
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ or not original or sys.stderr is not original:
        yield
        return
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # It would land in the progress bar, and concerns a release that pyproject.toml rules out.
    warnings.filterwarnings("ignore", "ai-edge-litert support for Python 3.10", FutureWarning)
    original.flush()
    # Left open and in place afterwards, since logging handlers and progress bars keep hold of it.
    terminal = os.fdopen(os.dup(2), "w", 1, original.encoding, "backslashreplace")
    faulthandler.enable(terminal)  # Otherwise a native crash would say nothing.
    with native_logs.held() as held:
        sys.stderr = terminal
        try:
            yield
        except Exception:
            held.seek(0)
            terminal.write(held.read().decode(errors="replace"))
            raise
        finally:
            terminal.flush()
