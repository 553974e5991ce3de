"""Gathers the runs that differ only in their seed, and names each group by what sets it apart."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from tfpolicies._system.notices import warn_once
from tfpolicies.cli.results import Result, Setup

_ALGO = ("algo",)


@dataclasses.dataclass(frozen=True)
class Group:
    label: str
    runs: list[Result]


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
