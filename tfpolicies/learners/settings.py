"""The base of the learners' hyperparameters."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
from typing import Any, TypeVar

_Self = TypeVar("_Self", bound="Settings")
_FRACTIONS = {"gamma", "gae_lambda", "tau"}
_MAY_BE_ZERO = {"entropy_cost", "value_cost", "kl_cost", "damping", "learning_starts"}
_ANY_SIGN = {"target_entropy"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Hyperparameters, checked against their types and ranges.

    Attributes:
        gamma: The discount.
        learning_rate: Adam's step size.
        decay_steps: If given, the learning rate falls linearly to zero over these steps.
        xla: Whether to compile updates with XLA. Default: where it measured faster.
    """

    gamma: float = 0.99
    learning_rate: float = 3e-4
    decay_steps: int | None = None
    xla: bool | None = None

    @classmethod
    def of(cls: type[_Self], given: dict[str, Any]) -> _Self:
        """The defaults, overridden by `given`."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(known)}."
            raise TypeError(f"{name} is not one of this learner's settings. {hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kinds = getattr(self, field.name), str(field.type).split(" | ")
            if value is None and "None" in kinds:
                continue
            expected = _expectation(field.name, kinds[0], value)
            if expected:
                raise ValueError(f"{field.name}: expected {expected}, got {value!r}.")
            plain = {"bool": bool, "int": int, "float": float}[kinds[0]]
            object.__setattr__(self, field.name, plain(value))


def _expectation(name: str, kind: str, value: Any) -> str | None:
    """What `value` should have been, if it is wrong."""
    if kind == "bool":
        return None if isinstance(value, bool) else "true or false"
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return "a finite number"
    number = float(value)
    if kind == "int" and not number.is_integer():
        return "a whole number"
    if name == "backtrack_ratio":
        return None if 0 < number < 1 else "a number between 0 and 1"
    if name in _FRACTIONS:
        return None if 0 <= number <= 1 else "a number from 0 to 1"
    if name in _MAY_BE_ZERO:
        return None if number >= 0 else "a number that is not negative"
    return None if number > 0 or name in _ANY_SIGN else "a positive number"
