"""Holds back a client's threads while the server has none free."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Iterator

from tfpolicies.serving.transport import Busy

# The limit grows by one after this many calls for each that it allows at once.
_PATIENCE = 20


class Throttle:
    """A limit on concurrent calls: none at first, halved by each refusal, and slow to grow.

    With retries alone, the other threads would keep the server full until some ran out.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limit = math.inf
        self._running = 0
        # In order of arrival, or threads that call in a loop would starve the rest.
        self._waiting: collections.deque[threading.Event] = collections.deque()

    @contextlib.contextmanager
    def turn(self, deadline: float) -> Iterator[None]:
        """Waits until a call may start; raises `TimeoutError` at the monotonic `deadline`."""
        admitted = threading.Event()
        with self._lock:
            self._waiting.append(admitted)
            self._admit()
        try:
            if not admitted.wait(deadline - time.monotonic()):
                raise TimeoutError("the server is too busy for this many threads")
            yield
        except Busy:
            with self._lock:
                self._limit = max(1, min(self._limit, self._running / 2))
            raise
        finally:
            with self._lock:
                if admitted.is_set():
                    self._running -= 1
                    self._limit += 1 / (_PATIENCE * self._limit)
                else:
                    self._waiting.remove(admitted)
                self._admit()

    def _admit(self) -> None:
        while self._waiting and self._running + 1 <= self._limit:
            self._running += 1
            self._waiting.popleft().set()
