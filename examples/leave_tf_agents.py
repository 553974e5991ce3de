"""Trains a plain TF-Agents SAC on Pendulum, and moves it here with its weights and its clients.

The import answers a request that was recorded from the old export, and then trains on in the
same PyEnvironment.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TF-Agents needs this before TensorFlow is imported.

import argparse
import pathlib

import numpy as np
import tensorflow as tf
import urllib3
from tf_agents import agents, environments, policies
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import suite_gym
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import tfpolicies
from tfpolicies import learners, testing
from tfpolicies.interop import tf_agents

TASK = "Pendulum-v1"
REQUEST = {
    "signature_name": "action",
    "inputs": {
        "0/observation": [[1.0, 0.0, 0.5], [0.96, -0.28, 1.0], [-0.6, 0.8, -3.0]],
        "0/step_type": [0, 1, 1],
        "0/reward": [0.0, -0.2, -5.8],
        "0/discount": [1.0, 1.0, 1.0],
    },
}


def old_pipeline(steps: int, seed: int, directory: pathlib.Path) -> None:
    """Nothing of tfpolicies is used here."""
    tf.keras.utils.set_random_seed(seed)
    task = suite_gym.load(TASK)
    task.seed(seed)
    env = environments.TFPyEnvironment(task)
    specs, sizes = (env.observation_spec(), env.action_spec()), (64, 64)
    actor = ActorDistributionNetwork(
        *specs, fc_layer_params=sizes, continuous_projection_net=TanhNormalProjectionNetwork
    )
    critic = CriticNetwork(specs, joint_fc_layer_params=sizes, kernel_initializer="glorot_uniform")
    optimizers = (tf.keras.optimizers.legacy.Adam(2e-3) for _ in range(3))
    agent = agents.SacAgent(
        env.time_step_spec(), env.action_spec(), critic, actor, *optimizers,
        target_update_tau=0.01, gamma=0.98,
    )  # fmt: skip
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, 2 * steps + 10)
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch])

    @tf.function
    def collect_and_train() -> None:
        driver.run()
        pairs, _ = buffer.get_next(sample_batch_size=128, num_steps=2)
        agent.train(pairs, weights=tf.cast(~pairs.is_boundary()[:, 0], tf.float32))

    driver.run()
    for _ in range(steps):
        collect_and_train()
    policies.PolicySaver(policies.GreedyPolicy(agent.policy)).save(str(directory))


def ask(directory: str | pathlib.Path) -> np.ndarray:
    """What an old client gets from a server of that export."""
    with testing.StandInServer(directory) as server:
        url = f"{server.rest_url}/v1/models/policy:predict"
        return np.ravel(urllib3.request("POST", url, json=REQUEST).json()["outputs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="steps before the move, and after")
    parser.add_argument("--episodes", type=int, default=20, help="episodes for each score")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=pathlib.Path, default="runs/leave_tf_agents")
    flags = parser.parse_args()
    old = flags.out / "old" / "1"
    old_pipeline(flags.steps, flags.seed, old)

    policy = tf_agents.load(old)
    new = tfpolicies.export(policy, flags.out / "new", tf_agents_signatures=True)
    recorded, reply = ask(old), ask(new)
    print(f"the old export replies {recorded}\nthe new export replies {reply}")
    np.testing.assert_allclose(reply, recorded, atol=1e-5)

    learner = learners.for_env(suite_gym.load(TASK), flags.steps, seed=flags.seed, policy=policy)
    scoring = learners.Evaluation(suite_gym.load(TASK), max(flags.steps // 8, 1), flags.episodes)
    learner.learn(flags.steps, callbacks=[scoring])
    for row in learner.history:
        if "eval_return" in row:
            print(f"{row['steps']:>6} steps after the move: mean return {row['eval_return']:.1f}")


if __name__ == "__main__":
    main()
