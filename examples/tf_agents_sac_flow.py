"""Trains a flow policy on Pendulum with TF-Agents' own SacAgent, then exports it.

Everything here is an ordinary TF-Agents pipeline, except the actor network. The agent trains the
policy's own weights, so the policy is ready for `tfpolicies.export` when the loop ends.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TF-Agents needs this before TensorFlow is imported.

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from tf_agents.agents import SacAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import TFPyEnvironment
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import tfpolicies
from tfpolicies import heads, networks
from tfpolicies.interop import tf_agents

WARM_UP_STEPS = 500


def train(steps: int, seed: int) -> tfpolicies.ActorPolicy:
    keras.utils.set_random_seed(seed)
    env = TFPyEnvironment(tf_agents.as_py_environment(gymnasium.make("Pendulum-v1"), seed=seed))
    policy = tfpolicies.ActorPolicy(
        env.observation_spec(),
        env.action_spec(),
        torso=networks.MLP((64, 64)),
        head=heads.Flow(hidden_sizes=(16,)),
    )
    agent = SacAgent(
        env.time_step_spec(),
        env.action_spec(),
        actor_network=tf_agents.as_actor_network(policy),  # The one line that differs.
        critic_network=CriticNetwork(
            (env.observation_spec(), env.action_spec()),
            joint_fc_layer_params=(64, 64),
            kernel_initializer="glorot_uniform",
            last_kernel_initializer="glorot_uniform",
        ),
        actor_optimizer=tf.keras.optimizers.legacy.Adam(2e-3),
        critic_optimizer=tf.keras.optimizers.legacy.Adam(2e-3),
        alpha_optimizer=tf.keras.optimizers.legacy.Adam(2e-3),
        target_update_tau=0.01,
        gamma=0.98,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, WARM_UP_STEPS + 2 * steps)
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch])
    collect = tf.function(driver.run)
    for _ in range(WARM_UP_STEPS):
        collect()
    batches = iter(buffer.as_dataset(sample_batch_size=128, num_steps=2))

    @tf.function
    def update() -> tf.Tensor:
        pairs, _ = next(batches)
        # A pair that starts on an episode's last step spans the reset, and is no transition.
        return agent.train(pairs, weights=tf.cast(~pairs.is_boundary()[:, 0], tf.float32)).loss

    for step in range(1, steps + 1):
        collect()
        loss = update()
        if step % 2000 == 0:
            print(f"step {step}: loss {loss:.1f}", flush=True)
    return policy


def evaluate(directory: str, episodes: int) -> float:
    """The mean return of the export's greedy actions."""
    model = tf.saved_model.load(directory)
    act = model.signatures["serving_default"]
    envs = gymnasium.make_vec("Pendulum-v1", episodes)
    observations, _ = envs.reset(seed=1000)
    total = 0.0
    for _ in range(200):
        actions = act(observation=tf.constant(observations))["action"].numpy()
        observations, rewards, *_ = envs.step(actions)
        total += float(np.mean(rewards))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="steps, with one update each")
    parser.add_argument("--episodes", type=int, default=100, help="episodes to evaluate on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="runs/tf_agents_sac_flow", help="where to export")
    flags = parser.parse_args()
    directory = tfpolicies.export(train(flags.steps, flags.seed), flags.out)
    print(f"exported to {directory}")
    print(f"mean return over {flags.episodes} episodes: {evaluate(directory, flags.episodes):.1f}")


if __name__ == "__main__":
    main()
