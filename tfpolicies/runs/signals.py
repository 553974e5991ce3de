"""Turns a request to stop into a flag."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# Ctrl-C, a scheduler's notice and a closed terminal, each with the handler that Python gives it.
_DEFAULTS = {
    getattr(signal, name): signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    for name in ("SIGINT", "SIGTERM", "SIGHUP")
    if hasattr(signal, name)
}
# Schedulers kill 30 seconds after their notice, and saving needs some of those.
_PATIENCE_SECONDS = 12.0


@contextlib.contextmanager
def deferred_interrupt(may_cut: Callable[[], bool]) -> Iterator[threading.Event]:
    """Holds Ctrl-C, SIGTERM and SIGHUP back until the block ends, so they never cut an update.

    A further Ctrl-C does cut it. A further SIGTERM does not, since `timeout` and some schedulers
    send two. But a block that is still running some seconds after the first is cut, as soon as
    `may_cut` allows. A signal that the program handles or ignores is left to it.

    Raises:
        KeyboardInterrupt: After Ctrl-C.
        SystemExit: After another signal, with the status that a shell would give it.
    """
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    taken = [number for number, usual in _DEFAULTS.items() if signal.getsignal(number) is usual]
    owner, received, ended = os.getpid(), [], threading.Event()
    deadlines: list[float] = []
    reminders: list[threading.Thread] = []

    def remind(number: int) -> None:
        """Only a signal wakes the main thread from an environment that hangs."""
        while not ended.wait(_PATIENCE_SECONDS / 10):
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def defer(number: int, _: Any) -> None:
        if os.getpid() != owner:  # An environment's forked child has nothing to save.
            signal.signal(number, _DEFAULTS[number])
            signal.raise_signal(number)
        received.append(number)
        if len(received) == 1:  # `set` takes a lock, and handlers can nest.
            interrupted.set()
        if signal.SIGINT in taken:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if number != signal.SIGINT and not deadlines:
            deadlines.append(time.monotonic() + _PATIENCE_SECONDS)
            reminders.append(threading.Thread(target=remind, args=(number,), daemon=True))
            reminders[0].start()
        elif number != signal.SIGINT and time.monotonic() > deadlines[0] and may_cut():
            deadlines[0] = math.inf
            raise SystemExit(128 + number)

    for number in taken:
        signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        ended.set()
        for reminder in reminders:
            reminder.join()
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
    if received and received[0] != signal.SIGINT:
        raise SystemExit(128 + received[0])
    if interrupted.is_set():
        raise KeyboardInterrupt
