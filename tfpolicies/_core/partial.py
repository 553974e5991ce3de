"""For a model that declares only part of an observation, as in privileged training."""

from __future__ import annotations

from collections.abc import Container, Mapping

from tfpolicies.specs import Nest


def part_of(whole: Nest, declared: Nest) -> Nest:
    """`whole` without the entries that the specs `declared` lack. Its leaves may be anything.

    A dict with indices for keys picks from a tuple. Whatever does not fit comes back as it is, so
    that the caller's own check names it.
    """
    if not isinstance(declared, (dict, tuple)):
        return whole
    if isinstance(whole, (tuple, list)):
        if isinstance(declared, tuple) and len(declared) == len(whole):
            return tuple(map(part_of, whole, declared))
        keys: Container[object] = range(len(whole))
    elif isinstance(whole, Mapping):
        keys = whole.keys()
    else:
        return whole
    if isinstance(declared, dict) and all(key in keys for key in declared):
        return {key: part_of(whole[key], part) for key, part in declared.items()}
    return whole
