"""Serves the export in DIR over REST and gRPC, until Ctrl-C.

DIR is a base directory, whose newest version is served as versions arrive, or one version.
With --all-interfaces it starts tensorflow_model_server, which cannot listen on loopback alone.
Otherwise it prints the Docker command, which can, and fails.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfpolicies._system import files
from tfpolicies.cli import command, serve_process, shell

if TYPE_CHECKING:
    from tfpolicies.runtimes.interface import Interface

_DEFAULTS = {
    "model_name": shell.MODEL_NAME,
    "rest_port": shell.REST_PORT,
    "grpc_port": shell.GRPC_PORT,
}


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

    directory = options.directory
    server = serve_process.Server(
        options.model_name, options.rest_port, options.grpc_port, options.batching
    )
    if not options.stand_in and 0 in (options.rest_port, options.grpc_port):
        raise command.UserError("Port 0 works only with --stand-in.")
    if options.stand_in and options.all_interfaces:
        raise command.UserError("--stand-in listens on loopback only; drop --all-interfaces.")
    if options.rest_port == options.grpc_port != 0:
        raise command.UserError("--rest-port and --grpc-port must differ.")
    with command.user_input():
        versions.require_model_name(options.model_name)
        path = versions.find(directory)
        interface = versions.read_manifest(path)
        versions.require_unchanged(path)
        base, pin = versions.base_and_pin(directory)
    version = "" if pin is None else os.path.basename(os.path.abspath(path))  # It may be "007".
    if options.stand_in:
        with _scratch_and_base(base) as (_, base):
            _run_stand_in(options, base / version, interface)
    elif (program := shutil.which(serve_process.PROGRAM)) and options.all_interfaces:
        with command.user_input():
            server.require_free_ports()
        with _scratch_and_base(base) as (scratch, base):
            words = [program, *server.arguments(base, version, scratch)]
            _run_server(server, words, interface)
    else:
        docker = server.docker_command(base / version, pin)
        changed = (name for name, usual in _DEFAULTS.items() if getattr(options, name) != usual)
        given = [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in changed]
        given += ["--batching"] if options.batching else []
        print(
            f"Run TF Serving with Docker:\n  {docker}\n"
            "Or try a request against a test double, which needs no Docker:\n"
            f"  {shell.serve_command(directory, *given, '--stand-in')}",
            flush=True,
        )
        exposes = "would open the model to the whole network, which needs --all-interfaces"
        cause = exposes if program else "is not on PATH"
        raise command.UserError(
            f"{serve_process.PROGRAM} {cause}; use Docker or --stand-in, as above."
        )


@contextlib.contextmanager
def _scratch_and_base(base: pathlib.Path) -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """A temporary directory, and a path to `base` from which a server can load weights."""
    from tfpolicies.runtimes.saved_model import versions

    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        if versions.reads_as_pattern(base):
            if versions.reads_as_pattern(scratch):
                raise command.UserError(f"TF Serving cannot load from {base}: remove its [ or \\.")
            (scratch / "model").symlink_to(base, target_is_directory=True)
            base = scratch / "model"
        yield scratch, base


def _run_stand_in(
    options: argparse.Namespace, directory: pathlib.Path, interface: Interface
) -> None:
    from tfpolicies.testing.stand_in import StandInServer

    with command.user_input():
        server = StandInServer(
            directory,
            options.model_name,
            rest_port=options.rest_port,
            grpc_port=options.grpc_port,
            batching=options.batching,
            max_batch_size=serve_process.MAX_BATCH_SIZE,
        )
    with server, _until_stopped():
        print("This is a stand-in on loopback: it is not TF Serving, and not for production.")
        _announce(options.model_name, server.rest_url, server.grpc_url, interface)
        while True:
            time.sleep(1)  # Short, since a signal that reaches another thread does not wake it.


def _run_server(server: serve_process.Server, words: list[str], interface: Interface) -> None:
    print(f"Starting {shlex.join(words)}", flush=True)
    urls = f"http://localhost:{server.rest_port}", f"grpc://localhost:{server.grpc_port}"
    with _until_stopped(), subprocess.Popen(words, stderr=sys.stderr) as process:
        try:
            if server.wait_until_it_answers(process):
                _announce(server.model_name, *urls, interface)
            status = process.wait()
        finally:
            process.terminate()
            process.wait()
        if status:
            raise command.UserError(f"{serve_process.PROGRAM} stopped with status {status}.")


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
