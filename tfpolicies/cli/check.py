"""Tests the export in DIR against TF Serving's contract, and shows how to call it.

DIR is one version, or a base directory, whose newest version is taken. The export runs in a
TensorFlow Session, the runtime that the server uses. The exit status is 0 if it passes.
"""

import argparse

from tfpolicies._system import files
from tfpolicies.cli import command, shell

_PASSED = """\
  ok  loads and runs with TensorFlow's runtime alone
  ok  no XLA, Python or unseeded random ops
  ok  every tensor has a batch axis, and a row's result is its own
  ok  actions are finite, and the warm-up requests run"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=files.expand)
    name = "The model's name in the request. Default: %(default)s."
    parser.add_argument("--model-name", default=shell.MODEL_NAME, help=name)


def run(options: argparse.Namespace) -> None:
    from tfpolicies.runtimes.saved_model import versions

    with command.user_input():
        versions.require_model_name(options.model_name)
        path = versions.find(options.directory)
        interface = versions.read_manifest(path)

        from tfpolicies.runtimes.saved_model import checking, session

        model = session.SessionModel(path)
        checking.check(model, interface)
    versions.warn_if_pattern(path.absolute())
    print(f"{path} passes:\n{_PASSED}")

    found = model.signatures
    for name in interface.signatures:
        print(f"\nSignature {name}")
        width = max(map(len, (*found[name].inputs, *found[name].outputs)))
        for direction, rows in zip(("in", "out"), found[name]):
            for key, row in rows.items():
                shape = ", ".join(["batch", *map(str, row.shape)])
                print(f"  {direction:<4}{key:<{width}}  {row.dtype.name:<8}[{shape}]")

    url = f"http://localhost:{shell.REST_PORT}"
    naming = (
        [f"--model-name={options.model_name}"] if options.model_name != shell.MODEL_NAME else []
    )
    print(f"\nServe it:\n  {shell.serve_command(options.directory, *naming)}")
    print(f"Then ask for an action:\n  {shell.curl_command(url, options.model_name, interface)}")
