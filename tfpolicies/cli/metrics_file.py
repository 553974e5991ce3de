"""Reads `metrics.csv`, also while it is being written or after a spreadsheet has saved it."""

from __future__ import annotations

import csv
import io
import math
import pathlib
import re
from collections.abc import Iterable

from tfpolicies._system.notices import warn_once
from tfpolicies.cli import spellings
from tfpolicies.cli.command import UserError

FILE = "metrics.csv"
Row = dict[str, float]

_REQUIRED = ("steps", "seconds")
_COLUMNS = (*_REQUIRED, "episodes", "return", "eval_return")
_NOT_FINITE = ("nan", "inf", "-inf")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_SWAPPED_MARKS = str.maketrans(".,", ",.")


def read(directory: pathlib.Path) -> list[Row]:
    """The steps, times and returns, in the order of the steps. Empty cells are left out.

    A return that is not finite is NaN. A file that is absent or empty has no rows.
    """
    path = directory / FILE
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    if not text.strip():
        return []
    try:
        lines = _lines(text, path)
        comma = _has_decimal_commas(cell for cells in lines.values() for cell in cells.values())
        rows = [_row(number, cells, comma) for number, cells in lines.items()]
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}: {error}.") from None
    return sorted(rows, key=lambda row: (row["steps"], row["seconds"]))


def _lines(text: str, path: pathlib.Path) -> dict[int, dict[str, str]]:
    """The cells that matter, by line and column."""
    header, lines = _table(text)
    last = max(lines, default=None)
    if last is not None and not text.endswith("\n"):
        if len(lines[last]) < len(header):
            del lines[last]  # Still being written.
        elif header[-1] in _COLUMNS and lines[last][-1]:
            warn_once(f"The last line of {path} has no end, so its {header[-1]} may be cut short.")
    found = {}
    for number, cells in lines.items():
        if any(cells[len(header) :]):
            raise ValueError(f"line {number} has more cells than the header")
        if any(cells):
            found[number] = {n: cell for n, cell in zip(header, cells) if cell and n in _COLUMNS}
    return found


def _table(text: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header, which a title may precede, and the lines after it."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            header = ["_".join(cell.lower().split()) for cell in cells]
            if set(_REQUIRED) <= set(header):
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise ValueError(f"two columns are named {twice[0]}")
                numbered = ((reader.line_num, line) for line in reader)
                return header, {n: [cell.strip() for cell in line] for n, line in numbered}
    raise ValueError(
        "found no header with the columns steps and seconds. "
        "From a spreadsheet, save it as CSV in UTF-8"
    )


def _has_decimal_commas(cells: Iterable[str]) -> bool:
    """Judged by the cells that can be read in only one way: 1,5 can, and 1,500 cannot."""
    examples = {}
    for cell in cells:
        if (marks := re.findall("[.,]", cell)) and not _GROUPED.fullmatch(cell):
            if re.fullmatch(r"[\d\s.,eE+-]+", cell):
                examples[marks[-1]] = cell
    if len(examples) > 1:
        raise ValueError(f"it has two decimal marks, in {' and '.join(examples.values())}; use one")
    return "," in examples


def _row(line: int, cells: dict[str, str], decimal_commas: bool) -> Row:
    row: Row = {}
    for name in _REQUIRED:
        if name not in cells:
            raise ValueError(f"line {line} has no {name}")
    for name, cell in cells.items():
        text = cell.translate(_SWAPPED_MARKS) if decimal_commas else cell
        counts = name in ("steps", "episodes")
        if name.endswith("return") and text.lower() in _NOT_FINITE:
            row[name] = math.nan
            continue
        try:
            row[name] = spellings.whole(text, 0) if counts else spellings.number(text)
        except ValueError:
            expected = "a whole number" if counts else "a number"
            raise ValueError(f"line {line}, {name}: expected {expected}, got {cell!r}") from None
    return row
