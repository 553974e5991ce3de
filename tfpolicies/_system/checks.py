"""The check on integer arguments."""

import numbers


class NotAnInteger(TypeError, ValueError):
    """Callers may catch either base: both are promised by some released function."""


def integer(value: object, name: str, least: int = 1, most: int = 2**63 - 1) -> int:
    """`value` as an int, if it is a Python or NumPy integer from `least` to `most`.

    Args:
        value: What the user gave. Booleans are refused.
        name: What the error calls it.
        least: The smallest value allowed.
        most: The largest value allowed; by default, the largest int64.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise NotAnInteger(f"{name}: expected a whole number, got {value!r}.")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{name}: expected a whole number, {limit}, got {value}.")
    return int(value)
