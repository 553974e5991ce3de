"""The policy that acts uniformly at random."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core import choices
from tfpolicies._core.layers import register
from tfpolicies._core.legality.masks import DEFAULT_KEY
from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.policies.leafwise import LeafwisePolicy, point_mass
from tfpolicies.specs import Key, Nest, Space, Spec


@register
class UniformPolicy(LeafwisePolicy):
    """Draws every legal action with the same probability. It has no weights.

    Its greedy action is the midpoint, or the first legal choice. It obeys plain masks, but knows
    nothing of `bounds_key`, of a set's padding, or that a ranking must not repeat an item.

    Args:
        observation_space: As for `ActorPolicy`.
        action_space: As for `ActorPolicy`; boxes need finite bounds.
        mask_key: As for `ActorPolicy`.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        mask_key: Key | None = DEFAULT_KEY,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, mask_key, **kwargs)
        for spec, name in zip(self._action.specs, self._action.names, strict=True):
            try:
                _uniform(spec, None, Rows(tf.zeros([1])))
            except ValueError as error:
                raise ValueError(f"{name}: there is no uniform distribution: {error}") from None
        self.set_specs(observation_space, action_space)

    def forward(self, rows: Rows) -> tuple[Nest, Nest]:
        pairs = zip(self._action.specs, self._masks(rows.observation, rows.checks), strict=True)
        return self._action.unflatten(_uniform(spec, mask, rows) for spec, mask in pairs), ()


def _uniform(spec: Spec, mask: tf.Tensor | None, rows: Rows) -> Distribution:
    size = rows.size
    if not spec.size:
        return point_mass(np.zeros(0), spec, rows)
    if spec.is_continuous:
        return distributions.Beta(tf.ones([size, spec.size]), np.float32(1), spec=spec)
    logits = tf.zeros([size, *choices.exists(spec).shape])
    return distributions.Categorical(logits, mask=mask, spec=spec)
