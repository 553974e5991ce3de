"""Treats many small leaves that are alike as one tensor.

Tracing, optimising and converting a graph each take a time in proportion to its operations. So
hundreds of leaves should share a few of them, and not have dozens each.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from tfpolicies.specs import Spec

_FEWEST = 4  # For fewer leaves, stacking saves next to nothing.
_LARGEST = 1024  # Copying a larger leaf would slow each step.
_MOST_AXES = 2  # With the batch and the stack, that is the four that all of LiteRT's kernels take.


def groups(
    specs: Sequence[Spec], indices: Iterable[int], key: Callable[[int], Hashable] = lambda _: None
) -> list[list[int]]:
    """Splits `indices` into groups to stack, in the order of their first leaves.

    A group's leaves share their shape, dtype, kind and `key`. Any other leaf is a group of one.
    """
    alike: dict[Hashable, list[int]] = {}
    for index in indices:
        spec = specs[index]
        is_small = spec.size <= _LARGEST and len(spec.shape) <= _MOST_AXES
        traits = (spec.shape, spec.dtype, spec.kind, key(index)) if is_small else index
        alike.setdefault(traits, []).append(index)
    found = []
    for group in alike.values():
        found += [group] if len(group) >= _FEWEST else [[index] for index in group]
    return sorted(found)


def stack(leaves: Sequence[tf.Tensor], group: Sequence[int]) -> tf.Tensor:
    """A group's rows as `[N, len(group), ...]`. A lone leaf stays as it is."""
    return leaves[group[0]] if len(group) == 1 else tf.stack([leaves[i] for i in group], axis=1)


def stack_specs(specs: Sequence[Spec], group: Sequence[int]) -> Spec:
    """The spec of a row of `stack`."""
    first = specs[group[0]]
    if len(group) == 1:
        return first
    low, high = np.stack([specs[i].low for i in group]), np.stack([specs[i].high for i in group])
    return Spec(low.shape, first.dtype, low, high, first.kind)


def unstack(stacked: tf.Tensor, group: Sequence[int]) -> list[tf.Tensor]:
    """Reverses `stack`."""
    if len(group) == 1:
        return [stacked]
    # LiteRT cannot unstack int64, nor split it unless it is given the sizes.
    return [tf.squeeze(part, [1]) for part in tf.split(stacked, [1] * len(group), axis=1)]
