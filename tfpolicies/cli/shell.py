"""Commands for the user to paste into a shell."""

from __future__ import annotations

import json
import os
import pathlib
import shlex
import shutil
import sys
import urllib.parse
from typing import TYPE_CHECKING

from tfpolicies._system.files import PathLike

if TYPE_CHECKING:
    from tfpolicies.runtimes.interface import Interface

MODEL_NAME = "policy"
REST_PORT = 8501
GRPC_PORT = 8500


def serve_command(directory: PathLike, *flags: str) -> str:
    """The command that serves an export, quoted for a POSIX shell."""
    path = os.fspath(directory)
    return shlex.join([*_program(), "serve", f"./{path}" if path[:1] == "-" else path, *flags])


def curl_command(url: str, model_name: str, interface: Interface) -> str:
    """The command that asks a server for the greedy action in a made-up observation."""
    inputs = interface.inputs_of("serving_default", interface.example(1))
    body = {"instances": [{name: array[0].tolist() for name, array in inputs.items()}]}
    route = f"{url}/v1/models/{urllib.parse.quote(model_name, safe='')}:predict"
    return shlex.join(["curl", route, "-d", json.dumps(body)])


def _program() -> list[str]:
    """How to start this installation, whose environment need not be activated."""
    script = pathlib.Path(sys.executable).with_name("tfpolicies")
    if not script.exists():
        return [sys.executable, "-m", "tfpolicies"]
    on_path = shutil.which("tfpolicies")
    return ["tfpolicies" if on_path and script.samefile(on_path) else str(script)]
