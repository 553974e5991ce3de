"""An immutable nested mapping of arrays that share their batch axes."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tfpolicies._system import branches, leaves
from tfpolicies.specs import Nest, sorted_keys

__all__ = ["TensorDict"]

# Keywords of pytorch/tensordict, which must not turn into entries.
_PYTORCH_OPTIONS = {"batch_size", "device", "names"}


class TensorDict(Mapping[Any, Any]):
    """Named NumPy arrays or tensors, nested in mappings and tuples.

    A string is a path, and anything else indexes the batch axes of every leaf:

        batch = TensorDict({"observation/goal": goals}, reward=rewards)
        batch["observation"]["goal"], batch["observation/goal"], batch["observation", "goal"]
        batch[0], batch[:32], batch[rewards > 0], batch[:, -1]
        batch | {"reward": 2 * rewards, ("next", "reward"): rewards}

    Where the keys are integers, an integer is a key, and the first row is `batch[0, ...]`.

    It passes through dm-tree, `tf.nest`, `tf.function`, `tf.data` and pickle. Those put specs and
    other objects in place of the leaves, so leaves are checked only against a `batch_shape`.
    They take any change of shape for one of the batch axes; to change the others, use `map`.

    Args:
        entries: A mapping, or pairs of key and value. Keys such as `"a/b"` and `("a", "b")` nest.
        batch_shape: The axes that every leaf must start with; `None` stands for any size.
        **named: More entries.
    """

    __slots__ = ("_entries",)
    __supported_by_tf_nest__ = True  # Or `tf.nest` warns of a mapping that is not mutable.
    _entries: dict[Any, Any]

    def __init__(
        self,
        entries: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (),
        /,
        batch_shape: Sequence[int | None] | None = None,
        **named: Any,
    ) -> None:
        for option in named.keys() & _PYTORCH_OPTIONS:
            raise TypeError(
                f"TensorDict has no option {option}. State the batch axes as batch_shape; for an "
                "entry of that name, pass a mapping."
            )
        pairs = entries.items() if isinstance(entries, Mapping) else entries
        groups: dict[Any, list[Any]] = {}
        for key, value in itertools.chain(pairs, named.items()):
            head, *rest = _steps(key)
            groups.setdefault(head, []).append(_under(rest, value))
        keys = sorted_keys(groups)
        if keys and not isinstance(keys[0], str):
            keys = [branches.WholeKey(key) if isinstance(key, str) else key for key in keys]
        object.__setattr__(self, "_entries", {key: _merge(key, groups[key]) for key in keys})
        if batch_shape is None and isinstance(entries, _Stated):
            batch_shape = entries.batch_shape
        if batch_shape is not None:
            self._state(batch_shape)

    @classmethod
    def from_nest(
        cls, nest: Mapping[Any, Any], batch_shape: Sequence[int | None] | None = None
    ) -> TensorDict:
        """Like the constructor, but keys do not nest: `to_dict` gives `nest` back."""
        if not isinstance(nest, Mapping):
            raise TypeError(
                f"nest: expected a mapping, got {type(nest).__name__}. Put a tuple or an array "
                "under a key, as in {'observation': nest}."
            )
        return cls(_freeze(nest, whole=True), batch_shape)

    @property
    def batch_shape(self) -> tuple[int | None, ...]:
        """The batch axes as stated, or else all the leading axes that the leaves share.

        Stated ones follow indexing, joining, `reshape`, `tf.function` and `tf.data`, and hold for
        every branch. A size that a graph does not know is `None`. Without leaves, it is `()`.
        """
        return leaves.shared_axes(self._shapes())

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A TensorDict is immutable; build a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries,)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return self._is_key(key) and super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key in self._entries:
            return self._entries[key]
        if self._is_key(key):
            return functools.reduce(_child, self._find(key), self)
        self._check_rank(leaves.axes_used(key))
        return _map(lambda _, leaf: leaves.take(leaf, key), self)

    def __or__(self, other: Mapping[Any, Any]) -> TensorDict:
        """With these entries added or replaced. A path sets that one part, and keeps the rest."""
        if not isinstance(other, Mapping):
            return NotImplemented
        entries: Mapping[Any, Any] = self
        for key, value in other.items():
            entries = _set(entries, self._steps_to(key), _freeze(value, whole=True))
        return self._with_entries(entries)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        try:
            equal = self.map(np.array_equal, other)
        except (ValueError, TypeError):  # The structures differ, or its keys are not paths.
            return False
        return all(leaf for _, leaf in branches.named_leaves(equal))

    def __repr__(self) -> str:
        entries = (f"{path!r}: {leaves.describe(x)}" for path, x in branches.named_leaves(self))
        stated = f", {self.batch_shape}" if isinstance(self, _Stated) else ""
        return f"TensorDict({{{', '.join(entries)}}}{stated})"

    def map(self, function: Callable[..., Any], *others: Nest) -> TensorDict:
        """`function(leaf, *other_leaves)` at every leaf. `others` have the same structure.

        A stated batch shape stays if the results start with it. If not, `function` is taken to
        have changed only the batch axes.
        """
        return self.map_with_path(lambda _, *parts: function(*parts), *others)

    def map_with_path(self, function: Callable[..., Any], *others: Nest) -> TensorDict:
        """`function(path, leaf, *other_leaves)` at every leaf, with paths like `"a/b"`."""
        result = _map(function, self, *others)
        if isinstance(self, _Stated) and not result._misfit(self.batch_shape):
            result._state(self.batch_shape)
        return result

    def flatten(self) -> dict[str, Any]:
        """The leaves by path, in the order of `tf.nest`. A tuple's parts are numbered."""
        flat = {}
        for path, leaf in branches.named_leaves(self):
            if path in flat:
                raise ValueError(f"Two leaves have the path {path!r}; use to_dict.")
            flat[path] = leaf
        return flat

    @classmethod
    def unflatten(cls, flat: Mapping[str, Any], like: TensorDict | None = None) -> TensorDict:
        """Reverses `flatten`. Paths do not record tuples or empty mappings; `like` does."""
        if like is None:
            return cls(flat)
        if set(flat) != set(like.flatten()):
            raise ValueError(f"Expected the paths {list(like.flatten())}, got {list(flat)}.")
        return like.map_with_path(lambda path, _: flat[path])

    def select(self, *paths: str | int) -> TensorDict:
        """Only these leaves and branches, each in its place."""
        return self._with_entries(_only(self, list(map(self._find, paths))))

    def to_dict(self) -> dict[Any, Any]:
        """The same leaves in plain dicts and tuples."""
        return _thaw(self)

    def reshape(self, batch_shape: Sequence[int]) -> TensorDict:
        """The same rows under other batch axes, one of which may be -1."""
        if not _is_shape(batch_shape, least=-1) or None in batch_shape:
            raise TypeError(f"batch_shape: expected sizes such as (-1, 8), got {batch_shape!r}.")
        old: Any = self.batch_shape
        sizes = list(batch_shape)
        if None not in old:  # An empty leaf could not work out the -1 by itself.
            if sizes.count(-1) == 1 and all(sizes):
                sizes[sizes.index(-1)] = math.prod(old) // -math.prod(sizes)
            if -1 in sizes or math.prod(sizes) != math.prod(old):
                raise ValueError(f"Cannot reshape the batch {old} to {tuple(batch_shape)}.")
        return _map(lambda _, leaf: leaves.reshape(leaf, len(old), sizes), self)

    @classmethod
    def stack(cls, items: Iterable[Mapping[str, Any]], axis: int = 0) -> TensorDict:
        """Joins `items` along a new batch axis."""
        return _join(items, axis, "stack")

    @classmethod
    def concat(cls, items: Iterable[Mapping[str, Any]], axis: int = 0) -> TensorDict:
        """Joins `items` along a batch axis that they have."""
        return _join(items, axis, "concat")

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list[TensorDict]:
        """Cuts a batch axis of known length into equal parts, or into parts of these sizes."""
        self._check_axis(axis)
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

    def _is_key(self, key: Any) -> bool:
        """Whether `key` names an entry, rather than rows."""
        if any(isinstance(part, str) for part in (key if isinstance(key, tuple) else (key,))):
            return True
        if isinstance(next(iter(self._entries), ""), str):  # Other keys would come first.
            return False
        try:
            return isinstance(key, numbers.Number) or key in self._entries
        except TypeError:  # An array or a slice.
            return False

    def _find(self, key: Any) -> tuple[Any, ...]:
        if key in self._entries:
            return (branches.keep_whole(key),)
        path = "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if found := branches.find(self, path):
            return found
        raise KeyError(f"{path!r} is not among {[name for name, _ in branches.named_leaves(self)]}")

    def _steps_to(self, key: Any) -> tuple[Any, ...]:
        """The keys that lead to the part that `key` names, which may be a new one."""
        if not branches.is_path(key) or key in self._entries:
            return (key,)
        if key in self:
            return self._find(key)
        return key if isinstance(key, tuple) else tuple(key.split("/"))

    def _shapes(self) -> list[leaves.Shape]:
        shapes = (leaves.shape(leaf) for _, leaf in branches.named_leaves(self))
        return [shape for shape in shapes if shape is not None]

    def _misfit(self, batch_shape: Sequence[int | None]) -> str | None:
        """Which leaf does not start with these axes, if any."""
        wanted = tuple(batch_shape)
        for path, leaf in branches.named_leaves(self):
            try:
                shape = leaves.shape(leaf)
            except ValueError:  # A ragged list.
                shape = None
            if shape is None or len(leaves.shared_axes([wanted, shape])) < len(wanted):
                got = "an unknown shape" if shape is None else shape
                return f"{path}: expected a shape that starts with {wanted}, got {got}."
        return None

    def _state(self, batch_shape: Sequence[int | None]) -> None:
        """Checks and records the batch shape, while this object is being made."""
        if not _is_shape(batch_shape):
            raise TypeError(f"batch_shape: expected sizes such as (32,), got {batch_shape!r}.")
        rank = len(batch_shape)
        # A size that is left open must still be the same in all leaves.
        first = next((shape[:rank] for shape in self._shapes()), ())
        if problem := self._misfit(batch_shape) or self._misfit(first):
            raise ValueError(problem)
        entries = {key: _stated(part, batch_shape) for key, part in self._entries.items()}
        event_rank = min(map(len, self._shapes()), default=rank) - rank
        object.__setattr__(self, "_entries", entries)
        object.__setattr__(self, "__class__", _stated_type(_plain_type(self), event_rank))

    def _with_entries(self, entries: Mapping[Any, Any]) -> TensorDict:
        return TensorDict(entries, self.batch_shape if isinstance(self, _Stated) else None)

    def _check_rank(self, rank: int) -> None:
        if isinstance(self, _Stated) and self._shapes() and rank > len(self.batch_shape):
            raise IndexError(f"The batch shape {self.batch_shape} has no axis {rank - 1}.")

    def _check_axis(self, axis: int, is_new: bool = False) -> None:
        if axis < 0:
            raise ValueError(f"axis counts batch axes from the front, so it cannot be {axis}.")
        self._check_rank(axis if is_new else axis + 1)


