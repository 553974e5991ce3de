"""Finds the action masks inside an observation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, errors
from tfpolicies._core.layout import Layout, find_leaves, path_name
from tfpolicies.specs import Key, Nest, Path, Spec

DEFAULT_KEY = "action_mask"
MaskReader = Callable[[list[tf.Tensor]], tf.Tensor]


class Masks:
    """Pairs each discrete action leaf with its mask, if it has one.

    The mask is a nest like the action, in which any leaf may be left out. For an action of
    shape `S` with at most `K` choices an element, a mask leaf is `[*S, K]`, or all
    elements' masks in one vector, or a tuple of one vector an element. For flags it may
    also be `[*S]`, saying which flags may be set; but a row of it that holds a 2 is read as
    Gymnasium does: 0 forces a flag off, 1 forces it on, and 2 leaves it free.

    Attributes:
        paths: The path of each observation leaf that is a mask, and of the action leaf that it
            restricts; `None` if no action was given.
    """

    def __init__(self, observation: Layout, action: Layout | None, key: Key | None) -> None:
        self._observation = observation
        self._readers: list[tuple[str, MaskReader] | None] = []
        root = _find_root(observation, key)
        masks = [] if root is None else find_leaves(observation, root)
        self.paths: dict[Path, Path | None] = {observation.paths[index]: None for index in masks}
        if action is None:
            return
        for path, spec in zip(action.paths, action.specs, strict=True):
            mask_path = (*(root or ()), *path)
            found = find_leaves(observation, mask_path) if masks and not spec.is_continuous else []
            name = path_name((observation.name, *mask_path))
            self._readers.append((name, reader(observation, found, spec, name)) if found else None)
            self.paths.update({observation.paths[index]: path for index in found})
        for path, restricted in self.paths.items():
            if restricted is None:
                raise ValueError(
                    f"{path_name((observation.name, *path))} masks no discrete action: expected a "
                    f"nest like {action.nest}. Pass mask_key=None if it is an ordinary observation."
                )

    def __call__(self, observation: Nest) -> list[tf.Tensor | None]:
        """For each action leaf, `None` or the legal choices, bool `[N, *S, K]`."""
        leaves = self._observation.flatten(observation)

        def legal_choices(name: str, read: MaskReader) -> tf.Tensor:
            legal = read(leaves)
            message = f"{name}: a row allows no action; each needs at least one."
            errors.require(tf.reduce_any(legal, axis=-1), message)
            return legal

        return [None if each is None else legal_choices(*each) for each in self._readers]


def reader(observation: Layout, found: list[int], action: Spec, name: str) -> MaskReader:
    """A function from the observation's leaves to one action leaf's legal choices.

    Args:
        observation: The observation's layout.
        found: The indices of the leaves that hold this action's mask.
        action: The action leaf's spec.
        name: What errors call the mask.
    """
    counts, exists = choices.counts(action), choices.exists(action)
    shapes = [observation.specs[index].shape for index in found]
    packed = shapes in ([(counts.sum(),)], [(count,) for count in counts.reshape(-1)])
    flags = shapes == [action.shape] and bool(np.all(counts == 2))
    if not (shapes == [exists.shape] or packed or flags):
        raise ValueError(
            f"{name}: expected a mask of shape {exists.shape} or ({counts.sum()},) for "
            f"{action}, got {shapes[0] if len(shapes) == 1 else shapes}."
        )
    three_valued = flags and bool(np.any(observation.specs[found[0]].high >= 2))

    def read(leaves: list[tf.Tensor]) -> tf.Tensor:
        mask = tf.concat([tf.cast(leaves[index], tf.float32) for index in found], axis=-1)
        if three_valued:
            axes = list(range(1, mask.shape.rank))
            forced = tf.reduce_any(tf.equal(mask, 2.0), axes, keepdims=True) & tf.equal(mask, 1.0)
            mask = tf.stack([1.0 - tf.cast(forced, tf.float32), mask], axis=-1)
        elif flags:
            mask = tf.stack([tf.ones_like(mask), mask], axis=-1)
        elif shapes != [exists.shape]:
            mask = choices.pad(mask, action)
        legal = tf.not_equal(mask, 0.0)
        return legal if exists.all() else legal & exists

    return read


def is_three_valued(path: Path, spec: Spec) -> bool:
    """Whether an observation leaf is what `ActionMaskWrapper` makes for a MultiBinary action."""
    return DEFAULT_KEY in path and spec == Spec(spec.shape, np.int8, 0, 2, spec.kind)


def two_valued(observation: Nest) -> Nest:
    """The specs with such masks as plain flags, for comparing spaces.

    A policy that was made for masks of 0 and 1 fits the wrapper as long as no 2 comes.
    """
    layout = Layout(observation, "observation")
    return layout.unflatten(
        Spec(spec.shape, np.int8, kind="binary") if is_three_valued(path, spec) else spec
        for path, spec in zip(layout.paths, layout.specs, strict=True)
    )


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
    return next(path[:n] for n in range(len(path) + 1) if path_name(path[:n]) == str(key))
