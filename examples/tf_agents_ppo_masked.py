"""Trains a masked policy with TF-Agents' PPOClipAgent, then exports it.

The mask is part of the observation, so it passes through the driver, the buffer and the agent
with no splitter. The environment raises on an illegal action, so a run that ends took none.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TF-Agents needs this before TensorFlow is imported.

import argparse
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from tf_agents.agents import PPOClipAgent
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import tfpolicies
from tfpolicies import networks
from tfpolicies.interop import tf_agents

CARDS, TURNS, ENVIRONMENTS = 6, 3, 32


class Cards(gymnasium.Env[Any, Any]):
    """Take three of six cards, one a turn, and earn their values. A taken card is illegal."""

    observation_space = spaces.Dict(
        value=spaces.Box(-1, 1, (CARDS,)), action_mask=spaces.MultiBinary(CARDS)
    )
    action_space = spaces.Discrete(CARDS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._value = self.np_random.uniform(-1, 1, CARDS).astype(np.float32)
        self._left = np.ones(CARDS, np.int8)
        return {"value": self._value, "action_mask": self._left.copy()}, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._left[action]:
            raise ValueError(f"Card {action} is already taken.")
        self._left[action] = 0
        observation = {"value": self._value, "action_mask": self._left.copy()}
        return observation, float(self._value[action]), self._left.sum() == CARDS - TURNS, False, {}


def train(policy: tfpolicies.ActorPolicy, steps: int, seed: int) -> None:
    tables = [
        tf_agents.as_py_environment(Cards(), seed=seed * ENVIRONMENTS + index)
        for index in range(ENVIRONMENTS)
    ]
    env = TFPyEnvironment(BatchedPyEnvironment(tables, multithreading=False))
    agent = PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        tf.keras.optimizers.legacy.Adam(3e-3),
        actor_net=tf_agents.as_actor_network(policy),  # The one line that differs.
        value_net=ValueNetwork(
            env.observation_spec(),
            preprocessing_combiner=tf.keras.layers.Lambda(
                lambda parts: tf.concat([tf.cast(part, tf.float32) for part in parts.values()], -1)
            ),
            fc_layer_params=(64,),
        ),
        normalize_observations=False,  # The export would lack the agent's statistics.
        importance_ratio_clipping=0.2,
        entropy_regularization=0.01,
        num_epochs=4,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()
    episodes = 4 * ENVIRONMENTS
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, ENVIRONMENTS, 4 * (TURNS + 1))
    driver = DynamicEpisodeDriver(
        env, agent.collect_policy, [buffer.add_batch], num_episodes=episodes
    )

    @tf.function
    def iterate() -> None:
        driver.run()
        agent.train(buffer.gather_all())
        buffer.clear()

    for _ in range(0, steps, episodes * TURNS):
        iterate()


def evaluate(policy: tfpolicies.ActorPolicy, episodes: int = 500) -> tuple[float, float]:
    """The mean return of sampled actions, and the best possible one."""
    envs = gymnasium.vector.SyncVectorEnv([Cards] * episodes)
    observations: Any = envs.reset(seed=10**6)[0]
    best = np.sort(observations["value"])[:, -TURNS:].sum(axis=1).mean()
    total = 0.0
    for turn in range(TURNS):
        observations, rewards, *_ = envs.step(policy.actions(observations, seed=turn).numpy())
        total += float(np.mean(rewards))
    return total, float(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="runs/tf_agents_ppo_masked", help="where to export")
    flags = parser.parse_args()
    keras.utils.set_random_seed(flags.seed)
    policy = tfpolicies.ActorPolicy(
        Cards.observation_space, Cards.action_space, torso=networks.MLP((64,))
    )
    before, best = evaluate(policy)
    train(policy, flags.steps, flags.seed)
    after, _ = evaluate(policy)
    print(f"mean return: {before:.2f} before, {after:.2f} after, {best:.2f} at best")
    print("illegal actions: none")
    print(f"exported to {tfpolicies.export(policy, flags.out)}")


if __name__ == "__main__":
    main()
