"""A ring of experience that knows its episodes."""

from __future__ import annotations

import pathlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import tree

from tfpolicies._core.layout import Layout, as_array
from tfpolicies._system import checks, files, forks
from tfpolicies._system.files import PathLike
from tfpolicies.replay import archive, episodes, ring, transitions
from tfpolicies.replay.contents import Contents
from tfpolicies.replay.hindsight import ACHIEVED, Hindsight, relabel, require_fields
from tfpolicies.replay.priorities import Priorities, read_priorities
from tfpolicies.specs import Array, Nest, Space, Spec

__all__ = ["ReplayPool"]

# A pool that release 0.1 pickled names its layout's class under this module.
sys.modules.setdefault("tfpolicies.layout", sys.modules[Layout.__module__])

Seed: TypeAlias = int | np.random.Generator | None
_Pool = TypeVar("_Pool", bound="ReplayPool")

TIME_LIMIT_FIELDS = ("truncated", "truncations", "timeouts")
END_FIELDS = ("terminated", "terminations", "terminals", "done", "dones", *TIME_LIMIT_FIELDS)
_FLAG = Spec((), np.bool_)
_STREAM = Spec((), np.int64)


class ReplayPool:
    """Keeps the newest `capacity` rows of experience, each field in its own dtype.

    Batches are copies: NumPy arrays in plain dicts and tuples, shaped like `fields`. A `seed` is
    `None`, an int or a `numpy.random.Generator`. With `episode_indices=True` a batch also has
    `episode_index_forwards` and `episode_index_backwards`: how many stored steps of its episode
    come before and after each row.

    With `prioritized=True`, rows are drawn in proportion to what `set_priorities` gave them. The
    batch then also has each row's `row_id`, and the importance `weight` of each draw, float32
    `[batch_size]`, which is `1 / (len(pool) * its chance)`.

    A picture or a frame of a stack that repeats from one step to the next is stored once.

    A dataset may be read while rows are added. Any other use from several threads needs a lock.

    Args:
        fields: A nest of spaces that describes one row, usually a dict.
        capacity: The most rows to keep.
    """

    def __init__(self, fields: Space, capacity: int) -> None:
        capacity = checks.integer(capacity, "capacity")
        self._layout = layout = Layout(fields, "rows")
        if not layout.specs:
            raise ValueError("fields must hold at least one space.")
        try:
            self._ring = ring.Ring(layout.specs, capacity)
        except (MemoryError, ValueError) as error:
            size = capacity * ring.row_bytes(layout.specs)
            raise ValueError(f"capacity {capacity} needs {size} bytes: too much memory.") from error
        self._end_leaves = [
            leaf
            for leaf, path in enumerate(layout.paths)
            if len(path) == 1 and path[0] in END_FIELDS and layout.specs[leaf].size == 1
        ]
        self._contents = Contents(layout, self._ring)
        self._episode_index: episodes.Episodes | None = None  # Made for the first hindsight.
        self._lock = threading.Lock()  # tf.data reads from a thread of its own.

    @classmethod
    def for_transitions(
        cls, observation_space: Space, action_space: Space, capacity: int | None = None
    ) -> ReplayPool:
        """A pool with the fields that off-policy learners use.

        They are `observation`, `action`, `reward`, `next_observation`, `terminated` and
        `truncated`. By default it keeps a million rows, or as many as would fit in 8 GiB
        if they shared no frames.
        """
        fields = {
            **dict.fromkeys(("observation", "next_observation"), observation_space),
            **dict.fromkeys(("terminated", "truncated"), _FLAG),
            "action": action_space,
            "reward": Spec(),
        }
        if capacity is None:
            capacity = min(10**6, 8 * 2**30 // ring.row_bytes(Layout(fields, "rows").specs))
        return cls(fields, capacity)

    @property
    def fields(self) -> Nest:
        """The nest of specs of one row."""
        return self._layout.unflatten(self._layout.specs)

    @property
    def capacity(self) -> int:
        """The most rows that the pool keeps."""
        return self._ring.capacity

    @property
    def nbytes(self) -> int:
        """The memory that the full pool takes, if its rows share frames as those so far do."""
        priorities = self._contents.priorities
        return self._ring.nbytes + (priorities.nbytes if priorities else 0)

    def __len__(self) -> int:
        return self._ring.size

    def __repr__(self) -> str:
        return f"ReplayPool({len(self)} of {self.capacity} rows, fields={self.fields})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_contents" not in state:  # As releases 0.1 and 0.2 pickled it.
            parts = [state[name] for name in ("_layout", "_ring", "_tails", "_saved", "_last_file")]
            state["_contents"] = Contents(*parts)
            state["_contents"].priorities = state.get("_ring_priorities")
        # A learner restores its pool in place, where an index of the old rows would remain.
        vars(self).update(state, _episode_index=None, _lock=threading.Lock())

    def add_samples(
        self,
        rows: Nest,
        episode_ends: npt.ArrayLike | None = None,
        streams: npt.ArrayLike | None = None,
    ) -> None:
        """Appends rows. Each goes on with its stream's episode.

        Floats may be rounded to their field's dtype; any other cast that changes a value is
        refused. Bounds and NaNs are not checked.

        Args:
            rows: `[n, ...]` for each field. `n` may exceed the capacity.
            episode_ends: bool `[n]`. Default: wherever a field named `terminated`, `truncated`,
                `done`, `terminals`, `timeouts`, `dones`, `terminations` or `truncations` is set.
            streams: int `[n]`, the environment that wrote each row. Default: all 0.
        """
        leaves = self._contents.checked(rows)
        ends, writers = self._ends(leaves), np.zeros(len(leaves[0]), np.int64)
        if episode_ends is not None:
            ends = _per_row(episode_ends, _FLAG, "episode_ends", len(ends))
        if streams is not None:
            writers = _per_row(streams, _STREAM, "streams", len(ends))
        self._append(leaves, ends, writers)

    def add_rollout(self, rollout: Mapping[str, Nest]) -> None:
        """Appends what `learners.Collector.collect` returned, with a stream for each environment.

        Entries that are not fields of the pool are left out, and so are the steps that are not
        `valid`. If the rollout has `first`, a stream that starts with it starts a new episode.

        Args:
            rollout: `[T, num_envs, ...]` for each field, and for `terminated` and `truncated`.
        """
        names = transitions.field_names(self._layout)
        if missing := [name for name in (*names, "terminated", "truncated") if name not in rollout]:
            raise ValueError(f"rollout/{missing[0]} is missing: it has {list(rollout)}.")
        leaves, batch_shape = self._layout.arrays({name: rollout[name] for name in names})
        if len(batch_shape) != 2:
            raise ValueError(f"rollout: expected batch shape (T, num_envs), got {batch_shape}.")
        valid = np.asarray(rollout["valid"] if "valid" in rollout else np.ones(batch_shape), bool)
        ends = np.logical_or(rollout["terminated"], rollout["truncated"])
        rows, streams = [leaf[valid] for leaf in leaves], np.nonzero(valid)[1]
        if "first" in rollout and len(valid):  # The environments may have been restarted.
            for stream in np.flatnonzero(rollout["first"][0]).tolist():
                self._contents.tails.pop(stream, None)
        if type(self).add_samples is ReplayPool.add_samples:  # It would only check them again.
            self._append(rows, ends[valid], streams)
        else:
            self.add_samples(self._layout.unflatten(rows), ends[valid], streams)

    def add_path(self, episode: Nest) -> None:
        """Appends a whole episode, `[T, ...]`, apart from every stream."""
        leaves = self._contents.checked(episode)
        ends = self._ends(leaves)
        with self._lock:
            self._ring.append(leaves, ring.link(ends, np.zeros(len(ends), np.int64), 0, {}))

    def end_episodes(self) -> None:
        """Ends every stream's episode at its newest row, as when environments restart."""
        self._contents.tails.clear()

    def set_priorities(self, row_ids: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets how often rows come in `prioritized` batches. A new row has the largest so far.

        Args:
            row_ids: A batch's `row_id`, which counts the rows that were ever added, from 0. Rows
                that have been overwritten since are ignored.
            priorities: A number from 0 on for each, or one for all. New rows get at least 1.
        """
        checked = read_priorities(row_ids, priorities, self._ring.written)
        with self._lock:
            self._made_priorities().set(*checked)

    def random_batch(
        self,
        batch_size: int,
        seed: Seed = None,
        *,
        episode_indices: bool = False,
        prioritized: bool = False,
    ) -> Nest:
        """`[batch_size, ...]` rows, drawn with replacement; by default uniformly."""
        slots, weights = self._draw_slots(batch_size, _generator(seed), prioritized)
        return self._with_row_ids(self._batch(slots, episode_indices), slots, weights)

    def last_n_batch(self, n: int, *, episode_indices: bool = False) -> Nest:
        """The newest `min(n, len(pool))` rows, oldest first."""
        count = min(checks.integer(n, "n", least=0), len(self))
        return self._batch(self._ring.newest_slots(count), episode_indices)

    def batch_by_indices(self, indices: npt.ArrayLike, *, episode_indices: bool = False) -> Nest:
        """The rows `[*indices.shape, ...]`. Index 0 is the oldest row and -1 the newest."""
        array, size = np.asarray(indices), len(self)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, got {array.dtype}.")
        if (outside := (array < -size) | (array >= size)).any():
            raise ValueError(f"Index {array[outside][0]} is outside a pool of {size} rows.")
        serials = array.astype(np.int64) % max(size, 1) + (self._ring.written - size)
        return self._batch(np.asarray(serials % self.capacity), episode_indices)

    def episode_indices(self) -> tuple[Array, Array, Array]:
        """Sorts the rows by episode, however their streams were interleaved.

        Returns:
            All indices for `batch_by_indices`, episode after episode; each episode's length; and
            whether its first step is still stored and no later step can join it.
        """
        order, lengths, has_start, has_end = episodes.by_episode(self._ring, self._contents.tails)
        return order, lengths, has_start & has_end

    def random_sequence_batch(
        self,
        batch_size: int,
        length: int,
        seed: Seed = None,
        *,
        burn_in: int | None = None,
        recency: float = 0.0,
        prioritized: bool = False,
        hindsight: Hindsight | None = None,
    ) -> Nest:
        """Consecutive steps `[batch_size, length, ...]`, from uniformly drawn rows on.

        A sequence stops at its episode's end or its stream's newest row, and is padded by
        repeating that row. The batch also has two bool `[batch_size, length]` arrays: `valid`
        is false on padding, and `first` is true on an episode's first step.

        With a `burn_in`, which may be 0, a sequence lies around the drawn row, and within the
        episode where that is long enough. That many earlier steps come before it, to warm up a
        memory, with padding in front where there are fewer. The batch then has each step's float32
        `share` in a loss: 0 for burn-in and padding, and else a weight under which all stored
        steps count alike. The other keyword arguments are those of `random_n_step_batch`.
        """
        length, random = checks.integer(length, "length"), _generator(seed)
        self._require_room("valid", "first")
        drawn, weights = self._draw_slots(batch_size, random, prioritized, recency)
        if burn_in is None:
            slots, valid = episodes.windows(self._ring, drawn, length)
        else:
            burn_in = checks.integer(burn_in, "burn_in", least=0)
            self._require_room("share")
            slots, valid, frequencies = episodes.windows_around(
                self._ring, drawn, length, burn_in, random
            )
        batch = self._sequences_at(slots, valid, random, hindsight, burn_in or 0)
        batch["first"] = valid & self._ring.is_first(slots)
        if burn_in is not None:
            counts = valid & (np.arange(-burn_in, length) >= 0)
            batch["share"] = np.float32(counts / np.where(counts, frequencies, 1))
        return self._with_row_ids(batch, slots, weights)

    def random_n_step_batch(
        self,
        batch_size: int,
        n: int,
        gamma: float,
        seed: Seed = None,
        *,
        reward: str = "reward",
        next_observation: str = "next_observation",
        terminated: str = "terminated",
        truncated: str | None = "truncated",
        recency: float = 0.0,
        prioritized: bool = False,
        hindsight: Hindsight | None = None,
    ) -> Nest:
        """`[batch_size, ...]` transitions that span up to `n` steps of one episode.

        `reward` is the discounted sum. `next_observation`, `terminated` and `truncated` come from
        the last step, and all other fields from the first. The batch also has `discount`, float32
        `[batch_size]`, which is `gamma ** steps * (1 - terminated)`.

        `recency` favours new rows: the density of a first step is `position ** recency`, where
        the position runs from 0 at the oldest row to 1 at the newest. With `prioritized` it
        multiplies the priorities, and `weight` undoes only those. `hindsight` gives transitions
        other goals. The other keyword arguments name the fields.
        Pass `truncated=None` if there is no such field.
        """
        n = checks.integer(n, "n")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, got {gamma}.")
        self._require_room("discount")
        names = transitions.Names(reward, next_observation, terminated, truncated)
        random = _generator(seed)
        starts, weights = self._draw_slots(batch_size, random, prioritized, recency)
        if hindsight is None:
            batch = transitions.from_ring(self._ring, self._layout, names, starts, n, gamma)
        elif names != transitions.Names():
            raise ValueError(f"hindsight: expected the fields' usual names, got {tuple(names)}.")
        else:
            self._require_room("valid")
            steps = self._sequences_at(*episodes.windows(self._ring, starts, n), random, hindsight)
            batch = transitions.from_sequences(steps, gamma)
        return self._with_row_ids(batch, starts, weights)

    def as_dataset(
        self,
        batch_size: int,
        seed: Seed = None,
        *,
        sample: Callable[..., Nest] | None = None,
    ) -> Any:
        """An endless `tf.data.Dataset` of random batches, which sees rows added later.

        Args:
            batch_size: Rows or sequences in a batch.
            seed: With an int, every iterator gives the same batches.
            sample: Called as `sample(batch_size, seed=generator)`. Default: `random_batch`.
                For example, `functools.partial(pool.random_sequence_batch, length=16)`.
        """
        import tensorflow as tf

        draw = sample or self.random_batch
        _generator(seed)
        signature = tree.map_structure(
            lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), draw(batch_size, seed=0)
        )

        def batches() -> Iterator[Nest]:
            generator = _generator(seed)
            while True:
                with self._lock:
                    batch = draw(batch_size, seed=generator)
                yield batch

        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
        return dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))

    def save(self, path: PathLike) -> None:
        """Writes the whole pool to one file, atomically."""
        self._contents.save(path, len(self))

    def save_latest_experience(self, path: PathLike) -> None:
        """Writes only the stored rows that are new since the last save of either kind.

        A learner's checkpoint is no such save.
        """
        self._contents.save(path, min(self._ring.written - self._contents.saved[1], len(self)))

    @classmethod
    def load(cls, path: PathLike) -> ReplayPool:
        """The pool that `save` wrote: the same seed gives the same batch, and episodes go on."""
        whole = archive.read(path := files.expand(path))
        if whole.header.rows < whole.header.stored:
            raise ValueError(f"{path} holds only part of a pool; read it with load_experience.")
        try:
            pool = empty_like(cls, whole, path)
        except MemoryError as error:  # A file from anywhere may declare any capacity.
            raise ValueError(str(error)) from None
        pool._contents.restore(whole, [whole])
        return pool

    def load_experience(self, path: PathLike) -> None:
        """Appends the rows of one of our files, or of a gzipped pickle from softlearning.

        Episodes that span consecutive files of one pool are joined when the files are read in
        order. `add_samples` never goes on with an episode that was read here. The rows count as
        new ones, without their priorities.

        A pickle must have protocol 3 or later, and only numeric arrays and plain containers. A
        field is found under its own name or under softlearning's, such as `terminals`. Episodes
        follow `terminals` and `episode_index_forwards`, and `truncated` is set where one ends
        without `terminals`.
        """
        with self._lock:
            self._contents.append_file(files.expand(path))

    def _append(self, leaves: list[Array], ends: Array, streams: Array) -> None:
        with self._lock:
            links = ring.link(ends, streams, self._ring.written, self._contents.tails)
            self._ring.append(leaves, links)

    def _require_room(self, *added: str) -> None:
        """Refuses fields beside which a batch could not have these keys."""
        if not isinstance(self._layout.nest, dict):
            raise TypeError(f"This batch adds the keys {added}, so fields must be a dict.")
        for name in filter(self._layout.nest.__contains__, added):
            raise ValueError(f"This batch adds the key {name!r}; rename that field.")

    def _ends(self, leaves: list[Array]) -> Array:
        ends = np.zeros(len(leaves[0]), bool)
        for leaf in self._end_leaves:
            ends = np.logical_or(ends, leaves[leaf].ravel())
        return ends

    def _made_priorities(self) -> Priorities:
        self._contents.priorities = self._contents.priorities or Priorities(self._ring)
        return self._contents.priorities

    def _draw_slots(
        self, batch_size: int, random: np.random.Generator, prioritized: bool, recency: float = 0.0
    ) -> tuple[Array, Array | None]:
        """Slots, and their importance weights if they are drawn by priority."""
        batch_size = checks.integer(batch_size, "batch_size")
        if not 0 <= recency < np.inf:
            raise ValueError(f"recency must be finite and not negative, got {recency}.")
        if not self._ring.size:
            raise ValueError("The pool is empty; add rows before sampling.")
        if prioritized:
            return self._made_priorities().draw(batch_size, random, recency)
        if recency:
            return self._ring.recent_slots(batch_size, recency, random), None
        return random.integers(self._ring.size, size=batch_size), None

    def _with_row_ids(self, batch: Nest, slots: Array, weights: Array | None) -> Nest:
        if weights is None:
            return batch
        self._require_room("row_id", "weight")
        return {**batch, "row_id": self._ring.serials(slots), "weight": weights.astype(np.float32)}

    def _sequences_at(
        self,
        slots: Array,
        valid: Array,
        random: np.random.Generator,
        hindsight: Hindsight | None,
        burn_in: int = 0,
    ) -> dict[str, Nest]:
        steps = {**self._batch(slots), "valid": valid}
        if hindsight is not None:
            require_fields(hindsight, self._layout)
            self._episode_index = self._episode_index or episodes.Episodes(self._ring)
            chances, fractions = random.random((2, len(slots)))
            fractions = np.ones(len(slots)) if hindsight.strategy == "final" else fractions
            sources = self._episode_index.later(slots[:, burn_in], fractions)
            achieved = self._layout.unflatten(self._ring.columns)["next_observation"][ACHIEVED]
            goals = tree.map_structure(lambda column: column[sources], achieved)
            relabel(hindsight, steps, goals, chances < hindsight.share, burn_in)
        return steps

    def _batch(self, slots: Array, episode_indices: bool = False) -> Nest:
        batch = self._layout.unflatten(self._ring.take(slots))
        if episode_indices:
            moves = {
                "episode_index_forwards": self._ring.preceding,
                "episode_index_backwards": self._ring.following,
            }
            self._require_room(*moves)
            for name, move in moves.items():
                batch[name] = episodes.count_steps(self._ring, slots, move)
        return batch


def contents_of(pool: ReplayPool) -> Contents:
    """For a checkpoint."""
    return pool._contents


def empty_like(kind: type[_Pool], stored: archive.Archive, path: pathlib.Path) -> _Pool:
    """A pool with the fields and the capacity of the one in a file, which errors name."""
    try:
        return kind(stored.layout.nest, stored.header.capacity)
    except ValueError as error:
        is_too_large = isinstance(error.__cause__, MemoryError)
        raise (MemoryError if is_too_large else ValueError)(f"{path}: {error}") from None


def _generator(seed: Seed) -> np.random.Generator:
    if seed is None:
        return forks.fresh_random()
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(
        checks.integer(seed, "seed (unless a NumPy Generator or None)", least=0)
    )


def _per_row(value: npt.ArrayLike, spec: Spec, name: str, rows: int) -> Array:
    array = as_array(value, spec, name)
    if array.shape != (rows,):
        raise ValueError(f"{name}: expected shape ({rows},), one a row, got {array.shape}.")
    return array
