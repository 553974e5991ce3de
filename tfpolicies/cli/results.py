"""Finds runs on disk, and reads how each was set up and how it did."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._system.notices import warn_once
from tfpolicies.cli import metrics_file, presets, run_file, score_file, spellings
from tfpolicies.cli.command import UserError

SMOOTHING = 0.05  # Training returns are averaged over this part of a run's steps.
_MARKERS = (metrics_file.FILE, run_file.FILE)
# What older runs mean by leaving these options out.
_SAME_AS_ABSENT = {
    **presets.LATER_OPTIONS,
    **dict.fromkeys(("critic_warmup", "weight_decay", "recency", "dynamics_cost"), 0),
    **dict.fromkeys(("actor_delay", "target_pessimism", "actor_pessimism"), 1),
    **dict.fromkeys(("log_barrier", "priority_exponent"), 0),
    "burn_in": 8,
    "importance_exponent": 0.4,
}
_SAME_AS_ABSENT_IN_SAC = {**_SAME_AS_ABSENT, "sequence_length": 16}
_STEPS, _STOP_AT = ("options", "steps"), ("options", "stop_at")

# A key of run.json, or a key within one, such as ("options", "gamma").
Setup = dict[tuple[str, ...], Any]


class Curve(NamedTuple):
    """Three arrays of one length, which may be 0."""

    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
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
            return self.score.mean_return, score_file.FILE
        for curve, source in ((self.evaluations, "last evaluation"), (self.training, "training")):
            if curve.returns.size:
                return float(curve.returns[-1]), source
        return None


def find(paths: Iterable[pathlib.Path]) -> list[Run]:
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
        raise UserError(f"Found no run. A run is a directory with rows in {metrics_file.FILE}.")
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


def _read(directory: pathlib.Path) -> Run | None:
    setup, seed = _setup(directory) if (directory / run_file.FILE).exists() else ({}, None)
    rows = metrics_file.read(directory)
    if not rows:
        warn_once(f"Left out {directory}: it has no rows in {metrics_file.FILE} yet.")
        return None
    steps, score = int(rows[-1]["steps"]), score_file.read(directory)
    return Run(
        directory, setup, seed, steps, rows[-1]["seconds"],
        evaluations=_curve(rows, "eval_return"),
        training=_smoothed(rows),
        score=score if score is not None and score.steps == steps else None,
    )  # fmt: skip


def _setup(directory: pathlib.Path) -> tuple[Setup, int]:
    """Not `run_file.read`, which needs Keras and refuses keys that it does not know."""
    with run_file.blamed(directory):
        data = run_file.load(directory)
        if not isinstance(env := data.get("env"), str):
            raise ValueError(f"env: expected a Gymnasium id, got {env!r}.")
        try:
            seed = spellings.whole(data.pop("seed", None), 0)
        except ValueError as error:
            raise ValueError(f"seed: {error}.") from None
        setup: Setup = {}
        for key, value in data.items():
            if key == "options" and isinstance(value, dict):
                plain = {name: _plain(each) for name, each in value.items()}
                setup.update({(key, name): v for name, v in plain.items() if _is_set(v)})
                is_sac = data.get("algo") == "sac"
                for name, absent in (_SAME_AS_ABSENT_IN_SAC if is_sac else _SAME_AS_ABSENT).items():
                    if (key, name) in setup and setup[key, name] == absent:
                        del setup[key, name]
            elif isinstance(value, dict):
                # Here false is not absent: an environment's argument may be true by default.
                setup.update({(key, name): each for name, each in value.items()})
            elif _is_set(value):
                setup[key,] = value
        for goal in (_STEPS, _STOP_AT):
            if not isinstance(setup.get(goal, 0), (int, float)):
                raise ValueError(f"{goal[-1]}: expected a number, got {setup[goal]!r}.")
    return setup, seed


def _plain(value: object) -> object:
    """`"100k"`, in a file that was edited by hand, is 100000."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return spellings.scalar(value)
    return value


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
