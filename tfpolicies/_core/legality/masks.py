"""Finds the action masks inside an observation."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, rows
from tfpolicies._core.layout import MASK_KEY, Layout, find_branch, find_leaves, path_name
from tfpolicies._core.legality.dependencies import Dependencies
from tfpolicies._system import migrations
from tfpolicies.specs import Key, Nest, Path, Spec

DEFAULT_KEY = MASK_KEY
_FORCED = 3.0
MaskReader = Callable[[list[tf.Tensor]], tf.Tensor]


class Masks:
    """Pairs each discrete action leaf with its mask, if it has one.

    The mask is a nest like the action, in which any leaf may be left out. For an action of
    shape `S` with at most `K` choices an element, a mask leaf is `[*S, K]`, or all
    elements' masks in one vector, or a tuple of one vector an element.

    For flags it may also be `[*S]`, saying which flags may be set. If its space has 0 to 2,
    it is read as Gymnasium does: 0 forces a flag off, 1 forces it on, and 2 leaves it free.
    `ActionMaskWrapper` cannot declare which of the two its environment means. So in its masks a 1
    forces only beside a 2, and a 3 always does.

    A ranking has one mask `[K]` for all its places, which is read as `[1, K]`.

    A leaf with parents may have a table: any of these forms, after an axis for each parent.

    Attributes:
        paths: The path of each observation leaf that is a mask, and of the action leaf that it
            restricts; `None` if no action was given.
        names: What errors call the mask of each action leaf that has one, by the leaf's index.
        parents: For each such leaf, the leaves that index its mask; `()` unless it is a table.
        forcing: The indices of the observation's leaves in which a 1 always forces its flag on.
    """

    def __init__(
        self,
        observation: Layout,
        action: Layout | None,
        key: Key | None,
        dependencies: Dependencies | None = None,
        ranked: Collection[int] = (),
    ) -> None:
        self._observation = observation
        self._readers: list[MaskReader | None] = []
        self.names: dict[int, str] = {}
        self.parents: dict[int, tuple[int, ...]] = {}
        self.forcing: list[int] = []
        root = _find_root(observation, key)
        masks = [] if root is None else find_leaves(observation, root)
        self._indices = masks
        self.paths: dict[Path, Path | None] = {observation.paths[index]: None for index in masks}
        if action is None:
            return
        if key == DEFAULT_KEY and root is None:
            _refuse_unused_mask(observation, action)
        dependencies = dependencies or Dependencies(action)
        for leaf, (path, spec) in enumerate(zip(action.paths, action.specs, strict=True)):
            mask_path = (*(root or ()), *path)
            found = find_leaves(observation, mask_path) if masks and not spec.is_continuous else []
            read = None
            if found:
                self.names[leaf] = name = path_name((observation.name, *mask_path))
                self.parents[leaf], read = table_reader(
                    observation, found, dependencies, leaf, name, leaf in ranked
                )
                if np.all(choices.counts(spec) == 2):
                    self.forcing += [i for i in found if _is_gymnasium_s(observation.specs[i])]
            self._readers.append(read)
            self.paths.update({observation.paths[index]: path for index in found})
        for path, restricted in self.paths.items():
            if restricted is None:
                raise ValueError(
                    f"{path_name((observation.name, *path))} masks no discrete action. "
                    + _where_masks_go(action, (observation.name, *(root or ())))
                )

    def __call__(self, observation: Nest, checks: rows.RowChecks) -> list[tf.Tensor | None]:
        """For each action leaf, `None` or the legal choices, bool `[N, *S, K]`.

        A table is `[N, P, *S, K]`, and is not checked here, since some entries may allow nothing.
        """
        leaves = self._observation.flatten(observation)
        checks = checks.about(leaves[index] for index in self._indices)
        for index in self.forcing:
            mask = tf.cast(leaves[index], tf.float32)
            leaves[index] = tf.where(tf.equal(mask, 1.0), _FORCED, mask)
        masks = [None if read is None else read(leaves) for read in self._readers]
        for leaf, name in self.names.items():
            if not self.parents[leaf]:
                message = f"{name}: a row allows no action; each needs at least one."
                has_choice = tf.reduce_any(masks[leaf], axis=-1)
                if elements := list(range(1, has_choice.shape.rank)):
                    has_choice = tf.reduce_all(has_choice, elements)
                checks.add(has_choice, message)
        return masks


def table_reader(
    observation: Layout,
    found: list[int],
    dependencies: Dependencies,
    leaf: int,
    name: str,
    is_ranked: bool = False,
) -> tuple[tuple[int, ...], MaskReader]:
    """The parents that index an action leaf's mask, if any, and a `reader` for it."""
    action, parents = dependencies.action.specs[leaf], dependencies.table_parents(leaf)
    if is_ranked:
        action = Spec((1,), action.dtype, action.low.min(), action.high.max(), action.kind)
        name = f"{name}, one mask for all of a ranking's places"
    specs, sizes = [observation.specs[index] for index in found], dependencies.sizes(parents)
    shapes = [spec.shape for spec in specs]
    entries = [shape[len(sizes) :] for shape in shapes if shape[: len(sizes)] == sizes]
    is_table = bool(parents) and len(entries) == len(shapes) and _form(entries, action) is not None
    whole = (*sizes, *choices.exists(action).shape)
    if shapes == [(choices.counts(action).sum(),)]:  # Else it might pass for a table of flags.
        is_table = False
    if is_table and _form(shapes, action):
        raise ValueError(
            f"{name}: its shape {shapes[0]} could be one mask or a table over the parents. Give a "
            f"table the shape {whole}, or one mask the shape ({choices.counts(action).sum()},)."
        )
    if parents and not is_table and not _form(shapes, action):
        raise ValueError(
            f"{name}: expected a mask of shape {whole[len(sizes) :]}, or {whole} for each parent's "
            f"choice, got {shapes[0] if len(shapes) == 1 else shapes}."
        )
    if not is_table:
        return (), reader(observation, found, action, name)
    one_entry = [
        Spec(shape, s.dtype, s.low.min(), s.high.max(), s.kind) for shape, s in zip(entries, specs)
    ]
    read = reader(Layout(tuple(one_entry), name), list(range(len(found))), action, name)

    def read_table(leaves: list[tf.Tensor]) -> tf.Tensor:
        legal = read([tf.reshape(leaves[i], [-1, *shape]) for i, shape in zip(found, entries)])
        return tf.reshape(legal, [-1, math.prod(sizes), *whole[len(sizes) :]])

    return parents, read_table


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
    form = _form(shapes, action)
    if form is None:
        wanted = " or ".join(map(str, dict.fromkeys([exists.shape, (int(counts.sum()),)])))
        hint = " A table needs an ActorPolicy's depends_on, and an axis for each Discrete parent."
        raise ValueError(
            f"{name}: expected a mask of shape {wanted} for {action}, got "
            f"{shapes[0] if len(shapes) == 1 else shapes}."
            + (hint if len(shapes[0]) > exists.ndim else "")
        )
    spec = observation.specs[found[0]]
    three_valued = form == "flags" and bool(np.any(spec.high >= 2))
    has_codes = spec.kind == "binary" or _is_gymnasium_s(spec)  # In a wider Box, 3 is just nonzero.

    def read(leaves: list[tf.Tensor]) -> tf.Tensor:
        mask = tf.concat([tf.cast(leaves[index], tf.float32) for index in found], axis=-1)
        if three_valued:
            axes = list(range(1, mask.shape.rank))
            forced = tf.reduce_any(tf.equal(mask, 2.0), axes, keepdims=True) & tf.equal(mask, 1.0)
            if has_codes:
                forced |= tf.equal(mask, _FORCED)
            mask = tf.stack([1.0 - tf.cast(forced, tf.float32), mask], axis=-1)
        elif form == "flags":
            mask = tf.stack([tf.ones_like(mask), mask], axis=-1)
        elif form == "packed":
            mask = choices.pad(mask, action)
        legal = tf.not_equal(mask, 0.0)
        return legal if exists.all() else legal & exists

    return read


