"""What a fork breaks. A child has its parent's sockets, locks and generators, but no threads."""

import os
import pathlib
import threading
import weakref

import numpy as np

_SPAWN = "Start workers with multiprocessing.get_context('spawn')"
_FORKED_WITHOUT_EXEC = 0x40  # Among Linux's flags of a process.

# The channels and servers that are open, and the threads that are inside a Session.
grpc_users: "weakref.WeakSet[object]" = weakref.WeakSet()
session_users: set[int] = set()

_abandoned: list[object] = []
_grpc_lost = _sessions_lost = _spare_pool_used = False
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


def note_tensorflow_started() -> None:
    """For work that starts TensorFlow's threads, but can do without them in a fork."""
    global _tensorflow_started
    _tensorflow_started = True


def use_tensorflow() -> None:
    """Call this before TensorFlow is given work. It raises where that would hang.

    TensorFlow's thread pools do not survive a fork, and it waits for them for ever.
    """
    if _tensorflow_lost:
        raise RuntimeError(
            f"TensorFlow cannot run in a process that was forked after it had started. {_SPAWN}; "
            "or act through a CompiledPolicy, and make each kind of call once before the fork."
        )
    note_tensorflow_started()


def abandon(inherited: object) -> None:
    """Keeps something of the parent's from being finalised, which could wait or disturb it."""
    _abandoned.append(inherited)


def require_own_grpc() -> None:
    """Raises where gRPC could hang, or take replies that are meant for the parent."""
    if _grpc_lost:
        raise RuntimeError(
            f"gRPC cannot be used in a process that was forked while it was open. {_SPAWN}, "
            "close it before the fork, or use an http:// URL."
        )


def needs_spare_pool() -> bool:
    """Whether a Session must avoid TensorFlow's usual threads. Raises if it cannot run at all."""
    global _spare_pool_used
    if _sessions_lost:
        raise RuntimeError(
            f"An export cannot run in a process that was forked while TensorFlow was busy, or "
            f"from another fork that ran one. {_SPAWN}."
        )
    _spare_pool_used = _forked
    return _forked


def _started_as_a_fork() -> bool:
    """For a module that is first imported in the child. Only Linux tells."""
    try:
        fields = pathlib.Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


def _after_fork() -> None:
    global _forked, _grpc_lost, _random, _sessions_lost, _tensorflow_lost
    _forked, _random = True, np.random.default_rng()
    _tensorflow_lost = _tensorflow_started
    _grpc_lost = _grpc_lost or bool(grpc_users)
    _sessions_lost = _sessions_lost or _spare_pool_used or bool(session_users)
    abandon(list(grpc_users))
    for lock in _locks:
        lock.current = threading.RLock()


_forked = _started_as_a_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
