"""Reads `run.json`, which people also edit by hand. An error names the file and the key."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfpolicies._system import files
from tfpolicies._system.notices import warn_once
from tfpolicies.cli import calls, overrides, presets, spellings
from tfpolicies.cli.command import UserError
from tfpolicies.cli.task import Task

FILE = "run.json"
FORMAT_VERSION = 1
LARGEST_SEED = 2**32 - 1


def write(directory: pathlib.Path, fields: dict[str, Any]) -> None:
    """Writes the fields of a `Recipe`, whole or not at all."""
    used = {key: value for key, value in fields.items() if value or key not in _OPTIONAL}
    text = json.dumps({"format_version": FORMAT_VERSION, **used}, indent=2)
    with files.atomic_path(directory / FILE) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read(directory: pathlib.Path) -> dict[str, Any]:
    """The fields of a `Recipe`. None is guessed: a wrong guess would resume another network."""
    with blamed(directory):
        data = load(directory)
        if unknown := data.keys() - _READERS.keys():
            raise ValueError(f"{min(unknown)} is not one of its keys, {', '.join(_READERS)}.")
        fields = {key: _field(data, key) for key in _READERS}
        fields["options"] = dict(overrides.read(*item) for item in fields["options"].items())
        fields["options"] = {**presets.LATER_OPTIONS, **fields["options"]}
        for name in (*presets.RUN_OPTIONS, *presets.NETWORK_OPTIONS):
            if name not in fields["options"]:
                raise ValueError(f"{name} is missing from the options.")
        return fields


def read_task(directory: pathlib.Path) -> Task:
    """The environment, whatever the state of the other keys."""
    with blamed(directory):
        data = load(directory)
        return Task(**{field.name: _field(data, field.name) for field in dataclasses.fields(Task)})


@contextlib.contextmanager
def blamed(directory: pathlib.Path) -> Iterator[None]:
    """Marks a block in which a `ValueError` or `TypeError` is about the file."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UserError(f"{directory / FILE}: {error}") from None


def load(directory: pathlib.Path) -> dict[str, Any]:
    """The file's keys and values, unchecked but for the version."""
    path = directory / FILE
    if not path.is_file():
        raise UserError(f"{directory} is not a run of `tfpolicies train`: it has no {FILE}.")

    def last_of_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.get(key, value) != value:
                warn_once(f"{path} has {key} twice; the last, {value}, applies.")
            found[key] = value
        return found

    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=last_of_each)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON. {error}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} is damaged: expected keys and values in braces.")
    try:
        version = spellings.whole(data.pop("format_version", FORMAT_VERSION))
    except ValueError as error:
        raise ValueError(f"format_version: {error}.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format version {version}; upgrade tfpolicies.")
    return data


def _field(data: dict[str, Any], key: str) -> Any:
    if key in _OPTIONAL and not data.get(key):
        return _OPTIONAL[key]()
    if key not in data:
        raise ValueError(f"{key} is missing.")
    try:
        return _READERS[key](data[key])
    except ValueError as error:
        raise ValueError(f"{key}: {error}.") from None


def _env(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a Gymnasium id, such as Pendulum-v1, got {value!r}")
    return value.strip()


def _head(value: object) -> str | None:
    return None if not value or spellings.is_none(value) else spellings.choice(value, presets.HEADS)


def _options(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected names and values in braces, got {value!r}")
    return value


def _wrappers(value: object) -> list[str]:
    return calls.checked(value if isinstance(value, list) else [value])


def _path(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected the path of a policy, got {value!r}")
    return value


# The keys that are written only if they are in use, and how to make their empty values.
_OPTIONAL: dict[str, Callable[[], Any]] = {
    "env_args": dict,
    "wrappers": list,
    "observation_keys": list,
    "imports": list,
    "init": lambda: None,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "env": _env,
    "algo": lambda value: spellings.choice(value, presets.ALGORITHMS),
    "head": _head,
    "seed": lambda value: spellings.whole(value, 0, LARGEST_SEED),
    "options": _options,
    "env_args": _options,
    "wrappers": _wrappers,
    "observation_keys": calls.names,
    "imports": calls.names,
    "init": _path,
}
