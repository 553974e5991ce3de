"""Calls TF Serving's REST API."""

import http.client
import json
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2

from tfpolicies.serving import metadata
from tfpolicies.serving.interface import Arrays, Signature

# 502 is how a proxy says that the server behind it is down.
_ERRORS = {
    400: ValueError,
    404: ValueError,
    502: ConnectionError,
    503: ConnectionError,
    504: TimeoutError,
}


class RestTransport:
    """A `Transport` that keeps its connections open, one for each concurrent call."""

    def __init__(self, url: urllib.parse.SplitResult, model_name: str, version: int | None) -> None:
        self._url = url
        self._route = f"{url.path.rstrip('/')}/v1/models/{urllib.parse.quote(model_name, safe='')}"
        if version is not None:
            self._route += f"/versions/{version}"
        self._idle: list[http.client.HTTPConnection] = []
        self._signatures: dict[str, Signature] = {}

    def signature_defs(self, timeout: float) -> Mapping[str, Any]:
        reply = self._request(f"{self._route}/metadata", None, timeout)
        found = get_model_metadata_pb2.SignatureDefMap()
        try:
            json_format.ParseDict(
                reply["metadata"]["signature_def"], found, ignore_unknown_fields=True
            )
        except (KeyError, TypeError, json_format.ParseError) as error:
            raise RuntimeError(f"The reply is not TF Serving's metadata: {error!r}") from None
        self._signatures = metadata.signatures(found.signature_def)
        return dict(found.signature_def)

    def predict(self, signature: str, inputs: Arrays, timeout: float) -> Arrays:
        columns = {name: array.tolist() for name, array in inputs.items()}
        body = json.dumps({"signature_name": signature, "inputs": columns}, separators=(",", ":"))
        reply = self._request(f"{self._route}:predict", body.encode(), timeout)
        rows = self._signatures[signature].outputs
        try:
            outputs = reply["outputs"]
            if not isinstance(outputs, dict):  # A lone output loses its name.
                outputs = {next(iter(rows)): outputs}
            return {name: np.array(outputs[name], rows[name].dtype) for name in outputs}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise RuntimeError(f"The reply does not fit {signature}: {error!r}") from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _request(self, route: str, body: bytes | None, timeout: float) -> Any:
        status, payload = self._exchange(route, body, time.monotonic() + timeout)
        try:
            reply = json.loads(payload)
        except ValueError:
            reply = None
        if status == 200 and reply is not None:
            return reply
        if isinstance(reply, dict) and "error" in reply:
            message = str(reply["error"])
        else:
            message = f"HTTP {status}: {payload[:200].decode(errors='replace').strip()}"
        raise _ERRORS.get(status, RuntimeError)(message)

    def _exchange(self, route: str, body: bytes | None, deadline: float) -> tuple[int, bytes]:
        while True:
            connection, reused = self._connection()
            try:
                reply = _round_trip(connection, route, body, deadline)
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if isinstance(error, TimeoutError):
                    raise
                if not reused:  # Else the server may just have dropped an idle connection.
                    raise ConnectionError(str(error) or type(error).__name__) from error
            else:
                self._idle.append(connection)
                return reply

    def _connection(self) -> tuple[http.client.HTTPConnection, bool]:
        try:
            return self._idle.pop(), True
        except IndexError:
            secure = self._url.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            return kind(self._url.netloc), False


def _round_trip(
    connection: http.client.HTTPConnection, route: str, body: bytes | None, deadline: float
) -> tuple[int, bytes]:
    """A socket's timeout holds for each operation, so it is shortened as the deadline nears."""
    if connection.sock is None:
        connection.timeout = _left(deadline)
        connection.connect()
    socket = connection.sock
    socket.settimeout(_left(deadline))
    connection.request("POST" if body else "GET", route, body, {"Content-Type": "application/json"})
    socket.settimeout(_left(deadline))
    with connection.getresponse() as response:
        chunks = []
        while chunk := response.read1(1 << 20):
            chunks.append(chunk)
            if not response.isclosed():
                socket.settimeout(_left(deadline))
        if response.length:
            raise http.client.IncompleteRead(b"".join(chunks), response.length)
    return response.status, b"".join(chunks)


def _left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return seconds
