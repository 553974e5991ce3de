"""The policy that always takes the same action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import bijectors
from tfpolicies._core import choices
from tfpolicies._core.layers import register, saved_arguments
from tfpolicies._core.legality.masks import DEFAULT_KEY
from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.categorical import Greedy
from tfpolicies.policies.leafwise import LeafwisePolicy, point_mass
from tfpolicies.specs import Key, Nest, Space, Spec


@register
class ConstantPolicy(LeafwisePolicy):
    """Always takes one action, with log-prob 0. It has no weights.

    Args:
        observation_space: As for `ActorPolicy`.
        action_space: As for `ActorPolicy`.
        value: The action; where a mask forbids it, the first legal choice is taken. Any part may
            be left out, or be `None`. Default: the first legal choice, the midpoint, the one bound,
            or zero.
        mask_key: As for `ActorPolicy`.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        value: Nest = None,
        *,
        mask_key: Key | None = DEFAULT_KEY,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, mask_key, **kwargs)
        layout = self._action
        values, _ = layout.arrays(_completed(layout.nest, value))
        for leaf, spec, name in zip(values, layout.specs, layout.names, strict=True):
            if leaf.shape != spec.shape or not spec.contains(leaf) or not np.isfinite(leaf).all():
                raise ValueError(f"{name}: expected one value of {spec}, got {leaf}.")
        saved_arguments(self)["value"] = layout.unflatten(values)
        self.set_specs(observation_space, action_space)

    def forward(self, rows: Rows) -> tuple[Nest, Nest]:
        values = self._action.flatten(saved_arguments(self)["value"])
        masks = self._masks(rows.observation, rows.checks)
        parts = [
            point_mass(value, spec, rows) if mask is None else _legal_point_mass(value, spec, mask)
            for value, spec, mask in zip(values, self._action.specs, masks, strict=True)
        ]
        return self._action.unflatten(parts), ()


def _legal_point_mass(value: np.ndarray, spec: Spec, mask: tf.Tensor) -> Distribution:
    """A categorical with one choice left, so that a row with none is still loud."""
    position = np.arange(choices.exists(spec).shape[-1], dtype=np.float32)
    wanted = position == (value.astype(np.int64) - spec.low.astype(np.int64))[..., None]
    order = tf.where(mask, np.where(wanted, np.float32(-1), position), np.float32(np.inf))
    only = mask & tf.equal(order, tf.reduce_min(order, axis=-1, keepdims=True))
    return Greedy(tf.where(only, 0.0, -np.inf), mask=mask, spec=spec)


def _completed(specs: Nest, value: Nest) -> Nest:
    """`value` with defaults for what it leaves out. What does not fit stays, for its error."""
    if isinstance(specs, dict) and (value is None or isinstance(value, Mapping)):
        given = dict(value or {})
        return given | {key: _completed(part, given.get(key)) for key, part in specs.items()}
    if isinstance(specs, tuple):
        value = [None] * len(specs) if value is None else value
        fits = isinstance(value, (tuple, list)) and len(value) == len(specs)
        return tuple(map(_completed, specs, value)) if fits else value
    return _default(specs) if value is None else value


def _default(spec: Spec) -> np.ndarray:
    if spec.kind != "box":
        return spec.low
    if spec.is_continuous:
        bounds = bijectors.Bounds(spec.low, spec.high, tf.float64)
        low, high = bounds.low, bounds.high
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        return np.where(has_low & has_high, low / 2 + high / 2, low + high)
    low, high = spec.low.astype(object), spec.high.astype(object)
    middle = (low + high + 1) // 2
    if spec.dtype.itemsize >= 4:  # Gymnasium writes a missing bound as the dtype's limit.
        limits = np.iinfo(spec.dtype)
        has_low, has_high = (low > limits.min) | (limits.min == 0), high < limits.max
        middle = np.where(has_low & has_high, middle, low * has_low + high * has_high)
    return np.array(middle, spec.dtype)
