"""Writes and reads `score.json`: how a run's final policy did when it acted greedily."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic

from tfpolicies._system import files
from tfpolicies._system.validation import validate
from tfpolicies.cli import literals
from tfpolicies.cli.command import UserError
from tfpolicies.cli.run_files import run_json
from tfpolicies.runs.directory import Run

FORMAT_VERSION = 1

_Count = Annotated[int, pydantic.BeforeValidator(lambda value: literals.whole(value, 0))]
_Number = Annotated[
    float, pydantic.BeforeValidator(lambda x: math.nan if x is None else literals.number(x))
]


class Score(pydantic.BaseModel):
    """The file's keys. A number that is not finite is null there, and NaN here."""

    format_version: int = FORMAT_VERSION
    steps: _Count | None  # The training steps that the scored policy had, if known.
    episodes: _Count
    mean_return: _Number
    std_return: _Number  # Of the episodes' returns, not of their mean.
    mean_length: _Number
    success_rate: _Number = math.nan


def write(run: Run, steps: int, episodes: Mapping[str, Any]) -> None:
    """Stores the summary of what `play_episodes` gave."""
    returns = np.asarray(episodes["return"], np.float64)
    with np.errstate(invalid="ignore"):
        numbers: dict[str, Any] = {"mean_return": returns.mean(), "std_return": returns.std()}
    numbers["mean_length"] = np.mean(episodes["length"])
    if "is_success" in episodes:
        numbers["success_rate"] = np.mean(episodes["is_success"])
    numbers = {name: float(value) for name, value in numbers.items()}
    score = Score.model_construct(
        format_version=FORMAT_VERSION, steps=int(steps), episodes=len(returns), **numbers
    )
    with files.atomic_path(run.score) as scratch:
        scratch.write_text(score.model_dump_json(indent=2, exclude_unset=True) + "\n")


def read(run: Run) -> Score | None:
    """The stored score, or None if there is no file."""
    if not run.score.exists():
        return None
    try:
        return validate(Score, run_json.read_json(run.score, FORMAT_VERSION)[0])
    except ValueError as error:
        raise UserError(f"{run.score} is damaged: {error} Mend it, or delete it.") from None
