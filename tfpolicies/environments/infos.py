"""The numbers in `info`: their means over episodes' last steps, and each episode's sums."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfpolicies._system import notices

Numbers: TypeAlias = dict[str, float]

SUCCESS = "is_success"
_MOST_NAMES = 32  # Each is a column of the log.
_LONGEST_NAME = 100
_BOOKKEEPING = frozenset({"TimeLimit.truncated", "final_obs", "final_observation"})


def numbers(info: object) -> Numbers:
    """The finite scalars in one environment's info."""
    found = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        is_scalar = isinstance(value, (np.ndarray, np.generic)) and not value.ndim
        item = value.item() if is_scalar else value
        if _is_name(name) and isinstance(item, (int, float)) and abs(item) <= sys.float_info.max:
            found[name] = float(item)
    return found


def vector_numbers(info: object, index: int, was_reset: bool) -> Numbers:
    """As `numbers`, for one member of a vector environment, which the same step may have reset."""
    own = _member(info, index)
    # After a reset, the rest of the info belongs to the next episode.
    return numbers(own.get("final_info", own) if was_reset else own)


class Means:
    """Averages the numbers of episodes, under the names that they have in the log."""

    def __init__(self) -> None:
        self._episodes = 0
        self._sums: dict[str, tuple[float, int]] = {SUCCESS: (0.0, 0)}

    def add(self, episodes: Iterable[Numbers]) -> None:
        for episode in episodes:
            self._episodes += 1
            for name, value in episode.items():
                if name in self._sums or len(self._sums) <= _MOST_NAMES:
                    total, count = self._sums.get(name, (0.0, 0))
                    self._sums[name] = total + value, count + 1
                else:
                    notices.warn_once(f"Only the first {_MOST_NAMES} numbers in info are logged.")

    def take(self) -> Numbers:
        """The means since the last call. Some environments say `is_success` only if it is true."""
        (successes, reports), means = self._sums[SUCCESS], {}
        if reports:
            means["success_rate"] = successes / self._episodes
        for name, (total, count) in self._sums.items():
            if count and name != SUCCESS and math.isfinite(total):
                means[f"info/{name}"] = total / count
        self._episodes, self._sums = 0, dict.fromkeys(self._sums, (0.0, 0))
        return means

    def read(self) -> list[Any]:
        """JSON data for a checkpoint."""
        return [self._episodes, list(self._sums.items())]

    def write(self, stored: Sequence[Any]) -> None:
        """Takes back what `read` gave."""
        self._episodes = stored[0]
        self._sums = {name: (total, count) for name, (total, count) in stored[1]}


class Sums:
    """Adds up the numbers of each episode's steps.

    Attributes:
        by_name: `[episodes]` for each name but `is_success`.
    """

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self.by_name: dict[str, np.ndarray] = {}

    def add(self, episode: int, found: Numbers) -> None:
        for name, value in found.items():
            if name not in self.by_name and self._has_room_for(name):
                self.by_name[name] = np.zeros(self._episodes)
            if name in self.by_name:
                self.by_name[name][episode] += value

    def _has_room_for(self, name: str) -> bool:
        if name == SUCCESS or len(self.by_name) == _MOST_NAMES:
            return False
        # A slash nests in a `TensorDict`, where `cost` cannot stand beside `cost/fuel`.
        return not any(
            name.startswith(f"{other}/") or other.startswith(f"{name}/") for other in self.by_name
        )


def _is_name(name: object) -> bool:
    """Gymnasium's `_key` says which members of a vector environment have `key`."""
    if not isinstance(name, str) or name.startswith("_") or name in _BOOKKEEPING:
        return False
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable()


def _member(info: object, index: int) -> Mapping[Any, Any]:
    """From a dict of arrays, or from the list of dicts that `DictInfoToList` makes of it."""
    if not isinstance(info, Mapping):
        own = _entry(info, index)
        return own if isinstance(own, Mapping) else {}
    return {
        name: _member(column, index) if isinstance(column, Mapping) else _entry(column, index)
        for name, column in info.items()
        if f"_{name}" not in info or _entry(info[f"_{name}"], index)
    }


def _entry(column: Any, index: int) -> Any:
    has_rows = isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.ndim)
    return column[index] if has_rows and index < len(column) else None
