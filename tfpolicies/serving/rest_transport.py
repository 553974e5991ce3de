"""Calls TF Serving's REST API."""

import time
import urllib.parse
from typing import Any

import numpy as np
import pydantic_core
import urllib3
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2

from tfpolicies._system import forks
from tfpolicies.runtimes.interface import Arrays, Signature
from tfpolicies.runtimes.saved_model import metadata
from tfpolicies.serving.transport import Busy, Endpoint, NotFound, Reply

# 502 is how a proxy says that the server behind it is down.
_ERRORS = {
    400: ValueError,
    401: PermissionError,
    403: PermissionError,
    404: NotFound,
    429: Busy,
    502: ConnectionError,
    503: ConnectionError,
    504: TimeoutError,
}
# More concurrent calls than this still work, but open a connection each.
_IDLE_CONNECTIONS = 64


class RestTransport:
    """A `Transport` over a pool of open connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        url, name = endpoint.url, urllib.parse.quote(endpoint.model_name, safe="")
        self._route = f"{url.path.rstrip('/')}/v1/models/{name}"
        self._endpoint = endpoint
        self._headers = {"Content-Type": "application/json", **endpoint.headers}
        self._pool = _new_pool(endpoint)
        self._signatures: dict[str, Signature] = {}

    def signature_defs(self, timeout: float) -> metadata.SignatureDefs:
        reply = self._request(f"{self._at(self._endpoint.version)}/metadata", None, timeout)
        found = get_model_metadata_pb2.SignatureDefMap()
        try:
            json_format.ParseDict(
                reply["metadata"]["signature_def"], found, ignore_unknown_fields=True
            )
        except (KeyError, TypeError, json_format.ParseError) as error:
            raise RuntimeError(f"The reply is not TF Serving's metadata: {error!r}") from None
        self._signatures = metadata.signatures(found.signature_def)
        return dict(found.signature_def)

    def version_to_pin(self, timeout: float) -> int | None:
        reply = self._request(f"{self._at(None)}/metadata", None, timeout)
        try:
            return int(reply["model_spec"]["version"])
        except (KeyError, TypeError, ValueError):
            raise RuntimeError(
                "its metadata names no version, so a step's requests could mix two. Pass `version`."
            ) from None

    def predict(self, signature: str, inputs: Arrays, version: int | None, timeout: float) -> Reply:
        columns = {name: array.tolist() for name, array in inputs.items()}
        # It writes floats ten times as fast as `json` does, and NaN as TF Serving reads it.
        body = pydantic_core.to_json({"signature_name": signature, "inputs": columns})
        reply = self._request(f"{self._at(version)}:predict", body, timeout)
        rows = self._signatures[signature].outputs
        try:
            outputs = reply["outputs"]
            if not isinstance(outputs, dict):  # A lone output loses its name.
                outputs = {next(iter(rows)): outputs}
            arrays = {name: np.array(outputs[name], rows[name].dtype) for name in outputs}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise RuntimeError(f"The reply does not fit {signature}: {error!r}") from None
        return Reply(arrays, version)

    def after_fork(self) -> None:
        forks.abandon(self._pool)
        self._pool = _new_pool(self._endpoint)

    def close(self) -> None:
        self._pool.close()

    def _at(self, version: int | None) -> str:
        if version is None and self._endpoint.label is not None:
            return f"{self._route}/labels/{urllib.parse.quote(self._endpoint.label, safe='')}"
        return self._route if version is None else f"{self._route}/versions/{version}"

    def _request(self, route: str, body: bytes | None, timeout: float) -> Any:
        status, payload = self._exchange(route, body, time.monotonic() + timeout)
        try:
            reply = pydantic_core.from_json(payload)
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
        """The reply's status and body."""
        try:
            try:
                return self._round_trip(route, body, deadline)
            except urllib3.exceptions.ProtocolError:  # It may have just closed an idle connection.
                return self._round_trip(route, body, deadline)
        except urllib3.exceptions.NewConnectionError as error:  # In urllib3, a kind of timeout.
            raise ConnectionError(str(error.__cause__ or error)) from error
        except urllib3.exceptions.TimeoutError:
            raise TimeoutError("timed out") from None
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(str(error)) from error

    def _round_trip(self, route: str, body: bytes | None, deadline: float) -> tuple[int, bytes]:
        timeout = urllib3.Timeout(total=_seconds_until(deadline))
        response = self._pool.urlopen(
            "POST" if body else "GET", route, body, self._headers, redirect=False, timeout=timeout,
            preload_content=False,
        )  # fmt: skip
        try:
            chunks = []
            # The timeout holds for each read, so a reply that trickles in could outlast it.
            while chunk := response.read1(1 << 20):
                chunks.append(chunk)
                _seconds_until(deadline)
            return response.status, b"".join(chunks)
        except BaseException:
            response.close()  # The next call must not read the rest of this reply.
            raise
        finally:
            response.release_conn()


def _new_pool(endpoint: Endpoint) -> urllib3.HTTPConnectionPool:
    url = endpoint.url
    trust = {"ca_certs": endpoint.ca_file} if url.scheme == "https" else {}
    # With no retries of its own, urllib3 also follows no redirect, which could leak a token.
    return urllib3.connection_from_url(
        f"{url.scheme}://{url.netloc}", maxsize=_IDLE_CONNECTIONS, retries=False, **trust
    )


def _seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return seconds
