"""Finds the columns that hold a field, by the usual names or by those that the user gives."""

from __future__ import annotations

import collections
import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

import tree

from tfpolicies._core.layout import path_name
from tfpolicies.specs import Nest, Path

Words: TypeAlias = tuple[str, ...]
# For a field or a leaf: the name of a column or of a family of them, several names, or none.
Given: TypeAlias = dict[Words, "str | list[str] | None"]

# Ours come first, then those of D4RL, Minari, RLDS, RLlib, Stable-Baselines3 and others.
_USUAL = {
    "observation": "observation observations obs",
    "next_observation": "next_observation next_observations next_obs new_obs",
    "action": "action actions acts",
    "reward": "reward rewards rews",
    "log_prob": "log_prob log_probs action_logp action_log_probs infos/action_log_probs",
    "propensity": "propensity propensity_score pscore action_prob",
    "info": "info",
    "weight": "weight",
    "first": "first is_first episode_starts episode_start",
    "terminated": "terminated terminations terminals terminal terminateds is_terminal",
    "truncated": "truncated truncations timeouts timeout truncateds",
    "done": "done dones",
    "last": "is_last",
    "episode": "episode_id eps_id episode_index trajectory_id traj_id episode",
    "time": "t step step_id timestep time_step frame_index time timestamp",
}
_NESTS = ("observation", "next_observation", "action", "info")
_LIKE_A_LIMIT = re.compile(r"trunc|time_?(out|limit)")
_LIKE_A_MARK = re.compile(
    rf"{_LIKE_A_LIMIT.pattern}|done|termina|episode|traj|^eps?_|step_?type|finish|game_?over"
    r"|_end(ed)?$|^end_of|^(is_?)?(first|last|start|end|ended|over|final|reset)s?$"
)
_ESCAPE = re.compile(r"\.x([0-9a-f]+)\.")  # As in the name of an export's tensor.


def words(*parts: object) -> Words:
    """What counts in a name: `Obs[3]`, `obs_3` and `obs/03` have the same."""
    text = _ESCAPE.sub(lambda found: chr(min(int(found[1], 16), 0x10FFFF)), path_name(parts))
    found = re.findall(r"[^\W\d_]+|\d+", text.casefold())
    return tuple(str(int(word)) if word.isdecimal() else word for word in found)


def read_given(columns: Mapping[str, Nest]) -> Given:
    """The `columns` of `read_logs`, with nested dicts flattened."""
    given = dict(_entries(columns, ()))
    for key, value in given.items():
        if value is not None and key not in map(words, _USUAL) and key[0] not in _NESTS:
            raise ValueError(f"columns: {'_'.join(key)!r} is no field; those are {list(_USUAL)}.")
    return given


