"""Finds runs on disk, reads how each did, and groups those that differ only in their seed."""

from __future__ import annotations

import dataclasses
import json
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._system.notices import warn_once
from tfpolicies.cli.command import UserError
from tfpolicies.cli.run_files import metrics_csv, run_json, score_json
from tfpolicies.runs.directory import CONFIG, SCORE, TABLE, Run
from tfpolicies.runs.log import Row

_SMOOTHING = 0.05  # Training returns are averaged over this part of a run's steps.
_MARKERS = (TABLE, CONFIG)
_ALGO, _STEPS, _STOP_AT = ("algo",), ("options", "steps"), ("options", "stop_at")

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
    score: score_json.Score | None  # Only one of the last step.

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
            return self.score.mean_return, SCORE
        for curve, source in ((self.evaluations, "last evaluation"), (self.training, "training")):
            if curve.returns.size:
                return float(curve.returns[-1]), source
        return None


class Group(NamedTuple):
    """Runs of one setup, named by what sets that apart."""

    label: str
    runs: list[Result]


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
        raise UserError(f"Found no run. A run is a directory with rows in {TABLE}.")
    return runs


def by_environment(runs: Sequence[Result]) -> dict[str, list[Group]]:
    """The groups under each environment's id, since returns compare only within one.

    Runs made in Python do not name theirs. They join the others if those share one.
    """
    named = {run.env for run in runs if run.env}
    fallback = min(named) if len(named) == 1 else "Unknown environment" if named else ""
    if len(named) == 1 and not all(run.env for run in runs):
        warn_once(f"Runs without a run.json name no environment; they are shown under {fallback}.")
    sections: dict[str, list[Result]] = {}
    for run in runs:
        sections.setdefault(run.env or fallback, []).append(run)
    return {env: _groups(members) for env, members in sections.items()}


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
    setup, seed = _setup(directory) if (directory / CONFIG).exists() else ({}, None)
    rows = metrics_csv.read(directory / TABLE)
    if not rows:
        warn_once(f"Left out {directory}: it has no rows in {TABLE} yet.")
        return None
    steps, score = int(rows[-1]["steps"]), score_json.read(Run(directory))
    return Result(
        directory, setup, seed, steps, rows[-1]["seconds"],
        evaluations=_curve(rows, "eval_return"),
        training=_smoothed(rows),
        score=score if score is not None and score.steps == steps else None,
    )  # fmt: skip


def _setup(directory: pathlib.Path) -> tuple[Setup, int]:
    config = run_json.read(directory, whole=False)
    setup: Setup = {}
    for key, value in config.as_json().items():
        if isinstance(value, dict):
            # Only there is false not absent: an environment's argument may be true by default.
            kept = {name: x for name, x in value.items() if key == "env_args" or _is_set(x)}
            setup.update({(key, name): each for name, each in kept.items()})
        elif key != "seed" and _is_set(value):
            setup[key,] = value
    return setup, config.seed


def _is_set(value: object) -> bool:
    return value is not False and value not in (None, "", [], {})  # But 0 is a value.


def _curve(rows: list[Row], name: str) -> Curve:
    points = [(row["steps"], row["seconds"], row[name]) for row in rows if name in row]
    return Curve(*np.array(points, np.float64).reshape(-1, 3).T)


def _smoothed(rows: list[Row]) -> Curve:
    """At each row, the mean return of the episodes that ended in the window before it."""
    curve = _curve(rows, "return")
    episodes = np.array([row.get("episodes") or 1 for row in rows if "return" in row])
    starts = np.searchsorted(curve.steps, curve.steps - _SMOOTHING * rows[-1]["steps"], "right")
    windows = (slice(min(start, last), last + 1) for last, start in enumerate(starts))
    means = [curve.returns[each] @ episodes[each] / episodes[each].sum() for each in windows]
    return curve._replace(returns=np.array(means))


def _groups(runs: Sequence[Result]) -> list[Group]:
    setups: list[Setup] = []
    for run in runs:
        if run.setup and run.setup not in setups:
            setups.append(run.setup)
    groups = []
    for setup in setups:
        label = _label(setup, setups)
        members = _one_for_each_seed([run for run in runs if run.setup == setup])
        # Apart, or a run that has just begun would drag down the score of those that are done.
        groups.append(Group(label, [run for run in members if run.finished]))
        groups.append(Group(f"{label} (unfinished)", [run for run in members if not run.finished]))
    plain = [run for run in runs if not run.setup]
    names = [run.directory.absolute().name for run in plain]
    taken = [*names, *(group.label for group in groups)]
    for run, name in zip(plain, names):
        unique = taken.count(name) == 1 and name != ".."
        groups.append(Group(name if unique else f"{run.directory}/", [run]))
    return [group for group in groups if group.runs]


def _one_for_each_seed(runs: Sequence[Result]) -> list[Result]:
    """Keeps the longest: a copy is no new sample, and would make the interval too narrow."""
    kept: dict[int | None, Result] = {}
    for run in sorted(runs, key=lambda run: (-run.steps, run.score is None)):
        if (first := kept.setdefault(run.seed, run)) is not run:
            warn_once(
                f"Left out {run.directory}: it has the same settings and seed as {first.directory}."
            )
    return list(kept.values())


def _label(setup: Setup, setups: Sequence[Setup]) -> str:
    """The algorithm, and what this setup has that some other has not.

    Options are held only against the same algorithm's, since nearly all differ between two.
    """
    siblings = [other for other in setups if other.get(_ALGO) == setup.get(_ALGO)]
    words = [str(setup.get(_ALGO, "run"))]
    for key, value in setup.items():
        others = siblings if key[0] == "options" else setups
        if key != _ALGO and any(key not in other or other[key] != value for other in others):
            name = key[-1] if key[0] == "options" else ".".join(key)
            words.append(f"{name}={_text(value)}")
    return " ".join(words)


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(f"[{_text(v)}]" if isinstance(v, list) else _text(v) for v in value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
