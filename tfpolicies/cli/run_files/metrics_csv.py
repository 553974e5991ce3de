"""Reads `metrics.csv`, also while it is being written or after a spreadsheet has saved it."""

from __future__ import annotations

import csv
import math
import pathlib
import re
from collections.abc import Iterable

from tfpolicies.cli import literals
from tfpolicies.cli.command import UserError
from tfpolicies.runs.log import Row

_REQUIRED = ("steps", "seconds")
_COLUMNS = (*_REQUIRED, "episodes", "return", "eval_return")
_NOT_FINITE = ("nan", "inf", "-inf")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_SWAPPED_MARKS = str.maketrans(".,", ",.")


def read(path: pathlib.Path) -> list[Row]:
    """The steps, times and returns, in the order of the steps. Empty cells are left out.

    A return that is not finite is NaN. A file that is absent or empty has no rows.
    """
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    if not text.strip():
        return []
    try:
        header, lines, delimiter = _table(text)
        swap = _has_decimal_commas((cell for cells in lines.values() for cell in cells), delimiter)
        rows = [_row(number, dict(zip(header, cells)), swap) for number, cells in lines.items()]
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}: {error}.") from None
    return sorted(rows, key=lambda row: (row["steps"], row["seconds"]))


def _table(text: str) -> tuple[list[str], dict[int, list[str]], str]:
    """The header, which a title may precede; the cells of each line after it; and the delimiter."""
    texts = text.splitlines()
    words = (set(re.split(r'\s*[",;\t]\s*', line.strip().lower())) for line in texts)
    start = next((number for number, each in enumerate(words) if each >= {*_REQUIRED}), None)
    if start is None:
        raise ValueError(
            "found no header with the columns steps and seconds. "
            "From a spreadsheet, save it as CSV in UTF-8"
        )
    delimiter = csv.Sniffer().sniff(texts[start], delimiters=",;\t").delimiter
    names, *rest = csv.reader(texts[start:], delimiter=delimiter, skipinitialspace=True)
    header = ["_".join(name.lower().split()) for name in names]
    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    if rest and not text.endswith("\n") and len(rest[-1]) < len(header):
        rest.pop()  # Still being written.
    lines = {n: [cell.strip() for cell in cells] for n, cells in enumerate(rest, start + 2)}
    for number in (number for number, cells in lines.items() if any(cells[len(header) :])):
        raise ValueError(f"line {number} has more cells than the header")
    return header, {number: cells for number, cells in lines.items() if any(cells)}, delimiter


def _has_decimal_commas(cells: Iterable[str], delimiter: str) -> bool:
    """Judged by the cells that can be read in only one way: 1,5 can, and 1,500 cannot."""
    examples, unclear = {}, None
    for cell in (cell for cell in cells if re.fullmatch(r"[\d\s.,eE+-]+", cell)):
        if _GROUPED.fullmatch(cell):
            unclear = cell if "," in cell else unclear
        elif marks := re.findall("[.,]", cell):
            examples[marks[-1]] = cell
    if len(examples) > 1:
        raise ValueError(f"it has two decimal marks, in {' and '.join(examples.values())}; use one")
    if unclear and not examples and delimiter != ",":
        raise ValueError(f"the comma in {unclear} may mark decimals or thousands; write a point")
    return "," in examples


def _row(line: int, cells: dict[str, str], decimal_commas: bool) -> Row:
    row: Row = {}
    for name in (name for name in _COLUMNS if name in _REQUIRED or cells.get(name)):
        if not (cell := cells.get(name)):
            raise ValueError(f"line {line} has no {name}")
        text = cell.translate(_SWAPPED_MARKS) if decimal_commas else cell
        counts = name in ("steps", "episodes")
        if name.endswith("return") and text.lower() in _NOT_FINITE:
            row[name] = math.nan
            continue
        try:
            row[name] = literals.whole(text, 0) if counts else literals.number(text)
        except ValueError:
            expected = "a whole number" if counts else "a number"
            raise ValueError(f"line {line}, {name}: expected {expected}, got {cell!r}") from None
    return row
