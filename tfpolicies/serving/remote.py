"""A policy that runs in TF Serving."""

from __future__ import annotations

import contextvars
import math
import numbers
import os
import random
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfpolicies._system import checks
from tfpolicies._system.files import PathLike
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.saved_model import client, metadata, session, versions
from tfpolicies.serving import transport
from tfpolicies.serving.grpc_transport import GrpcTransport
from tfpolicies.serving.rest_transport import RestTransport
from tfpolicies.serving.throttle import Throttle
from tfpolicies.serving.transport import Endpoint, NotFound, Reply
from tfpolicies.specs import Nest
from tfpolicies.step import Step

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_JITTER = random.SystemRandom()  # Leaves the user's seeded generator alone.
_PINNING_ATTEMPTS = 5
_ROW_LIMIT = re.compile(r"larger than maximum input batch size ([1-9][0-9]*)")
# While this thread or task is in `act_and_version`, the versions that have answered it.
_answered: contextvars.ContextVar[list[int | None] | None] = contextvars.ContextVar(
    "answered", default=None
)


class RemotePolicy(client.Client):
    """Calls an export on a server, with the methods and the actions of the local policy.

    The specs come from the server's metadata, which is read once, here. The server holds no
    state: pass `Step.state` back in as usual. A policy may be shared between threads, and
    over REST between forked processes. It uses no proxy and follows no redirect.

    Every call can raise `ValueError` (the server rejected the request, or has no such model),
    `PermissionError`, `ConnectionError`, `TimeoutError` or `RuntimeError`. Each has the
    server's own message.

    Args:
        url: `http://host:port` for REST or `grpc://host:port`; `https` and `grpcs` use TLS.
        model_name: The model's name on the server.
        version: The version to call. Default: the newest that the server has at each call.
        label: In place of `version`, a version label such as `"stable"`. Each step goes to the
            version that has it then.
        timeout: The seconds that one request may take, retries included.
        retries: How many more times to try while the server is unavailable or busy. A retry
            carries the same seeds, so it cannot change the action.
        headers: Sent with every request, as HTTP headers or as gRPC metadata.
        token: Sent as `Authorization: Bearer <token>`, for a gateway in front of the server.
        ca_file: For TLS, a PEM file of the authorities to trust, in place of the system's.
    """

    def __init__(
        self,
        url: str,
        model_name: str,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float = 10.0,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        token: str | None = None,
        ca_file: PathLike | None = None,
    ) -> None:
        address = transport.checked_url(url)
        versions.require_model_name(model_name)
        version = None if version is None else checks.integer(version, "version", least=0)
        if label is not None:
            versions.require_label(label)
            if version is not None:
                raise ValueError("Expected either a version or a label, got both.")
        self._retries = checks.integer(retries, "retries", least=0)
        if not isinstance(timeout, (int, float, numbers.Real)):
            raise TypeError(f"timeout: expected a number of seconds, got {timeout!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout: expected a positive, finite number, got {timeout}.")
        self._timeout, self._version = float(timeout), version
        self._source = f"Model {model_name!r} at {url}"
        self._process, self._throttle = os.getpid(), Throttle()
        self._most_rows = sys.maxsize  # Until the server names a limit.
        headers = transport.checked_headers(headers, token)
        trusted = transport.checked_ca_file(ca_file, address)
        endpoint = Endpoint(address, model_name, version, label, headers, trusted)
        connect = GrpcTransport if address.scheme.startswith("grpc") else RestTransport
        self._transport: transport.Transport = connect(endpoint)
        try:
            signature_defs = self._with_retries(self._transport.signature_defs)
            self._served = metadata.read(signature_defs, self._source)
            super().__init__(self._served, metadata.signatures(signature_defs))
        except BaseException:
            self.close()
            raise

    def act_and_version(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> tuple[Step, int | None]:
        """The step of `act`, and the version that took it, to log beside it.

        A REST reply names no version, so unless one is pinned this first asks which it is.
        The version is `None` for no rows.
        """
        answered: list[int | None] = [None]
        token = _answered.set(answered)
        try:
            return self.act(observations, state, **options), answered[-1]
        finally:
            _answered.reset(token)

    def close(self) -> None:
        """Drops the connections to the server."""
        super().close()
        if self._process == os.getpid():  # Otherwise they are the parent's.
            self._transport.close()

    def _run(self, signatures: Sequence[str], inputs: Arrays) -> Arrays:
        if self._process != os.getpid():
            self._transport.after_fork()
            self._process, self._throttle = os.getpid(), Throttle()
        try:  # Before it is sent, because a bad row would fail other clients' rows too.
            self._served.rules.require(inputs, self._served.observation)
        except ValueError as error:
            raise ValueError(f"{self._source}: {error}") from None
        size = len(next(iter(inputs.values())))
        while True:
            most = min(size, self._most_rows)
            try:
                if len(signatures) == 1 and size == most and _answered.get() is None:
                    return self._predict(signatures[0], inputs, self._version).outputs
                parts = [
                    {name: array[start : start + most] for name, array in inputs.items()}
                    for start in range(0, size, most)
                ]
                return self._on_one_version(signatures, parts)
            except ValueError as error:
                limit = _ROW_LIMIT.search(str(error))
                if not limit or int(limit[1]) >= most:
                    raise
                self._most_rows = int(limit[1])

    def _on_one_version(self, signatures: Sequence[str], parts: list[Arrays]) -> Arrays:
        """Makes several requests. If their version is unloaded meanwhile, it starts again."""
        version, gone = self._version, set()

        def pinned(signature: str, inputs: Arrays) -> Arrays:
            nonlocal version
            outputs, version = self._predict(signature, inputs, version)
            return outputs

        def joined() -> Arrays:
            results = [client.in_turn(pinned, self._served, signatures, part) for part in parts]
            return {name: np.concatenate([each[name] for each in results]) for name in results[0]}

        if version is not None:
            return joined()
        for _ in range(_PINNING_ATTEMPTS):
            version = self._with_retries(self._transport.version_to_pin)
            try:
                return joined()
            except (NotFound, PermissionError):
                if version is None:  # The request named none, so the version is not the cause.
                    raise
                gone.add(version)
        if len(gone) > 1:
            raise RuntimeError(f"{self._source} changes versions too fast for one step; pin one.")
        raise RuntimeError(
            f"{self._source} refuses requests that name a version, as some gateways do, so this "
            "step's requests could mix two versions. Let the gateway pass them, or call `actions`."
        )

    def _predict(self, signature: str, inputs: Arrays, version: int | None) -> Reply:
        reply = self._with_retries(
            lambda left: self._transport.predict(signature, inputs, version, left)
        )
        batch_size = len(next(iter(inputs.values())))
        rows = self._signatures[signature].outputs
        expected = {name: (batch_size, *row.shape) for name, row in rows.items()}
        got = {name: array.shape for name, array in reply.outputs.items()}
        if got != expected:
            raise RuntimeError(
                f"{self._source}: expected the outputs {expected}, got {got}. If its new "
                "version has other specs, make a new RemotePolicy, or pin the version."
            )
        if (answered := _answered.get()) is not None:
            answered.append(reply.version)
        return reply

    def _with_retries(self, attempt: Callable[[float], _T]) -> _T:
        deadline = time.monotonic() + self._timeout
        attempts, pause = 0, _FIRST_PAUSE
        while True:
            attempts += 1
            try:
                with self._throttle.turn(deadline):
                    return attempt(deadline - time.monotonic())
            except ConnectionError as error:
                wait = pause * _JITTER.uniform(1, 1.5)  # So that clients do not return as one.
                if attempts > self._retries or time.monotonic() + wait >= deadline:
                    raise ConnectionError(
                        f"{self._source} is unavailable (attempts: {attempts}): {error}"
                    ) from None
            except TimeoutError as error:
                raise TimeoutError(
                    f"{self._source} did not answer within {self._timeout:g} s: {error}"
                ) from None
            except ValueError as error:
                kind = NotFound if isinstance(error, NotFound) else ValueError
                raise kind(f"{self._source}: {session.reason(error)}") from None
            except (PermissionError, RuntimeError) as error:
                raise type(error)(f"{self._source}: {error}") from None
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)
