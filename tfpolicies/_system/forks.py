"""What a forked child process may not share with its parent."""

import os
import threading
import weakref

import numpy as np

_tensorflow_started = _tensorflow_lost = False
_random = np.random.default_rng()
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Holds a lock that is free again in a forked child, whichever thread held it.

    Attributes:
        current: The lock to take.
    """

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


def fresh_random() -> np.random.Generator:
    """The generator for calls with no seed. Each process has its own."""
    return _random


def use_tensorflow() -> None:
    """Call this before TensorFlow is given work. It raises where that would hang.

    TensorFlow's thread pools do not survive a fork, and it waits for them for ever.
    """
    global _tensorflow_started
    if _tensorflow_lost:
        raise RuntimeError(
            "TensorFlow cannot run in a process that was forked after it had started. Use "
            "multiprocessing.get_context('spawn'); or act through a CompiledPolicy, and make "
            "each kind of call once before the fork."
        )
    _tensorflow_started = True


def _after_fork() -> None:
    global _random, _tensorflow_lost
    _random, _tensorflow_lost = np.random.default_rng(), _tensorflow_started
    for lock in _locks:
        lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
