"""Shows a run's progress, and writes its metrics as CSV, TensorBoard events and a plot."""

from __future__ import annotations

import contextlib
import pathlib
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tqdm

from tfpolicies._system import files
from tfpolicies.learners.table import Table

Row = dict[str, float]
OWN_COLUMNS = ("steps", "seconds", "episodes", "return", "length")


class Logger:
    """Appends rows to `history`, and to the files, during one call of `learn`."""

    def __init__(
        self, history: list[Row], directory: pathlib.Path | None, span: range, progress: bool
    ) -> None:
        self._history = history
        self._started = time.monotonic() - (history[-1]["seconds"] if history else 0.0)
        self._files = None if directory is None else _Files(directory, history)
        self._bar = tqdm.tqdm(
            initial=span.start, total=span.stop, unit=" steps", disable=not progress,
            mininterval=0.5, dynamic_ncols=True,
        )  # fmt: skip

    def advance(self, steps: int) -> None:
        """Moves the progress bar to `steps`."""
        self._bar.total = max(self._bar.total, steps)
        self._bar.update(steps - self._bar.n)

    def record(
        self, steps: int, episodes: Sequence[tuple[float, int]], metrics: Mapping[str, float]
    ) -> None:
        """Adds a row, with the mean return and length of the episodes since the last."""
        row = {"steps": steps, "seconds": round(time.monotonic() - self._started, 2)}
        row["episodes"] = len(episodes)
        if episodes:
            row["return"], row["length"] = np.mean(episodes, axis=0).tolist()
            self._bar.set_postfix_str(f"return {row['return']:.1f}", refresh=False)
        self._history.append({**row, **metrics})
        if self._files is not None:
            self._files.update()

    def close(self) -> None:
        """Ends the bar and brings the files up to date."""
        self._bar.close()
        if self._files is not None:
            self._files.close()


class _Files:
    """The table, the events and the plot in a run's directory."""

    def __init__(self, directory: pathlib.Path, history: list[Row]) -> None:
        self._directory, self._history = directory, history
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
        _plot(self._history, self._directory / "curve.png")

    @contextlib.contextmanager
    def _writing_events(self) -> Iterator[str]:
        """TensorFlow reports a full disk with an error of its own."""
        folder = str(self._directory / "tensorboard")
        try:
            yield folder
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write to {folder}: {error.message}") from error


def _plot(history: Sequence[Row], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and not always needed.

    # Without episodes there are no returns, so the first metric stands in.
    names = [
        name for row in history for name in row if name not in ("steps", "seconds", "episodes")
    ]
    shown = "return" if "return" in names or not names else names[0]
    points = [(row["steps"], row[shown]) for row in history if shown in row]
    figure = Figure(figsize=(6.4, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), marker="o", markersize=3 if len(points) < 60 else 0)
    axes.set(xlabel="steps", ylabel=shown)
    if shown == "return":
        axes.set(xlabel="environment steps", ylabel="mean return of training episodes")
    axes.set_xlim(0, max((row["steps"] for row in history), default=1) * 1.02)
    axes.grid(alpha=0.3)
    with files.atomic_path(path) as scratch:
        figure.savefig(scratch)
