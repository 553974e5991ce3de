"""Serves the export in DIR over REST and gRPC, until Ctrl-C.

DIR is a base directory, whose newest version is served as versions arrive, or one version.
With --all-interfaces it starts tensorflow_model_server, which cannot listen on loopback alone.
Otherwise it prints the Docker command, which can, and fails.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import http.client
import io
import json
import os
import pathlib
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfpolicies._system import files
from tfpolicies.cli import command, shell

if TYPE_CHECKING:
    from tfpolicies.runtimes.interface import Interface

_DEFAULTS = {
    "model_name": shell.MODEL_NAME,
    "rest_port": shell.REST_PORT,
    "grpc_port": shell.GRPC_PORT,
}
_PROGRAM = "tensorflow_model_server"
_MAX_BATCH_SIZE = 100_000

# By default the server refuses a request of more than 1,000 rows. With these it splits it.
_BATCHING = f"""\
max_batch_size {{ value: {_MAX_BATCH_SIZE} }}
enable_large_batch_splitting {{ value: true }}
max_execution_batch_size {{ value: 1000 }}
max_enqueued_batches {{ value: 1000 }}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", metavar="DIR", type=files.expand)
    add("--model-name", help="The name that clients ask for. Default: %(default)s.")
    port = "Default: %(default)s. With --stand-in, 0 takes a free one."
    add("--rest-port", type=command.whole(0, 65535), help=port)
    add("--grpc-port", type=command.whole(0, 65535), help=port)
    add("--batching", action=command.SWITCH, help="Have TF Serving batch concurrent requests.")
    exposing = "Start tensorflow_model_server, which any machine that reaches this one can call."
    add("--all-interfaces", action=command.SWITCH, help=exposing)
    stand_in = (
        "Run a test double on loopback, to try a request with no Docker. It is not TF Serving, "
        "and not for production."
    )
    add("--stand-in", action=command.SWITCH, help=stand_in)
    parser.set_defaults(**_DEFAULTS, batching=False)


def run(options: argparse.Namespace) -> None:
    from tfpolicies.runtimes.saved_model import versions

    if not options.stand_in and 0 in (options.rest_port, options.grpc_port):
        raise command.UserError("Port 0 works only with --stand-in.")
    if options.stand_in and options.all_interfaces:
        raise command.UserError("--stand-in listens on loopback only; drop --all-interfaces.")
    if options.rest_port == options.grpc_port != 0:
        raise command.UserError("--rest-port and --grpc-port must differ.")
    with command.user_input():
        versions.require_model_name(options.model_name)
        path = versions.find(options.directory)
        interface = versions.read_manifest(path)
        versions.require_unchanged(path)
        base, pin = versions.base_and_pin(options.directory)
    version = "" if pin is None else os.path.basename(os.path.abspath(path))  # It may be "007".
    program = shutil.which(_PROGRAM)
    if not (options.stand_in or (program and options.all_interfaces)):
        _print_other_ways(options, base / version, pin)
        exposes = "would open the model to the whole network, which needs --all-interfaces"
        cause = exposes if program else "is not on PATH"
        raise command.UserError(f"{_PROGRAM} {cause}; use Docker or --stand-in, as above.")
    with command.user_input(), versions.loadable(base) as base:
        if options.stand_in:
            _run_stand_in(options, base / version, interface)
        else:
            _require_free_ports(options)
            with tempfile.TemporaryDirectory() as scratch:
                flags = _server_flags(options, base, version, pathlib.Path(scratch))
                _run_server(options, [str(program), *flags], interface)


def _print_other_ways(options: argparse.Namespace, source: pathlib.Path, pin: int | None) -> None:
    changed = (name for name, usual in _DEFAULTS.items() if getattr(options, name) != usual)
    given = [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in changed]
    given += ["--batching"] if options.batching else []
    print(
        f"Run TF Serving with Docker:\n  {_docker_command(options, source, pin)}\n"
        "Or try a request against a test double, which needs no Docker:\n"
        f"  {shell.serve_command(options.directory, *given, '--stand-in')}",
        flush=True,
    )


def _run_stand_in(
    options: argparse.Namespace, directory: pathlib.Path, interface: Interface
) -> None:
    from tfpolicies.testing.stand_in import StandInServer

    server = StandInServer(
        directory,
        options.model_name,
        rest_port=options.rest_port,
        grpc_port=options.grpc_port,
        batching=options.batching,
        max_batch_size=_MAX_BATCH_SIZE,
    )
    with server, _until_stopped():
        print("This is a stand-in on loopback: it is not TF Serving, and not for production.")
        _announce(options.model_name, server.rest_url, server.grpc_url, interface)
        while True:
            time.sleep(1)  # Short, since a signal that reaches another thread does not wake it.


