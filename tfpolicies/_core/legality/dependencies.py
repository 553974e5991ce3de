"""Which leaves of an action depend on which, and tables with an entry for each parent's choice."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfpolicies._core import choices
from tfpolicies._core.layout import Layout, find_leaves
from tfpolicies.specs import Key

# For each part of the action that has any, its parents.
DependsOn: TypeAlias = "Mapping[Any, Sequence[Key] | str | int] | None"


class Table(NamedTuple):
    """A mask or bounds that may differ with what earlier leaves chose.

    Attributes:
        parents: The indices of those leaves, each of which is one choice.
        entries: `[N, P, ...]`, where `P` counts their combinations in row-major order; or
            `[N, ...]` if there are no parents.
    """

    parents: tuple[int, ...]
    entries: tf.Tensor


class Dependencies:
    """The checked `depends_on` of an action. Leaves go by their index in the layout.

    Attributes:
        action: The action's layout.
        parents: Each leaf's parents, in the order in which they were given.
        order: All leaves, each after its parents.
    """

    def __init__(self, action: Layout, depends_on: DependsOn = None) -> None:
        if not isinstance(depends_on, (Mapping, type(None))):
            raise TypeError(
                f"depends_on: expected a dict like {{'amount': ['target']}}, got {depends_on!r}."
            )
        self.action = action
        self.parents: list[tuple[int, ...]] = [() for _ in action.specs]
        for key, given in (depends_on or {}).items():
            parents = [index for each in _keys(given, key) for index in self._find(each)]
            for child in self._find(key):
                self.parents[child] = tuple(dict.fromkeys([*self.parents[child], *parents]))
        try:
            self.order = topological_order(self.parents)
        except graphlib.CycleError as error:
            cycle = " -> ".join(action.names[index] for index in error.args[1])
            raise ValueError(f"depends_on: expected no cycle, got {cycle}.") from None
        for parent in {parent for parents in self.parents for parent in parents}:
            if action.specs[parent].dtype == np.float16:
                raise ValueError(
                    f"depends_on: {action.names[parent]} is float16, so the stored action is not "
                    "the value that its children saw. Make it float32."
                )

    def table_parents(self, leaf: int) -> tuple[int, ...]:
        """The leaf's parents that can index a table: those that are one integer."""
        specs = self.action.specs
        return tuple(
            parent
            for parent in self.parents[leaf]
            if specs[parent].size == 1 and not specs[parent].is_continuous
        )

    def sizes(self, leaves: Sequence[int]) -> tuple[int, ...]:
        """How many choices each of these one-integer leaves has."""
        return tuple(choices.counts(self.action.specs[leaf]).item() for leaf in leaves)

    def spread(self, table: Table, parents: tuple[int, ...]) -> Table:
        """The same table over `parents`, which hold its own in any order."""
        if parents == table.parents:
            return table
        sizes = self.sizes(parents)
        if not table.parents:
            repeated = np.zeros(math.prod(sizes), np.int32)
            return Table(parents, tf.gather(table.entries[:, None], repeated, axis=1))
        grid = dict(zip(parents, np.indices(sizes).reshape(len(sizes), -1), strict=True))
        places = np.ravel_multi_index([grid[p] for p in table.parents], self.sizes(table.parents))
        return Table(parents, tf.gather(table.entries, places.astype(np.int32), axis=1))

    def look_up(self, table: Table, rows: tf.Tensor, values: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """The entries `[M, ...]` of the table's `rows` `[M]`, for parents' values `[M, ...]`."""
        places = rows
        for parent, size in zip(table.parents, self.sizes(table.parents), strict=True):
            choice = choices.indices(values[parent], self.action.specs[parent])
            # A value outside the space scores -inf anyway, but must not crash the lookup.
            choice = tf.minimum(tf.maximum(tf.reshape(choice, [-1]), 0), size - 1)
            places = places * size + tf.cast(choice, tf.int32)
        entries = table.entries
        if table.parents:
            entries = tf.reshape(entries, [-1, *entries.shape[2:]])
        return tf.gather(entries, places)

    def _find(self, key: Key) -> list[int]:
        found = find_leaves(self.action, key, "depends_on")
        return [index for index in found if self.action.specs[index].size]


def topological_order(parents: Sequence[Sequence[int]]) -> list[int]:
    """The indices, each after its parents. Raises `graphlib.CycleError` if there is no way."""
    return list(graphlib.TopologicalSorter(dict(enumerate(parents))).static_order())


def _keys(given: object, child: Key) -> Sequence[Key]:
    if isinstance(given, (str, int)):
        return [given]
    if not isinstance(given, (list, tuple)):  # Their order is that of a table's axes.
        raise TypeError(f"depends_on: expected a list of parents for {child!r}, got {given!r}.")
    return given
