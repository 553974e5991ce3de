"""Finds the bounds of continuous actions inside an observation."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfpolicies._core.layout import Layout, find_branch, path_name
from tfpolicies._core.legality.dependencies import Dependencies, Table
from tfpolicies.specs import Key, Nest, Path, Spec

_FLOAT32 = np.finfo(np.float32)


class ActionBounds:
    """Pairs each continuous action leaf with its bounds in the observation, if it has any.

    The bounds are a nest like the action, in which any leaf may be left out. For an action of
    shape `S` they are `[2, *S]`, low and then high, after an axis for each parent if they are a
    table.

    Attributes:
        paths: The path of each observation leaf that holds bounds, and of its action leaf.
        parents: For each action leaf that has bounds, the leaves that index them.
    """

    def __init__(self, observation: Layout, dependencies: Dependencies, key: Key | None) -> None:
        self._observation, self._action = observation, dependencies.action
        self._sources: dict[int, int] = {}
        self.paths: dict[Path, Path] = {}
        self.parents: dict[int, tuple[int, ...]] = {}
        if key is None:
            return
        root = find_branch(observation, key, "bounds_key")
        for source, path in enumerate(observation.paths):
            if path[: len(root)] != root:
                continue
            leaf = self._bounded_leaf(path[len(root) :], observation.names[source])
            self.paths[path], self._sources[leaf] = self._action.paths[leaf], source
            self.parents[leaf] = self._table_parents(leaf, source, dependencies)

    def __call__(self, observation: Nest) -> dict[int, Table]:
        """For each action leaf that has them, its bounds as entries of `read_pairs`."""
        leaves, tables = self._observation.flatten(observation), {}
        for leaf, source in self._sources.items():
            spec, parents = self._observation.specs[source], self.parents[leaf]
            pairs = read_pairs(leaves[source], spec, self._action.specs[leaf])
            tables[leaf] = Table(parents, pairs if parents else pairs[:, 0])
        return tables

    def name(self, leaf: int) -> str:
        """What errors call the bounds of this action leaf."""
        return self._observation.names[self._sources[leaf]]

    def _bounded_leaf(self, path: Path, name: str) -> int:
        action = self._action
        continuous = [
            at for at, spec in zip(action.paths, action.specs) if spec.is_continuous and spec.size
        ]
        if path not in continuous:
            places = [path_name((action.name, *each)) for each in continuous]
            raise ValueError(
                f"bounds_key: {name} bounds no continuous action: expected a nest like the "
                f"action, whose continuous leaves are {places}."
            )
        leaf = action.paths.index(path)
        if action.specs[leaf].dtype == np.float16:
            raise ValueError(
                f"bounds_key: {action.names[leaf]} is float16, and rounding would take it out of "
                "its bounds. Make it float32."
            )
        return leaf

    def _table_parents(self, leaf: int, source: int, dependencies: Dependencies) -> tuple[int, ...]:
        spec, parents = self._observation.specs[source], dependencies.table_parents(leaf)
        plain = (2, *self._action.specs[leaf].shape)
        table = (*dependencies.sizes(parents), *plain)
        if spec.kind != "box" or spec.shape not in (plain, table):
            shapes = f"{plain}, or {table} for each parent's choice," if parents else f"{plain}"
            raise ValueError(
                f"{self.name(leaf)}: expected a Box of shape {shapes} that holds low and then high "
                f"for {self._action.names[leaf]}, got {spec}."
            )
        return () if spec.shape == plain else parents


def read_pairs(bounds: tf.Tensor, spec: Spec, action: Spec) -> tf.Tensor:
    """Rows of bounds as float32 `[N, P, 2, action.size]`, cut to the action's own.

    Where the two do not overlap, low is then above high.
    """
    count = spec.size // (2 * action.size)
    pairs = tf.reshape(tf.cast(bounds, tf.float32), [-1, count, 2, action.size])
    low, high = tf.unstack(pairs, num=2, axis=-2)
    if not np.can_cast(spec.dtype, np.float32):
        low, high = _moved_inwards(low, high)
    with np.errstate(over="ignore"):
        least, most = (each.ravel().astype(np.float32) for each in (action.low, action.high))
    return tf.stack([tf.maximum(low, least), tf.minimum(high, most)], axis=-2)


def hold_a_value(pairs: tf.Tensor) -> tf.Tensor:
    """Whether bounds `[..., 2, size]` leave a value. NaN passes, since it is refused elsewhere."""
    low, high = tf.unstack(pairs, num=2, axis=-2)
    return ~tf.reduce_any(low > high, axis=-1)


def _moved_inwards(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Bounds that were rounded to float32, moved so that they lie inside the true ones."""
    room = tf.maximum(high / 2 - low / 2, 0.0)
    inner_low = low + tf.minimum(tf.abs(low) * _FLOAT32.eps, room)
    inner_high = high - tf.minimum(tf.abs(high) * _FLOAT32.eps, room)
    # Rounding must not make the two cross, nor mend a pair that came crossed.
    return tf.where(low > high, low, tf.minimum(inner_low, inner_high)), inner_high
