"""Turns other libraries' data sets into mappings of arrays. Neither library is imported."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import tree

from tfpolicies.specs import Nest

_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`


def from_dataset(dataset: Any, observation: Nest, names: Container[str]) -> dict[str, Nest]:
    """The named fields of a `tf.data.Dataset` of rows or batches, with these observation specs."""
    if int(dataset.cardinality()) == _INFINITE:
        raise ValueError(
            "logs: this data set never ends, and logs are read whole. Leave out its repeat(), or "
            "pass the pool that it draws from."
        )
    parts = list(dataset.as_numpy_iterator())
    if not parts or not isinstance(parts[0], Mapping) or "observation" not in parts[0]:
        raise ValueError(
            "logs: expected a data set of one or more dicts with an 'observation' and an 'action', "
            f"got {len(parts)} of {dataset.element_spec}."
        )
    parts = [{name: part[name] for name in part if name in names} for part in parts]
    leaf, spec = tree.flatten(parts[0]["observation"])[0], tree.flatten(observation)[0]
    return _joined(parts, np.stack if np.ndim(leaf) == len(spec.shape) else np.concatenate)


def from_minari(dataset: Any) -> dict[str, Nest]:
    """All the episodes of a `MinariDataset`, less each one's final observation."""
    parts = [
        {
            "observation": tree.map_structure(lambda leaf: leaf[:-1], episode.observations),
            "action": episode.actions,
            "reward": episode.rewards,
            "first": np.arange(len(episode.rewards)) == 0,
        }
        for episode in dataset.iterate_episodes()
    ]
    if not parts:
        raise ValueError("logs: the Minari data set has no episodes.")
    return _joined(parts, np.concatenate)


def _joined(parts: list[Any], join: Any) -> dict[str, Nest]:
    return dict(tree.map_structure(lambda *leaves: join(leaves), *parts))
