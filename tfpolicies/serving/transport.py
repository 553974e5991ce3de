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


class Transport(Protocol):
    """One attempt at a call to one model, given up after `timeout` seconds.

    Failures are built-in exceptions that hold the server's message: `ValueError` for a request
    that it rejects, `PermissionError` for credentials that it rejects, `ConnectionError` when it
    is unavailable, `TimeoutError` when time ran out, and `RuntimeError` for the rest.
    """

    def signature_defs(self, timeout: float) -> SignatureDefs:
        """The model's `SignatureDef`s."""

    def predict(self, signature: str, inputs: Arrays, timeout: float) -> Arrays:
        """The signature's outputs. `signature_defs` must have been called."""

    def close(self) -> None:
        """Drops the connections."""
