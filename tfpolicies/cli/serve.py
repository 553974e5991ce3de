"""Serves the export in DIR over REST and gRPC, until Ctrl-C.

DIR is a base directory, whose newest version is served as versions arrive, or one version.
This starts tensorflow_model_server, which listens on all interfaces. Where that is not on
PATH, it prints the Docker command that does the same, and fails.
"""

from __future__ import annotations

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

from absl import flags

from tfpolicies.cli import command, serve_process, shell

if TYPE_CHECKING:
    from tfpolicies.runtimes.interface import Interface

ARGUMENTS = ("DIR",)


def define_flags(options: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "model_name", shell.MODEL_NAME, "The name that clients ask for.", flag_values=options
    )
    for name, port, text in (
        ("rest_port", shell.REST_PORT, "The port for REST; with --stand-in, 0 takes a free one."),
        ("grpc_port", shell.GRPC_PORT, "The port for gRPC; with --stand-in, 0 takes a free one."),
    ):
        flags.DEFINE_integer(name, port, text, 0, 65535, flag_values=options)
    flags.DEFINE_bool(
        "batching", False, "Have TF Serving batch concurrent requests.", flag_values=options
    )
    flags.DEFINE_bool(
        "stand_in",
        False,
        "Run a test double on loopback, to try a request with no Docker. It is not TF Serving, "
        "and not for production.",
        flag_values=options,
    )


def run(options: flags.FlagValues, directory: str) -> None:
    from tfpolicies.runtimes import checksums, versions

    if not options.stand_in and 0 in (options.rest_port, options.grpc_port):
        raise command.UserError("Port 0 works only with --stand-in.")
    if options.rest_port == options.grpc_port != 0:
        raise command.UserError("--rest-port and --grpc-port must differ.")
    with command.user_input():
        versions.require_model_name(options.model_name)
        path = versions.find(directory)
        interface = versions.read_manifest(path)
        checksums.verify(path)
        base, pin = versions.base_and_pin(directory)
    version = "" if pin is None else os.path.basename(os.path.abspath(path))  # It may be "007".
    if options.stand_in:
        with _scratch_and_base(base) as (_, base):
            _run_stand_in(options, base / version, interface)
    elif program := shutil.which(serve_process.PROGRAM):
        serve_process.require_free_ports(options)
        with _scratch_and_base(base) as (scratch, base):
            words = [program, *serve_process.arguments(options, base, version, scratch)]
            _run_server(options, words, interface)
    else:
        docker = serve_process.docker_command(options, base / version, pin)
        given = [
            f"--{name.replace('_', '-')}={options[name].value}"
            for name in ("model_name", "rest_port", "grpc_port", "batching")
            if options[name].present
        ]
        print(
            f"Run TF Serving with Docker:\n  {docker}\n"
            "Or try a request against a test double, which needs no Docker:\n"
            f"  {shell.serve_command(directory, *given, '--stand-in')}",
            flush=True,
        )
        raise command.UserError(
            f"{serve_process.PROGRAM} is not on PATH; use Docker or --stand-in, as above."
        )


@contextlib.contextmanager
def _scratch_and_base(base: pathlib.Path) -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """A temporary directory, and a path to `base` from which a server can load weights."""
    from tfpolicies.runtimes import versions

    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        if versions.reads_as_pattern(base):
            if versions.reads_as_pattern(scratch):
                raise command.UserError(f"TF Serving cannot load from {base}: remove its [ or \\.")
            (scratch / "model").symlink_to(base, target_is_directory=True)
            base = scratch / "model"
        yield scratch, base


def _run_stand_in(options: flags.FlagValues, directory: pathlib.Path, interface: Interface) -> None:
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


def _run_server(options: flags.FlagValues, words: list[str], interface: Interface) -> None:
    print(f"Starting {shlex.join(words)}", flush=True)
    urls = f"http://localhost:{options.rest_port}", f"grpc://localhost:{options.grpc_port}"
    with _until_stopped(), subprocess.Popen(words, stderr=sys.stderr) as server:
        try:
            if serve_process.wait_until_it_answers(server, options):
                _announce(options.model_name, *urls, interface)
            status = server.wait()
        finally:
            server.terminate()
            server.wait()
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
