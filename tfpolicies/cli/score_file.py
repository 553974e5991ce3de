"""Writes and reads `score.json`: how a run's final policy did when it acted greedily."""

from __future__ import annotations

import dataclasses
import json
import math
import pathlib
from typing import TYPE_CHECKING, Any

from tfpolicies._system import files
from tfpolicies.cli import spellings
from tfpolicies.cli.command import UserError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

FILE = "score.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Score:
    """The file's keys. A number that is not finite is null there, and NaN here."""

    steps: int | None  # The training steps that the scored policy had, if known.
    episodes: int
    mean_return: float
    std_return: float  # Of the episodes' returns, not of their mean.
    mean_length: float
    success_rate: float | None = None


def write(
    directory: pathlib.Path,
    *,
    steps: int | None,
    returns: ArrayLike,
    lengths: ArrayLike,
    successes: ArrayLike | None = None,
) -> None:
    """Stores the summary of some episodes; each array has one entry an episode."""
    import numpy as np

    def mean(values: ArrayLike) -> float:
        return float(np.mean(np.asarray(values, np.float64)))

    if not np.size(returns):
        raise ValueError("A score needs at least one episode.")
    with np.errstate(invalid="ignore"):
        score = Score(
            steps=None if steps is None else int(steps),
            episodes=int(np.size(returns)),
            mean_return=mean(returns),
            std_return=float(np.std(np.asarray(returns, np.float64))),
            mean_length=mean(lengths),
            success_rate=None if successes is None or not np.size(successes) else mean(successes),
        )
    data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(score)}
    data = {key: v if v is not None and math.isfinite(v) else None for key, v in data.items()}
    if score.success_rate is None:
        del data["success_rate"]
    with files.atomic_path(directory / FILE) as scratch:
        scratch.write_text(json.dumps(data, indent=2) + "\n")


def read(directory: pathlib.Path) -> Score | None:
    """The stored score, or None if there is no file."""
    path = directory / FILE
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("expected keys and values in braces")
        version = spellings.whole(data.get("format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format version {version}; upgrade tfpolicies.")
        return Score(
            steps=None if _value(data, "steps") is None else _count(data, "steps"),
            episodes=_count(data, "episodes"),
            mean_return=_number(data, "mean_return"),
            std_return=_number(data, "std_return"),
            mean_length=_number(data, "mean_length"),
            success_rate=_number(data, "success_rate") if "success_rate" in data else None,
        )
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}. Mend it, or delete it.") from None


def _value(data: dict[str, Any], key: str) -> Any:
    if key not in data:
        raise ValueError(f"{key} is missing")
    return data[key]


def _count(data: dict[str, Any], key: str) -> int:
    value = _value(data, key)
    try:
        return spellings.whole(value, 0)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _number(data: dict[str, Any], key: str) -> float:
    value = _value(data, key)
    try:
        return math.nan if value is None else float(spellings.number(value))
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
