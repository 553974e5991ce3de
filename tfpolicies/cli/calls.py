"""Reads names and arguments from flags, as literals: nothing in them is run."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_CALL = re.compile(r"(?:(?P<module>[^()]+)[:.])?(?P<name>\w+)\s*(?P<arguments>\(.*\))?", re.DOTALL)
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
        call = ast.parse(f"f{match['arguments'] or '()'}", mode="eval").body if match else None
        if match and isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            args = [_value(each) for each in call.args]
            kwargs = {each.arg or "": _value(each.value) for each in call.keywords}
            return Call(match["module"] or "", match["name"], args, kwargs)
    except (SyntaxError, TypeError, ValueError):
        pass
    raise ValueError(
        f"expected module:Class or 'module:Class(name=4)' with plain values, got {text!r}"
    )


def checked(texts: Iterable[object]) -> list[str]:
    """Texts that `parse` accepts."""
    return [str(text).strip() for text in texts if parse(text)]


def keyword_arguments(assignments: Iterable[str]) -> dict[str, Any]:
    """From `NAME=VALUE` texts. A value is a Python or JSON literal, or else stays text."""
    arguments = {}
    for text in assignments:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f"expected NAME=VALUE, got {text!r}")
        try:
            node = ast.parse(value, mode="eval").body
            # As run.json will hold it, so that a resumed run gets the same.
            arguments[name] = json.loads(json.dumps(_value(node)))
        except (SyntaxError, TypeError, ValueError):
            arguments[name] = value
    return arguments


def names(value: object) -> list[str]:
    """A list of names, or one text with commas between them."""
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, (str, int)) for part in parts):
        raise ValueError(f"expected a list of names, got {value!r}")
    return [name for part in parts if (name := str(part).strip())]


class _Words(ast.NodeTransformer):
    """Reads `true` and its like as constants, and any other bare word as text."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_Words().visit(node))
