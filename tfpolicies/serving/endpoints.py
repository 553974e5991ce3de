"""Checks the arguments that say where a server is, and how to be let in."""

from __future__ import annotations

import os
import re
import ssl
import urllib.parse
from collections.abc import Mapping

from tfpolicies._system import files
from tfpolicies._system.files import PathLike

_SCHEMES = ("http", "https", "grpc", "grpcs")


def headers(given: Mapping[str, str] | None, token: str | None) -> dict[str, str]:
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


def ca_file(path: PathLike | None, address: urllib.parse.SplitResult) -> str | None:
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


def address(url: str) -> urllib.parse.SplitResult:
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
        address.scheme not in _SCHEMES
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
