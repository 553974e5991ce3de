"""What SAC's critics and actor minimise, for one batch of transitions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfpolicies._core import tensors, training
from tfpolicies.learners import replicas, soft_values
from tfpolicies.learners.anchor import Anchor
from tfpolicies.learners.dynamics import DynamicsHeads
from tfpolicies.learners.sac_settings import SACSettings
from tfpolicies.policies.policy import Policy
from tfpolicies.tensordict import TensorDict
from tfpolicies.values.critics import Critic

# The anchor holds the entropy up, so a temperature with no floor would sink out of reach. This is
# the floor, in units of the anchor's weight.
_TEMPERATURE_FLOOR = 0.1


class ActorLoss(NamedTuple):
    """The whole loss; its part `-(Q + temperature * entropy)`; and the temperature's gradient."""

    total: tf.Tensor
    soft_value: tf.Tensor
    entropy: tf.Tensor
    entropy_error: tf.Tensor


@dataclasses.dataclass
class Losses:
    """Each is this replica's part of a mean over the batches of all `workers`."""

    policy: Policy
    critics: Sequence[Any]
    target_critics: Sequence[Critic]
    actions: soft_values.Continuous | soft_values.Discrete
    dynamics: DynamicsHeads | None
    anchor: Anchor | None
    settings: SACSettings
    workers: int

    def target(self, batch: TensorDict, temperature: tf.Tensor) -> tf.Tensor:
        """What the critics should predict for each row."""
        # A final observation is worth nothing, and its mask may allow no action.
        goes_on = batch["discount"] > 0
        successor = tensors.select(goes_on, batch["next_observation"], batch["observation"])
        following = self.actions.value(
            self.target_critics, successor, batch["next_noise"], self.settings.target_pessimism
        )
        return batch["reward"] + batch["discount"] * (following.q + temperature * following.entropy)

    def of_critics(self, batch: TensorDict, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Their whole loss, and their mean squared error alone."""
        given, dynamics_error = (batch["observation"], batch["action"]), 0.0
        with training.training_pass(*self.critics) as losses:
            if self.dynamics is None:
                predicted = [self.actions.q(critic, *given) for critic in self.critics]
            else:
                outputs = [critic.values_and_embeddings(*given) for critic in self.critics]
                predicted, embeddings = map(list, zip(*outputs, strict=True))
                errors = self.dynamics.errors(embeddings, given[0], batch["next_observation"])
                dynamics_error = self._mean(errors)
        error = self._mean(sum(tf.square(q - target) for q in predicted)) / len(predicted)
        extra = self.settings.dynamics_cost * dynamics_error + replicas.part_of(losses)
        return error + extra, error

    def of_actor(
        self, batch: TensorDict, temperature: tf.Tensor, anchoring: tf.Tensor, learns: bool
    ) -> ActorLoss:
        """`anchoring` is the anchor's weight over the mean |Q|. `learns` means training mode."""
        # The critics judge in inference mode, and add no losses of their own.
        observation, critics = batch["observation"], [training.inference()(q) for q in self.critics]
        with training.training_pass(*[self.policy] if learns else []) as losses:
            now = self.actions.value(
                critics, observation, batch["noise"], self.settings.actor_pessimism
            )
        soft_value = -self._mean(now.q + temperature * now.entropy)
        total, entropy_error = soft_value + replicas.part_of(losses), self._mean(now.entropy_error)
        if self.anchor is not None and learns:
            own = tf.stop_gradient(tf.stack([self._mean(tf.abs(now.q)), entropy_error]))
            size, whole_error = tf.unstack(replicas.total(own))
            weight = anchoring * size
            total += weight * self._mean(self.anchor.divergence(observation, batch["action"]))
            would_sink = (temperature < _TEMPERATURE_FLOOR * weight) & (whole_error > 0)
            entropy_error = tf.where(would_sink, 0.0, entropy_error)
        return ActorLoss(total, soft_value, self._mean(now.entropy), entropy_error)

    def _mean(self, per_row: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(per_row) / (self.settings.batch_size * self.workers)
