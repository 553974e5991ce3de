"""Holds actions to their space, and to the masks and bounds that a policy says it obeys."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfpolicies._core import choices, masks
from tfpolicies._core.dependencies import Dependencies
from tfpolicies.specs import Array, Nest
from tfpolicies.testing.contract_episode import Episode, expect


def expect_legal(
    episode: Episode, observations: Nest, actions: Nest, index: int, subject: str
) -> None:
    """Fails unless the leaf at `index` is legal in every row, given what its parents chose."""
    policy, observation, action = (
        episode.policy,
        episode.interface.observation,
        episode.interface.action,
    )
    path, spec, subject = (
        action.paths[index],
        action.specs[index],
        f"{subject}, {action.names[index]}",
    )
    observed, values = observation.flatten(observations), action.flatten(actions)
    dependencies = Dependencies(action, policy.parent_paths)
    expect(spec.contains(values[index]), f"{subject} is outside {spec}.")

    def places(leaf: int) -> Array:
        return np.asarray(choices.indices(values[leaf], action.specs[leaf]))

    def entry(table: Array, parents: Sequence[int]) -> Array:
        return table[(np.arange(len(table)), *(places(parent).ravel() for parent in parents))]

    restricted, bounded = policy.mask_paths, policy.bounds_paths
    if found := [i for i, at in enumerate(observation.paths) if restricted.get(at) == path]:
        parents, read = masks.table_reader(observation, found, dependencies, index, subject)
        table = np.reshape(
            read(observed), (-1, *dependencies.sizes(parents), *choices.exists(spec).shape)
        )
        legal = np.take_along_axis(entry(table, parents), places(index)[..., None], axis=-1)
        expect(legal, f"{subject} is one that the mask forbids.")
    for table, at in zip(observed, observation.paths, strict=True):
        if bounded.get(at) == path:
            is_table = table.ndim > 2 + len(spec.shape)
            pairs = entry(table, dependencies.table_parents(index) if is_table else ())
            low, high = np.moveaxis(pairs, 1, 0).astype(np.float32)
            value = values[index].astype(np.float32)
            expect((low <= value) & (value <= high), f"{subject} is outside its row's bounds.")
