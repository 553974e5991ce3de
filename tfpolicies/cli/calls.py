"""Reads names and arguments from flags, as literals: nothing in them is run."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfpolicies.cli import spellings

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


def parse(text: object) -> Call:
    """Text such as `module:Class`, `module.Class` or `Class(4, mode="zero")`."""
    match = _CALL.fullmatch(text.strip()) if isinstance(text, str) else None
    try:
        call = _expression(f"f{match['arguments'] or '()'}") if match else None
        if match and isinstance(call, ast.Call) and isinstance(call.func, ast.Constant):
            args = list(map(ast.literal_eval, call.args))
            kwargs = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
            return Call(match["module"] or "", match["name"], args, kwargs)
    except (SyntaxError, TypeError, ValueError):
        pass
    raise ValueError(
        f"expected module:Class or 'module:Class(name=4)' with plain values, got {text!r}"
    )


def checked(texts: object) -> list[str]:
    """A list of texts that `parse` accepts, or one, or none."""
    listed = texts if isinstance(texts, list) else [texts] if texts else []
    return [str(text).strip() for text in listed if parse(text)]


def keyword_arguments(assignments: Iterable[str]) -> dict[str, Any]:
    """From `NAME=VALUE` texts. A value is a Python or JSON literal, or else stays text."""
    arguments = {}
    for text in assignments:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f"expected NAME=VALUE, got {text!r}")
        if "," in value and (spellings.is_grouped(value) or re.fullmatch(r"0,\d{3}", value)):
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
