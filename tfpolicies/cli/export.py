"""Exports POLICY, a policy file, a checkpoint or a run, as a new version in DIR for TF Serving.

The version appears only after it has been loaded and compared with the policy, so DIR may be
one that a server is watching. An existing version is never overwritten.
"""

import pathlib

from absl import flags

import tfpolicies
from tfpolicies.cli import command, policy_source, shell, user_code

ARGUMENTS = ("POLICY", "DIR")


def define_flags(options: flags.FlagValues) -> None:
    user_code.define_flag(options)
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
    source = policy_source.find(pathlib.Path(policy_file))  # Before the wait for TensorFlow.
    with command.user_input():
        policy = policy_source.load(source, options["import"].value or ())
        path = tfpolicies.export(
            policy,
            directory,
            options.version,
            keep=options.keep,
            mark_bad_rows=options.mark_bad_rows,
        )
    print(f"Exported to {path}\nServe it with:\n  {shell.serve_command(directory)}")
