"""Joins up to `n` steps of an episode into one transition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tree

from tfpolicies._core.layout import Layout
from tfpolicies.replay import inputs
from tfpolicies.replay.frames import Column
from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array, Nest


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
    paid = inputs.leaf(layout, names.reward)
    flags = [name for name in (names.terminated, names.truncated) if name is not None]
    stops = [inputs.leaf(layout, name, size=1) for name in flags]
    latest = inputs.field(layout, names.next_observation) + stops
    columns = ring.columns
    dtype = columns[paid].dtype if columns[paid].dtype.kind == "f" else np.float32
    discount: Any = gamma
    if n == 1:
        leaves = ring.take(starts)
    else:
        total, last, discount = _sum_rewards(
            ring, starts, n, gamma, columns[paid], [columns[leaf] for leaf in stops]
        )
        leaves = [c.take(last if i in latest else starts, 0) for i, c in enumerate(columns)]
        leaves[paid] = total
    leaves[paid] = leaves[paid].astype(dtype, copy=False)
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


def _sum_rewards(
    ring: Ring, starts: Array, n: int, gamma: float, rewards: Column, stops: Sequence[Column]
) -> tuple[Array, Array, Array]:
    """The float64 sums `[B, ...]`, the last slots `[B]`, and `gamma ** steps` `[B]`.

    `stops` are columns of one flag a row. A sum ends on a row where one is set.
    """
    last = starts
    total = rewards[last].astype(np.float64)
    discount = np.full(len(starts), gamma, np.float64)
    for step in range(1, n):
        following = ring.following(last)
        moves = following != last
        for column in stops:
            moves &= column[last].reshape(-1) == 0
        if not moves.any():
            break
        last = np.where(moves, following, last)
        total[moves] += gamma**step * rewards[last[moves]].astype(np.float64)
        discount[moves] *= gamma
    return total, last, discount
