"""Imports DIR, which a TF-Agents PolicySaver wrote, as OUT/policy.keras and OUT/export.

It needs only TensorFlow. The export also has the signatures action and get_initial_state, for the
clients of DIR, unless their replies would differ. OUT must be new or empty.
"""

import argparse

from tfpolicies._system import files
from tfpolicies.cli import command, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=files.expand)
    parser.add_argument("out", metavar="OUT", type=files.expand)


def run(options: argparse.Namespace) -> None:
    export.require_unused(options.out)

    from tfpolicies.interop import tf_agents
    from tfpolicies.runtimes.saved_model import policy_saver

    with command.user_input():
        policy = tf_agents.load(options.directory)
    refusal = policy_saver.refusal(policy)
    export.write_imported(policy, options.out, tf_agents_signatures=not refusal)
    if refusal:
        print(f"\nThe export does not answer the old clients. {refusal}")
