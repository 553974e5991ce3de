"""What the observation allows each leaf of an action: its mask, its bounds, its entities."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import heads
from tfpolicies._core import choices
from tfpolicies._core.layout import BOUNDS_RULE, path_name
from tfpolicies._core.legality import feasibility
from tfpolicies._core.legality.bounds import ActionBounds, hold_a_value
from tfpolicies._core.legality.dependencies import Dependencies, Table
from tfpolicies._core.legality.feasibility import Constraint
from tfpolicies._core.legality.masks import Masks
from tfpolicies._core.rows import Rows
from tfpolicies.networks.sets import Entities
from tfpolicies.specs import Path, Spec

# One leaf's tables, by name. With the shapes of their entries, they are:
#   "features" [F], the only one that is always there;
#   "temperature" [1], "mask" [*S, K] and "bounds" [2, size];
#   "candidates" [K, D], the entities that a pointer or a ranking chooses among;
#   `chosen(parent)` [D], the entity that a parent points at.
Inputs = dict[str, Table]


def chosen(parent: int) -> str:
    """The name of the input that holds what this parent points at."""
    return f"chosen {parent}"


@dataclasses.dataclass(eq=False)
class Restrictions:
    """Reads masks, bounds and a pointer's entities for the leaves, which go by their index.

    Attributes:
        dependencies: Those of the action.
        masks: The observation's masks.
        bounds: The observation's bounds for actions.
        sets: For each leaf that chooses among entities, the path of its set.
        ranked: The leaves that are rankings.
    """

    dependencies: Dependencies
    masks: Masks
    bounds: ActionBounds
    sets: dict[int, Path]
    ranked: Collection[int]

    def add_to(self, inputs: dict[int, Inputs], rows: Rows, embeddings: Mapping[Any, Any]) -> None:
        """Completes each leaf's inputs. Choices that would leave a later leaf none are masked."""
        action = self.dependencies.action
        masks: dict[int, list[Constraint]] = {leaf: [] for leaf in inputs}
        for leaf, mask in enumerate(self.masks(rows.observation, rows.checks)):
            if mask is not None and leaf in inputs:
                table = Table(self.masks.parents[leaf], mask)
                masks[leaf].append(Constraint(table, (self.masks.names[leaf],), not table.parents))
        for leaf, path in self.sets.items():
            candidates, valid = _candidates(embeddings[path], action.specs[leaf])
            inputs[leaf]["candidates"] = Table((), candidates)
            name = path_name(("observation", *path, "valid"))
            masks[leaf].append(Constraint(Table((), valid), (name,)))
            for child, parents in enumerate(self.dependencies.parents):
                if leaf in parents and leaf not in self.ranked:
                    inputs[child][chosen(leaf)] = Table((leaf,), candidates)
        intervals = {}
        for leaf, table in self.bounds(rows.observation).items():
            inputs[leaf]["bounds"] = table
            has_room = Table(table.parents, hold_a_value(table.entries))
            source = BOUNDS_RULE.format(self.bounds.name(leaf))
            intervals[leaf] = Constraint(has_room, (source,))
        paths = [
            *self.masks.paths,
            *self.bounds.paths,
            *((*x, "valid") for x in self.sets.values()),
        ]
        read = (functools.reduce(operator.getitem, path, rows.observation) for path in paths)
        checks = rows.checks.about(read)
        legal = feasibility.propagate(self.dependencies, masks, intervals, checks, self.ranked)
        for leaf, mask in legal.items():
            inputs[leaf]["mask"] = mask


def find_set(
    head: heads.Head, spec: Spec, name: str, shapes: Mapping[Path, tuple[int, int]]
) -> Path | None:
    """The path of the set that the head chooses from, among sets of these `(slots, width)`."""
    if not isinstance(head, (heads.Pointer, heads.Ranking)):
        return None
    is_ranking = isinstance(head, heads.Ranking)
    if is_ranking and head.entities is False:
        return None
    found = [path for path in shapes if head.entities in (None, path, path_name(path), *path[-1:])]
    count = 0 if spec.is_continuous or not (is_ranking or spec.size == 1) else _count(spec)
    if is_ranking and head.entities is None:
        found = [path for path in found if count - spec.size <= shapes[path][0] <= count]
        if not found:
            return None
    if len(found) != 1:
        sets = list(map(path_name, shapes))
        raise ValueError(
            f"{name}: expected {type(head).__name__}(entities={head.entities!r}) to name one "
            f"branch whose preprocessor is a networks.SetEncoder; the policy has "
            f"{sets or 'none'}. One that is inside another layer, or has a `call` of its own, does "
            "not count."
        )
    slots = shapes[found[0]][0]
    if count < slots:
        raise ValueError(
            f"{name}: expected a {'Multi' * is_ranking}Discrete with a choice for each of the "
            f"{slots} slots of {path_name(found[0])!r}, got {spec}."
        )
    return found[0]


def _candidates(entities: Entities, spec: Spec) -> tuple[tf.Tensor, tf.Tensor]:
    """What each of the action's `K` choices stands for, `[N, K, D]`, and their mask `[N, ..., K]`.

    A choice beyond the set's slots is always valid, and is marked by a column of its own.
    """
    embeddings, valid = entities
    count, (slots, width) = _count(spec), embeddings.shape[1:]
    if extra := count - slots:
        marks = np.zeros((count, width + extra), np.float32)
        marks[slots:, width:] = np.eye(extra)
        embeddings = tf.pad(embeddings, [[0, 0], [0, extra], [0, extra]]) + marks
        valid = tf.pad(tf.cast(valid, tf.float32), [[0, 0], [0, extra]], constant_values=1) > 0
    return embeddings, tf.reshape(valid, [-1, *[1] * len(spec.shape), count])


def _count(spec: Spec) -> int:
    return int(choices.counts(spec).max())
