"""Finds any later step of a row's episode at once, where the ring's links go one step at a time."""

from __future__ import annotations

import array

import numpy as np

from tfpolicies.replay.ring import Ring
from tfpolicies.specs import Array


class Episodes:
    """The serials of each episode's rows. It catches up with the ring whenever it is used."""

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
