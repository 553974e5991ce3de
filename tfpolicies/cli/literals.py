"""Reads numbers, words and calls as people type them, or raises `ValueError`. Nothing is run."""

import ast
import contextlib
import decimal
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_SUFFIXES = {"k": 10**3, "m": 10**6}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,\s])\d{3}(\1\d{3})*(\.\d*)?")
# A thousand in much of the world, and one in the rest.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CALL = re.compile(r"(?:(?P<module>[^()]+)[:.])?(?P<name>\w+)\s*(?P<arguments>\(.*\))?", re.DOTALL)
# Python reads these as numbers, but they are parts of one, as in 1,00,000, or labels, as 2020_01.
_NO_NUMBER = re.compile(r"0\d+|\d+(_\d+)*_(\d{1,2}|\d{4,})")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}


class Call(NamedTuple):
    """`module:name(*args, **kwargs)`. The module may be empty."""

    module: str
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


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


def call(text: object) -> Call:
    """Text such as `module:Class`, `module.Class` or `Class(4, mode="zero")`."""
    match = _CALL.fullmatch(text.strip()) if isinstance(text, str) else None
    try:
        node = _expression(f"f{match['arguments'] or '()'}") if match else None
        if match and isinstance(node, ast.Call) and isinstance(node.func, ast.Constant):
            args = list(map(ast.literal_eval, node.args))
            kwargs = {each.arg or "": ast.literal_eval(each.value) for each in node.keywords}
            return Call(match["module"] or "", match["name"], args, kwargs)
    except (SyntaxError, TypeError, ValueError):
        pass
    raise ValueError(
        f"expected module:Class or 'module:Class(name=4)' with plain values, got {text!r}"
    )


def calls(texts: object) -> list[str]:
    """A list of texts that `call` accepts, or one, or none."""
    listed = texts if isinstance(texts, list) else [texts] if texts else []
    return [str(text).strip() for text in listed if call(text)]


def keyword_arguments(assignments: Iterable[str]) -> dict[str, Any]:
    """From `NAME=VALUE` texts. A value is a Python or JSON literal, or else stays text."""
    arguments = {}
    for text in assignments:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f"expected NAME=VALUE, got {text!r}")
        if "," in value and (_THOUSANDS.fullmatch(value) or re.fullmatch(r"0,\d{3}", value)):
            raise ValueError(f"{value} may be one number or several; drop the commas, or add [ ]")
        try:
            literal = ast.literal_eval(_expression(value))
            # As run.json will hold it, so that a resumed run gets the same.
            arguments[name] = json.loads(json.dumps(literal))
        except (SyntaxError, TypeError, ValueError):
            literal = arguments[name] = value
        if not _has_only_text_keys(literal):
            raise ValueError(f"run.json keeps only text as a dict's keys, got {value}")
    return arguments


def names(value: object) -> list[str]:
    """A list of names, or one text with commas between them."""
    parts = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(parts, list) or not all(isinstance(part, (str, int)) for part in parts):
        raise ValueError(f"expected a list of names, got {value!r}")
    return [name for part in parts if (name := str(part).strip())]


def _expression(text: str) -> ast.expr:
    """The whole text's syntax, with `true` and its like as constants, and other words as text."""

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            word = ast.get_source_segment(text, node) or ""  # Python would respell µ, for one.
            return ast.Constant(_WORDS.get(word.lower(), word))

        def visit_Constant(self, node: ast.Constant) -> ast.Constant:
            if _NO_NUMBER.fullmatch(ast.get_source_segment(text, node) or ""):
                raise ValueError(text)
            return node

    node = ast.parse(text, mode="eval").body
    if ast.get_source_segment(text, node) != text:  # Python has taken some for a comment.
        raise ValueError(text)
    return Words().visit(node)


def _has_only_text_keys(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_only_text_keys(x) for key, x in value.items())
    return not isinstance(value, (list, tuple)) or all(map(_has_only_text_keys, value))
