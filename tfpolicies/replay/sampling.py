"""Picks a ring's rows: recent ones, sequences and places within episodes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array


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


def windows_around(
    ring: Ring, anchors: Array, length: int, burn_in: int, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """As `windows`, for `length` steps that hold each anchor, after `burn_in` earlier steps.

    The anchor's place is uniform, unless that would leave the episode, so a short episode comes
    whole. The third array is how often each step comes, where one amid a long episode has 1.
    """
    reach, sight = length - 1, 2 * length - 1
    earlier = [anchors]
    for _ in range(max(burn_in + reach, sight)):
        earlier.append(ring.preceding(earlier[-1]))
    later, is_real = windows(ring, anchors, sight + 1)
    line, centre = np.column_stack([*earlier[:0:-1], later]), len(earlier) - 1
    before = np.count_nonzero(np.diff(earlier, axis=0), axis=0)[:, None]
    after = is_real.sum(axis=1, keepdims=True) - 1
    places = np.maximum(random.integers(length, size=before.shape), reach - after)
    offsets = np.arange(-burn_in, length) - np.minimum(places, before)
    valid = (-before <= offsets) & (offsets <= after)
    frequencies = _frequencies(before + offsets, after - offsets, length)
    return np.take_along_axis(line, centre + offsets, 1), valid, frequencies


def _frequencies(before: Array, after: Array, length: int) -> Array:
    """For steps that have this many others of their episode before and after them."""
    holders = np.minimum(before, length - 1) + np.minimum(after, length - 1) - length + 2
    # An episode's first and last window also stand in for those that would have left it.
    extra = (length - 1) / 2 * np.add(before < length, after < length, dtype=int)
    steps = before + after + 1
    return np.where(steps < length, steps, holders + extra) / length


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
