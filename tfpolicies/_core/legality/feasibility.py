"""Forbids every choice that would leave a later leaf of the action with no legal value.

This is bucket elimination (Dechter, 1999). Leaves are visited from last to first. What a leaf's
tables allow at all becomes one more mask for the latest leaf that indexes them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._core.legality.dependencies import Dependencies, Table


class Constraint(NamedTuple):
    """What is allowed.

    Attributes:
        table: Booleans.
        sources: What errors call the observation's leaves that they come from.
        is_checked: Whether the rows in which it allows nothing have been refused already.
    """

    table: Table
    sources: tuple[str, ...]
    is_checked: bool = False


def propagate(
    dependencies: Dependencies,
    masks: Mapping[int, Sequence[Constraint]],
    intervals: Mapping[int, Constraint],
    checks: rows.RowChecks,
    ranked: Collection[int] = (),
) -> dict[int, Table]:
    """One mask for each discrete leaf that has any, under which no draw can get stuck.

    An entry for a combination of parents that is itself forbidden allows everything, so that
    every head has something to choose. Rows that allow no whole action are refused.

    Args:
        dependencies: The action's leaves and their order.
        masks: For each discrete leaf, what it must satisfy; entries are `[*S, K]`.
        intervals: For each continuous leaf that has bounds, which entries hold a value.
        checks: Those of the rows.
        ranked: The leaves that take a different choice for each element, from one mask `[1, K]`.
    """
    buckets = {leaf: list(masks.get(leaf, ())) for leaf in dependencies.order}
    legal = {}
    for leaf in reversed(dependencies.order):
        problem = "allows no action; each needs at least one"
        if leaf in intervals:
            possible = _joined(dependencies, [intervals[leaf]])
        elif len(buckets[leaf]) == 1 and buckets[leaf][0].is_checked and leaf not in ranked:
            legal[leaf] = buckets[leaf][0].table
            continue
        elif buckets[leaf]:
            (parents, entries), sources, _ = _joined(dependencies, buckets[leaf])
            has_choice = tf.reduce_any(entries, axis=-1, keepdims=True)
            if leaf in ranked:
                places = dependencies.action.specs[leaf].size
                count = tf.reduce_sum(tf.cast(entries, tf.float32), axis=-1, keepdims=True)
                has_choice = count >= places
                problem = f"allows fewer items than the {places} that are ranked"
            legal[leaf] = Table(parents, entries | ~has_choice if parents else entries)
            element_axes = list(range(2 if parents else 1, entries.shape.rank))
            possible = Constraint(Table(parents, tf.reduce_all(has_choice, element_axes)), sources)
        else:
            continue
        if possible.table.parents:
            buckets[possible.table.parents[-1]].append(_as_mask(dependencies, possible))
        else:
            checks.add(possible.table.entries, f"{', '.join(possible.sources)}: a row {problem}.")
    return legal


def _joined(dependencies: Dependencies, constraints: Sequence[Constraint]) -> Constraint:
    """What they all allow, over all their parents in the order in which those are drawn."""
    used = {parent for each in constraints for parent in each.table.parents}
    parents = tuple(leaf for leaf in dependencies.order if leaf in used)
    entries, *others = (dependencies.spread(each.table, parents).entries for each in constraints)
    for other in others:
        entries &= other
    sources = dict.fromkeys(name for each in constraints for name in each.sources)
    return Constraint(Table(parents, entries), tuple(sources))


def _as_mask(dependencies: Dependencies, possible: Constraint) -> Constraint:
    """A table of single booleans, as a mask for its last parent over the others."""
    *earlier, last = possible.table.parents
    (count,) = dependencies.sizes([last])
    combinations = [possible.table.entries.shape[1] // count] if earlier else []
    shape = [-1, *combinations, *dependencies.action.specs[last].shape, count]
    return possible._replace(table=Table(tuple(earlier), tf.reshape(possible.table.entries, shape)))
