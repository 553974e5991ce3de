"""Environments in processes of their own, which pays when a step is slow."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tfpolicies._system import checks, tracebacks
from tfpolicies.specs import Space

_SECONDS_TO_CLOSE = 3


@dataclasses.dataclass
class Worker:
    """What a process keeps between calls: its environment, and whatever steps that."""

    env: Any
    adapter: Any = None


class Processes:
    """Copies of an environment, for `adapters.adapt`. They give what a list of them would.

    The workers ignore the signals that ask a run to stop, since it still needs them to end its
    rollout. They never outlive this process.

    Args:
        make_env: Makes one. It must be picklable, as a module's function or a partial of it is.
        count: How many.

    Attributes:
        make_env: As given.
        count: Likewise.
        observation_space: That of one environment.
        action_space: Likewise.
        spec: The first one's Gymnasium spec, or `None`.
        is_ready: False once a call was interrupted or a worker has died. Then it can only close.
        statistics: Those of the workers' wrappers, as they last reported them. They are kept here
            so that a checkpoint has them even when a worker hangs.
    """

    observation_space: Space
    action_space: Space

    def __init__(self, make_env: Callable[[], Any], count: int) -> None:
        self.make_env, self.count = make_env, checks.integer(count, "count")
        self.is_ready = True
        self.statistics: list[list[tuple[str, Any]]] = []
        self._pipes: list[multiprocessing.connection.Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        context = multiprocessing.get_context("spawn")  # TensorFlow does not survive a fork.
        atexit.register(self.close)
        try:
            for _ in range(self.count):
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                # No daemon, since a simulator may start processes of its own.
                process = context.Process(target=_serve, args=(theirs, make_env))
                with theirs:
                    process.start()
                self._processes.append(process)
            self.observation_space, self.action_space, self.spec = self.call(_describe)[0]
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """Runs `function(worker, *arguments)` in all workers at once, as `map` would in turn.

        Raises:
            ChildProcessError: A worker has died, or an earlier call did not finish.
        """
        if not self.is_ready:
            raise ChildProcessError("The environments' processes were stopped; make new ones.")
        self.is_ready = False
        for pipe, *arguments in zip(self._pipes, *columns, strict=True):
            with contextlib.suppress(ConnectionError):  # Waiting for the reply tells why.
                pipe.send((function, arguments))
        replies = list(map(self._receive, range(self.count)))
        self.is_ready = True
        for index, reply in enumerate(replies):
            if isinstance(reply, _Failure):
                kind = tracebacks.RemoteEnvironmentError if reply.is_environments else RuntimeError
                raise reply.error from kind(f"In worker {index}:\n{reply.traceback}")
        return replies

    def close(self) -> None:
        """Lets the workers close their environments, and kills those that take too long."""
        self.is_ready = False
        atexit.unregister(self.close)
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        try:
            for process in self._processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
                process.join()

    def _receive(self, index: int) -> Any:
        pipe, process = self._pipes[index], self._processes[index]
        with contextlib.suppress(EOFError, ConnectionError):
            while process.is_alive() or pipe.poll():  # Its own children may keep the pipe open.
                if pipe.poll(1):
                    return pipe.recv()
        process.join(_SECONDS_TO_CLOSE)
        code = process.exitcode
        cause = f"exited with status {code}"
        if code is not None and code < 0:
            names = {each.value: each.name for each in signal.Signals}
            cause = f"was killed by {names.get(-code, f'signal {-code}')}"
        raise ChildProcessError(f"The environment's worker {index} (pid {process.pid}) {cause}.")


class _Failure(NamedTuple):
    """An error on its way from a worker. Pickling drops its frames, so they are read first."""

    error: Exception
    traceback: str
    is_environments: bool

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        try:
            sendable = pickle.loads(pickle.dumps(error))
        except Exception:  # noqa: BLE001 - An environment's own class may fail in any way.
            sendable = RuntimeError(f"{type(error).__name__}: {error}")
        text = "".join(traceback.format_exception(error))
        return cls(sendable, text, tracebacks.in_environment(error))


def _describe(worker: Worker) -> tuple[Space, Space, Any]:
    env = worker.env
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    try:
        pickle.dumps(spec)
    except Exception:  # noqa: BLE001 - Its entry point may be a lambda.
        spec = None
    return env.observation_space, env.action_space, spec


def _serve(pipe: multiprocessing.connection.Connection, make_env: Callable[[], Any]) -> None:
    """A worker's life. It ends when the pipe is closed."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    _end_with_parent()
    worker = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                worker = worker or Worker(make_env())
                reply = function(worker, *arguments)
            except Exception as error:  # noqa: BLE001 - The parent raises it.
                reply = _Failure.of(error)
            pipe.send(reply)
    if worker is not None and hasattr(worker.env, "close"):
        worker.env.close()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    threading.Thread(target=wait, daemon=True).start()
    if sys.platform == "linux":
        # A step that hangs with the GIL held stops that thread too. SIGIO needs no Python.
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
