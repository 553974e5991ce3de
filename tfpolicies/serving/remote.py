"""A policy that runs in TF Serving."""

from __future__ import annotations

import math
import numbers
import os
import random
import re
import ssl
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import TypeVar

from tfpolicies._system import checks
from tfpolicies._system.files import PathLike
from tfpolicies.runtimes import client, metadata, session, versions
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.serving.grpc_transport import GrpcTransport
from tfpolicies.serving.rest_transport import RestTransport
from tfpolicies.serving.transport import Endpoint, Transport

_T = TypeVar("_T")
_TRANSPORTS: dict[str, Callable[[Endpoint], Transport]] = {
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
    `PermissionError`, `ConnectionError`, `TimeoutError` or `RuntimeError`. Each has the
    server's own message.

    Args:
        url: `http://host:port` for REST or `grpc://host:port`; `https` and `grpcs` use TLS.
        model_name: The model's name on the server.
        version: The version to call. Default: the newest that the server has at each call.
        timeout: The seconds that one request may take, retries included.
        retries: How many more times to try while the server is unavailable. A retry carries
            the same seeds, so it cannot change the action.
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
        timeout: float = 10.0,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        token: str | None = None,
        ca_file: PathLike | None = None,
    ) -> None:
        address = _address(url)
        versions.require_model_name(model_name)
        version = None if version is None else checks.integer(version, "version", least=0)
        retries = checks.integer(retries, "retries", least=0)
        if not isinstance(timeout, (int, float, numbers.Real)):
            raise TypeError(f"timeout: expected a number of seconds, got {timeout!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout: expected a positive, finite number, got {timeout}.")
        self._timeout = float(timeout)
        self._retries = retries
        self._source = f"Model {model_name!r} at {url}"
        self._closed = False
        endpoint = Endpoint(
            address, model_name, version, _headers(headers, token), _ca_file(ca_file, address)
        )
        self._transport = _TRANSPORTS[address.scheme](endpoint)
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
            except (PermissionError, RuntimeError) as error:
                raise type(error)(f"{self._source}: {error}") from None
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _headers(given: Mapping[str, str] | None, token: str | None) -> dict[str, str]:
    """The headers to send. Errors never quote a value, which may be a secret."""
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"headers: expected a mapping of strings, got {type(given).__name__}.")
    headers = dict(given or {})
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]+", name)):
            raise ValueError(f"headers: expected names of letters, digits and _.-, got {name!r}.")
        _require_header_value(value, f"headers/{name}")
    if token is not None:
        if "authorization" in map(str.lower, headers):
            raise ValueError("Expected either a token or an Authorization header, got both.")
        _require_header_value(token, "token")
        headers["Authorization"] = f"Bearer {token}"
    return headers


def _require_header_value(value: object, name: str) -> None:
    if not (isinstance(value, str) and value and value.isascii() and value.isprintable()):
        raise ValueError(f"{name}: expected a string of printable ASCII, with no line break.")


def _ca_file(path: PathLike | None, address: urllib.parse.SplitResult) -> str | None:
    if path is None:
        return None
    if address.scheme not in ("https", "grpcs"):
        raise ValueError(f"ca_file: it needs an https or grpcs URL, got {address.scheme}.")
    file = os.path.abspath(os.path.expanduser(path))
    try:
        ssl.create_default_context(cafile=file)  # Otherwise it would look like a server's fault.
    except ssl.SSLError:
        raise ValueError(f"ca_file: expected PEM certificates in {path}.") from None
    except OSError as error:
        raise type(error)(f"ca_file: cannot read {path}: {error.strerror}.") from None
    return file


def _address(url: str) -> urllib.parse.SplitResult:
    if not isinstance(url, str):
        raise TypeError(f"url: expected a string, got {url!r}.")
    try:
        address = urllib.parse.urlsplit(url)
        port = address.port
    except ValueError as error:
        raise ValueError(f"url: cannot read {url!r}: {error}.") from None
    if address.username is not None:
        raise ValueError("url: a user name and password are not supported; pass token or headers.")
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
