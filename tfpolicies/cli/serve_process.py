"""Starts `tensorflow_model_server`, here or in Docker, and tells when it answers."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import http.client
import io
import json
import pathlib
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.parse

PROGRAM = "tensorflow_model_server"
MAX_BATCH_SIZE = 100_000

# By default the server refuses a request of more than 1,000 rows. With these it splits it.
_BATCHING = f"""\
max_batch_size {{ value: {MAX_BATCH_SIZE} }}
enable_large_batch_splitting {{ value: true }}
max_execution_batch_size {{ value: 1000 }}
max_enqueued_batches {{ value: 1000 }}
"""


@dataclasses.dataclass(frozen=True)
class Server:
    """How one model is to be served."""

    model_name: str
    rest_port: int
    grpc_port: int
    batching: bool

    def arguments(self, base: pathlib.Path, version: str, scratch: pathlib.Path) -> list[str]:
        """The server's flags, for one `version` or else the newest. Their files go in `scratch`."""
        words = [f"--port={self.grpc_port}", f"--rest_api_port={self.rest_port}"]
        if not version:
            words += [f"--model_name={self.model_name}", f"--model_base_path={base}"]
        else:  # Only a config file can pin a version.
            from tfpolicies.serving.server_config import model_config

            config = scratch / "models.config"
            config.write_text(model_config({self.model_name: base / version}), encoding="utf-8")
            words.append(f"--model_config_file={config}")
        if self.batching:
            words += _batching_flags(_write_batching(scratch))
        # Otherwise a second server would share the port, and take some of the clients.
        return [*words, "--grpc_channel_arguments=grpc.so_reuseport=0"]

    def docker_command(self, source: pathlib.Path, pin: int | None) -> str:
        """The command that serves `source`, which is version `pin` or else a base directory."""
        # The image's script passes no signal on: Ctrl-C reaches the server only through a terminal.
        words = ["docker", "run", "--rm", "-it", "--init"]
        words += ["-p", f"127.0.0.1:{self.rest_port}:8501"]
        words += ["-p", f"127.0.0.1:{self.grpc_port}:8500"]
        words += _mount(source, "/models/policy" if pin is None else f"/models/policy/{pin}")
        # The image splits MODEL_NAME at spaces, so any other name goes in a flag, which wins.
        given = [] if self.model_name == "policy" else [f"--model_name={self.model_name}"]
        if self.batching:
            kept = pathlib.Path(tempfile.mkdtemp(prefix="tfpolicies-"))  # The command is run later.
            words += _mount(_write_batching(kept), "/etc/batching.config")
            given += _batching_flags("/etc/batching.config")
        return shlex.join([*words, "-e", "MODEL_NAME=policy", "tensorflow/serving", *given])

    def require_free_ports(self) -> None:
        """The server would go on without its REST port, and another would answer in its place."""
        for flag, port in (("--rest-port", self.rest_port), ("--grpc-port", self.grpc_port)):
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

    def wait_until_it_answers(self, process: subprocess.Popen[bytes]) -> bool:
        """Whether the model became available before the server stopped."""
        while process.poll() is None:
            if _is_available(self.rest_port, self.model_name):
                return process.poll() is None
            time.sleep(0.1)
        return False


def _is_available(port: int, model_name: str) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 2)) as connection:
            connection.request("GET", f"/v1/models/{urllib.parse.quote(model_name, safe='')}")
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
