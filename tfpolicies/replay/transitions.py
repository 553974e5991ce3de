"""Joins up to `n` steps of an episode into one transition."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tree

from tfpolicies._core.layout import Layout
from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array, Nest, Spec


class Names(NamedTuple):
    """What the pool calls the fields that come from more than the first step."""

    reward: str = "reward"
    next_observation: str = "next_observation"
    terminated: str = "terminated"
    truncated: str | None = "truncated"


def from_ring(
    ring: Ring, layout: Layout, names: Names, starts: Array, n: int, gamma: float
) -> dict[str, Nest]:
    """The transitions `[B]` from the slots `starts` on. Only the rows that count are copied."""
    paid = leaf(layout, names.reward)
    flags = [name for name in (names.terminated, names.truncated) if name is not None]
    stops = [leaf(layout, name, size=1) for name in flags]
    latest = field(layout, names.next_observation) + stops
    columns = ring.columns
    last, total = starts, columns[paid].take(starts, 0)
    discount: Any = gamma
    dtype = total.dtype if total.dtype.kind == "f" else np.float32
    for step in range(1, n):
        later = ring.following(last)
        moves = later != last
        for index in stops:
            moves &= columns[index][last].reshape(-1) == 0
        if not moves.any():
            break
        last, discount = np.where(moves, later, last), np.where(moves, discount * gamma, discount)
        total = total.astype(np.float64, copy=False)
        total[moves] += gamma**step * columns[paid][last[moves]].astype(np.float64)
    total = total.astype(dtype, copy=False)
    leaves = [
        total if index == paid else column.take(last if index in latest else starts, 0)
        for index, column in enumerate(columns)
    ]
    batch = layout.unflatten(leaves)
    batch["discount"] = np.logical_not(leaves[stops[0]].ravel()) * np.float32(discount)
    return batch


def from_sequences(sequences: dict[str, Nest], gamma: float) -> dict[str, Nest]:
    """One transition for each sequence `[B, n]`, whose steps are `valid` up to some point."""
    steps = dict(sequences)
    stops = np.logical_or(steps["terminated"], steps["truncated"])
    counted = steps.pop("valid") & (stops.cumsum(axis=1) == stops)
    lengths, reward = counted.sum(axis=1), steps["reward"]
    batch = tree.map_structure(lambda leaf: leaf[:, 0], steps)
    for name in ("next_observation", "terminated", "truncated"):
        batch[name] = tree.map_structure(lambda x: x[np.arange(len(x)), lengths - 1], steps[name])
    discounts = gamma ** np.arange(counted.shape[1])
    batch["reward"] = (np.where(counted, reward, 0) @ discounts).astype(reward.dtype)
    batch["discount"] = np.logical_not(batch["terminated"]) * (gamma**lengths).astype(np.float32)
    return batch


def field_names(layout: Layout) -> list[str]:
    """The names of the fields; none unless they are a dict."""
    return list(layout.nest) if isinstance(layout.nest, dict) else []


def field(layout: Layout, name: str) -> list[int]:
    """The indices of a field's leaves."""
    if name not in field_names(layout):
        raise ValueError(f"The pool has no field {name!r}; it has {field_names(layout)}.")
    return [index for index, path in enumerate(layout.paths) if path[0] == name]


def leaf(layout: Layout, name: str, size: int | None = None) -> int:
    """The index of a field that must be one array, and of `size` numbers if that is given."""
    leaves, spec = field(layout, name), layout.nest[name]
    if not isinstance(spec, Spec) or size not in (None, spec.size):
        wanted = "one array" if size is None else "one flag a row"
        raise ValueError(f"The field {name!r} must be {wanted}, got {spec}.")
    return leaves[0]
