"""Turns paths in a nest into tensor names that TensorFlow accepts, and back.

Keys are joined with `/`. A character that cannot be in a name is written as its hexadecimal
code point between `.x` and `.`, so `joint angle` becomes `joint.x20.angle`.
"""

import re
from collections.abc import Iterable

from tfpolicies.specs import Path

# A dot is special only where it could be read as the start of an escape.
_SPECIAL = re.compile(r"[^A-Za-z0-9_.-]|\.(?=x[0-9a-f]*(?:[^A-Za-z0-9_-]|\Z))")
_ESCAPE = re.compile(r"\.x([0-9a-f]*)\.")
_NOTHING = ".x."


def tensor_names(root: str, paths: Iterable[Path]) -> list[str]:
    """A distinct name under `root` for each path."""
    names, taken = [], set()
    for path in paths:
        name = "/".join([root, *(_escape(str(key)) for key in path)])
        while _as_argument(name) in taken:
            name += _NOTHING
        taken.add(_as_argument(name))
        names.append(name)
    return names


def keys(name: str) -> tuple[str, ...]:
    """The root and the keys, as text, that a tensor's name was made from."""
    return tuple(
        _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "", part)
        for part in name.split("/")
    )


def _escape(key: str) -> str:
    return _SPECIAL.sub(lambda match: f".x{ord(match[0]):x}.", key) or _NOTHING


def _as_argument(name: str) -> str:
    """TensorFlow makes a Python argument of each input, so it cannot tell `a/b` from `a_b`."""
    return re.sub(r"\W", "_", name)
