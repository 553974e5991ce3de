"""Checks values against their types with pydantic, and says in one line what is wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import pydantic

_T = TypeVar("_T")


def such_that(description: str, holds: Callable[[Any], bool]) -> pydantic.AfterValidator:
    """For an `Annotated` type: refuses a value that is not what `description` says."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"expected {description}, got {value!r}")
        return value

    return pydantic.AfterValidator(check)


def validate(kind: type[_T], value: object, *place: str) -> _T:
    """`value` as a `kind`. A `ValueError` starts with the key that is wrong, or with `place`."""
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
    name = str([*place, *error["loc"]][-1]) if place or error["loc"] else ""
    if error["type"] == "missing":
        raise ValueError(f"{name} is missing.")
    if error["type"] == "extra_forbidden":
        raise ValueError(f"{name} is not one of its keys.")
    cause = error.get("ctx", {}).get("error") or f"{error['msg']}, got {error['input']!r}"
    cause = str(cause).replace("Input should be", "expected", 1)
    raise ValueError(f"{name}: {cause}." if name else f"{cause}.")


_adapter = functools.cache(pydantic.TypeAdapter)
