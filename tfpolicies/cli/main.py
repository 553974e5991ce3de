"""Finds the command, parses its flags and runs it. `command.py` says what a command is."""

import atexit
import difflib
import gc
import importlib
import inspect
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from types import ModuleType

from absl import flags

import tfpolicies
from tfpolicies._system import files, origins
from tfpolicies._system.extras import ExtraMissing
from tfpolicies.cli import quiet, spellings
from tfpolicies.cli.command import UserError

COMMANDS = {
    "train": "Train a policy on a Gymnasium environment, and export it.",
    "evaluate": "Play episodes with an exported policy.",
    "compare": "Compare runs in a table and a plot, with intervals over their seeds.",
    "import-sb3": "Import a Stable-Baselines3 agent, and export it.",
    "export": "Export a saved policy for TF Serving, ONNX or LiteRT.",
    "check": "Test an export against TF Serving's contract, and show how to call it.",
    "serve": "Serve an export over REST and gRPC.",
}


class _UsageError(UserError):
    """The command line itself is wrong."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `tfpolicies` with the words after its name, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours.
        _collect_garbage_less_often()
    try:
        with quiet.quiet_tensorflow():
            return _run_and_report(words)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except SystemExit as stop:  # After SIGTERM, once the checkpoint is written.
        if not isinstance(stop.code, int):
            raise
        return stop.code


def module_of(name: str) -> ModuleType:
    """The module of one of the `COMMANDS`."""
    return importlib.import_module(f"tfpolicies.cli.{name.replace('-', '_')}")


def _collect_garbage_less_often() -> None:
    """Importing TensorFlow makes a million lasting objects, and Python walks them many times.

    That takes a second during the import, and another as it takes the modules apart on exit.
    """
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    atexit.register(gc.collect)  # Before that, so that a dropped environment closes its files.


def _run_and_report(words: list[str]) -> int:
    try:
        _dispatch(words)
        sys.stdout.flush()
    except (UserError, ExtraMissing, OSError) as error:
        if isinstance(error, OSError) and origins.in_environment(error):
            raise
        # As in `tfpolicies check DIR | head`; Python flushes again on exit.
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(f"tfpolicies: {_one_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    return 0


def _dispatch(words: list[str]) -> None:
    name, *rest = words or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_program_help())
        return
    if name == "--version":
        print(f"tfpolicies {tfpolicies.__version__}")
        return
    if name not in COMMANDS:
        raise _UsageError(
            f"Unknown command {name!r}.{_suggestion(name, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    command = module_of(name)
    # Not the global FLAGS, where commands would clash with each other and with TensorFlow.
    options = flags.FlagValues()
    command.define_flags(options)
    if {"-h", "--help"} & set(rest):
        print(_command_help(name, command, options))
    else:
        command.run(options, *_parse(name, rest, options, command.ARGUMENTS))


def _parse(
    name: str, words: list[str], options: flags.FlagValues, expected: Sequence[str]
) -> list[str]:
    """Sets `options` and returns the positional arguments."""
    see = f"See `tfpolicies {name} --help`."
    try:
        arguments = options([name, *_respelled(words, options)])[1:]
    except flags.UnrecognizedFlagError as error:
        flag = _spelled(error.flagname)
        hint = _suggestion(flag, map(_spelled, options))
        raise _UsageError(f"Unknown flag {flag}.{hint} {see}") from None
    except flags.Error as error:
        raise _UsageError(f"{str(error).rstrip('.')}. {see}") from None
    if len(arguments) < len(expected):
        missing = " and ".join(expected[len(arguments) :]).removesuffix("...")
        raise _UsageError(f"Missing {missing}. {see}")
    repeats = bool(expected) and expected[-1].endswith("...")
    if len(arguments) > len(expected) and not repeats:
        raise _UsageError(f"Unexpected argument {arguments[len(expected)]!r}. {see}")
    # Every argument is a path, and a shell leaves a quoted `~` alone.
    return [str(files.expand(each)) if each.startswith("~") else each for each in arguments]


def _respelled(words: list[str], options: flags.FlagValues) -> list[str]:
    """Respells flags' names, numbers and choices the way absl knows them."""
    respelled: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return [*respelled, word, *remaining]
        if not word.startswith("--"):
            respelled.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if name not in options and name.startswith("no_") and name[3:] in options:
            name = f"no{name[3:]}"
        if name in options and not options[name].boolean and not equals:
            following = next(remaining, None)
            if following is not None:
                equals, value = "=", following
        if name in options and equals:
            try:
                value = _plain_value(options[name].parser, value)
            except ValueError as error:
                raise flags.IllegalFlagValueError(f"{_spelled(name)}: {error}") from None
        respelled.append(f"--{name}{equals}{value}")
    return respelled


def _plain_value(parser: object, text: str) -> str:
    if isinstance(parser, flags.IntegerParser):
        return str(spellings.whole(text))
    if isinstance(parser, flags.EnumParser):
        return spellings.choice(text, tuple(parser.enum_values))
    if isinstance(parser, flags.FloatParser):
        # These are times: `inf` is never, and `1m` is no million. NaN would pass any bound.
        if text.strip().lower() in ("inf", "+inf", "infinity"):
            return str(math.inf)
        if text.strip().lower().endswith("m"):
            raise ValueError(f"expected a number without a unit, got {text!r}")
        return str(spellings.number(text))
    return text


def _spelled(flag_name: str) -> str:
    return "--" + flag_name.replace("_", "-")


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())


def _program_help() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"Usage: tfpolicies COMMAND [flags]\n\nCommands:\n{rows}\n\n"
        "`tfpolicies COMMAND --help` describes one; `tfpolicies --version` gives the version."
    )


def _command_help(name: str, command: ModuleType, options: flags.FlagValues) -> str:
    lines = [" ".join(["Usage: tfpolicies", name, *command.ARGUMENTS, "[flags]"])]
    lines += ["", inspect.getdoc(command) or COMMANDS[name], "", "Flags:"]
    for flag in (options[key] for key in options):
        default = "" if flag.default is None or flag.boolean else f" Default: {flag.default}."
        negated = "no-" if flag.boolean and flag.default else ""
        lines.append(f"  {_spelled(negated + flag.name)}")
        text = flag.help.partition(";\n")[0]  # absl adds that a flag may be repeated, as we do.
        lines.append(textwrap.indent(textwrap.fill(f"{text}{default}", 88), " " * 6))
    return "\n".join(lines)
