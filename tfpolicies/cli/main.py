"""Parses the command line and runs its command. `command.py` says what a command is."""

import argparse
import atexit
import contextlib
import difflib
import faulthandler
import gc
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import tfpolicies
from tfpolicies._system import notices, tracebacks
from tfpolicies._system.extras import ExtraMissing
from tfpolicies.cli import check, evaluate, export, import_sb3, import_tf_agents, serve, train
from tfpolicies.cli.command import UserError
from tfpolicies.cli.compare import command as compare
from tfpolicies.cli.logs import clone, estimate

COMMANDS = {
    "train": (train, "Train a policy on a Gymnasium environment, and export it."),
    "evaluate": (evaluate, "Play episodes with an exported policy."),
    "compare": (compare, "Compare runs in a table and a plot, with intervals over their seeds."),
    "estimate": (estimate, "Estimate a policy's return from the logs of another."),
    "clone": (clone, "Train a policy to take the actions in logs, and export it."),
    "import-sb3": (import_sb3, "Import a Stable-Baselines3 agent, and export it."),
    "import-tf-agents": (import_tf_agents, "Import a policy that TF-Agents saved, and export it."),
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
    # Otherwise TensorFlow claims all of a GPU's memory, even to evaluate beside a run.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    try:
        with quiet_tensorflow():
            return _run_and_report(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        notices.tell("\nInterrupted.", sys.stderr)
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
        flags = re.findall(r"--[\w-]+", parser.format_usage())
        close = difflib.get_close_matches(word, flags, 1, 0.7)
        parser.error(f"Unexpected {word}" + (f"; did you mean {close[0]}" if close else ""))
    return options


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Holds back what native code writes to descriptor 2, and shows it if the block raises.

    `sys.stderr` still reaches the terminal: give it to any child process that should be heard.
    A user who sets `TF_CPP_MIN_LOG_LEVEL` gets the logs as TensorFlow writes them.
    """
    original = sys.__stderr__
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ or not original or sys.stderr is not original:
        yield
        return
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # It would land in the progress bar, and concerns a release that pyproject.toml rules out.
    warnings.filterwarnings("ignore", "ai-edge-litert support for Python 3.10", FutureWarning)
    original.flush()
    # Left open and in place afterwards, since logging handlers and progress bars keep hold of it.
    terminal = os.fdopen(os.dup(2), "w", 1, original.encoding, "backslashreplace")
    faulthandler.enable(terminal)  # Otherwise a native crash would say nothing.
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        sys.stderr = terminal
        try:
            yield
        except Exception:
            held.seek(0)
            terminal.write(held.read().decode(errors="replace"))
            raise
        finally:
            terminal.flush()
            os.dup2(terminal.fileno(), 2)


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
        if isinstance(error, OSError) and tracebacks.in_environment(error):
            raise
        # As in `tfpolicies check DIR | head`; Python flushes again on exit.
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        notices.tell(f"tfpolicies: {_one_line(error)}", sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())
