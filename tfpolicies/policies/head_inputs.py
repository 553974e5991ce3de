"""Gathers what each leaf of an action is made from: features, temperature, mask and bounds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfpolicies._core import action_bounds, feasibility
from tfpolicies._core.dependencies import Dependencies, Table
from tfpolicies._core.feasibility import Constraint
from tfpolicies._core.layout import BOUNDS_RULE, path_name
from tfpolicies._core.masks import Masks
from tfpolicies._core.rows import Rows
from tfpolicies.policies import pointing
from tfpolicies.specs import Path

# One leaf's tables, by name. With the shapes of their entries, they are:
#   "features" [F], the only one that is always there;
#   "temperature" [1], "mask" [*S, K] and "bounds" [2, size];
#   "candidates" [K, D], the entities that a pointer chooses among;
#   `chosen(parent)` [D], the entity that a parent points at.
Inputs = dict[str, Table]


def chosen(parent: int) -> str:
    """The name of the input that holds what this parent points at."""
    return f"chosen {parent}"


@dataclasses.dataclass(eq=False)
class HeadInputs:
    """Reads each leaf's `Inputs` from the rows and the trunk's embeddings. Leaves go by index.

    Attributes:
        dependencies: Those of the action.
        masks: The observation's masks.
        bounds: The observation's bounds for actions.
        embeddings: The name of the embedding that each leaf with a head reads.
        sets: For each leaf with a pointer head, the path of its set.
    """

    dependencies: Dependencies
    masks: Masks
    bounds: action_bounds.ActionBounds
    embeddings: dict[int, str | None]
    sets: dict[int, Path]

    def __call__(self, rows: Rows, embeddings: Mapping[Any, Any]) -> dict[int, Inputs]:
        action = self.dependencies.action
        inputs = {i: {"features": Table((), embeddings[key])} for i, key in self.embeddings.items()}
        if isinstance(rows.temperature, (dict, tuple)):
            temperatures = action.flatten(rows.temperature)
        else:
            temperatures = [rows.temperature] * len(action.specs)
        for leaf, own in inputs.items():
            if temperatures[leaf] is not None:
                own["temperature"] = Table((), temperatures[leaf][:, None])

        masks: dict[int, list[Constraint]] = {leaf: [] for leaf in inputs}
        for leaf, mask in enumerate(self.masks(rows.observation, rows.checks)):
            if mask is not None and leaf in inputs:
                table = Table(self.masks.parents[leaf], mask)
                masks[leaf].append(Constraint(table, (self.masks.names[leaf],), not table.parents))
        for leaf, path in self.sets.items():
            candidates, valid = pointing.candidates(embeddings[path], action.specs[leaf])
            inputs[leaf]["candidates"] = Table((), candidates)
            name = path_name(("observation", *path, "valid"))
            masks[leaf].append(Constraint(Table((), valid), (name,)))
            for child, parents in enumerate(self.dependencies.parents):
                if leaf in parents:
                    inputs[child][chosen(leaf)] = Table((leaf,), candidates)
        intervals = {}
        for leaf, table in self.bounds(rows.observation).items():
            inputs[leaf]["bounds"] = table
            has_room = Table(table.parents, action_bounds.hold_a_value(table.entries))
            source = BOUNDS_RULE.format(self.bounds.name(leaf))
            intervals[leaf] = Constraint(has_room, (source,))
        legal = feasibility.propagate(self.dependencies, masks, intervals, rows.checks)
        for leaf, mask in legal.items():
            inputs[leaf]["mask"] = mask
        return inputs