def _form(shapes: list[tuple[int, ...]], action: Spec) -> str | None:
    """How leaves of these shapes hold the action's mask; `None` if they cannot."""
    counts = choices.counts(action)
    if shapes == [action.shape] and np.all(counts == 2):
        return "flags"
    if shapes == [choices.exists(action).shape]:
        return "padded"
    if shapes in ([(counts.sum(),)], [(count,) for count in counts.reshape(-1)]):
        return "packed"
    return None


def _is_gymnasium_s(mask: Spec) -> bool:
    """Whether a mask declares Gymnasium's three values for flags."""
    return mask.kind != "binary" and bool(np.all(mask.low == 0) and np.all(mask.high == 2))


def is_three_valued(path: Path, spec: Spec) -> bool:
    """Whether an observation leaf is what `ActionMaskWrapper` makes for a MultiBinary action."""
    forms = [Spec(spec.shape, np.int8, 0, high, spec.kind) for high in (2, 3)]
    return DEFAULT_KEY in path and spec in forms


def two_valued(observation: Nest) -> Nest:
    """The specs with such masks as plain flags, for comparing spaces.

    A policy that was made for masks of 0 and 1 fits the wrapper as long as no 2 comes.
    """
    layout = Layout(observation, "observation")
    return layout.unflatten(
        Spec(spec.shape, np.int8, kind="binary") if is_three_valued(path, spec) else spec
        for path, spec in zip(layout.paths, layout.specs, strict=True)
    )


def _where_masks_go(action: Layout, root: Path) -> str:
    places = [
        f"{path_name((*root, *path))} of shape {choices.exists(spec).shape}"
        for path, spec in zip(action.paths, action.specs, strict=True)
        if not spec.is_continuous
    ]
    expected = f"Expected {' or '.join(places)}. " if places else ""
    return f"{expected}If it is an ordinary observation, rename it or pass mask_key=None."


def _refuse_unused_mask(observation: Layout, action: Layout) -> None:
    nested = [path for path in observation.paths if DEFAULT_KEY in path]
    if nested and not all(spec.is_continuous for spec in action.specs):
        root = nested[0][: nested[0].index(DEFAULT_KEY) + 1]
        message = (
            f"{path_name((observation.name, *root))} lies too deep to be taken for the mask. Pass "
            f"mask_key={root} if it is one, and else mask_key=None."
        )
        migrations.refuse_if_new(ValueError(message))


def _find_root(observation: Layout, key: Key | None) -> Path | None:
    """The default key is optional, and is also found in a decoder's observation."""
    if key is None:
        return None
    if key == DEFAULT_KEY:
        roots = [(DEFAULT_KEY,), ("observation", DEFAULT_KEY)]
        return next((root for root in roots if find_leaves(observation, root)), None)
    return find_branch(observation, key, "mask_key")
