"""Finds runs on disk, and reads how each was set up and how it did."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._system.notices import warn_once
from tfpolicies.cli import metrics_file, recipe, score_file
from tfpolicies.cli.command import UserError
from tfpolicies.runs import directory as run_files

SMOOTHING = 0.05  # Training returns are averaged over this part of a run's steps.
_MARKERS = (run_files.TABLE, run_files.RECIPE)
_STEPS, _STOP_AT = ("options", "steps"), ("options", "stop_at")

# A key of run.json, or a key within one, such as ("options", "gamma").
Setup = dict[tuple[str, ...], Any]


class Curve(NamedTuple):
    """Three arrays of one length, which may be 0."""

    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    directory: pathlib.Path
    setup: Setup  # All but the seed. Empty for a run that was made in Python.
    seed: int | None
    steps: int
    seconds: float
    evaluations: Curve
    training: Curve  # Smoothed.
    score: score_file.Score | None  # Only one of the last step.

    @property
    def env(self) -> str | None:
        return self.setup.get(("env",))

    @property
    def finished(self) -> bool:
        """Whether it took all its steps, or reached the score that ends it early."""
        reached = self.evaluations.returns[-1:] >= self.setup.get(_STOP_AT, np.inf)
        return self.steps >= self.setup.get(_STEPS, 0) or bool(reached.any())

    def final(self) -> tuple[float, str] | None:
        """The best measure there is of the last policy, and where it comes from."""
        if self.score is not None:
            return self.score.mean_return, run_files.SCORE
        for curve, source in ((self.evaluations, "last evaluation"), (self.training, "training")):
            if curve.returns.size:
                return float(curve.returns[-1]), source
        return None


def find(paths: Iterable[pathlib.Path]) -> list[Result]:
    """The runs at or below the paths, each once, but for those that have logged nothing."""
    directories: dict[pathlib.Path, pathlib.Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        found = list(_below(path.parent if path.name in _MARKERS else path, set()))
        if not found:  # No error, since `runs/*` also matches notes and pictures.
            warn_once(f"Left out {path}: it is not a directory with a run in it.")
        for directory in found:
            directories.setdefault(directory.resolve(), directory)
    runs = [run for directory in directories.values() if (run := _read(directory))]
    if not runs:
        raise UserError(f"Found no run. A run is a directory with rows in {run_files.TABLE}.")
    return runs


def _below(path: pathlib.Path, seen: set[pathlib.Path]) -> Iterator[pathlib.Path]:
    if not path.is_dir() or path.resolve() in seen:  # Links may form a loop.
        return
    seen.add(path.resolve())
    try:
        names = sorted(child.name for child in path.iterdir())
    except PermissionError:
        warn_once(f"Left out {path}: permission denied.")
        return
    if set(names) & set(_MARKERS):
        yield path
        return
    for name in names:
        if not name.startswith("."):
            yield from _below(path / name, seen)


def _read(directory: pathlib.Path) -> Result | None:
    setup, seed = _setup(directory) if (directory / run_files.RECIPE).exists() else ({}, None)
    rows = metrics_file.read(directory / run_files.TABLE)
    if not rows:
        warn_once(f"Left out {directory}: it has no rows in {run_files.TABLE} yet.")
        return None
    steps, score = int(rows[-1]["steps"]), score_file.read(run_files.Run(directory))
    return Result(
        directory, setup, seed, steps, rows[-1]["seconds"],
        evaluations=_curve(rows, "eval_return"),
        training=_smoothed(rows),
        score=score if score is not None and score.steps == steps else None,
    )  # fmt: skip


def _setup(directory: pathlib.Path) -> tuple[Setup, int]:
    plan = recipe.read(directory, whole=False)
    setup: Setup = {}
    for key, value in plan.as_json().items():
        if isinstance(value, dict):
            # Only there is false not absent: an environment's argument may be true by default.
            kept = {name: x for name, x in value.items() if key == "env_args" or _is_set(x)}
            setup.update({(key, name): each for name, each in kept.items()})
        elif key != "seed" and _is_set(value):
            setup[key,] = value
    return setup, plan.seed


def _is_set(value: object) -> bool:
    return value is not False and value not in (None, "", [], {})  # But 0 is a value.


def _curve(rows: list[metrics_file.Row], name: str) -> Curve:
    points = [(row["steps"], row["seconds"], row[name]) for row in rows if name in row]
    return Curve(*np.array(points, np.float64).reshape(-1, 3).T)


def _smoothed(rows: list[metrics_file.Row]) -> Curve:
    """At each row, the mean return of the episodes that ended in the window before it."""
    curve = _curve(rows, "return")
    episodes = np.array([row.get("episodes") or 1 for row in rows if "return" in row])
    starts = np.searchsorted(curve.steps, curve.steps - SMOOTHING * rows[-1]["steps"], "right")
    windows = (slice(min(start, last), last + 1) for last, start in enumerate(starts))
    means = [curve.returns[each] @ episodes[each] / episodes[each].sum() for each in windows]
    return curve._replace(returns=np.array(means))
