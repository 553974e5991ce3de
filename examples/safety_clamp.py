"""A policy of your own: a safety clamp, which holds in every runtime and in training."""

from typing import Any

import keras
import tensorflow as tf
from gymnasium import spaces

import tfpolicies
from tfpolicies import distributions, testing


@keras.saving.register_keras_serializable(package="examples")
class SafetyClamp(tfpolicies.PolicyWrapper):
    """Allows less torque the faster the joint turns. The observation ends with that speed."""

    def __init__(self, policy: tfpolicies.Policy, max_torque: float, **kwargs: Any) -> None:
        super().__init__(policy, info_space={"proposal": policy.action_spec}, **kwargs)
        self.max_torque = max_torque

    def limit(self, rows: tfpolicies.Rows) -> tf.Tensor:
        return self.max_torque / (1.0 + tf.abs(rows.observation[:, -1:]))

    def pure_step(self, rows: tfpolicies.Rows, noise: tf.Tensor | None) -> tfpolicies.Step:
        step, limit = super().pure_step(rows, noise), self.limit(rows)
        # The log-prob stays that of the proposal, which is what was really drawn.
        action = tf.clip_by_value(step.action, -limit, limit)
        return step._replace(action=action, info={**step.info, "proposal": step.action})

    def pure_distribution(self, rows: tfpolicies.Rows) -> tuple[distributions.Distribution, Any]:
        (inner, state), limit = super().pure_distribution(rows), self.limit(rows)
        proposal = rows.info["proposal"] if rows.info else None
        return distributions.Clamped(inner, -limit, limit, proposal), state


if __name__ == "__main__":
    actor = tfpolicies.ActorPolicy(spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))
    policy = SafetyClamp(actor, max_torque=1.5)
    testing.check_policy(policy)  # Live, traced, XLA, CompiledPolicy, LiteRT and the export.
    torque = policy.actions([1.0, 0.0, 4.0], seed=3)
    print(f"The contract holds. At speed 4 the limit is 0.3, and the torque {torque[0]:.2f}.")
