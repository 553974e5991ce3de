"""Our workloads, and the bare baselines that some of them are compared with."""

import functools
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf
import worker
from gymnasium.spaces import Box

import tfpolicies
from tfpolicies import heads, learners, networks, values

VECTOR, IMAGE, ACTION = Box(-9, 9, (17,)), Box(0, 255, (84, 84, 4), np.uint8), Box(-1, 1, (6,))
POLICIES = {
    "gaussian": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION),
    "flow": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION, head=heads.Flow()),
    "recurrent": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION, networks.Recurrent(256)),
    "image": lambda: tfpolicies.ActorPolicy(IMAGE, ACTION),
}
SB3_PPO = dict(
    gamma=0.99, learning_rate=3e-4, rollout_steps=2048, batch_size=64, entropy_cost=0,
    normalize_rewards=False, target_kl=None,
)  # fmt: skip
SB3_SAC = dict(
    learning_rate=3e-4, batch_size=256, learning_starts=100, rollout_steps=1, updates=1, n_step=1,
    tau=0.005, temperature=1, actor_delay=1, weight_decay=0, recency=0, normalize_rewards=False,
)  # fmt: skip


def rows(space: Any, *batch_shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 9, (*batch_shape, *space.shape)).astype(space.dtype)


def compiled(kind: str) -> Any:
    policy = tfpolicies.CompiledPolicy(POLICIES[kind]())
    observation, state = rows(policy.observation_spec, 1), policy.initial_state(1) or None
    return worker.repeated(lambda: policy.act(observation, state), 100)


def plain(size: int) -> Any:
    policy, observations = POLICIES["gaussian"](), rows(VECTOR, size)

    def call() -> Any:
        actions, log_probs = policy.actions_and_log_probs(observations)
        return actions.numpy(), log_probs.numpy()

    return worker.repeated(call, 10)


def bare_network() -> Any:
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu")]
    model = keras.Sequential([keras.Input((17,)), *layers, keras.layers.Dense(12)])
    traced, observations = tf.function(lambda inputs: model(inputs)), rows(VECTOR, 4096)
    return worker.repeated(lambda: traced(observations).numpy(), 10)


def learn(kind: Any, env_id: str, torso: Any, steps: int) -> Any:
    """With Stable-Baselines3's networks and settings."""
    env = gymnasium.make(env_id)
    spaces = env.observation_space, env.action_space
    policy = tfpolicies.ActorPolicy(*spaces, torso, normalize=False)
    if kind is learners.SAC:
        critic, settings = values.ActionValue(*spaces, normalize=False), SB3_SAC
    else:
        torso = networks.MLP((64, 64), "tanh")
        critic, settings = values.StateValue(spaces[0], torso, normalize=False), SB3_PPO
    learner = kind(policy, env, critic=critic, **settings)
    return lambda: learner.learn(steps), steps


def small_sac(round_length: int) -> Any:
    """RLtools' defaults. It makes an update after every step, which is a round of 1."""
    env = gymnasium.make("Pendulum-v1")
    spaces = env.observation_space, env.action_space
    settings = SB3_SAC | dict(batch_size=100, learning_rate=1e-3, temperature=0.5)
    settings |= dict(rollout_steps=round_length, updates=round_length)
    learner = learners.SAC(
        tfpolicies.ActorPolicy(*spaces, networks.MLP((64, 64)), normalize=False), env,
        critic=values.ActionValue(*spaces, networks.MLP((64, 64)), normalize=False), **settings,
    )  # fmt: skip
    return lambda: learner.learn(1024), 1024


def full_pool(capacity: int) -> tuple[Any, dict[str, np.ndarray]]:
    scalar, flag = Box(-9, 9, ()), Box(0, 1, (), bool)
    fields = {"observation": VECTOR, "next_observation": VECTOR, "action": ACTION}
    fields |= {"reward": scalar, "terminated": flag, "truncated": flag}
    arrays = {name: np.ones((capacity, *each.shape), each.dtype) for name, each in fields.items()}
    pool = tfpolicies.ReplayPool(fields, capacity)
    pool.add_samples(arrays)
    return pool, arrays


def pool_batch() -> Any:
    pool, _ = full_pool(10**6)
    return worker.repeated(lambda: pool.random_batch(256), 100)


def numpy_batch() -> Any:
    arrays, random = full_pool(10**6)[1], np.random.default_rng(0)

    def call() -> Any:
        indices = random.integers(10**6, size=256)
        return {name: array[indices] for name, array in arrays.items()}

    return worker.repeated(call, 100)


if __name__ == "__main__":
    worker.serve(
        {f"compiled {kind}": functools.partial(compiled, kind) for kind in POLICIES}
        | {
            "act": lambda: plain(1),
            "batch": lambda: plain(4096),
            "bare network": bare_network,
            "ppo": lambda: learn(learners.PPO, "CartPole-v1", networks.MLP((64, 64), "tanh"), 4096),
            "sac": lambda: learn(learners.SAC, "HalfCheetah-v5", networks.MLP(), 300),
            "small sac": lambda: small_sac(1),
            "small sac in rounds": lambda: small_sac(16),
            "pool": pool_batch,
            "bare indexing": numpy_batch,
        }
    )
