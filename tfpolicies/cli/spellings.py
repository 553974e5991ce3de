"""Reads numbers and words as people type them. Each function raises `ValueError` otherwise."""

import contextlib
import decimal
import math
import re

_SUFFIXES = {"k": 10**3, "m": 10**6}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,\s])\d{3}(\1\d{3})*(\.\d*)?")
# A thousand in much of the world, and one in the rest.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def number(value: object) -> int | float:
    """A finite number, or text such as `3e-4`, `100k`, `1.5M`, `100,000` or `100_000`."""
    text = str(value).strip().lower()
    factor = _SUFFIXES.get(text[-1:], 1)
    text = text[:-1].rstrip() if factor > 1 else text
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"[,\s]", "", text)
    with contextlib.suppress(ValueError):
        return int(text, 0) * factor
    with contextlib.suppress(ValueError, ArithmeticError):
        # In floats, 1.1 * 1000 would not be whole.
        if math.isfinite(found := float(decimal.Decimal(text) * factor)):
            return found
    raise ValueError(f"expected a number, got {value!r}")


def whole(value: object, least: float = -math.inf, most: float = math.inf) -> int:
    """A whole number within these limits, in any spelling that `number` takes."""
    with contextlib.suppress(ValueError):
        found = number(value)
        if found == int(found) and not _DOTTED_THOUSANDS.fullmatch(str(value).strip()):
            if least <= found <= most:
                return int(found)
    limits = f" from {least}" if least > -math.inf else ""
    limits += f" to {most}" if most < math.inf else ""
    raise ValueError(f"expected a whole number{limits}, such as 8, 100k or 1e5, got {value!r}")


def seconds(text: str) -> float:
    """A time, for which `inf` is never, and `1m` is no million."""
    word = text.strip().lower()
    if word.endswith("m") or (word not in ("inf", "infinity") and number(word) < 0):
        raise ValueError(f"expected a number from 0 up, without a unit, got {text!r}")
    return math.inf if word.startswith("inf") else float(number(word))


def is_grouped(text: str) -> bool:
    """Whether the text is a number with marks between its thousands."""
    return bool(_THOUSANDS.fullmatch(text))


def truth(value: object) -> bool:
    """True or false, also as yes, no, on, off, 1 or 0."""
    found = {**_TRUTHS, "1": True, "0": False}.get(str(value).strip().lower())
    if found is None:
        raise ValueError(f"expected true or false, got {value!r}")
    return found


def is_none(value: object) -> bool:
    return str(value).strip().lower() in ("none", "null")


def scalar(value: object) -> bool | int | float | None:
    """A number, a truth or none, whichever it looks like."""
    if is_none(value):
        return None
    if (word := str(value).strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    if _DOTTED_THOUSANDS.fullmatch(word):
        raise ValueError(f"{value} may be {word[:-4]} or {word.replace('.', '')}; write which")
    try:
        return number(value)
    except ValueError:
        raise ValueError(f"expected a number, true or false, got {value!r}") from None


def sizes(value: object) -> list[int]:
    """Widths, as a list or as text such as `64,64`, `64 64` or `[64, 64]`."""
    parts = re.findall(r"[^\s,;'\"()\[\]]+", str(value).lower())
    with contextlib.suppress(ValueError):
        if not any(part.startswith("0") for part in parts):  # 1,024 is not two layers.
            return [whole(part, least=1) for part in parts]
    raise ValueError(f"expected the layers' widths, such as 64,64, got {value!r}")


def choice(value: object, known: tuple[str, ...]) -> str:
    """The known name that differs from `value` only in case, hyphens and underscores."""
    for name in known:
        if _letters(name) == _letters(value):
            return name
    raise ValueError(f"expected one of {', '.join(known)}, got {value!r}")


def _letters(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).lower()
