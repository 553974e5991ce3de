"""Picks a ring's rows: recent ones, sequences, n-step returns and places within episodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfpolicies.replay.ring import Array, Ring


def recent_slots(ring: Ring, count: int, power: float, random: np.random.Generator) -> Array:
    """`[count]` slots, drawn with a density that rises as this power from the oldest row on."""
    positions = random.random(count) ** (1 / (1 + power))  # The inverse of the cumulative density.
    indices = np.minimum((positions * ring.size).astype(np.int64), ring.size - 1)
    return (ring.written - ring.size + indices) % ring.capacity


def windows(ring: Ring, starts: Array, length: int) -> tuple[Array, Array]:
    """The slots `[B, T]` of the steps from `starts` on, and which are not padding."""
    slots = np.empty((len(starts), length), np.int64)
    slots[:, 0] = starts
    for t in range(1, length):
        slots[:, t] = ring.following(slots[:, t - 1])
    valid = np.ones(slots.shape, bool)
    valid[:, 1:] = slots[:, 1:] != slots[:, :-1]
    return slots, valid


def n_step(
    ring: Ring, starts: Array, n: int, gamma: float, rewards: Array, stops: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """Sums discounted rewards over up to `n` steps.

    Args:
        ring: The storage.
        starts: `[B]` slots.
        n: The most steps to take.
        gamma: The discount a step.
        rewards: The reward column, `[capacity, ...]`.
        stops: Columns of one flag a row. A window ends on a row where one is set.

    Returns:
        The float64 sums `[B, ...]`, the last slots `[B]`, and `gamma ** steps` `[B]`.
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


def count_steps(ring: Ring, slots: Array, move: Callable[[Array], Array]) -> Array:
    """How often `move` (`ring.following` or `ring.preceding`) advances from each slot."""
    counts = np.zeros(slots.shape, np.int64)
    here = slots
    # Walking suits a few rows of short episodes. Give up once it costs as much as the way below.
    for _ in range(4 * ring.size // (slots.size + 500)):
        there = move(here)
        if np.array_equal(there, here):
            return counts
        counts += there != here
        here = there

    # Pointer doubling over the whole ring: log2(episode length) passes.
    stored = ring.newest_slots(ring.size)
    target = np.zeros(stored.max(initial=0) + 1, np.int64)
    target[stored] = move(stored)
    distance = np.zeros_like(target)
    distance[stored] = target[stored] != stored
    while (further := distance[target]).any():
        distance += further
        target = target[target]
    return distance[slots]


def by_episode(ring: Ring) -> tuple[Array, Array]:
    """The rows, counted from the oldest, in the order of their episodes; and those' lengths."""
    origins = np.arange(ring.size) - np.maximum(ring.links(ring.newest_slots(ring.size)), 0)
    while not np.array_equal(further := origins[origins], origins):  # Doubles the way each time.
        origins = further
    return np.argsort(origins, kind="stable"), np.unique(origins, return_counts=True)[1]
