"""Turns a request to stop into a flag."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Ctrl-C, a scheduler's notice and a closed terminal, each with the handler that Python gives it.
_DEFAULTS = {
    getattr(signal, name): signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    for name in ("SIGINT", "SIGTERM", "SIGHUP")
    if hasattr(signal, name)
}


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Holds Ctrl-C, SIGTERM and SIGHUP back until the block ends, so they never cut an update.

    A further Ctrl-C does cut it. A further SIGTERM does not, since `timeout` and some schedulers
    send two. A signal that the program handles or ignores is left to it.

    Raises:
        KeyboardInterrupt: After Ctrl-C.
        SystemExit: After another signal, with the status that a shell would give it.
    """
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    taken = [number for number, usual in _DEFAULTS.items() if signal.getsignal(number) is usual]
    owner, received = os.getpid(), []

    def defer(number: int, _: Any) -> None:
        if os.getpid() != owner:  # An environment's forked child has nothing to save.
            signal.signal(number, _DEFAULTS[number])
            signal.raise_signal(number)
        received.append(number)
        if len(received) == 1:  # `set` takes a lock, and handlers can nest.
            interrupted.set()
        if signal.SIGINT in taken:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    for number in taken:
        signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
    if received and received[0] != signal.SIGINT:
        raise SystemExit(128 + received[0])
    if interrupted.is_set():
        raise KeyboardInterrupt
