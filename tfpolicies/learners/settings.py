"""The base of the learners' hyperparameters."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

_SettingsT = TypeVar("_SettingsT", bound="Settings")


class Range(NamedTuple):
    """The numbers that a setting allows, as the second part of an `Annotated` type."""

    description: str
    contains: Callable[[float], bool]


POSITIVE = Range("a positive number", lambda number: number > 0)
NOT_NEGATIVE = Range("a number that is not negative", lambda number: number >= 0)
Count = Annotated[int, POSITIVE]
Positive = Annotated[float, POSITIVE]
Weight = Annotated[float, NOT_NEGATIVE]
Fraction = Annotated[float, Range("a number from 0 to 1", lambda number: 0 <= number <= 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A learner's hyperparameters, which it takes as keyword arguments.

    To add your own, subclass this as a `dataclasses.dataclass(frozen=True)`, and name the
    subclass as your learner's `settings_type`. Fields of type bool, int and float are checked,
    and a misspelt name is refused with the nearest right one.

    Attributes:
        gamma: The discount.
        learning_rate: Adam's step size.
        decay_steps: If given, the learning rate falls linearly to zero over these steps.
        xla: Whether to compile updates with XLA. Default: where it measured faster.
        incremental_checkpoints: Whether a checkpoint keeps its pools' rows in a folder beside it,
            `<its name>.rows`, and adds only the new ones there. The two must then move together.
    """

    gamma: Fraction = 0.99
    learning_rate: Positive = 3e-4
    decay_steps: Count | None = None
    xla: bool | None = None
    incremental_checkpoints: bool = False

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self), include_extras=True)
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), hints[field.name])
            object.__setattr__(self, field.name, value)


def read(settings_type: type[_SettingsT], given: Mapping[str, object]) -> _SettingsT:
    """The defaults, overridden by `given`."""
    known = [field.name for field in dataclasses.fields(settings_type)]
    for name in given.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(known)}."
        raise TypeError(f"{name} is not one of this learner's settings. {hint}")
    return settings_type(**given)  # type: ignore[arg-type]


def _checked(name: str, value: Any, hint: Any) -> object:
    """`value` as the plain bool, int or float that `hint` asks for; other types pass unchanged."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
        if value is None or len(kinds) > 1:
            return value
        hint = kinds[0]
    kind, *ranges = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
    if kind not in (bool, int, float):
        return value
    if expected := _expectation(value, kind, [each for each in ranges if isinstance(each, Range)]):
        raise ValueError(f"{name}: expected {expected}, got {value!r}.")
    return kind(value)


def _expectation(value: object, kind: type, ranges: list[Range]) -> str | None:
    """What `value` should have been, if it is wrong."""
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return "a finite number"
    if kind is int and not float(value).is_integer():
        return "a whole number"
    return next((each.description for each in ranges if not each.contains(float(value))), None)
