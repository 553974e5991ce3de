"""The base of the learners' hyperparameters."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from tfpolicies._system.validation import such_that, validate

_SettingsT = TypeVar("_SettingsT", bound="Settings")
# Stable-Baselines3's names for our settings.
_OUR_NAMES = {
    "n_steps": "rollout_steps (SAC's n_steps is n_step)",
    "n_epochs": "epochs",
    "n_critic_updates": "epochs",
    "clip_range": "clip",
    "ent_coef": "entropy_cost (SAC's is temperature)",
    "vf_coef": "value_cost",
    "max_grad_norm": "max_gradient_norm",
    "normalize_advantage": "normalize_advantages",
    "buffer_size": "capacity",
    "train_freq": "rollout_steps",
    "gradient_steps": "updates",
    "cg_damping": "damping",
    "cg_max_steps": "cg_steps",
}

_POSITIVE = such_that("a positive number", lambda number: number > 0)
_NOT_NEGATIVE = such_that("a number that is not negative", lambda number: number >= 0)
Count = Annotated[int, _POSITIVE]
Steps = Annotated[int, _NOT_NEGATIVE]
Positive = Annotated[float, _POSITIVE]
Weight = Annotated[float, _NOT_NEGATIVE]
Fraction = Annotated[float, such_that("a number from 0 to 1", lambda number: 0 <= number <= 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A learner's hyperparameters, which it takes as keyword arguments.

    To add your own, subclass this as a `dataclasses.dataclass(frozen=True)`, and name the
    subclass as your learner's `settings_type`. Fields of type bool, int and float are checked,
    and a misspelt name is refused with the nearest right one.

    Attributes:
        gamma: The discount.
        learning_rate: Adam's step size.
        decay_steps: If given, the learning rate falls linearly over these steps, to a hundredth.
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
        plain = typing.get_type_hints(type(self))
        annotated = typing.get_type_hints(type(self), include_extras=True)
        for name in declared(type(self)):
            value = getattr(self, name)
            for kind in (bool, int, float):
                if plain[name] == kind or (plain[name] == kind | None and value is not None):
                    _require_kind(name, value, kind)
                    object.__setattr__(self, name, validate(annotated[name], value, name))


def declared(settings_type: type[Settings]) -> dict[str, Any]:
    """The class's own default for each setting."""
    return {field.name: field.default for field in dataclasses.fields(settings_type)}


def read(settings_type: type[_SettingsT], given: Mapping[str, object]) -> _SettingsT:
    """The defaults, overridden by `given`."""
    known = list(declared(settings_type))
    for name in given.keys() - known:
        close = [_OUR_NAMES[name]] if name in _OUR_NAMES else difflib.get_close_matches(name, known)
        hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(known)}."
        raise TypeError(f"{name} is not one of this learner's settings. {hint}")
    return settings_type(**given)  # type: ignore[arg-type]


def _require_kind(name: str, value: Any, kind: type) -> None:
    """Pydantic would read text as a number, and a number as a truth."""
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if isinstance(value, bool) != (kind is bool) or not is_number:
        expected = "true or false" if kind is bool else "a finite number"
        raise ValueError(f"{name}: expected {expected}, got {value!r}.")
    if kind is int and value != int(value):
        raise ValueError(f"{name}: expected a whole number, got {value!r}.")