def _entries(value: Nest, path: Words) -> Iterator[tuple[Words, str | list[str] | None]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _entries(part, path + words(key))
    elif not path:
        raise TypeError(f"columns: expected a dict from fields to columns' names, got {value!r}.")
    else:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        yield path, list(map(str, value)) if is_several else None if value is None else str(value)


class Names:
    """The names of one table's columns.

    Args:
        names: All of them.
        given: What the user said.
        table: What errors call the table.
    """

    def __init__(self, names: Iterable[str], given: Given, table: str) -> None:
        self._given, self._table = given, table
        self._all = [name for name in names if given.get(words(name), name) is not None]
        self._by_words = collections.defaultdict(list)
        for name in self._all:
            self._by_words[words(name)].append(name)
        for value in filter(None, given.values()):
            for name in [value] if isinstance(value, str) else value:
                if not self._begins(name):
                    raise self.missing(name, "it is named in `columns`")
        if given.get(("time",)) and not self.find("episode"):
            raise ValueError(
                "columns: a `time` orders an episode's rows, and there is no `episode`."
            )

    def find(self, field: str, path: Path = ()) -> list[str]:
        """The column with a field's leaf, or one for each of its numbers; none if there is none."""
        for depth in range(len(path), -1, -1):
            if (key := words(field, *path[:depth])) in self._given:
                value = self._given[key]
                if not isinstance(value, list):
                    return [] if value is None else self._at(value, *path[depth:])
                if depth < len(path):
                    leaf = path_name((field, *path))
                    raise ValueError(
                        f"columns: {field} has parts, so name each one's, as {leaf!r}."
                    )
                return [column for name in value for column in self._at(name)]
        # A column that is given another job is taken, but a policy may well observe a time.
        others = [x for key, x in self._given.items() if key[0] not in _NESTS or field == "weight"]
        taken = set(map(words, tree.flatten(others)))
        roots = [root for root in _USUAL[field].split() if words(root) not in taken]
        if field not in _NESTS:
            roots = [root for root in roots if words(root) in self._by_words]
        found = next(filter(None, (self._at(root, *path) for root in roots)), [])
        # The leaf's own name will do.
        if path and not found and field != "next_observation" and not self.find(field):
            is_a_field = any(words(*path) == words(x) for x in " ".join(_USUAL.values()).split())
            return [] if is_a_field or words(*path)[0].isdecimal() else self._at(*path)
        return found

    def has_propensities(self) -> bool:
        """Whether the chances of the actions are to be read, in place of their logarithms."""
        is_named = ("propensity",) in self._given and words("log_prob") not in self._given
        return bool(self.find("propensity")) and (is_named or not self.find("log_prob"))

    def has_part(self, field: str, key: str) -> bool:
        """Whether any column holds a leaf under this key of the field."""
        stem = words(field, key)
        is_named = any(each[: len(stem)] == stem for each in self._given)
        return is_named or self._begins(self._given.get(words(field), field), key)

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        """The columns whose words, joined by `_`, have this pattern."""
        return [name for name in self._all if pattern.search("_".join(words(name)))]

    def missing(self, name: str, reason: str) -> ValueError:
        """The error for a column that is not there."""
        known = list(map(str, self._all))
        shown = known if len(known) <= 20 else difflib.get_close_matches(str(name), known, 10, 0)
        return ValueError(
            f"{self._table}: {name!r} is missing; {reason}. "
            f"{'The' if shown is known else 'The nearest'} columns are {shown}."
        )

    def require_known_marks(self, used: Collection[str]) -> None:
        """Refuses a column that is not read, and may mark ends that the flags do not show."""
        has_ends, has_limits = self.find("done") or self.find("terminated"), self.find("truncated")
        if self.find("first") or self.find("last") or (has_ends and has_limits):
            return
        # Some mean every end by `done`, and others leave the time limits to another column.
        suspect = _LIKE_A_LIMIT if self.find("done") else _LIKE_A_MARK
        for name in self.matching(suspect):
            if name not in used:
                flag = "truncated" if _LIKE_A_LIMIT.search(str(name).lower()) else "done"
                raise ValueError(
                    f"{self._table}: {name!r} may mark episodes, but is not read. Say in `columns` "
                    f"what it is, as in {{{flag!r}: {name!r}}}, or skip it: {{{name!r}: None}}."
                )

    def _begins(self, *parts: object) -> bool:
        stem = words(*parts)
        return any(key[: len(stem)] == stem for key in self._by_words)

    def _at(self, *parts: object) -> list[str]:
        """The column of this name, or else those that add numbers to it, in their order."""
        stem, name = words(*parts), path_name(parts)
        if self._by_words.get(stem, []).count(name) == 1:
            return [name]
        numbered = {
            tuple(map(int, key[len(stem) :])): columns
            for key, columns in self._by_words.items()
            if key[: len(stem)] == stem and all(map(str.isdecimal, key[len(stem) :]))
        }
        found = [numbered[()]] if () in numbered else [numbered[x] for x in sorted(numbered)]
        for first, second, *_ in (alike for alike in found if len(alike) > 1):
            raise ValueError(
                f"{self._table}: two columns are named alike, {first!r} and {second!r}."
            )
        return [column for (column,) in found]
