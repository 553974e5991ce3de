"""Follows a ring's rows along their episodes: sequences, counts of steps, and later steps."""

from __future__ import annotations

import array
from collections.abc import Callable, Mapping

import numpy as np

from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array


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


def by_episode(ring: Ring, tails: Mapping[int, int]) -> tuple[Array, Array, Array, Array]:
    """The rows, counted from the oldest, in the order of their episodes.

    Then, for each episode: its length, whether its start is stored, and whether it has ended.
    `tails` has the serial of the newest row in each stream's open episode.
    """
    slots = ring.newest_slots(ring.size)
    origins = np.arange(ring.size) - np.maximum(ring.links(slots), 0)
    while not np.array_equal(further := origins[origins], origins):  # Doubles the way each time.
        origins = further
    order = np.argsort(origins, kind="stable")
    firsts, lengths = np.unique(origins, return_counts=True)
    last_serials = ring.written - ring.size + order[np.cumsum(lengths) - 1]
    is_open = np.isin(last_serials, list(tails.values()))
    return order, lengths, ring.is_first(slots[firsts]), ~is_open


class Episodes:
    """Finds any later step of a row's episode at once, where the links go one step at a time.

    It holds the serials of each episode's rows, and catches up with the ring whenever it is used.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, self._seen = ring, 0
        self._serials_of = np.empty(ring.capacity, object)  # An episode's rows share one array.
        self._positions = np.zeros(ring.capacity, np.int64)

    def later(self, slots: Array, fractions: Array) -> Array:
        """Slots at these fractions of the way from each row to its episode's newest, both included.

        Uniform fractions choose uniformly among those rows, and 1 gives the newest.
        """
        self._catch_up()
        episodes, positions = self._serials_of[slots].tolist(), self._positions[slots]
        left = np.fromiter(map(len, episodes), np.int64) - positions
        chosen = positions + np.minimum((fractions * left).astype(np.int64), left - 1)
        serials = [episode[at] for episode, at in zip(episodes, chosen.tolist(), strict=True)]
        return np.array(serials, np.int64) % self._ring.capacity

    def _catch_up(self) -> None:
        ring = self._ring
        slots = ring.newest_slots(min(ring.written - self._seen, ring.size))
        serials = range(ring.written - len(slots), ring.written)
        for serial, slot, link in zip(serials, slots.tolist(), ring.links(slots).tolist()):
            episode = self._serials_of[slot - link] if link > 0 else array.array("q")
            self._serials_of[slot], self._positions[slot] = episode, len(episode)
            episode.append(serial)
        self._seen = ring.written
