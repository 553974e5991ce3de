"""The base of the policies that are not made of other policies."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import distributions, tensors
from tfpolicies.distributions import Distribution
from tfpolicies.layout import Layout
from tfpolicies.networks.encoder import Key
from tfpolicies.networks.masks import Masks
from tfpolicies.networks.rows import Rows, example_rows
from tfpolicies.policies.policy import Policy, record_info
from tfpolicies.specs import Nest, Spec


class LeafwisePolicy(Policy):
    """A policy that makes one distribution for each action leaf, from the observation."""

    def __init__(
        self, observation_space: Any, action_space: Any, mask_key: Key | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._observation = Layout(observation_space, "observation")
        self._action = Layout(action_space, "action")
        for layout in (self._observation, self._action):
            if not layout.specs:
                raise ValueError(f"{layout.name}: expected at least one array, got an empty nest.")
        self._arguments.update(
            observation_space=self._observation.nest, action_space=self._action.nest
        )
        self._masks = Masks(self._observation, self._action, mask_key)

    def _parts(self, rows: Rows) -> tuple[list[Distribution | None], Nest]:
        """Each leaf's distribution (`None` for a leaf of no numbers), and the next state."""
        raise NotImplementedError

    def _forward(self, rows: Rows) -> tuple[Distribution, Nest]:
        parts, state = self._parts(rows)
        joined = self._action.unflatten(
            distributions.Deterministic(repeat(np.zeros(0), spec, rows), spec=spec)
            if part is None
            else part
            for part, spec in zip(parts, self._action.specs, strict=True)
        )
        joint = joined if isinstance(joined, Distribution) else distributions.Joint(joined)
        return joint.with_record(rows.info["unsquashed"]) if rows.info else joint, state

    def _derive_specs(self, state_spec: Nest = ()) -> None:
        """Ends a subclass's constructor."""
        example, _ = self._forward(example_rows(self._observation, state_spec))
        info = record_info(example.record_spec)
        self._set_specs(self._observation.nest, example.spec, state_spec, info, example.base_noise)


def repeat(value: np.ndarray, spec: Spec, rows: Rows) -> tf.Tensor:
    """`value` in the spec's working dtype, once for each row."""
    constant = tf.constant(value.astype(tensors.working_dtype(spec)))
    return tf.broadcast_to(constant, [rows.size, *value.shape])
