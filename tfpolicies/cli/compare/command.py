"""Compares runs in a table and a plot, with 95% intervals over their seeds.

Each DIR is a run, or a directory that holds runs. Runs that differ only in their seed form a
group. A run's score is the greedy one in score.json, else its last evaluation, else the mean
return of its last training episodes; the table says which.
"""

import argparse

from tfpolicies._system import files
from tfpolicies.cli.command import UserError

_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", metavar="DIR", nargs="+", type=files.expand)
    picture = f"The picture's file: {', '.join(_FORMATS)}. Default: %(default)s."
    parser.add_argument("--out", default="compare.png", help=picture)


def run(options: argparse.Namespace) -> None:
    from tfpolicies.cli.compare import report, results

    picture = files.expand(options.out)
    if picture.suffix.lower() not in _FORMATS:
        raise UserError(f"--out must end in one of {', '.join(_FORMATS)}, got {options.out!r}.")
    sections = results.by_environment(results.find(options.directories))
    for env, members in sections.items():
        print(f"{env}\n{report.table(members)}\n".lstrip("\n"), flush=True)
    with files.atomic_path(picture) as scratch:
        report.draw(sections).savefig(scratch)
    print(f"Saved {picture}")
