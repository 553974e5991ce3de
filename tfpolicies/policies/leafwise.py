"""The base of the policies that are not made of other policies."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import saved_arguments
from tfpolicies._core.layout import Layout, working_dtype
from tfpolicies._core.legality.dependencies import Dependencies, DependsOn
from tfpolicies._core.legality.masks import Masks
from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.summary import Network
from tfpolicies.specs import Key, Path, Space, Spec


class LeafwisePolicy(Policy):
    """A policy that makes one distribution for each action leaf, under the observation's masks.

    Attributes:
        mask_key: Where the observation holds the masks.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        mask_key: Key | None,
        depends_on: DependsOn = None,
        /,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._observation = Layout(observation_space, "observation")
        self._action = Layout(action_space, "action")
        for layout in (self._observation, self._action):
            if not layout.specs:
                raise ValueError(f"{layout.name}: expected at least one array, got an empty nest.")
        saved_arguments(self).update(
            observation_space=self._observation.nest, action_space=self._action.nest
        )
        self.mask_key = mask_key
        self._dependencies = Dependencies(self._action, depends_on)
        self._masks = Masks(self._observation, self._action, mask_key, self._dependencies)

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        return dict(self._masks.paths)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "ones_force_flags": True} if self._masks.forcing else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        ones_force_flags = config.pop("ones_force_flags", False)
        policy = super().from_config(config)
        if not ones_force_flags:  # It was stored when a 1 forced its flag only beside a 2.
            policy._masks.forcing.clear()
        return policy

    def _network(self) -> Network:
        # What a user's subclass reads is unknown.
        return Network(is_complete=type(self).__module__.startswith("tfpolicies.policies."))


def point_mass(value: np.ndarray, spec: Spec, rows: Rows) -> Distribution:
    """The same value for each row. With an empty one, it serves a leaf of no numbers."""
    constant = tf.constant(value.reshape(-1).astype(working_dtype(spec)))
    return distributions.Deterministic(tf.broadcast_to(constant, [rows.size, spec.size]), spec=spec)
