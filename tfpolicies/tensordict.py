"""An immutable nested mapping of arrays that share their batch axes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tree

from tfpolicies.specs import Nest, Path

__all__ = ["TensorDict"]


class TensorDict(Mapping[str, Any]):
    """Named NumPy arrays or tensors, nested in mappings and tuples.

    A string is a path, and anything else indexes the batch axes of every leaf:

        batch = TensorDict({"observation/goal": goals}, reward=rewards)
        batch["observation"]["goal"], batch["observation/goal"], batch["observation", "goal"]
        batch[0], batch[:32], batch[rewards > 0], batch[:, -1]

    It passes through dm-tree, `tf.nest`, `tf.function`, `tf.data` and pickle. Those put specs and
    other objects in place of the leaves, so the constructor does not check or copy leaves.

    Args:
        entries: A mapping, or pairs of key and value. Keys are strings, in which `/` nests.
        **named: More entries.
    """

    __slots__ = ("_entries",)
    _entries: dict[str, Any]

    def __init__(
        self, entries: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **named: Any
    ) -> None:
        pairs = entries.items() if isinstance(entries, Mapping) else entries
        groups: dict[str, list[tuple[str, Any]]] = {}
        for key, value in itertools.chain(pairs, named.items()):
            if not isinstance(key, str):
                raise TypeError(f"TensorDict keys must be strings, got {key!r}.")
            if "" in key.split("/"):
                raise ValueError(f"The key {key!r} has an empty part.")
            head, _, rest = key.partition("/")
            groups.setdefault(head, []).append((rest, value))
        built = {head: _merge(head, groups[head]) for head in sorted(groups)}
        object.__setattr__(self, "_entries", built)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A TensorDict is immutable; build a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries,)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return _is_path(key) and super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        if not _is_path(key):
            return self.map(lambda leaf: _index(leaf, key))
        path = key if isinstance(key, str) else "/".join(map(str, key))
        node: Any = self
        for part in path.split("/"):
            if isinstance(node, TensorDict) and part in node._entries:
                node = node._entries[part]
            elif isinstance(node, tuple) and part in map(str, range(len(node))):
                node = node[int(part)]
            else:
                raise KeyError(f"{path!r} is not among {list(self.flatten())}")
        return node

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        try:
            equal = self.map(np.array_equal, other)
        except (ValueError, TypeError):  # The structures differ, or its keys are not paths.
            return False
        return all(equal.flatten().values())

    def __repr__(self) -> str:
        entries = (f"{path!r}: {_describe(leaf)}" for path, leaf in self.flatten().items())
        return f"TensorDict({{{', '.join(entries)}}})"

    def map(self, function: Callable[..., Any], *others: Nest) -> TensorDict:
        """`function(leaf, *other_leaves)` at every leaf. `others` have the same structure."""
        return self.map_with_path(lambda _, *leaves: function(*leaves), *others)

    def map_with_path(self, function: Callable[..., Any], *others: Nest) -> TensorDict:
        """`function(path, leaf, *other_leaves)` at every leaf, with paths like `"a/b"`."""
        own, *theirs = (_nodes(_freeze(nest)) for nest in (self, *others))
        for other, (path, node) in itertools.product(theirs, own.items()):
            if _outline(other[path]) != _outline(node):
                raise ValueError(
                    f"{path or '/'}: expected {_outline(node)}, got {_outline(other[path])}."
                )
        results = [
            function(path, node, *(other[path] for other in theirs))
            for path, node in own.items()
            if not _is_branch(node)
        ]
        outline = tree.traverse(lambda node: None if _is_branch(node) else 0, self)
        return tree.unflatten_as(outline, results)

    def flatten(self) -> dict[str, Any]:
        """The leaves by path, in the order of `tf.nest`. A tuple's parts are numbered."""
        return {path: node for path, node in _nodes(self).items() if not _is_branch(node)}

    @classmethod
    def unflatten(cls, flat: Mapping[str, Any], like: TensorDict | None = None) -> TensorDict:
        """Reverses `flatten`. Paths do not record tuples or empty mappings; `like` does."""
        if like is None:
            return cls(flat)
        if set(flat) != set(like.flatten()):
            raise ValueError(f"Expected the paths {list(like.flatten())}, got {list(flat)}.")
        return like.map_with_path(lambda path, _: flat[path])

    def select(self, *paths: str) -> TensorDict:
        """Only these leaves and branches, each in its place."""
        return TensorDict({path: self[path] for path in paths})

    def to_dict(self) -> dict[str, Any]:
        """The same leaves in plain dicts and tuples."""
        return _thaw(self)

    @classmethod
    def stack(cls, items: Iterable[Mapping[str, Any]], axis: int = 0) -> TensorDict:
        """Joins `items` along a new batch axis."""
        return _join(items, axis, np.stack, "stack")

    @classmethod
    def concat(cls, items: Iterable[Mapping[str, Any]], axis: int = 0) -> TensorDict:
        """Joins `items` along a batch axis that they have."""
        return _join(items, axis, np.concatenate, "concat")

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list[TensorDict]:
        """Cuts a batch axis of known length into equal parts, or into parts of these sizes."""
        _check_axis(axis)
        lengths = {path: tuple(np.shape(x))[axis : axis + 1] for path, x in self.flatten().items()}
        shared = set(lengths.values())
        if len(shared) != 1 or shared & {(), (None,)}:
            raise ValueError(f"Expected one known length on axis {axis}, got {lengths}.")
        ((length,),) = shared
        if isinstance(sizes, (int, np.integer)):
            if sizes < 1 or length % sizes:
                raise ValueError(f"Cannot split {length} rows into {sizes} equal parts.")
            sizes = [length // sizes] * sizes
        if sum(sizes) != length or any(size < 0 for size in sizes):
            raise ValueError(f"Cannot split {length} rows into parts of sizes {list(sizes)}.")
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self[(slice(None),) * axis + (slice(*edge),)] for edge in edges]


