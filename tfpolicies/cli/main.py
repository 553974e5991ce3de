"""Parses the command line and runs its command. `command.py` says what a command is."""

import argparse
import atexit
import difflib
import gc
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import tfpolicies
from tfpolicies._system import origins, streams
from tfpolicies._system.extras import ExtraMissing
from tfpolicies.cli import check, compare, evaluate, export, import_sb3, quiet, serve, train
from tfpolicies.cli.command import UserError

COMMANDS = {
    "train": (train, "Train a policy on a Gymnasium environment, and export it."),
    "evaluate": (evaluate, "Play episodes with an exported policy."),
    "compare": (compare, "Compare runs in a table and a plot, with intervals over their seeds."),
    "import-sb3": (import_sb3, "Import a Stable-Baselines3 agent, and export it."),
    "export": (export, "Export a saved policy for TF Serving, ONNX or LiteRT."),
    "check": (check, "Test an export against TF Serving's contract, and show how to call it."),
    "serve": (serve, "Serve an export over REST and gRPC."),
}


class _UsageError(UserError):
    """The command line itself is wrong."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `tfpolicies` with the words after its name, and returns the exit status."""
    if argv is None:  # The process is ours.
        _collect_garbage_less_often()
    try:
        with quiet.quiet_tensorflow():
            return _run_and_report(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        streams.tell("\nInterrupted.", sys.stderr)
        return 130
    except SystemExit as stop:  # After --help; or after SIGTERM, once the checkpoint is written.
        if not isinstance(stop.code, int):
            raise
        return stop.code


def parsers() -> dict[str, argparse.ArgumentParser]:
    """Each command's parser, and under the empty name that of the whole program."""
    program = _Parser(prog="tfpolicies", epilog="`tfpolicies COMMAND --help` describes one.")
    program.add_argument(
        "--version", action="version", version=f"tfpolicies {tfpolicies.__version__}"
    )
    commands = program.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        parser = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )  # fmt: skip
        module.add_arguments(parser)
    return {"": program, **commands.choices}


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The options of a command line. A flag's name may have underscores for its hyphens."""
    words = [*words[1:], "--help"] if list(words[:1]) in ([], ["help"]) else list(words)
    end = words.index("--") if "--" in words else len(words)
    words[:end] = (re.sub(r"^--\w[\w-]*", lambda x: x[0].replace("_", "-"), w) for w in words[:end])
    known = parsers()
    options, unknown = known[""].parse_known_args(words)
    if unknown:
        parser, word = known[options.command], unknown[0].partition("=")[0]
        close = difflib.get_close_matches(
            word, re.findall(r"--[\w-]+", parser.format_usage()), 1, 0.7
        )
        parser.error(f"Unexpected {word}" + (f"; did you mean {close[0]}" if close else ""))
    return options


def _collect_garbage_less_often() -> None:
    """Importing TensorFlow makes a million lasting objects, and Python walks them many times.

    That takes a second during the import, and another as it takes the modules apart on exit.
    """
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    atexit.register(gc.collect)  # Before that, so that a dropped environment closes its files.


def _run_and_report(words: Sequence[str]) -> int:
    try:
        options = parse(words)
        COMMANDS[options.command][0].run(options)
        sys.stdout.flush()
    except (UserError, ExtraMissing, OSError) as error:
        if isinstance(error, OSError) and origins.in_environment(error):
            raise
        # As in `tfpolicies check DIR | head`; Python flushes again on exit.
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        streams.tell(f"tfpolicies: {_one_line(error)}", sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())
