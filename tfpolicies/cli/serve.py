"""Serves the export in DIR over REST and gRPC, until Ctrl-C.

DIR is a base directory, whose newest version is served as versions arrive, or one version.
This starts tensorflow_model_server, which listens on all interfaces. Where that is not on
PATH, it prints the Docker command that does the same, and fails.
"""

from __future__ import annotations

import contextlib
import csv
import io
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

from tfpolicies.cli import command, shell

if TYPE_CHECKING:
    from tfpolicies.runtimes.interface import Interface

ARGUMENTS = ("DIR",)

_SERVER = "tensorflow_model_server"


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
    from tfpolicies.runtimes import versions

    if not options.stand_in and 0 in (options.rest_port, options.grpc_port):
        raise command.UserError("Port 0 works only with --stand-in.")
    if options.rest_port == options.grpc_port != 0:
        raise command.UserError("--rest-port and --grpc-port must differ.")
    with command.user_input():
        versions.require_model_name(options.model_name)
        interface = versions.read_manifest(versions.find(directory))
        base, pin = versions.base_and_pin(pathlib.Path(directory))
    if options.stand_in:
        _run_stand_in(options, directory, interface)
    elif program := shutil.which(_SERVER):
        _run_server(options, program, directory, base if pin is None else None, interface)
    else:
        source = base if pin is None else pathlib.Path(directory).absolute()
        given = [
            f"--{name.replace('_', '-')}={options[name].value}"
            for name in ("model_name", "rest_port", "grpc_port")
            if options[name].present
        ]
        print(
            f"Run TF Serving with Docker:\n  {_docker_command(options, source, pin)}\n"
            "Or try a request against a test double, which needs no Docker:\n"
            f"  {shell.serve_command(directory, *given, '--stand-in')}",
            flush=True,
        )
        raise command.UserError(f"{_SERVER} is not on PATH; use Docker or --stand-in, as above.")


def _run_stand_in(options: flags.FlagValues, directory: str, interface: Interface) -> None:
    from tfpolicies.testing.stand_in import StandInServer

    with command.user_input():
        server = StandInServer(
            directory, options.model_name, rest_port=options.rest_port, grpc_port=options.grpc_port
        )
    with server, _until_stopped():
        print("This is a stand-in on loopback: it is not TF Serving, and not for production.")
        _announce(options.model_name, server.rest_url, server.grpc_url, interface)
        while True:
            time.sleep(1)  # Short, since a signal that reaches another thread does not wake it.


def _run_server(
    options: flags.FlagValues,
    program: str,
    directory: str,
    base: pathlib.Path | None,
    interface: Interface,
) -> None:
    words = [program, f"--port={options.grpc_port}", f"--rest_api_port={options.rest_port}"]
    if options.batching:
        words.append("--enable_batching=true")
    with tempfile.TemporaryDirectory() as scratch:
        if base is not None:
            words += [f"--model_name={options.model_name}", f"--model_base_path={base}"]
        else:  # Only a config file can pin a version.
            from tfpolicies.serving.server_config import model_config

            config = pathlib.Path(scratch, "models.config")
            config.write_text(model_config({options.model_name: directory}), encoding="utf-8")
            words.append(f"--model_config_file={config}")
        print(f"Starting {shlex.join(words)}")
        urls = f"http://localhost:{options.rest_port}", f"grpc://localhost:{options.grpc_port}"
        _announce(options.model_name, *urls, interface)
        with _until_stopped(), subprocess.Popen(words, stderr=sys.stderr) as server:
            try:
                status = server.wait()
            finally:
                server.terminate()
                server.wait()
            if status:
                raise command.UserError(f"{_SERVER} stopped with status {status}.")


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


def _docker_command(options: flags.FlagValues, source: pathlib.Path, pin: int | None) -> str:
    target = "/models/policy" if pin is None else f"/models/policy/{pin}"
    mount = io.StringIO()  # Docker reads --mount as CSV; -v cannot take a path with a colon.
    csv.writer(mount).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    words = ["docker", "run", "--rm"]
    words += ["-p", f"127.0.0.1:{options.rest_port}:8501"]
    words += ["-p", f"127.0.0.1:{options.grpc_port}:8500"]
    words += ["--mount", mount.getvalue().removesuffix("\r\n")]
    # The image splits MODEL_NAME at spaces, so any other name goes in a flag, which wins.
    words += ["-e", "MODEL_NAME=policy", "tensorflow/serving"]
    if options.model_name != "policy":
        words.append(f"--model_name={options.model_name}")
    if options.batching:
        words.append("--enable_batching=true")
    return shlex.join(words)
