"""Walks mappings and tuples whose keys may be of any type. A list is a leaf, as it is to NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class WholeKey(str):
    """A key in which `/` does not nest. It sorts after numbers, as dm-tree and `tf.nest` need."""

    __slots__ = ()

    def __lt__(self, other: object) -> bool:
        return isinstance(other, str) and str.__lt__(self, other)

    def __gt__(self, other: object) -> bool:
        return not isinstance(other, str) or str.__gt__(self, other)


class WholeTuple(tuple[Any, ...]):
    """A tuple that is one key, and no path."""

    __slots__ = ()


def is_path(key: object) -> bool:
    """Whether the key spells a way through branches, as `"a/b"` and `("a", "b")` do."""
    if isinstance(key, (WholeKey, WholeTuple)):
        return False
    if isinstance(key, tuple):
        return any(isinstance(part, str) for part in key)
    return isinstance(key, str) and "/" in key


def keep_whole(key: Any) -> Any:
    """The key, marked if it could be taken for a path."""
    if isinstance(key, tuple):
        return WholeTuple(key) if is_path(key) else key
    return WholeKey(key) if isinstance(key, str) and ("/" in key or not key) else key


def plain(key: Any) -> Any:
    """The key without the mark of `keep_whole`."""
    if isinstance(key, WholeTuple):
        return tuple(key)
    return str(key) if isinstance(key, WholeKey) else key


def is_branch(node: object) -> bool:
    """Whether it is a mapping or a tuple."""
    return isinstance(node, (Mapping, tuple))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The parts of a branch with their keys or positions; a leaf has none."""
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, tuple) else ()


def tuple_like(example: tuple[Any, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple or namedtuple of the example's type."""
    return getattr(type(example), "_make", type(example))(parts)


def label(node: Any, key: Any) -> str:
    """How paths spell a branch's key. A namedtuple's parts go by their names."""
    return node._fields[key] if isinstance(node, tuple) and hasattr(node, "_fields") else str(key)


def below(path: str, key: str) -> str:
    """The path of a branch's part, such as `"a/b"`."""
    return f"{path}/{key}" if path else key


def named_leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path."""
    if not is_branch(node):
        yield path, node
    for key, part in children(node):
        yield from named_leaves(part, below(path, label(node, key)))


def find(node: Any, path: str) -> tuple[Any, ...] | None:
    """The keys and positions that `path` spells, or `None`. A key may have a `/` of its own."""
    for key, part in children(node):
        for name in {str(key), label(node, key)}:
            if path == name:
                return (key,)
            if path.startswith(f"{name}/") and (rest := find(part, path.removeprefix(f"{name}/"))):
                return key, *rest
    return None


def require_alike(node: Any, other: Any, path: str) -> None:
    """Both must be leaves, or tuples of one length, or mappings with the same keys."""
    both_map = isinstance(node, Mapping) and isinstance(other, Mapping)
    if list(node) != list(other) if both_map else _outline(node) != _outline(other):
        raise ValueError(f"{path or '/'}: expected {_outline(node)}, got {_outline(other)}.")


def _outline(node: Any) -> str:
    if isinstance(node, Mapping):
        return f"the keys {list(node)}"
    return f"a tuple of {len(node)}" if isinstance(node, tuple) else "a leaf"
