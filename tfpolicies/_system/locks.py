"""Keeps a run's directory to one writer.

The lock is the kernel's, so it ends with its process. The file that a kill leaves means nothing.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import sys
import threading
from collections.abc import Iterator

from tfpolicies._system.notices import warn_once

_FILE = ".lock"
_descriptors: set[int] = set()
_on_loan: set[tuple[str, int]] = set()  # Directories, each with the thread that may borrow it.


@contextlib.contextmanager
def exclusive(directory: pathlib.Path, *, lend: bool = False) -> Iterator[None]:
    """Holds the directory. One that had to be made for this is removed if it stays empty.

    Args:
        directory: What to hold.
        lend: Lets this thread take it once more inside the block, as a command's learner does.

    Raises:
        FileExistsError: Something else holds it.
    """
    real = pathlib.Path(os.path.realpath(directory))
    loan = str(real), threading.get_ident()
    with contextlib.ExitStack() as undo:
        if loan in _on_loan:
            _on_loan.remove(loan)
            undo.callback(_on_loan.add, loan)
        else:
            undo.callback(_remove_empty, [p for p in (real, *real.parents) if not p.exists()])
            try:
                descriptor = _acquire(real / _FILE)
            except BlockingIOError:
                raise FileExistsError(
                    f"{directory} is in use by another run. Stop that, or choose another directory."
                ) from None
            undo.callback(_release, real / _FILE, descriptor)
            if lend:
                _on_loan.add(loan)
                undo.callback(_on_loan.discard, loan)
        yield


def _acquire(path: pathlib.Path) -> int:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            undo.callback(os.close, descriptor)
            # The last holder may have removed this file between our opening and locking it.
            if not _lock(descriptor, path.parent) or _is_at(descriptor, path):
                undo.pop_all()
                _descriptors.add(descriptor)
                return descriptor


def _lock(descriptor: int, directory: pathlib.Path) -> bool:
    """Returns False where there are no locks, as on some network file systems."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            raise
        except OSError:
            pass
    warn_once(f"{directory} cannot be locked, so nothing keeps a second run out of it.")
    return False


def _is_at(descriptor: int, path: pathlib.Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _release(path: pathlib.Path, descriptor: int) -> None:
    if descriptor in _descriptors:  # Not so in a forked child.
        _descriptors.remove(descriptor)
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _remove_empty(directories: list[pathlib.Path]) -> None:
    with contextlib.suppress(OSError):
        for directory in directories:
            directory.rmdir()


def _forget() -> None:
    """A simulator's process that outlives a killed run must not keep the run's lock."""
    _on_loan.clear()
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
