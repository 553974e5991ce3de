"""Imports DIR, which a TF-Agents PolicySaver wrote, as OUT/policy.keras and OUT/export.

It needs only TensorFlow. The export also has the signatures action and get_initial_state, for the
clients of DIR. OUT must be new or empty.
"""

from __future__ import annotations

import argparse

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import export
from tfpolicies.cli.command import SWITCH


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=files.expand)
    parser.add_argument("out", metavar="OUT", type=files.expand)
    old = "Whether the export has action and get_initial_state. Default: it does."
    parser.add_argument("--tf-agents-signatures", action=SWITCH, default=True, help=old)


def run(options: argparse.Namespace) -> None:
    def load() -> tfpolicies.Policy:
        from tfpolicies.interop import tf_agents

        return tf_agents.load(options.directory)

    export.write_imported(load, options.out, options.tf_agents_signatures)
