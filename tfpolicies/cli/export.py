"""Exports the policy file POLICY as a new version in DIR, for TF Serving.

The version appears only after it has been loaded and compared with the policy, so DIR may be
one that a server is watching. An existing version is never overwritten.
"""

import os

from absl import flags

import tfpolicies
from tfpolicies.cli import command, shell

ARGUMENTS = ("POLICY", "DIR")


def define_flags(options: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "version",
        None,
        "The version to publish. Default: one more than the highest in DIR.",
        lower_bound=0,
        flag_values=options,
    )
    flags.DEFINE_integer(
        "keep",
        None,
        "Afterwards, delete all but this many of the highest versions. Default: keep all.",
        lower_bound=1,
        flag_values=options,
    )
    flags.DEFINE_bool(
        "mark_bad_rows",
        False,
        "Add the output `valid`, which is false for a bad row, so that it cannot fail its batch.",
        flag_values=options,
    )


def run(options: flags.FlagValues, policy_file: str, directory: str) -> None:
    if not os.path.exists(policy_file):  # Said before the wait for TensorFlow.
        raise command.UserError(f"The policy file {policy_file} is missing.")
    with command.user_input():
        policy = tfpolicies.load(policy_file)
        path = tfpolicies.export(
            policy,
            directory,
            options.version,
            keep=options.keep,
            mark_bad_rows=options.mark_bad_rows,
        )
    print(f"Exported to {path}\nServe it with:\n  {shell.serve_command(directory)}")
