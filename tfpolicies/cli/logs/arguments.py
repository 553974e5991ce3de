"""The arguments that say where logs are, and what their columns hold."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from tfpolicies._system import files
from tfpolicies.cli import command, literals, user_code
from tfpolicies.cli.command import UserError


def add(parser: argparse.ArgumentParser) -> None:
    """Adds LOGS, `--column`, `--seed` and `--import`."""
    logs = "CSV, Parquet or TFRecord files, folders of them, or globs; read in order of name."
    parser.add_argument("logs", metavar="LOGS", nargs="+", type=files.expand, help=logs)
    column = (
        "The columns of a field that lacks a usual name, as in observation=x,y or reward=click. "
        "NAME= leaves a column unread. May be repeated."
    )
    parser.add_argument(
        "--column", metavar="FIELD=NAMES", type=_column, action="append", default=[], help=column
    )
    parser.add_argument("--seed", type=command.whole(0), default=0, help="Default: 0.")
    user_code.add_argument(parser)


@contextlib.contextmanager
def logs(options: argparse.Namespace) -> Iterator[object]:
    """Yields the logs, in a block where a `ValueError` is about what the user gave."""
    from tfpolicies.replay.logs import by_name, read_logs

    if len(columns := dict(options.column)) < len(options.column):
        raise UserError("--column: a field is given twice. Put commas between its columns.")
    try:
        with command.user_input():
            # A shell expands a glob with `part-10` before `part-2`, which would mix episodes up.
            yield read_logs(by_name(options.logs), columns)
    except UserError as error:
        if "`columns`" not in str(error):
            raise
        raise UserError(f"{error} Here that is --column FIELD=NAMES, or --column NAME=") from None


def _column(text: str) -> tuple[str, str | list[str] | None]:
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected FIELD=NAMES, as in reward=click, got {text!r}")
    names = literals.names(value)
    return field, names[0] if len(names) == 1 else names or None
