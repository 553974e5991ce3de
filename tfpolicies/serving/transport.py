"""What the REST and gRPC clients have in common: where a server is, and how a call to it fails."""

from __future__ import annotations

import os
import re
import ssl
import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from tfpolicies._system import files
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.saved_model.metadata import SignatureDefs


class Endpoint(NamedTuple):
    """Which model to call, and how. The fields are `RemotePolicy`'s arguments, checked."""

    url: urllib.parse.SplitResult
    model_name: str
    version: int | None
    label: str | None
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
        """The label's version or the newest, for calls to share; `None` if a reply names it."""

    def predict(self, signature: str, inputs: Arrays, version: int | None, timeout: float) -> Reply:
        """Calls that version, else the label's or the newest. `signature_defs` comes first."""

    def after_fork(self) -> None:
        """Gives a forked child its own connections, or raises `RuntimeError`."""

    def close(self) -> None:
        """Drops the connections."""


def checked_url(url: str) -> urllib.parse.SplitResult:
    """The parts of a server's URL."""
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
        address.scheme not in ("http", "https", "grpc", "grpcs")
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


def checked_headers(given: Mapping[str, str] | None, token: str | None) -> dict[str, str]:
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


def checked_ca_file(path: files.PathLike | None, address: urllib.parse.SplitResult) -> str | None:
    """The absolute path of a readable PEM file, if one was given."""
    if path is None:
        return None
    if address.scheme not in ("https", "grpcs"):
        raise ValueError(f"ca_file: it needs an https or grpcs URL, got {address.scheme}.")
    file = os.path.abspath(files.expand(path))
    try:
        ssl.create_default_context(cafile=file)  # Otherwise it would look like a server's fault.
    except ssl.SSLError:
        raise ValueError(f"ca_file: expected PEM certificates in {path}.") from None
    except OSError as error:
        raise type(error)(f"ca_file: cannot read {path}: {error.strerror}.") from None
    return file
