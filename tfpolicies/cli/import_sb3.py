"""Imports MODEL, a Stable-Baselines3 file, as OUT/policy.keras, and exports it to OUT/export.

It needs neither Stable-Baselines3 nor PyTorch, and runs no code from the files. OUT must be new
or empty.
"""

import argparse
from typing import Any

from tfpolicies._system import files
from tfpolicies.cli import command, export, literals
from tfpolicies.cli.command import SWITCH


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=files.expand)
    parser.add_argument("out", metavar="OUT", type=files.expand)
    normalizer = (
        "The file of the VecNormalize that the agent was trained under, if any; or none, if that "
        "had norm_obs=False."
    )
    parser.add_argument("--normalizer", metavar="FILE", help=normalizer)
    channels = "The environment's images are (C, H, W), and not (H, W, C)."
    parser.add_argument("--channels-first", action=SWITCH, default=False, help=channels)


def run(options: argparse.Namespace) -> None:
    export.require_unused(options.out)

    from tfpolicies.interop import sb3

    is_declined = options.normalizer and literals.is_none(options.normalizer)
    normalizer: Any = False if is_declined else options.normalizer
    with command.user_input():
        policy = sb3.load(options.model, normalizer, channels_first=options.channels_first)
    export.write_imported(policy, options.out)
