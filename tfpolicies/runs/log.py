"""Keeps the history in a run's directory: as CSV, as TensorBoard's events, and as a picture."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from tfpolicies._system import files
from tfpolicies.runs import curve
from tfpolicies.runs.directory import Run
from tfpolicies.runs.table import OWN_COLUMNS, Row, Table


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
