"""Reads a CSV file's numbers, also as a spreadsheet saves them. It needs pyarrow."""

from __future__ import annotations

import contextlib
import csv
import itertools
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tfpolicies.specs import Array

_BATCH_BYTES = 2**21  # No line may be longer.
_TWO_CELLS = re.compile(r"\W*\w[^,;\t|]*[,;\t|]\W*\w")
_A_VALUE = re.compile(r"(?i)(^|[,;\t|])\W*(\d|(true|false|yes|no)\W*($|[,;\t|]))")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
# A number with each decimal mark, whose thousands may be set apart by the other, or by a gap.
_NUMBER = {
    mark: rf"^[+-]?(\d*|[1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?$"
    for mark, other in ((".", ","), (",", "."))
}


class CsvFile:
    """A file in UTF-8, in which the line before the first row of values names the columns.

    Attributes:
        names: Those of the columns.
    """

    def __init__(self, path: pathlib.Path) -> None:
        import pyarrow

        with pyarrow.input_stream(path) as file:
            lines = file.read(_BATCH_BYTES).splitlines()
        texts = (line.decode("utf-8-sig", "replace") for line in lines)
        rows = ((n, text) for n, text in enumerate(texts) if _TWO_CELLS.match(text))
        number, header = next(rows, (0, "\0"))
        for row in itertools.takewhile(lambda row: not _A_VALUE.search(row[1]), rows):
            number, header = row  # The one before it was a title.
        if "\0" in header:
            raise ValueError("found no line that names columns. Save it as CSV in UTF-8")
        self._path, self._skipped, self._mark = path, number + 1, ""
        self._separator = max("\t;|,", key=re.sub(r'".*?"', "", header).count)
        names = next(csv.reader([header], delimiter=self._separator, skipinitialspace=True))
        self.names = [name.strip() for name in names]

    def batches(self, used: Collection[str], labels: Collection[str]) -> Iterator[dict[str, Array]]:
        """The rows that are not empty. A cell that is no number, or is a label, stays text."""
        import pyarrow.compute
        import pyarrow.csv

        def on_other_length(row: Any) -> str:
            return "error" if row.text.strip(f" \t{self._separator}") else "skip"

        keys = list(map(str, range(len(self.names))))
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BATCH_BYTES,
                skip_rows=self._skipped,
                column_names=keys,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=True,
                invalid_row_handler=on_other_length,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(keys, pyarrow.string())
            ),
        )
        trim = pyarrow.compute.ascii_trim_whitespace
        with pyarrow.csv.open_csv(self._path, *options) as reader:
            for batch in reader:
                is_kept = np.zeros(len(batch), bool)
                for cells in batch.columns:
                    if not is_kept.all():
                        is_kept |= pyarrow.compute.binary_length(trim(cells)).to_numpy() > 0
                if is_kept.any():
                    batch = batch if is_kept.all() else batch.filter(is_kept)
                    columns = {name: trim(batch[self.names.index(name)]) for name in used}
                    numbers = [cells for name, cells in columns.items() if name not in labels]
                    self._mark = self._mark or self._decimal_mark(
                        pyarrow.chunked_array(numbers, pyarrow.string())
                    )
                    yield {name: self._values(x, name in labels) for name, x in columns.items()}

    def _decimal_mark(self, cells: Any) -> str:
        """Judged by the cells that can be read in only one way: 1,5 can, and 1,500 cannot."""
        from pyarrow import compute

        if self._separator != ";" and not compute.any(compute.match_substring(cells, ",")).as_py():
            return "." if compute.any(compute.match_substring(cells, ".")).as_py() else ""
        cells = cells.filter(compute.match_substring_regex(cells, "[.,]"))
        point, comma = (
            compute.match_substring_regex(cells, x).to_numpy() for x in _NUMBER.values()
        )
        ways = {".": point & ~comma, ",": comma & ~point, "either": point & comma}
        found = {mark: cells[fits.argmax()].as_py() for mark, fits in ways.items() if fits.any()}
        if found.keys() >= {".", ","}:
            raise ValueError(f"it has two decimal marks, in {found['.']} and {found[',']}; use one")
        if found.keys() == {"either"}:
            raise ValueError(
                f"{found['either']} may have decimals or thousands. Save it with commas between "
                "the cells, a decimal point, and nothing between thousands"
            )
        return next(iter(found), "")

    def _values(self, cells: Any, is_label: bool) -> Array:
        from pyarrow import compute

        if not is_label:
            plain = cells
            if self._mark == ",":
                plain = compute.replace_substring(
                    compute.replace_substring(cells, ".", "_"), ",", "."
                )
            with contextlib.suppress(ValueError):
                return plain.cast("float64").to_numpy()
        distinct = cells.cast("binary").dictionary_encode()
        texts = [each.decode(errors="backslashreplace") for each in distinct.dictionary.to_pylist()]
        values = np.fromiter(texts if is_label else map(self._value, texts), object)
        if not any(isinstance(each, str) for each in values):
            with contextlib.suppress(ValueError):  # Lists may differ in length.
                values = np.array(values.tolist())
        return values[distinct.indices.to_numpy()]

    def _value(self, text: str) -> float | list[float] | str:
        """A number, a truth, or a list as Python or NumPy prints it; or else the text."""
        word, mark = text.strip().lower().replace("\N{MINUS SIGN}", "-"), self._mark or "."
        with contextlib.suppress(ValueError):
            if word.startswith("["):  # Not "(", in which accountants put negative numbers.
                return [float(_TRUTHS.get(x, x)) for x in re.findall(r"[^\s,\[\]]+", word)]
            if re.match(_NUMBER[mark], word):
                return float(re.sub(rf"[^\de+\-{mark}]", "", word).replace(",", "."))
        return _TRUTHS.get(word, text)
