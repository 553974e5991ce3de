"""What a fork does to Sessions and to gRPC. A child has its parent's sockets, but no threads."""

import os
import pathlib
import weakref

_SPAWN = "Start workers with multiprocessing.get_context('spawn')"
_FORKED_WITHOUT_EXEC = 0x40  # Among Linux's flags of a process.

# The channels and servers that are open, and the threads that are inside a Session.
grpc_users: "weakref.WeakSet[object]" = weakref.WeakSet()
session_users: set[int] = set()

_abandoned: list[object] = []
_grpc_lost = _sessions_lost = _spare_pool_used = False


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
    global _forked, _grpc_lost, _sessions_lost
    _forked = True
    _grpc_lost = _grpc_lost or bool(grpc_users)
    _sessions_lost = _sessions_lost or _spare_pool_used or bool(session_users)
    abandon(list(grpc_users))


_forked = _started_as_a_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
