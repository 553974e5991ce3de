"""The policy of a Q-network."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Path, Spec
from tfpolicies.values.critics import DiscreteActionValues


@register
class QPolicy(Policy):
    """Draws legal actions by the softmax of their values. Its greedy action has the largest.

    It shares the critic's weights, spaces, masks and state. Each element is drawn by itself.

    Args:
        critic: The Q-network.
        temperature: Divides the values, so it is in their unit. A call's temperature multiplies it.
        **kwargs: For `keras.Layer`.

    Attributes:
        critic: The Q-network.
    """

    def __init__(
        self, critic: DiscreteActionValues, temperature: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(critic, DiscreteActionValues):
            raise TypeError(
                f"critic: expected a values.DiscreteActionValues, got {type(critic).__name__}."
            )
        if not 0 < temperature < math.inf:
            raise ValueError(
                f"temperature: expected a positive number, got {temperature}. To act greedily, "
                "pass deterministic=True to act."
            )
        self.critic, self.temperature = critic, float(temperature)
        self.set_specs(critic.observation_spec, critic.action_spec, critic.state_spec)

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        return self.critic.mask_paths

    def update_normalizer(self, observations: Nest) -> None:
        self.critic.update_normalizer(observations)

    def forward(self, rows: Rows) -> tuple[Nest, Nest]:
        values, masks, state = self.critic.pure_values(rows)
        action, temperatures = self.caller.spaces["action"], rows.temperature
        if not isinstance(temperatures, (dict, tuple)):
            temperatures = action.map(lambda _: rows.temperature)
        return action.map(self._softmax, values, masks, temperatures), state

    def _softmax(
        self, spec: Spec, values: tf.Tensor, mask: tf.Tensor | None, temperature: tf.Tensor | None
    ) -> distributions.Distribution:
        logits = values / self.temperature
        if temperature is not None:
            logits /= tf.reshape(temperature, [-1, *[1] * len(spec.shape), 1])
        return distributions.Categorical(logits, mask=mask, spec=spec)
