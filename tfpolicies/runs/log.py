"""The history's rows, and their copies in a run's directory: CSV, TensorBoard and a picture."""

from __future__ import annotations

import csv
import io
import math
import os
import pathlib
import time
from collections.abc import Sequence

import numpy as np

from tfpolicies._system import files
from tfpolicies.runs import curve
from tfpolicies.runs.directory import Run

Row = dict[str, float]
OWN_COLUMNS = ("steps", "seconds", "episodes", "return", "length")


def as_number(name: object, value: object, source: str, advice: str) -> float:
    """A metric that `source` gave: one number, by a free name. `advice` is for a non-finite one."""
    if not isinstance(name, str):
        raise TypeError(f"{source}: expected a string as a metric's name, got {name!r}.")
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or name in OWN_COLUMNS:
        raise ValueError(
            f"{source}: expected one number for each metric, under a name other than "
            f"{OWN_COLUMNS}; got {name!r}, {array.dtype} of shape {array.shape}."
        )
    if not math.isfinite(number := float(array.item())):
        raise FloatingPointError(f"{source}: {name} is {number}. {advice}")
    return number


class Log:
    """Follows `history`, a list that grows. Make it while the run is held."""

    def __init__(self, run: Run, history: list[Row], labels: curve.Labels) -> None:
        self._run, self._history, self._labels = run, history, labels
        self._table = Table(run.table, history, OWN_COLUMNS)
        self._events = run.events / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._rows_drawn: int | None = None

    def add_last_row(self) -> None:
        self._table.update()
        self._write_event(self._history[-1])

    def draw(self, callback_metrics: Sequence[str]) -> None:
        """Brings the picture up to date."""
        if self._rows_drawn != len(self._history):
            curve.draw(self._history, self._run.curve, self._labels, callback_metrics)
            self._rows_drawn = len(self._history)

    def _write_event(self, row: Row) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = event_pb2.Event(wall_time=time.time(), step=int(row["steps"]))
        for name in row.keys() - {"steps", "seconds"}:
            event.summary.value.add(tag=name, simple_value=row[name])
        self._events.parent.mkdir(exist_ok=True)
        with files.named_errors(self._events), self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


class Table:
    """A CSV file that follows a growing list of rows, at the cost of the new ones only.

    It is rewritten whole at the start, which drops what a killed run logged after its checkpoint,
    and when a column is new.
    """

    def __init__(self, path: pathlib.Path, rows: curve.Rows, first_columns: Sequence[str]) -> None:
        self._path, self._rows, self._columns = path, rows, dict.fromkeys(first_columns)
        self._rewrite()

    def update(self) -> None:
        """Writes the rows that were added since the last call."""
        new = self._rows[self._count :]
        untouched = self._path.is_file() and self._path.stat().st_size == self._size
        if untouched and all(row.keys() <= self._columns.keys() for row in new):
            self._append(self._lines(new))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        self._columns.update((name, None) for row in self._rows for name in row)
        data = self._lines(self._rows, header=True)
        with files.atomic_path(self._path) as scratch:
            scratch.write_bytes(data)
        self._count, self._size = len(self._rows), len(data)

    def _append(self, data: bytes) -> None:
        with files.named_errors(self._path):
            try:
                with self._path.open("ab") as file:
                    file.write(data)  # In one call, so that a kill falls between lines.
            except OSError:
                os.truncate(self._path, self._size)  # A full disk may have taken half a line.
                raise
        self._count, self._size = len(self._rows), self._size + len(data)

    def _lines(self, rows: curve.Rows, header: bool = False) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self._columns))
        if header:
            writer.writerow({name: _as_text(name) for name in self._columns})
        for row in rows:
            writer.writerow({k: v if isinstance(v, int) else f"{v:.6g}" for k, v in row.items()})
        return text.getvalue().encode()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
