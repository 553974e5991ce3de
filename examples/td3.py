"""TD3 (Fujimoto et al., 2018) as a learner of your own, on Pendulum.

It inherits the log, the curve, checkpoints and Ctrl-C. Run it again and it resumes, bit for bit.
"""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tfpolicies
from tfpolicies import heads, learners, networks, values


@dataclasses.dataclass(frozen=True)
class TD3Settings(learners.Settings):
    batch_size: int = 256
    learning_starts: int = 500
    tau: float = 0.01
    policy_delay: int = 2  # Critic updates for each update of the actor and the targets.
    target_noise: float = 0.2  # Like the next, as a share of half the action's range.
    noise_clip: float = 0.5


class TD3(learners.Learner):
    """Trains the policy's greedy action. The policy's own fixed noise explores."""

    settings_type = TD3Settings

    def __init__(self, policy: tfpolicies.Policy, env: Any, seed: int = 0, **options: Any) -> None:
        super().__init__(policy, env, seed, **options)
        spaces = policy.observation_spec, policy.action_spec
        if self.pool is None:
            self.pool = tfpolicies.ReplayPool.for_transitions(*spaces)
        with self.seeded_weights():
            self.critics = [values.ActionValue(*spaces, networks.MLP((128, 128))) for _ in range(2)]
        self.targets = [learners.clone(each) for each in (policy, *self.critics)]
        self.actor_optimizer = self.make_optimizer(policy.trainable_variables)
        self.critic_optimizer = self.make_optimizer(
            [weight for critic in self.critics for weight in critic.trainable_variables]
        )
        self.update = self.compile(self.train_on, xla=True)

    def iterate(self) -> dict[str, tf.Tensor]:
        settings = self.settings
        self.pool.add_rollout(self.collect(settings.policy_delay))
        if self.steps < settings.learning_starts:
            return {}
        for count in range(1, settings.policy_delay + 1):
            batch = self.pool.random_n_step_batch(
                settings.batch_size, 1, settings.gamma, self.random
            )
            noise = settings.target_noise * self.random.standard_normal(batch["action"].shape, "f")
            noise = np.clip(noise, -settings.noise_clip, settings.noise_clip)
            metrics = self.update(batch, noise, count == settings.policy_delay)
        return metrics

    def train_on(self, batch: dict, noise: tf.Tensor, train_actor: bool) -> dict[str, tf.Tensor]:
        target_policy, *target_critics = self.targets
        observation, successor = batch["observation"], batch["next_observation"]
        low, high = self.policy.action_spec.low, self.policy.action_spec.high
        action = target_policy.actions(successor, deterministic=True) + noise * (high - low) / 2
        action = tf.clip_by_value(action, low, high)
        next_value = tf.minimum(*(critic(successor, action) for critic in target_critics))
        target = batch["reward"] + batch["discount"] * next_value
        with tf.GradientTape() as tape:
            td_errors = [critic(observation, batch["action"]) - target for critic in self.critics]
            metrics = {"critic_loss": tf.reduce_mean(tf.square(td_errors))}
        self.critic_optimizer.minimize(tape, metrics["critic_loss"])
        if train_actor:
            with tf.GradientTape() as tape:
                action = self.policy.actions(observation, deterministic=True)
                metrics["actor_loss"] = -tf.reduce_mean(self.critics[0](observation, action))
            self.actor_optimizer.minimize(tape, metrics["actor_loss"])
            learners.polyak_update(self.targets, [self.policy, *self.critics], self.settings.tau)
        return metrics


def make_learner(seed: int, **settings: Any) -> TD3:
    keras.utils.set_random_seed(seed)
    env, head = gymnasium.make("Pendulum-v1"), heads.Gaussian(scale="fixed", init_scale=0.3)
    torso = networks.MLP((128, 128))
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso, head)
    return TD3(policy, env, seed, learning_rate=1e-3, gamma=0.98, **settings)


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    learner = make_learner(options.seed)
    if (checkpoint := pathlib.Path(options.out, "checkpoint.zip")).exists():
        learner.restore(checkpoint)
    learner.learn(max(options.steps - learner.steps, 0), directory=options.out, progress=True)
    returns = learners.evaluate(learner.policy, gymnasium.make("Pendulum-v1"))
    print(f"Mean return {returns.mean():.1f} over 100 episodes; above -180 is solved.")


if __name__ == "__main__":
    flags.DEFINE_string("out", "runs/td3", "The run's directory.")
    flags.DEFINE_integer("steps", 15_000, "Environment steps in all.")
    flags.DEFINE_integer("seed", 0, "Seeds everything.")
    app.run(main)
