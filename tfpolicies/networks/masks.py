"""Finds the action masks inside an observation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfpolicies import choices, errors
from tfpolicies.layout import Layout
from tfpolicies.networks.encoder import Key, find_leaves
from tfpolicies.specs import Nest, Path, Spec

DEFAULT_KEY = "action_mask"


class Masks:
    """Pairs each discrete action leaf with its mask, if it has one.

    The mask is a nest like the action, in which any leaf may be left out. For an action of
    shape `S` with at most `K` choices an element, a mask leaf is `[*S, K]`, or all
    elements' masks in one vector, or a tuple of one vector an element. For flags it may
    also be `[*S]`, saying which flags may be set.

    Attributes:
        leaves: The indices of the observation's leaves that belong to masks.
    """

    def __init__(self, observation: Layout, action: Layout | None, key: Key | None) -> None:
        self._observation = observation
        self._readers: dict[int, tuple[str, Callable[[list[tf.Tensor]], tf.Tensor]]] = {}
        root = _find_root(observation, key)
        self.leaves = [] if root is None else find_leaves(observation, root)
        self._count = 0 if action is None else len(action.specs)
        if root is None or action is None:
            return
        unclaimed = set(self.leaves)
        for index, (path, spec) in enumerate(zip(action.paths, action.specs, strict=True)):
            found = find_leaves(observation, (*root, *path))
            if found and not spec.is_continuous:
                name = "/".join(map(str, (observation.name, *root, *path)))
                self._readers[index] = name, self._reader(name, found, spec)
                unclaimed -= set(found)
        if unclaimed:
            raise ValueError(
                f"{observation.names[min(unclaimed)]} masks no discrete action: expected a nest "
                f"like {action.nest}. Pass mask_key=None if it is an ordinary observation."
            )

    def __call__(self, observation: Nest) -> list[tf.Tensor | None]:
        """For each action leaf, `None` or the legal choices, bool `[N, *S, K]`."""
        leaves = self._observation.flatten(observation)
        masks: list[tf.Tensor | None] = [None] * self._count
        for index, (name, read) in self._readers.items():
            masks[index] = legal = read(leaves)
            errors.require(
                tf.reduce_any(legal, axis=-1),
                f"{name}: a row allows no action; each needs at least one.",
            )
        return masks

    def covers(self, index: int) -> bool:
        """Whether the action's leaf at `index` has a mask."""
        return index in self._readers

    def _reader(
        self, name: str, found: list[int], action: Spec
    ) -> Callable[[list[tf.Tensor]], tf.Tensor]:
        counts, exists = choices.counts(action), choices.exists(action)
        shapes = [self._observation.specs[index].shape for index in found]
        packed = shapes in ([(counts.sum(),)], [(count,) for count in counts.reshape(-1)])
        flags = shapes == [action.shape] and bool(np.all(counts == 2))
        if not (shapes == [exists.shape] or packed or flags):
            raise ValueError(
                f"{name}: expected a mask of shape {exists.shape} or ({counts.sum()},) for "
                f"{action}, got {shapes[0] if len(shapes) == 1 else shapes}."
            )

        def read(leaves: list[tf.Tensor]) -> tf.Tensor:
            mask = tf.concat([tf.cast(leaves[index], tf.float32) for index in found], axis=-1)
            if flags:
                mask = tf.stack([tf.ones_like(mask), mask], axis=-1)
            elif shapes != [exists.shape]:
                mask = choices.pad(mask, action)
            legal = tf.not_equal(mask, 0.0)
            return legal if exists.all() else legal & exists

        return read


def _find_root(observation: Layout, key: Key | None) -> Path | None:
    """The default key is optional, and is also found in a decoder's observation."""
    if key is None:
        return None
    if key == DEFAULT_KEY:
        roots = [(DEFAULT_KEY,), ("observation", DEFAULT_KEY)]
        return next((root for root in roots if find_leaves(observation, root)), None)
    path = observation.paths[find_leaves(observation, key, "mask_key")[0]]
    if isinstance(key, tuple):
        return key
    return next(path[:n] for n in range(len(path) + 1) if "/".join(map(str, path[:n])) == str(key))
