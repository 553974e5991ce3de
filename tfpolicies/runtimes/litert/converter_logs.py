"""Keeps the progress reports of LiteRT's converter and interpreter off stderr.

Native code writes them, and no setting stops them. So they are filtered by their text, and all else
gets through: errors, and whatever other threads print meanwhile.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from tfpolicies._system import forks

_STDERR = 2
_SOURCES = (
    "dump_mlir_util|flatbuffer_export|loader|mlir_graph_optimization_pass|reader"
    "|tf_tfl_flatbuffer_helpers"
)
_REPORTS = (
    # TensorFlow's two formats of a log line, at the level of information.
    rf"^(I[0-9]{{4}} |[-0-9]+ [0-9:.]+: I ).*[ /]({_SOURCES})\.cc:[0-9]+\] ",
    r"^W[0-9]{4} .* tf_tfl_flatbuffer_helpers\.cc:[0-9]+\] Ignored ",
    r"^WARNING: All log messages before absl::InitializeLog",
    r"^WARNING: Read-only tensor .* has an unaligned buffer",
    r"^INFO: Created TensorFlow Lite XNNPACK delegate",
)
_lock = forks.Lock()


@contextlib.contextmanager
def filtered() -> Iterator[None]:
    """Sends stderr through `grep`, which also passes on the last words before a crash."""
    with _lock.current, contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # There is no grep, or no stderr.
            original = os.dup(_STDERR)
            undo.callback(os.close, original)
            os.dup2(undo.enter_context(_filter_into(original)), _STDERR)
            undo.callback(os.dup2, original, _STDERR)
        yield


@contextlib.contextmanager
def _filter_into(descriptor: int) -> Iterator[int]:
    """Yields the descriptor to write to."""
    command = ["grep", "-a", "--line-buffered", "-v", "-E", "|".join(_REPORTS)]
    # In a session of its own, so that Ctrl-C does not end it.
    grep = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=descriptor, start_new_session=True
    )
    assert grep.stdin is not None
    try:
        yield grep.stdin.fileno()
    finally:
        grep.stdin.close()
        # A child that another thread started meanwhile writes to it for as long as it lives.
        with contextlib.suppress(subprocess.TimeoutExpired):
            grep.wait(timeout=1)
