"""Valid values made from specs alone: to build weights, warm a server up, and test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies.specs import Array, Nest, Path, Spec

_WIDEST = 1e12  # Bounds further apart than this only stand for "unbounded".


def example(
    layout: Layout,
    batch_shape: Sequence[int] = (),
    random: np.random.Generator | None = None,
    *,
    with_zeros: bool = False,
) -> Nest:
    """Arrays `[*batch_shape, ...]` within the specs' bounds.

    Any leaf could be an action mask, and a mask must allow something. So no number is zero
    unless its bounds say so.

    Args:
        layout: The specs.
        batch_shape: The leading axes.
        random: Varies the rows. Without it, every number is the one nearest to 1.
        with_zeros: Whether to zero about half of the odd places of each leaf that lies in
            [0, 1]. As a mask, it then forbids something.
    """

    def values(spec: Spec) -> Array:
        shape = (*batch_shape, *spec.shape)
        ones = np.clip(np.ones(shape, spec.dtype), spec.low, spec.high)
        if random is None:
            return np.asarray(ones)
        varied = _uniform(spec, shape, random)
        varied = np.where(varied == 0, ones, varied)
        if with_zeros and spec.shape and np.all(spec.low == 0) and np.all(spec.high == 1):
            odd = np.arange(spec.shape[-1]) % 2 == 1
            varied[odd & (random.random(shape) < 0.5)] = 0
        return varied

    return layout.map(values)


def spread(layout: Layout, batch_size: int, random: np.random.Generator) -> Nest:
    """Two or more rows within the bounds: the lowest, the highest, and others between them.

    Unlike `example`, every number that can vary does, so a mask may allow nothing.
    """

    def values(spec: Spec) -> Array:
        low, high = spec.low.astype(np.float64), spec.high.astype(np.float64)
        centre = np.clip(0.0, low, high)
        reach = np.where(high / 2 - low / 2 <= _WIDEST / 2, np.inf, np.maximum(1.0, abs(centre)))
        low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
        shares = random.random((batch_size, *spec.shape))
        shares[0], shares[1] = 0, 1
        rows = low + shares * (high - low)
        rows = rows if spec.is_continuous else np.round(rows)
        return np.clip(rows.astype(spec.dtype), spec.low, spec.high)

    return layout.map(values)


def with_valid_bounds(layout: Layout, made_up: Nest, bounded: Mapping[Path, Spec]) -> Nest:
    """Made-up observations, changed so that each pair of bounds leaves its action some value.

    Args:
        layout: The observation's specs.
        made_up: Arrays with any batch shape.
        bounded: The path of each leaf that holds bounds, and the spec of their action.
    """
    leaves = dict(zip(layout.paths, layout.flatten(made_up), strict=True))
    for path, action in bounded.items():
        spec, shape = layout.specs[layout.paths.index(path)], leaves[path].shape
        given, least, most = (
            np.broadcast_to(each, shape).reshape(-1, 2, action.size).astype(np.float64)
            for each in (leaves[path], spec.low, spec.high)
        )
        low = np.minimum(given.min(axis=1), np.minimum(action.high.ravel(), most[:, 1]))
        low = np.maximum(low, least[:, 0])
        high = np.maximum(given.max(axis=1), np.maximum(action.low.ravel(), low))
        if not spec.is_continuous:
            low, high = np.floor(low), np.ceil(high)
        pairs = np.clip(np.stack([low, high], axis=1), least, most)
        leaves[path] = pairs.reshape(shape).astype(spec.dtype)
    return layout.unflatten(leaves.values())


def _uniform(spec: Spec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Uniform over the part of the bounds that is near zero."""
    low, high = spec.low.astype(np.float64), spec.high.astype(np.float64)
    centre, reach = np.clip(0.0, low, high), 1.0 if spec.is_continuous else 255.0
    values = random.uniform(
        np.maximum(low, centre - reach), np.minimum(high, centre + reach), shape
    )
    values = np.asarray(values if spec.is_continuous else np.round(values))
    return np.clip(values.astype(spec.dtype), spec.low, spec.high)