def _is_path(key: Any) -> bool:
    return isinstance(key[0] if isinstance(key, tuple) and key else key, str)


def _merge(head: str, group: list[tuple[str, Any]]) -> Any:
    """The value under `head`, from pairs of the rest of a key and its value."""
    if len(group) == 1 and not group[0][0]:
        return _freeze(group[0][1])
    pairs = []
    for rest, value in group:
        if not rest and not isinstance(value, Mapping):
            raise ValueError(f"The key {head!r} is given more than once.")
        pairs += [(rest, value)] if rest else list(value.items())
    return TensorDict(pairs)


def _is_branch(node: object) -> bool:
    """A list is a leaf here, as it is to NumPy, though dm-tree would look inside it."""
    return isinstance(node, (Mapping, tuple))


def _freeze(value: Any) -> Any:
    """The same nest, with a `TensorDict` for each mapping."""

    def convert(node: Any) -> Any:
        if isinstance(node, Mapping):
            return node if isinstance(node, TensorDict) else TensorDict(node)
        return None if _is_branch(node) else node  # None tells dm-tree to go on.

    return tree.traverse(convert, value) if _is_branch(value) else value


def _thaw(value: Any) -> Any:
    """The same nest, with a plain dict for each `TensorDict`."""

    def convert(node: Any) -> Any:
        if isinstance(node, TensorDict):
            return {key: _thaw(part) for key, part in node.items()}
        return None if _is_branch(node) else node

    return tree.traverse(convert, value)


def _nodes(nest: Nest) -> dict[str, Any]:
    """Every branch and leaf by its path, parents first."""
    nodes = {}

    def visit(path: Path, node: Any) -> Any:
        nodes["/".join(map(str, path))] = node
        return None if _is_branch(node) else node

    tree.traverse_with_path(visit, nest)
    return nodes


def _outline(node: Any) -> str:
    if isinstance(node, TensorDict):
        return f"the keys {list(node)}"
    return f"a tuple of {len(node)}" if isinstance(node, tuple) else "a leaf"


def _tensorflow_for(*values: Any) -> Any:
    """The TensorFlow module if a value is a tensor, in which case it is imported already."""
    tf = sys.modules.get("tensorflow")
    return tf if tf is not None and any(map(tf.is_tensor, values)) else None


def _index(leaf: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if any(part is Ellipsis for part in parts[:-1]):
        raise ValueError("Batch axes come first, so an index cannot go on after '...'.")
    tf = _tensorflow_for(leaf, *parts)
    if tf is None:
        return np.asarray(leaf)[index]
    leaf = tf.convert_to_tensor(leaf)
    arrays = [i for i, part in enumerate(parts) if isinstance(part, list) or _rank(part)]
    if not arrays:
        return leaf[index]
    # Tensors have no advanced indexing. One array among slices is a gather or a mask.
    axis = arrays[0]
    others = (*parts[:axis], slice(None), *parts[axis + 1 :])
    if not all(isinstance(part, slice) for part in others):
        raise TypeError("On tensors, an index array can be combined only with slices.")
    is_empty_list = isinstance(parts[axis], list) and not parts[axis]
    chosen = tf.convert_to_tensor(parts[axis], tf.int64 if is_empty_list else None)
    leaf = leaf[others]
    if chosen.dtype == tf.bool:
        return tf.boolean_mask(leaf, chosen, axis=axis)
    chosen = tf.cast(chosen, tf.int64) if chosen.dtype.is_integer else chosen
    length = tf.shape(leaf, tf.int64)[axis]
    return tf.gather(leaf, tf.where(chosen < 0, chosen + length, chosen), axis=axis)


def _rank(value: Any) -> int:
    return len(getattr(value, "shape", ()))


def _check_axis(axis: int) -> None:
    if axis < 0:
        raise ValueError(f"axis counts batch axes from the front, so it cannot be {axis}.")


def _join(
    items: Iterable[Mapping[str, Any]], axis: int, numpy_op: Callable[..., Any], name: str
) -> TensorDict:
    _check_axis(axis)
    nests = list(items)
    if not nests:
        raise ValueError(f"There is nothing to {name}.")

    def join(path: str, *leaves: Any) -> Any:
        tf = _tensorflow_for(*leaves)
        errors = (ValueError, tf.errors.InvalidArgumentError) if tf else (ValueError,)
        try:
            return (getattr(tf, name) if tf else numpy_op)(list(leaves), axis)
        except errors as error:
            kinds = list(dict.fromkeys(map(_describe, leaves)))
            raise ValueError(f"{path}: cannot {name} {kinds} on axis {axis}.") from error

    return TensorDict(nests[0]).map_with_path(join, *nests[1:])


def _describe(leaf: Any) -> str:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return repr(leaf)
    unknown_rank = getattr(leaf.shape, "rank", 0) is None
    return f"{leaf.dtype.name}{'[...]' if unknown_rank else list(leaf.shape)}"
