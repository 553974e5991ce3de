"""Shows a run's progress, and writes its metrics as CSV, TensorBoard events and a plot."""

from __future__ import annotations

import csv
import pathlib
import time
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tqdm

from tfpolicies._system import files

Row = dict[str, float]
OWN_COLUMNS = ("steps", "seconds", "episodes", "return", "length")
_SECONDS_BETWEEN_WRITES = 2.0


class Logger:
    """Appends rows to `history` during one call of `learn`.

    The table is rewritten whole from the history, which checkpoints hold. So a kill
    leaves no torn line, and a resumed run no rows from after its checkpoint.
    """

    def __init__(
        self, history: list[Row], directory: pathlib.Path | None, span: range, progress: bool
    ) -> None:
        self._history, self._directory = history, directory
        self._written = time.monotonic()
        self._started = self._written - (history[-1]["seconds"] if history else 0.0)
        self._bar = tqdm.tqdm(
            initial=span.start, total=span.stop, unit=" steps", disable=not progress,
            mininterval=0.5, dynamic_ncols=True,
        )  # fmt: skip
        self._events = None
        if directory is not None:
            self._events = tf.summary.create_file_writer(str(directory / "tensorboard"))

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
        if self._events is not None:
            with self._events.as_default(steps):
                for name in self._history[-1].keys() - {"steps", "seconds"}:
                    tf.summary.scalar(name, self._history[-1][name])
            if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
                self._write_table()

    def close(self) -> None:
        """Ends the bar and brings the files up to date."""
        self._bar.close()
        if self._directory is not None and self._events is not None:
            self._write_table()
            self._events.close()
            _plot(self._history, self._directory / "curve.png")

    def _write_table(self) -> None:
        if self._directory is None:
            return
        columns = list(
            dict.fromkeys([*OWN_COLUMNS, *(name for row in self._history for name in row)])
        )
        with (
            files.atomic_path(self._directory / "metrics.csv") as scratch,
            scratch.open("w", newline="") as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            for row in self._history:
                writer.writerow(
                    {k: v if isinstance(v, int) else f"{v:.6g}" for k, v in row.items()}
                )
        self._written = time.monotonic()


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
