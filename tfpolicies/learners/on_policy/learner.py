"""What PPO and TRPO share: rollouts, advantages, minibatches and the value function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies import distributions, networks, values
from tfpolicies._core.partial import part_of
from tfpolicies._core.training import training_pass
from tfpolicies._system import compat
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import critic_inputs, defaults, formulas, replicas, requirements, scaling
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.learner import Learner
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.learners.settings import Count, Fraction, Settings, Weight
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.networks.trunk import is_trained
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict

Scalars = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Settings):
    """Adds to `Settings`.

    Attributes:
        rollout_steps: The steps of each environment between updates. Default: their share of
            2,048, or of 1,024 with pictures, and at least 8.
        batch_size: The steps in a minibatch, on each worker. Default: 256, or a 32nd of a larger
            rollout.
        epochs: The passes over each rollout.
        gae_lambda: The decay of generalised advantage estimation.
        sequence_length: How far gradients flow back in time. A last, shorter sequence is padded.
            Default: up to 16 with memory, else 1.
        kl_cost: The weight of a latent policy's KL to its prior.
        normalize_advantages: Whether to standardise advantages in each minibatch.
        normalize_rewards: Whether to scale rewards by the deviation of the return.
    """

    rollout_steps: Count = 2048
    batch_size: Count = 256
    epochs: Count = 10
    gae_lambda: Fraction = 0.95
    sequence_length: Count | None = None
    kl_cost: Weight = 0.0
    normalize_advantages: bool = True
    normalize_rewards: bool = True


class OnPolicyLearner(Learner):
    """A subclass sets the attributes below, and implements `_update` and `_train_step`."""

    settings: OnPolicySettings
    collector: Collector
    _optimizer: Optimizer
    _metric_names: Sequence[str]
    _keeps_statistics = False

    def __init__(
        self,
        policy: Policy,
        env: Environments | None,
        seed: int,
        critic: values.StateValue | None,
        **options: Any,
    ) -> None:
        name = type(self).__name__
        if "pool" in options:
            raise TypeError(f"pool: {name} learns from fresh rollouts only; SAC takes a pool.")
        super().__init__(policy, env, seed, **options)
        if self.collector is None:
            raise ValueError(f"{name} learns from fresh rollouts: expected an env or a collector.")
        requirements.require_same_specs(self.collector, policy, "state_spec", "info_spec")
        acting = {*map(id, self.collector.policy.variables)}
        if not acting.issuperset(map(id, policy.trainable_variables)):
            raise ValueError(f"collector: {name} needs it to act with the weights that it trains.")
        requirements.require_likelihood_ratios(policy, name, self.settings.kl_cost)
        self._has_default_critic = critic is None
        if critic is not None:
            self._use_critic(critic)

    def _use_critic(self, critic: values.StateValue) -> None:
        policy, self.critic = self.policy, critic
        observed = self.observation_spec, policy.observation_spec
        critic_inputs.require_critic(critic, values.StateValue, *observed)
        if isinstance(critic, values.SharedValue) and critic.policy is not policy:
            raise ValueError(
                "critic: expected it to share the policy that is trained, got another's."
            )
        self._normalizers = scaling.Normalizers((policy, critic), self._replicas.gather)
        # Training mode in a layer that it shares would change the policy under the ratios.
        shares_layers = {*map(id, policy.variables)} & {*map(id, critic.variables)}
        self._critic_is_apart = not shares_layers
        self._critic_state = [x.numpy() for x in critic.initial_state(self.collector.num_envs)]

    def _make_critic(self, shares_torso: bool) -> None:
        with self.seeded_weights():
            if shares_torso:
                self._use_critic(values.SharedValue(self.policy))
            else:
                self._use_critic(_default_critic(self.policy, self.observation_spec))

    def _set_up(self) -> None:
        settings, policy = self.settings, self.policy
        has_memory = policy.state_spec != () or self.critic.state_spec != ()
        default_length = _sequence_length(settings.rollout_steps) if has_memory else 1
        self._sequence_length = min(
            settings.sequence_length or default_length, settings.rollout_steps
        )
        self._reward_scale = scaling.RewardScale(settings.gamma, self.collector.num_envs)
        self._xla = defaults.suits_xla(policy) if settings.xla is None else settings.xla
        self._prepare = self.compile(self._make_batch, xla=self._xla)
        self._train_one = self.compile(self._train_on, xla=self._xla)
        self._train_all = self.compile(self._train_on_each, xla=self._xla)

    def _check_layers(self) -> None:
        for model in [self.policy] if self._critic_is_apart else [self.policy, self.critic]:
            requirements.require_one_mode(model, type(self).__name__)
        requirements.require_applied(self.policy, self.critic)

    def _update(self, batch: TensorDict) -> Scalars:
        """Learns from a whole rollout."""
        raise NotImplementedError

    def _train_step(self, minibatch: TensorDict) -> Scalars:
        """One optimiser step. Metrics, like losses, are sums weighted by `minibatch["weight"]`."""
        raise NotImplementedError

    def iterate(self) -> Scalars:
        if not self.steps:
            self._check_layers()
            self._keep_statistics(_is_used_to_statistics(self.policy))
        self._normalizers.begin()
        length = self.settings.rollout_steps
        rollout = self._scaled_rollout(length - self._calibrate(length))
        batch, state = self._prepare(_padded(rollout, length), tuple(self._critic_state))
        self._critic_state = [each.numpy() for each in state]
        metrics = self._update(batch)
        # Only now, so that the update saw the very function that acted.
        self._normalizers.update(rollout["observation"])
        return metrics

    def _keep_statistics(self, keeps: bool) -> None:
        """New statistics would change a trained policy as no trust region sees, and for no gain."""
        if keeps != self._keeps_statistics:
            fed = [self.critic] if keeps else [self.policy, self.critic]
            self._normalizers = scaling.Normalizers(fed, self._replicas.gather)
            self._keeps_statistics = keeps

    def _calibrate(self, length: int) -> int:
        """Spends the start of a run's first rollout on the statistics, and returns its steps."""
        if self.steps or not self._normalizers or length == 1:
            return 0
        steps = max(length // 4, 1)
        self._normalizers.update(self._scaled_rollout(steps)["observation"])
        return steps

    def _scaled_rollout(self, steps: int) -> dict[str, Nest]:
        rollout = self.collect(steps)
        for name in ("observation", "next_observation"):  # A critic sees all that its policy does.
            rollout[name] = part_of(rollout[name], self.critic.observation_spec)
        if self.settings.normalize_rewards:
            self._reward_scale.update(rollout, self._replicas.gather)
            rollout["reward"] = self._reward_scale.normalize(rollout["reward"])
        return rollout

    def _make_batch(self, steps: Nest, critic_state: Nest) -> tuple[TensorDict, Nest]:
        """Rows `[N T]` or sequences `[N T / L, L]` with advantages; and the critic's last state."""
        rollout, length = TensorDict.from_nest(steps), self._sequence_length
        if isinstance(self.critic, values.SharedValue):  # It has the policy's memory.
            critic_state = tree.map_structure(lambda leaf: leaf[0], steps["state"])
        before, after = self._critic_states(rollout, critic_state)
        predicted = self.critic(rollout["observation"], before, first=rollout["first"])
        next_values = self.critic(rollout["next_observation"], after)
        advantages = formulas.generalized_advantages(
            rollout["reward"], predicted, next_values, rollout["terminated"], rollout["truncated"],
            self.settings.gamma, self.settings.gae_lambda,
        )  # fmt: skip
        batch = rollout.select(
            "observation", "state", "first", "action", "log_prob", "info", "valid"
        )
        batch |= {"advantage": advantages, "target": advantages + predicted, "critic_state": before}
        count = self.settings.rollout_steps
        if padding := -count % length:  # Copies of the last step, with no weight.
            times = np.arange(count + padding)
            batch = batch[np.minimum(times, count - 1)]
            batch |= {"valid": batch["valid"] & (times[:, None] < count)}
        batch = batch.map(lambda leaf: tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)]))
        batch = batch.reshape((-1, length) if length > 1 else (-1,))
        if length > 1:
            batch |= batch.select("state", "critic_state")[:, 0]
        return batch, tuple(leaf[-1] for leaf in after)

    def _critic_states(self, rollout: TensorDict, start: Nest) -> tuple[Nest, Nest]:
        """The critic's state before and after each step."""
        if not start:
            return (), ()

        def advance(state: Nest, now: TensorDict) -> Nest:
            return self.critic.unroll(now["observation"], state, first=now["first"])[1]

        after = tf.scan(advance, rollout.select("observation", "first")[:, :, None], start)
        return tuple(tf.concat([a[None], b[:-1]], 0) for a, b in zip(start, after)), after

    def _train(self, batch: TensorDict) -> Scalars:
        """Runs `_train_step` over shuffled minibatches, for all epochs; returns mean metrics."""
        count = len(batch["valid"])
        size = min(max(self.settings.batch_size // self._sequence_length, 1), count)
        # A last, short minibatch is padded with -1, which gets no weight.
        order = np.full((self.settings.epochs, -(-count // size) * size), -1, np.int32)
        for epoch in order:
            epoch[:count] = self.random.permutation(count)
        minibatches = order.reshape(-1, size)
        if not self._replicas.distributed:
            return self._train_all(batch, minibatches)
        # Replicas cannot exchange gradients from inside a graph loop.
        results = [self._train_one(batch, rows) for rows in minibatches]
        return tree.map_structure(lambda *each: np.mean(each), *results)

    def _train_on_each(self, batch: TensorDict, minibatches: tf.Tensor) -> Scalars:
        def train(index: tf.Tensor, totals: Scalars) -> tuple[tf.Tensor, Scalars]:
            metrics = self._train_on(batch, minibatches[index])
            return index + 1, {name: totals[name] + metrics[name] / count for name in totals}

        count = minibatches.shape[0]
        start = 0, dict.fromkeys(self._metric_names, 0.0)
        return tf.while_loop(lambda index, _: index < count, train, start, parallel_iterations=1)[1]

    def _train_on(self, batch: TensorDict, rows: tf.Tensor) -> Scalars:
        return replicas.total(self._train_step(self._minibatch(batch, rows)))

    def _minibatch(self, batch: TensorDict, rows: tf.Tensor) -> TensorDict:
        rows = self._replicas.local_part(rows)
        minibatch = batch[tf.maximum(rows, 0)]
        not_padding = rows[:, None] >= 0 if self._sequence_length > 1 else rows >= 0
        minibatch |= {"valid": minibatch["valid"] & not_padding}
        return self._weigh(minibatch)

    def _weigh(self, batch: TensorDict) -> TensorDict:
        """Adds each step's `weight` in a mean, and standardises the advantages."""
        counted = tf.cast(batch["valid"], tf.float32)
        weights = counted / tf.maximum(replicas.total(tf.reduce_sum(counted)), 1.0)
        advantages = batch["advantage"]
        if self.settings.normalize_advantages:
            advantages = scaling.standardize(advantages, weights)
        return batch | {"weight": weights, "advantage": advantages}

    def _distribution(self, batch: TensorDict) -> distributions.Distribution:
        """The policy's distribution now. With `info`, saturation cannot corrupt its ratios."""
        given = part_of(batch["observation"], self.policy.observation_spec), batch["state"]
        options = {"first": batch["first"], "info": batch["info"]}
        if self._sequence_length > 1:
            return self.policy.unroll(*given, **options)[0]
        return self.policy.distribution(*given, **options)

    def _value_loss(self, batch: TensorDict) -> tuple[tf.Tensor, tf.Tensor]:
        """The critic's mean squared error, and the losses that its layers add."""
        given = batch["observation"], batch["critic_state"]
        with training_pass(*[self.critic] if self._critic_is_apart else []) as losses:
            if self._sequence_length > 1:
                predicted, _ = self.critic.unroll(*given, first=batch["first"])
            else:
                predicted = self.critic(*given, first=batch["first"])
        return value_error(batch, predicted), replicas.part_of(losses)

    def get_state(self) -> dict[str, Any]:
        return {
            "critic_state": self._critic_state,
            "reward_scale": self._reward_scale.get_state(),
            "keeps_statistics": self._keeps_statistics,
        }

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        self._keep_statistics(state.get("keeps_statistics", False))
        self._normalizers.begin(is_restored=True)
        self._reward_scale.set_state(state["reward_scale"], episodes_continue)
        if episodes_continue:
            self._critic_state = state["critic_state"]


def mean(batch: TensorDict, per_step: tf.Tensor) -> tf.Tensor:
    """This replica's part of the mean over the valid steps."""
    return tf.reduce_sum(batch["weight"] * per_step)


def value_error(batch: TensorDict, predicted: tf.Tensor) -> tf.Tensor:
    """This replica's part of the critic's mean squared error."""
    return mean(batch, tf.square(predicted - batch["target"]))


def _is_used_to_statistics(policy: Policy) -> bool:
    """Whether it has learned on standardised observations, and no part still waits for some."""
    parts = [x for x in compat.all_layers(policy) if isinstance(x, Normalizer) and not x.is_held]
    return bool(parts) and all(each.is_fed for each in parts) and is_trained(policy)


def _padded(rollout: dict[str, Nest], length: int) -> dict[str, Nest]:
    """A short rollout with copies of its last step, which have no weight: one graph serves both."""
    count, times = len(rollout["valid"]), np.arange(length)
    if count == length:
        return rollout
    padded = tree.map_structure(lambda leaf: leaf[np.minimum(times, count - 1)], rollout)
    padded["valid"][count:], padded["truncated"][count - 1 :] = False, True
    return padded


def _sequence_length(rollout_steps: int) -> int:
    """The longest from 8 to 16 that needs no padding, or else 16."""
    return max((n for n in range(8, 17) if rollout_steps % n == 0), default=16)


def _default_critic(policy: Policy, observed: Nest) -> values.StateValue:
    torso = networks.MLP((64, 64), "tanh", kernel_initializer=keras.initializers.Orthogonal(2**0.5))
    if policy.state_spec != ():
        torso = networks.Recurrent(64, after=torso)
    return values.StateValue(observed, torso, **critic_inputs.critic_options(policy, observed))
