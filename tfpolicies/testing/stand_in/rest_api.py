"""The stand-in's REST routes, which read and write JSON by TF Serving's rules."""

import contextlib
import http.server
import json
import re
import socket
import socketserver
import threading
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pydantic_core
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2

from tfpolicies.runtimes.interface import GREEDY, Arrays, Signature
from tfpolicies.specs import Array
from tfpolicies.testing.stand_in.model import Code, Refusal, ServedModel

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
# What a JSON integer is read as. The narrow types then wrap around, unchecked.
_READ_AS = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), "int32"),
    **{name: name for name in ("uint32", "int64", "uint64")},
}
_CARRIED = {"bool", "float32", "float64", *_READ_AS}


@contextlib.contextmanager
def serving(model: ServedModel, host: str, port: int) -> Iterator[int]:
    """Serves until the block ends, and yields the port."""
    try:
        server = _Server((host, port), model)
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

    def __init__(self, address: tuple[str, int], model: ServedModel) -> None:
        super().__init__(address, _Handler)
        self.model = model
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
            status, reply = 200, _answer(self.server.model, self.command, self.path, self._body())
        except Refusal as refusal:
            status, reply = _STATUSES.get(refusal.code, 500), {"error": str(refusal)}
        payload = pydantic_core.to_json(reply) + b"\n"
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


def _answer(model: ServedModel, method: str, path: str, body: bytes) -> dict[str, Any]:
    route = _ROUTE.fullmatch(path)
    if not route or (route[4] == ":predict") != (method == "POST"):
        raise Refusal(f"Malformed request: {method} {path}")
    name, version = urllib.parse.unquote(route[1]), int(route[2]) if route[2] else None
    if not route[4]:
        return _status(model, name, version)
    servable = model.servable(name, version, urllib.parse.unquote(route[3] or ""))
    if method == "POST":
        signature, inputs, in_rows = _parse(body, servable.model.signatures)
        return _reply(servable.predict(signature, inputs), in_rows)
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


def _status(model: ServedModel, name: str, version: int | None) -> dict[str, Any]:
    found = [number for number in model.available(name) if version in (None, number)]
    if not found:
        which = "any versions" if version is None else f"version {version}"
        raise Refusal(f"Could not find {which} of model {name}", Code.NOT_FOUND)
    healthy = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [{"version": str(number), **healthy} for number in found]}


def _parse(body: bytes, signatures: Mapping[str, Signature]) -> tuple[str, Arrays, bool]:
    """A request's signature, its inputs, and whether it was given in rows."""
    try:
        request = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise Refusal(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise Refusal("JSON Value is not an object")
    name = request.get("signature_name", "")
    if not isinstance(name, str):
        raise Refusal("'signature_name' key must be a string value.")
    name = name or GREEDY
    if name not in signatures:
        raise Refusal(f'Serving signature name: "{name}" not found in signature def')
    rows = signatures[name].inputs
    in_rows = "instances" in request
    if in_rows and "inputs" in request:
        raise Refusal("Expecting only one of 'inputs' or 'instances' keys to exist")
    if in_rows:
        columns = _from_rows(request["instances"], list(rows))
    elif "inputs" in request:
        columns = _from_columns(request["inputs"], list(rows))
    else:
        raise Refusal("Missing 'inputs' or 'instances' key")
    return name, {key: _array(key, columns[key], row.dtype) for key, row in rows.items()}, in_rows


def _reply(outputs: Arrays, in_rows: bool) -> dict[str, Any]:
    """The reply to a request, in which a lone output has no name."""
    columns = {name: _values(array) for name, array in outputs.items()}
    if len(columns) == 1:
        return {"predictions" if in_rows else "outputs": next(iter(columns.values()))}
    if in_rows:
        return {"predictions": [dict(zip(columns, row)) for row in zip(*columns.values())]}
    return {"outputs": columns}


def _from_rows(instances: object, names: list[str]) -> dict[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise Refusal("Expecting 'instances' to be a list with at least one value")
    if not isinstance(instances[0], dict):
        if len(names) > 1:
            raise Refusal("instances is a plain list, but expecting list of objects")
        return {names[0]: instances}
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or set(instance) != set(names):
            raise Refusal(
                f"Failed to process element: {index} of 'instances' list. "
                f"JSON object keys must be equal to: {','.join(names)}"
            )
    return {name: [instance[name] for instance in instances] for name in names}


def _from_columns(inputs: object, names: list[str]) -> dict[str, Any]:
    if not isinstance(inputs, dict):
        if len(names) > 1:
            raise Refusal("inputs is a plain value/list, but expecting an object")
        return {names[0]: inputs}
    for name in names:  # Other keys are ignored.
        if name not in inputs:
            raise Refusal(f"Missing named input: {name} in 'inputs' object.")
    return inputs


def _array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.name not in _CARRIED:
        raise Refusal(f"Conversion of JSON Value to type: {dtype}", Code.UNIMPLEMENTED)
    shape, cells = [], [value]
    while cells and isinstance(cells[0], list):
        shape.append(len(cells[0]))
        if any(not isinstance(cell, list) or len(cell) != shape[-1] for cell in cells):
            raise Refusal(f"{name}: Encountered list at unexpected size or level")
        cells = [item for cell in cells for item in cell]
    if dtype.kind in "iu":
        limits = np.iinfo(_READ_AS[dtype.name])
        low, high = limits.min, limits.max
        wrong = [cell for cell in cells if type(cell) is not int or not low <= cell <= high]
    else:
        allowed = (bool,) if dtype.kind == "b" else (int, float)
        wrong = [cell for cell in cells if type(cell) not in allowed]
    if wrong:
        raise Refusal(
            f"{name}: JSON Value: {json.dumps(wrong[0])} is not of expected type: {dtype}"
        )
    try:
        with np.errstate(over="ignore"):
            return np.array(cells, _READ_AS.get(dtype.name, dtype)).astype(dtype).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise Refusal(f"{name}: {error}") from None


def _values(array: Array) -> Any:
    if array.dtype.name not in _CARRIED:
        raise Refusal(f"Failed to write JSON value for tensor type: {array.dtype}")
    # A float32 is written with the few digits that identify it, not as the nearest double.
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
