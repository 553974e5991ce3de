"""What the REST and gRPC clients have in common."""

from collections.abc import Mapping
from typing import Any, Protocol

from tfpolicies.serving.interface import Arrays


class Transport(Protocol):
    """One attempt at a call to one model, given up after `timeout` seconds.

    Failures are built-in exceptions that hold the server's message: `ValueError` for a request
    that it rejects, `ConnectionError` when it is unavailable, `TimeoutError` when time ran out
    and `RuntimeError` for the rest.
    """

    def signature_defs(self, timeout: float) -> Mapping[str, Any]:
        """The model's `SignatureDef`s."""

    def predict(self, signature: str, inputs: Arrays, timeout: float) -> Arrays:
        """The signature's outputs. `signature_defs` must have been called."""

    def close(self) -> None:
        """Drops the connections."""
