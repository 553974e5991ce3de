"""What the REST and gRPC clients have in common."""

import urllib.parse
from typing import NamedTuple, Protocol

from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.metadata import SignatureDefs


class Endpoint(NamedTuple):
    """Which model to call, and how. The fields are `RemotePolicy`'s arguments, checked."""

    url: urllib.parse.SplitResult
    model_name: str
    version: int | None
    headers: dict[str, str]
    ca_file: str | None


class Reply(NamedTuple):
    """A signature's outputs, and the version that gave them, if that is known."""

    outputs: Arrays
    version: int | None


class Busy(ConnectionError):
    """The server has no thread free, or a gateway limits the rate."""


class NotFound(ValueError):
    """The server has no such model or version."""


class Transport(Protocol):
    """One attempt at a call to one model, given up after `timeout` seconds.

    Failures are built-in exceptions that hold the server's message: `ValueError` for a request
    that it rejects, `PermissionError` for credentials that it rejects, `ConnectionError` when it
    is unavailable, `TimeoutError` when time ran out, and `RuntimeError` for the rest.
    """

    def signature_defs(self, timeout: float) -> SignatureDefs:
        """The model's `SignatureDef`s."""

    def version_to_pin(self, timeout: float) -> int | None:
        """The newest version, for several calls to share; `None` if the first reply names it."""

    def predict(self, signature: str, inputs: Arrays, version: int | None, timeout: float) -> Reply:
        """Calls that version, or the newest. `signature_defs` must have been called."""

    def after_fork(self) -> None:
        """Gives a forked child its own connections, or raises `RuntimeError`."""

    def close(self) -> None:
        """Drops the connections."""
