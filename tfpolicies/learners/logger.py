"""Shows a run's progress, and writes its metrics as CSV, TensorBoard events and a plot."""

from __future__ import annotations

import contextlib
import pathlib
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tqdm

from tfpolicies.learners import curve
from tfpolicies.learners.table import Table

Row = dict[str, float]
OWN_COLUMNS = ("steps", "seconds", "episodes", "return", "length")
_ON_BAR = ("return", "eval_return")


def as_number(name: str, value: object, source: str) -> float:
    """A metric that `source` gave, if it is one number under a name that is free."""
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or name in OWN_COLUMNS:
        raise ValueError(
            f"{source}: expected one number for each metric, under a name other than "
            f"{OWN_COLUMNS}; got {name!r}, {array.dtype} of shape {array.shape}."
        )
    return float(array.item())


class Logger:
    """Appends rows to `history`, and to the files, during one call of `learn`."""

    def __init__(
        self,
        history: list[Row],
        directory: pathlib.Path | None,
        span: range,
        progress: bool,
        labels: curve.Labels,
    ) -> None:
        self._history = history
        self._shown: dict[str, str] = {}
        self._started = time.monotonic() - (history[-1]["seconds"] if history else 0.0)
        self._files = None if directory is None else _Files(directory, history, labels)
        self._bar = tqdm.tqdm(
            initial=span.start, total=span.stop, unit=" steps", disable=not progress,
            mininterval=0.5, dynamic_ncols=True,
        )  # fmt: skip

    def advance(self, steps: int) -> None:
        """Moves the progress bar to `steps`."""
        self._bar.total = max(self._bar.total, steps)
        self._bar.update(steps - self._bar.n)

    @contextlib.contextmanager
    def new_row(
        self, steps: int, episodes: Sequence[tuple[float, int]], metrics: Mapping[str, float]
    ) -> Iterator[Row]:
        """Adds a row, with the mean return and length of the episodes since the last.

        The block may add to it, and the files get it however that ends.
        """
        row = {"steps": steps, "seconds": round(time.monotonic() - self._started, 2)}
        row["episodes"] = len(episodes)
        if episodes:
            row["return"], row["length"] = np.mean(episodes, axis=0).tolist()
        row.update(metrics)
        self._history.append(row)
        try:
            yield row
        finally:
            self._shown |= {name: f"{name} {row[name]:.1f}" for name in _ON_BAR if name in row}
            self._bar.set_postfix_str(", ".join(self._shown.values()), refresh=False)
            if self._files is not None:
                self._files.update()

    def draw(self) -> None:
        """Brings the plot up to date."""
        if self._files is not None:
            self._files.draw()

    def close(self) -> None:
        """Ends the bar and brings the files up to date."""
        self._bar.close()
        if self._files is not None:
            self._files.close()


class _Files:
    """The table, the events and the plot in a run's directory."""

    def __init__(self, directory: pathlib.Path, history: list[Row], labels: curve.Labels) -> None:
        self._directory, self._history, self._labels = directory, history, labels
        self._rows_drawn: int | None = None
        self._table = Table(directory / "metrics.csv", history, OWN_COLUMNS)
        with self._writing_events() as folder:
            self._events = tf.summary.create_file_writer(folder)

    def update(self) -> None:
        self._table.update()
        row = self._history[-1]
        with self._writing_events(), self._events.as_default(row["steps"]):
            for name in row.keys() - {"steps", "seconds"}:
                tf.summary.scalar(name, row[name])

    def close(self) -> None:
        with self._writing_events():
            self._events.close()
        self._table.update()
        self.draw()

    def draw(self) -> None:
        if self._rows_drawn != len(self._history):
            curve.draw(self._history, self._directory / "curve.png", self._labels)
            self._rows_drawn = len(self._history)

    @contextlib.contextmanager
    def _writing_events(self) -> Iterator[str]:
        """TensorFlow reports a full disk with an error of its own."""
        folder = str(self._directory / "tensorboard")
        try:
            yield folder
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write to {folder}: {error.message}") from error
