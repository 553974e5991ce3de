"""Fits a critic to logged rewards, or to a policy's returns by fitted Q evaluation."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import choices, training
from tfpolicies._core.layers import clone
from tfpolicies._system import compat
from tfpolicies._system.validation import such_that
from tfpolicies.learners import defaults, replicas, requirements
from tfpolicies.learners.formulas import polyak_update
from tfpolicies.learners.from_logs.learner import LogLearner, LogSettings
from tfpolicies.learners.learner import Metrics
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Fraction
from tfpolicies.networks.normalizer import Moments
from tfpolicies.networks.trunk import hold_if_trained, is_trained
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay.logs import Logs, Reader, Source
from tfpolicies.specs import Array, Nest, Spec
from tfpolicies.values.critics import ActionValue
from tfpolicies.values.judging import Critic, require_critic

_FIRST_SPREAD = 0.1  # A new critic's values start this near to the mean, in the targets' unit.
_STEP = such_that("a number above 0, and at most 1", lambda number: 0 < number <= 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueFittingSettings(LogSettings):
    """Adds to `LogSettings` what a policy's returns need.

    Attributes:
        gamma: The discount, which should be that of the estimate.
        tau: How far the target network moves towards the critic after each update. A reward takes
            about `1 / tau` updates to reach the step before it.
    """

    gamma: Fraction = 1.0
    tau: Annotated[float, _STEP] = 0.05


class ValueFitting(LogLearner):
    """Fits a critic to logs by regression. Each step of `learn` is one update.

    It logs `loss` and `held_out_loss`, the mean squared error. Rewards may be in any unit, and the
    critic's values are in the same.

    Args:
        critic: A `values.DiscreteActionValues` or `ActionValue`, which is trained in place.
        logs: What `offline.read_logs` takes or returns. Each row has an `observation`, an `action`
            and a `reward`, and may have a `weight`.
        policy: Without one, the target is the row's reward. With one, it is that policy's return:
            the reward, and a target network's value of an action that the policy draws for the
            next row (Le et al., 2019). As for `offline.estimate`, a time limit ends the return.
        seed: Seeds the batches, the policy's actions, and which episodes are held out.
        optimizer: A Keras optimizer or schedule; see `Learner`.
        **settings: Any of `ValueFittingSettings`.

    Attributes:
        critic: The critic.
    """

    settings_type = ValueFittingSettings
    settings: ValueFittingSettings

    def __init__(
        self,
        critic: Critic,
        logs: Source,
        policy: Policy | None = None,
        seed: int = 0,
        *,
        optimizer: OptimizerLike | None = None,
        **settings: Any,
    ) -> None:
        self.critic = critic
        super().__init__(policy, None, seed, optimizer=optimizer, **settings)  # type: ignore[arg-type]
        if policy is None and (unused := settings.keys() & {"gamma", "tau"}):
            raise TypeError(f"{min(unused)}: it is for a policy's returns, and there is no policy.")
        reader = Reader(logs, critic.observation_spec)
        fields = {"observation": critic.observation_spec, "action": critic.action_spec}
        fields["reward"] = Spec((), np.float64)
        has_memory = critic.state_spec != () or (policy is not None and policy.has_memory)
        self._read(reader, fields, has_memory, needs_marks=has_memory or policy is not None)
        if has_memory or self.settings.gamma < 1:
            reader.require_episodes(self._longest, "gamma is below 1 or a network has a memory")
        self._centre, self._unit = self._usual_values()
        self._target = None if policy is None else clone(critic)
        self._optimizer = self.make_optimizer(critic.trainable_variables)
        self._update = self.compile(self._train, xla=not has_memory and defaults.suits_xla(critic))

    def iterate(self) -> Metrics:
        if not self.steps:
            self._begin()
        batch = self._batch()
        return self._update(batch, self._noise(batch, self.random))

    @property
    def _trained(self) -> keras.Layer:
        return self.critic

    @property
    def _last_layer(self) -> keras.Layer:
        return next(x for x in compat.held_layers(self.critic) if isinstance(x, keras.layers.Dense))

    def _require_trainable(self, policy: Policy | None) -> None:
        if policy is not None:
            require_policy(policy, "policy")
        require_critic(self.critic, policy)
        if not self.critic.trainable_variables:
            raise ValueError("critic: it has no weights to train.")

    def _prepared(self, logs: Logs) -> Logs:
        rows = dict(logs.rows)
        if self.policy is not None:
            left = logs.lengths[logs.episodes] - logs.times
            following = np.arange(len(left)) + (left > 1)
            rows["next"] = tree.map_structure(lambda leaf: leaf[following], rows["observation"])
            rows["steps_left"] = left
            # Nothing says what followed the last row of an unfinished episode.
            rows["weight"] = rows["weight"] * ((left > 1) | logs.has_end[logs.episodes])
        return dataclasses.replace(logs, rows=rows)

    def _usual_values(self) -> tuple[float, float]:
        """The targets' mean, and a power of two near their deviation, from the rewards' own."""
        rows, gamma = self._typical_rows(), self.settings.gamma
        left, rewards = rows.get("steps_left", np.ones(1)), rows["reward"]
        steps = left if gamma == 1 else (1 - gamma**left) / (1 - gamma)
        _, (mean,), (variance,) = Moments.empty(1).merged(rewards[:, None])
        deviation = np.sqrt(variance * steps.mean() + mean**2 * steps.var())
        unit = max(deviation, 1e-3 * abs(mean)) or 1.0
        return float(mean * steps.mean()), 2.0 ** round(np.log2(unit))

    def _begin(self) -> None:
        requirements.require_applied(self.critic)
        hold_if_trained(self.critic)
        self.critic.update_normalizer(self._typical_rows()["observation"])
        if not is_trained(self.critic) and (last := self._last_layer).trainable:
            last.kernel.assign(last.kernel.numpy() * self._unit * _FIRST_SPREAD)
            last.bias.assign(last.bias.numpy() + self._centre)
        if self._target is not None:
            self._target.set_weights(self.critic.get_weights())

    def _noise(self, rows: dict[str, Nest], random: np.random.Generator) -> Array | None:
        """What the policy draws its actions from, for the rows and the one after them."""
        if self.policy is None or not self.policy.noise_size:
            return None
        count, length = rows["weight"].shape
        return random.standard_normal((count, length + 1, self.policy.noise_size), np.float32)

    def _train(self, batch: dict[str, Nest], noise: tf.Tensor | None) -> Metrics:
        batch = tree.map_structure(self._replicas.local_part, batch)
        targets = self._targets(batch, noise if noise is None else self._replicas.local_part(noise))
        # Adam moves every weight by about the learning rate, so it gets values of about 1.
        self._scale_values(1 / self._unit)
        with tf.GradientTape() as tape:
            with training.training_pass(self.critic) as extra:
                values = _values(self.critic, batch["observation"], batch["action"])
            loss = tf.reduce_sum(batch["weight"] * tf.square(values - targets / self._unit))
            total = loss + replicas.part_of(extra)
        self._optimizer.minimize(tape, total)
        self._scale_values(self._unit)
        if self._target is not None:
            polyak_update(self._target, self.critic, self.settings.tau)
        return {"loss": tf.cast(replicas.total(loss), tf.float64) * self._unit**2}

    def _scale_values(self, factor: float) -> None:
        """In each replica's own copy. For a power of two, it can be undone exactly."""
        for weight in self._last_layer.weights:
            tf.raw_ops.AssignVariableOp(resource=weight.value.handle, value=weight.value * factor)

    def _targets(self, rows: dict[str, Nest], noise: tf.Tensor | None) -> tf.Tensor:
        rewards = tf.cast(rows["reward"], tf.float32)
        if self._target is None:
            return rewards
        seen = tree.map_structure(  # A memory starts at the first row.
            lambda now, later: tf.concat([now[:, :1], later], 1), rows["observation"], rows["next"]
        )
        actions = self.policy.unroll(seen)[0].draw(noise).value
        later = self.settings.gamma * _values(self._target, seen, actions)[:, 1:]
        return rewards + tf.where(rows["steps_left"] > 1, later, 0.0)

    def _plain_losses(self, rows: dict[str, Nest]) -> Array:
        noise = self._noise(rows, np.random.default_rng(0))
        targets = self._targets(rows, noise if noise is None else tf.constant(noise))
        errors = _values(self.critic, rows["observation"], rows["action"]) - targets
        return np.square(errors.numpy(), dtype=np.float64)


def _values(critic: Critic, seen: Nest, actions: Nest) -> tf.Tensor:
    """`[B, T]`."""
    if isinstance(critic, ActionValue):
        return critic.unroll(seen, actions)[0]
    values = critic.unroll(seen)[0]
    is_taken = tf.one_hot(choices.indices(actions, critic.action_spec), values.shape[-1])
    return tf.reduce_sum(values * is_taken, axis=-1)
