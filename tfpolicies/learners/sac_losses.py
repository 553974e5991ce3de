"""What SAC's critics and actor minimise, for one batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpolicies._core import training
from tfpolicies.learners import replicas, soft_values
from tfpolicies.learners.anchor import Anchor
from tfpolicies.learners.dynamics import DynamicsHeads
from tfpolicies.learners.sac_batches import CriticInState, Steps
from tfpolicies.learners.sac_settings import SACSettings
from tfpolicies.policies.policy import Policy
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


class CriticLoss(NamedTuple):
    """The whole loss; its mean squared error alone; and each row's absolute error."""

    total: tf.Tensor
    squared_error: tf.Tensor
    row_errors: tf.Tensor


@dataclasses.dataclass
class Losses:
    """Each is this replica's part of a mean over the batches of all `workers`."""

    batch: Steps
    policy: Policy
    actions: soft_values.Continuous | soft_values.Discrete
    dynamics: DynamicsHeads | None
    anchor: Anchor | None
    settings: SACSettings
    workers: int

    def target(self, target_critics: Sequence[Critic], temperature: tf.Tensor) -> tf.Tensor:
        """What the critics should predict for each row."""
        batch = self.batch
        following = self.actions.value(
            batch.next_distribution(self.policy), batch.after(target_critics), batch.successor,
            batch.rows["next_noise"], self.settings.target_pessimism,
        )  # fmt: skip
        return batch.returns(following.total(temperature))

    def of_critics(self, critics: Sequence[CriticInState], target: tf.Tensor) -> CriticLoss:
        rows, dynamics_error = self.batch.rows, 0.0
        given = rows["observation"], rows["action"]
        with training.training_pass(*(each.critic for each in critics)) as losses:
            if self.dynamics is None:
                predicted = [self.actions.q(each, *given) for each in critics]
            else:
                outputs = [
                    q.critic.values_and_embeddings(*given, *q.optional_state) for q in critics
                ]
                predicted, embeddings = map(list, zip(*outputs, strict=True))
                errors = self.dynamics.errors(embeddings, given[0], rows["next_observation"])
                dynamics_error = self._mean(errors)
        squares = sum(tf.square(q - target) for q in predicted)
        if "importance" in rows:
            squares *= rows["importance"]
        error = self._mean(squares) / len(predicted)
        extra = self.settings.dynamics_cost * dynamics_error + replicas.part_of(losses)
        row_errors = sum(tf.abs(q - target) for q in predicted) / len(predicted)
        return CriticLoss(error + extra, error, row_errors)

    def of_actor(
        self,
        critics: Sequence[CriticInState],
        temperature: tf.Tensor,
        anchoring: tf.Tensor,
        learns: bool,
    ) -> ActorLoss:
        """`anchoring` is the anchor's weight over the mean |Q|. `learns` means training mode."""
        batch, rows = self.batch, self.batch.rows
        # The critics judge in inference mode, and add no losses of their own.
        judges = [each._replace(critic=training.inference()(each.critic)) for each in critics]
        with training.training_pass(*[self.policy] if learns else []) as losses:
            now = self.actions.value(
                batch.distribution(self.policy), judges, rows["observation"], rows["noise"],
                self.settings.actor_pessimism,
            )  # fmt: skip
        soft_value = -self._mean(now.total(temperature))
        total, entropy_error = soft_value + replicas.part_of(losses), self._mean(now.entropy_error)
        if self.settings.log_barrier and now.barrier is not None:
            discrete_temperature = tf.reshape(temperature, [-1])[-1]
            total += self.settings.log_barrier * discrete_temperature * self._mean(now.barrier)
        if self.anchor is not None and learns:
            own = [tf.stop_gradient(self._mean(tf.abs(now.q))), tf.stop_gradient(entropy_error)]
            size, whole_error = replicas.total(own)
            weight = anchoring * size
            total += weight * self._mean(self.anchor.divergence(batch))
            would_sink = (temperature < _TEMPERATURE_FLOOR * weight) & (whole_error > 0)
            entropy_error = tf.where(would_sink, 0.0, entropy_error)
        return ActorLoss(total, soft_value, self._mean(now.entropy), entropy_error)

    def _mean(self, per_row: tf.Tensor) -> tf.Tensor:
        """Over the last axis, without padding."""
        if "share" in self.batch.rows:
            per_row *= self.batch.rows["share"]
        return tf.reduce_sum(per_row, axis=-1) / (self.settings.batch_size * self.workers)
