"""A policy that runs in TF Serving."""

import math
import numbers
import random
import time
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

from tfpolicies.serving import client, metadata, session, versions
from tfpolicies.serving.grpc_transport import GrpcTransport
from tfpolicies.serving.interface import Arrays
from tfpolicies.serving.rest_transport import RestTransport
from tfpolicies.serving.transport import Transport

_T = TypeVar("_T")
_TRANSPORTS: dict[str, Callable[..., Transport]] = {
    "http": RestTransport,
    "https": RestTransport,
    "grpc": GrpcTransport,
    "grpcs": GrpcTransport,
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_JITTER = random.SystemRandom()  # Leaves the user's seeded generator alone.


class RemotePolicy(client.Client):
    """Calls an export on a server, with the methods and the actions of the local policy.

    The specs come from the server's metadata, which is read once, here. The server holds no
    state: pass `Step.state` back in as usual. A policy may be shared between threads.

    Every call can raise `ValueError` (the server rejected the request, or has no such model),
    `ConnectionError`, `TimeoutError` or `RuntimeError`, with the server's own message.

    Args:
        url: `http://host:port` for REST or `grpc://host:port`; `https` and `grpcs` use TLS.
        model_name: The model's name on the server.
        version: The version to call. Default: the newest that the server has at each call.
        timeout: The seconds that one request may take, retries included.
        retries: How many more times to try while the server is unavailable. A retry carries
            the same seeds, so it cannot change the action.
    """

    def __init__(
        self,
        url: str,
        model_name: str,
        *,
        version: int | None = None,
        timeout: float = 10.0,
        retries: int = 3,
    ) -> None:
        address = _address(url)
        versions.require_model_name(model_name)
        versions.require_integer("version", version, 0)
        if retries is None:
            raise TypeError("retries: expected an integer, got None.")
        versions.require_integer("retries", retries, 0)
        if not isinstance(timeout, (int, float, numbers.Real)):
            raise TypeError(f"timeout: expected a number of seconds, got {timeout!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout: expected a positive, finite number, got {timeout}.")
        self._timeout = float(timeout)
        self._retries = retries
        self._source = f"Model {model_name!r} at {url}"
        self._closed = False
        self._transport = _TRANSPORTS[address.scheme](address, model_name, version)
        try:
            signature_defs = self._with_retries(self._transport.signature_defs)
            super().__init__(metadata.read(signature_defs, self._source), signature_defs)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Drops the connections to the server."""
        self._closed = True
        self._transport.close()

    def _run(self, signature: str, inputs: Arrays) -> Arrays:
        if self._closed:
            raise ValueError("The policy is closed.")
        outputs = self._with_retries(lambda left: self._transport.predict(signature, inputs, left))
        batch_size = len(next(iter(inputs.values())))
        rows = self._signatures[signature].outputs
        expected = {name: (batch_size, *row.shape) for name, row in rows.items()}
        got = {name: array.shape for name, array in outputs.items()}
        if got != expected:
            raise RuntimeError(
                f"{self._source}: expected the outputs {expected}, got {got}. If its new "
                "version has other specs, make a new RemotePolicy, or pin the version."
            )
        return outputs

    def _with_retries(self, attempt: Callable[[float], _T]) -> _T:
        deadline = time.monotonic() + self._timeout
        attempts, pause = 0, _FIRST_PAUSE
        while True:
            attempts += 1
            try:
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
                raise ValueError(f"{self._source}: {session.reason(error)}") from None
            except RuntimeError as error:
                raise RuntimeError(f"{self._source}: {error}") from None
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _address(url: str) -> urllib.parse.SplitResult:
    if not isinstance(url, str):
        raise TypeError(f"url: expected a string, got {url!r}.")
    try:
        address = urllib.parse.urlsplit(url)
        port = address.port
    except ValueError as error:
        raise ValueError(f"url: cannot read {url!r}: {error}.") from None
    if address.username is not None:
        raise ValueError("url: a user name and password are not supported.")
    over_grpc = address.scheme.startswith("grpc")
    if (
        address.scheme not in _TRANSPORTS
        or not address.hostname
        or address.query
        or address.fragment
        or any(character.isspace() for character in url)
        or (over_grpc and (port is None or address.path.strip("/")))
    ):
        raise ValueError(
            f"url: expected one like 'http://localhost:8501' or 'grpc://localhost:8500', "
            f"got {url!r}."
        )
    if "/v1/models" in address.path:
        raise ValueError(f"url: expected the server's address, without /v1/models, got {url!r}.")
    return address
