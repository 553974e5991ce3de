"""Imports MODEL, a Stable-Baselines3 file, as OUT/policy.keras, and exports it to OUT/export.

It needs neither Stable-Baselines3 nor PyTorch, and runs no code from the files. OUT must be new
or empty.
"""

import contextlib
import pathlib

from absl import flags

import tfpolicies
from tfpolicies.cli import command, policy_source, shell
from tfpolicies.cli.command import UserError

ARGUMENTS = ("MODEL", "OUT")


def define_flags(options: flags.FlagValues) -> None:
    normalizer = (
        "The file of the VecNormalize that the agent was trained under, if any; or none, if that "
        "had norm_obs=False."
    )
    flags.DEFINE_string("normalizer", None, normalizer, flag_values=options)
    channels = "The environment's images are (C, H, W), and not (H, W, C)."
    flags.DEFINE_bool("channels_first", False, channels, flag_values=options)


def run(options: flags.FlagValues, model: str, out: str) -> None:
    folder = pathlib.Path(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is in use; expected a new or empty directory.")

    from tfpolicies.interop import sb3

    saved, export = folder / policy_source.POLICY, folder / "export"
    normalizer = False if options.normalizer in ("none", "None") else options.normalizer
    with command.user_input():
        policy = sb3.load(model, normalizer, channels_first=options.channels_first)
        try:
            tfpolicies.save(policy, saved)
            tfpolicies.export(policy, export)
        except BaseException:  # Leaves OUT empty, so that the command can be run again.
            saved.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                export.rmdir()
            raise
    policy.summary()
    print(f"\nWrote {saved} and {export}\nServe it with:\n  {shell.serve_command(export)}")