def _run_server(options: argparse.Namespace, words: list[str], interface: Interface) -> None:
    print(f"Starting {shlex.join(words)}", flush=True)
    urls = f"http://localhost:{options.rest_port}", f"grpc://localhost:{options.grpc_port}"
    with _until_stopped(), subprocess.Popen(words, stderr=sys.stderr) as process:
        try:
            while process.poll() is None and not _is_available(options):
                time.sleep(0.1)
            if process.poll() is None:
                _announce(options.model_name, *urls, interface)
            status = process.wait()
        finally:
            process.terminate()
            process.wait()
        if status:
            raise command.UserError(f"{_PROGRAM} stopped with status {status}.")


def _announce(model_name: str, rest_url: str, grpc_url: str, interface: Interface) -> None:
    print(
        f"Serving {model_name!r} at {rest_url} and {grpc_url}. Ctrl-C stops it. Try:\n"
        f"  {shell.curl_command(rest_url, model_name, interface)}",
        flush=True,
    )


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM are the ordinary ways for a server to end."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _server_flags(
    options: argparse.Namespace, base: pathlib.Path, version: str, scratch: pathlib.Path
) -> list[str]:
    """The server's flags, for one `version` or else the newest. Their files go in `scratch`."""
    words = [f"--port={options.grpc_port}", f"--rest_api_port={options.rest_port}"]
    if not version:
        words += [f"--model_name={options.model_name}", f"--model_base_path={base}"]
    else:  # Only a config file can pin a version.
        from tfpolicies.serving.server_config import model_config

        config = scratch / "models.config"
        config.write_text(model_config({options.model_name: base / version}), encoding="utf-8")
        words.append(f"--model_config_file={config}")
    if options.batching:
        words += _batching_flags(_write_batching(scratch))
    # Otherwise a second server would share the port, and take some of the clients.
    return [*words, "--grpc_channel_arguments=grpc.so_reuseport=0"]


def _docker_command(options: argparse.Namespace, source: pathlib.Path, pin: int | None) -> str:
    """The command that serves `source`, which is version `pin` or else a base directory."""
    # The image's script passes no signal on: Ctrl-C reaches the server only through a terminal.
    words = ["docker", "run", "--rm", "-it", "--init"]
    words += ["-p", f"127.0.0.1:{options.rest_port}:8501"]
    words += ["-p", f"127.0.0.1:{options.grpc_port}:8500"]
    words += _mount(source, "/models/policy" if pin is None else f"/models/policy/{pin}")
    # The image splits MODEL_NAME at spaces, so any other name goes in a flag, which wins.
    given = [] if options.model_name == "policy" else [f"--model_name={options.model_name}"]
    if options.batching:
        kept = pathlib.Path(tempfile.mkdtemp(prefix="tfpolicies-"))  # The command is run later.
        words += _mount(_write_batching(kept), "/etc/batching.config")
        given += _batching_flags("/etc/batching.config")
    return shlex.join([*words, "-e", "MODEL_NAME=policy", "tensorflow/serving", *given])


def _require_free_ports(options: argparse.Namespace) -> None:
    """The server would go on without its REST port, and another would answer in its place."""
    for flag, port in (("--rest-port", options.rest_port), ("--grpc-port", options.grpc_port)):
        for host in ("", "127.0.0.1"):  # On some systems, each can be bound beside the other.
            with socket.socket() as probe:
                # Connections that a stopped server left behind do not count.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((host, port))
                except OSError as error:
                    raise ValueError(
                        f"Cannot serve on port {port}: {error.strerror}. Stop any server that "
                        f"is on it, or choose another with {flag}."
                    ) from None


def _is_available(options: argparse.Namespace) -> bool:
    port, name = options.rest_port, urllib.parse.quote(options.model_name, safe="")
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 2)) as connection:
            connection.request("GET", f"/v1/models/{name}")
            versions = json.load(connection.getresponse())["model_version_status"]
        return any(version["state"] == "AVAILABLE" for version in versions)
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError):
        return False


def _write_batching(directory: pathlib.Path) -> pathlib.Path:
    file = directory / "batching.config"
    file.write_text(_BATCHING, encoding="ascii")
    return file


def _batching_flags(file: pathlib.Path | str) -> list[str]:
    return ["--enable_batching=true", f"--batching_parameters_file={file}"]


def _mount(source: pathlib.Path, target: str) -> list[str]:
    mount = io.StringIO()  # Docker reads --mount as CSV; -v cannot take a path with a colon.
    csv.writer(mount).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return ["--mount", mount.getvalue().removesuffix("\r\n")]
