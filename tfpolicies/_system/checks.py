"""The check on integer arguments."""

import numbers


def integer(value: object, name: str, least: int = 1, most: int = 2**63 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`, such as 3 or 1e5.

    Args:
        value: What the user gave. Booleans are refused.
        name: What the error calls it.
        least: The smallest value allowed.
        most: The largest value allowed; by default, the largest int64.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a whole number, got {value!r}.")
    if not (isinstance(value, numbers.Integral) or float(value).is_integer()):
        raise ValueError(f"{name}: expected a whole number, got {value!r}.")
    whole = int(value)  # type: ignore[call-overload]
    if not least <= whole <= most:
        limit = f"at least {least}" if whole < least else f"at most {most}"
        raise ValueError(f"{name}: expected a whole number, {limit}, got {value}.")
    return whole
