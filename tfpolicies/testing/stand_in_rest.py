"""The stand-in's REST routes."""

import contextlib
import http.server
import json
import re
import socket
import socketserver
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2

from tfpolicies.testing import stand_in_json
from tfpolicies.testing.stand_in_core import Code, Core, Refusal

_ROUTE = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?(|/metadata|:predict)"
)
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.NOT_FOUND: 404,
    Code.UNIMPLEMENTED: 501,
}


@contextlib.contextmanager
def serving(core: Core, host: str, port: int) -> Iterator[int]:
    """Serves until the block ends, and yields the port."""
    try:
        server = _Server((host, port), core)
    except OSError as error:
        raise OSError(f"Cannot serve REST on {host}:{port}: {error.strerror}.") from None
    with server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            for connection in list(server.connections):  # Kept-alive ones would go on answering.
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], core: Core) -> None:
        super().__init__(address, _Handler)
        self.core = core
        self.connections: set[socket.socket] = set()

    def process_request(self, request: Any, client_address: tuple[str, int]) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().shutdown_request(request)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # Else each reply's body waits 40 ms behind its headers.

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The client has gone.
            super().handle()

    def do_GET(self) -> None:
        try:
            status, reply = 200, _answer(self.server.core, self.command, self.path, self._body())
        except Refusal as refusal:
            status, reply = _STATUSES.get(refusal.code, 500), {"error": str(refusal)}
        payload = json.dumps(reply).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Says nothing."""

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            self.close_connection = True
            raise Refusal("The stand-in needs a Content-Length.")
        return self.rfile.read(int(length))


def _answer(core: Core, method: str, path: str, body: bytes) -> dict[str, Any]:
    route = _ROUTE.fullmatch(path)
    if not route or (route[4] == ":predict") != (method == "POST"):
        raise Refusal(f"Malformed request: {method} {path}")
    name, version = urllib.parse.unquote(route[1]), int(route[2]) if route[2] else None
    if not route[4]:
        return _status(core, name, version)
    servable = core.servable(name, version, route[3] or "")
    if method == "POST":
        signature, inputs, in_rows = stand_in_json.parse(body, servable.signatures)
        return stand_in_json.reply(servable.predict(signature, inputs), in_rows)
    found = get_model_metadata_pb2.SignatureDefMap(
        signature_def=servable.model.meta_graph.signature_def
    )
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(servable.version)},
        "metadata": {
            "signature_def": json_format.MessageToDict(
                found, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
        },
    }


def _status(core: Core, name: str, version: int | None) -> dict[str, Any]:
    found = [number for number in core.available(name) if version in (None, number)]
    if not found:
        which = "any versions" if version is None else f"version {version}"
        raise Refusal(f"Could not find {which} of model {name}", Code.NOT_FOUND)
    healthy = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [{"version": str(number), **healthy} for number in found]}