class _Stated(TensorDict):
    """One with a stated batch shape.

    TensorFlow and dm-tree rebuild a mapping from its type and items alone, and `tf.data` adds and
    drops batch axes. So the type records how many axes of the lowest-ranked leaf are not batch.
    """

    __slots__ = ()
    _plain: ClassVar[type[TensorDict]]
    _event_rank: ClassVar[int]

    @property
    def batch_shape(self) -> tuple[int | None, ...]:
        shapes = self._shapes()
        rank = min(map(len, shapes), default=0) - self._event_rank
        return leaves.shared_axes(shapes)[: max(rank, 0)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._plain, self._event_rank, self._entries)

    def __tf_flatten__(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(self._entries), tuple(self._entries.values())

    @classmethod
    def __tf_unflatten__(cls, keys: tuple[Any, ...], parts: tuple[Any, ...]) -> TensorDict:
        return cls(zip(keys, parts))

    def __tf_tracing_type__(self, context: Any) -> Any:
        """As a mere mapping, it would share a trace with one of another batch shape."""
        from tfpolicies._system import compat  # It imports TensorFlow.

        return compat.custom_nest_type(self, context)


@functools.cache
def _stated_type(plain: type[TensorDict], event_rank: int) -> type[TensorDict]:
    bases = (_Stated,) if plain is TensorDict else (plain, _Stated)
    members = {
        "__slots__": (),
        "__module__": plain.__module__,
        "_plain": plain,
        "_event_rank": event_rank,
    }
    return type(plain.__name__, bases, members)


def _plain_type(batch: TensorDict) -> type[TensorDict]:
    return batch._plain if isinstance(batch, _Stated) else type(batch)


def _unpickle(plain: type[TensorDict], event_rank: int, entries: dict[Any, Any]) -> TensorDict:
    return _stated_type(plain, event_rank)(entries)


def _is_shape(value: Any, least: int = 0) -> bool:
    is_sequence = isinstance(value, (tuple, list)) or type(value).__name__ == "TensorShape"
    return is_sequence and all(
        size is None or (isinstance(size, numbers.Integral) and int(size) >= least)
        for size in value
    )


def _child(node: Any, key: Any) -> Any:
    return node._entries[key] if isinstance(node, TensorDict) else node[key]


def _steps(key: Any) -> list[Any]:
    """The keys that a path spells. Any other key is one step."""
    if isinstance(key, tuple) and branches.is_path(key):
        return [step for part in key for step in _steps(part)]
    if not isinstance(key, str) or isinstance(key, branches.WholeKey):
        return [key]
    if "" in (steps := key.split("/")):
        raise ValueError(f"The key {key!r} has an empty part; TensorDict.from_nest keeps it whole.")
    return steps


def _under(path: Sequence[Any], value: Any) -> Any:
    """`value` inside a mapping for each key of the path."""
    return {path[0]: _under(path[1:], value)} if path else value


def _set(node: Any, path: Sequence[Any], value: Any) -> dict[Any, Any]:
    """The entries of `node`, with `value` at the end of the path."""
    key, *rest = path
    entries = dict(node.items())
    if rest:
        branch = entries.get(key, {})
        if not isinstance(branch, Mapping):
            raise ValueError(f"Cannot set {rest[0]!r} in {key!r}, which is no mapping.")
        value = _set(branch, rest, value)
    return {**entries, branches.keep_whole(key): value}


def _merge(key: Any, values: list[Any]) -> Any:
    """What stands under a key that these values were given for."""
    if len(values) == 1:
        return _freeze(values[0])
    if not all(isinstance(value, Mapping) for value in values):
        raise ValueError(f"The key {key!r} is given more than once.")
    return TensorDict(pair for value in values for pair in value.items())


def _freeze(node: Any, whole: bool = False) -> Any:
    """The same nest, with a `TensorDict` for each mapping. With `whole`, keys are not paths."""
    if isinstance(node, tuple):
        return branches.tuple_like(node, (_freeze(part, whole) for part in node))
    if isinstance(node, TensorDict) or not isinstance(node, Mapping):
        return node
    if whole:
        node = {branches.keep_whole(key): _freeze(part, whole) for key, part in node.items()}
    return TensorDict(node)


def _thaw(node: Any) -> Any:
    """The same nest, with a plain dict for each `TensorDict`."""
    if isinstance(node, TensorDict):
        return {branches.plain(key): _thaw(part) for key, part in node.items()}
    return branches.tuple_like(node, map(_thaw, node)) if isinstance(node, tuple) else node


def _stated(node: Any, batch_shape: Sequence[int | None]) -> Any:
    """The same nest, with this batch shape for each `TensorDict`."""
    if isinstance(node, tuple):
        return branches.tuple_like(node, (_stated(part, batch_shape) for part in node))
    return TensorDict(node, batch_shape) if isinstance(node, TensorDict) else node


def _only(node: Any, paths: list[tuple[Any, ...]]) -> Any:
    """The parts at these paths. Those taken from a tuple get their positions as string keys."""
    if () in paths:
        return node
    kept = {}
    for key, part in branches.children(node):
        if rest := [path[1:] for path in paths if path[0] == key]:
            kept[str(key) if isinstance(node, tuple) else key] = _only(part, rest)
    return kept


def _map(function: Callable[..., Any], node: Any, *others: Nest, path: str = "") -> Any:
    """`function(path, leaf, *other_leaves)` at every leaf; each branch keeps its type."""
    if isinstance(node, TensorDict):
        whole = any(isinstance(key, (branches.WholeKey, branches.WholeTuple)) for key in node)
        others = tuple(_keyed_like(other, whole) for other in others)
    for other in others:
        branches.require_alike(node, other, path)
    if not branches.is_branch(node):
        return function(path, node, *others)
    parts = {
        key: _map(
            function,
            part,
            *(each[key] for each in others),
            path=branches.below(path, branches.label(node, key)),
        )
        for key, part in branches.children(node)
    }
    if isinstance(node, tuple):
        return branches.tuple_like(node, parts.values())
    return type(node)(parts.items())


def _keyed_like(other: Any, whole: bool) -> Any:
    """A mapping's own keys in order, either whole or as paths; its branches wait their turn."""
    if isinstance(other, TensorDict) or not isinstance(other, Mapping):
        return other
    if not whole and any(map(branches.is_path, other)):
        return TensorDict(other)
    return {key: other[key] for key in sorted_keys(other)}


def _join(items: Iterable[Mapping[str, Any]], axis: int, name: str) -> TensorDict:
    nests = list(items)
    if not nests:
        raise ValueError(f"There is nothing to {name}.")
    first = TensorDict(nests[0])
    first._check_axis(axis, is_new=name == "stack")
    return _map(lambda path, *parts: leaves.join(name, parts, axis, path), first, *nests[1:])
