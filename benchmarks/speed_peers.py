"""The workloads of Stable-Baselines3 or of SBX, named as the argument, at their defaults."""

import importlib
import sys
from typing import Any

import numpy as np
import speed_tasks
import worker
from stable_baselines3.common.vec_env import DummyVecEnv

library = importlib.import_module(sys.argv[1])


def act() -> Any:
    model = library.SAC("MlpPolicy", "HalfCheetah-v5", buffer_size=1)
    observation = np.ones((1, 17), np.float32)
    return worker.repeated(lambda: model.predict(observation), 100)


def learn(algorithm: str, env_id: str, steps: int) -> Any:
    model = getattr(library, algorithm)("MlpPolicy", env_id, seed=0)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def batched_ppo(network: str, make_env: Any, sizes: dict[str, int]) -> Any:
    model = library.PPO(
        network, DummyVecEnv([make_env] * sizes["envs"]), n_steps=sizes["rollout"],
        batch_size=sizes["batch"], n_epochs=sizes["epochs"], seed=0,
    )  # fmt: skip
    steps = sizes["envs"] * sizes["rollout"]
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def contributed(algorithm: str, network: str, steps: int, **options: Any) -> Any:
    kind = getattr(importlib.import_module("sb3_contrib"), algorithm)
    model = kind(network, "CartPole-v1", seed=0, **options)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def fresh_ppo(steps: int) -> Any:
    code = f"from {sys.argv[1]} import PPO; PPO('MlpPolicy', 'CartPole-v1').learn({steps})"
    return worker.in_new_process("-c", code + ".save('agent')")


worker.serve(
    {
        "act": act,
        "ppo": lambda: learn("PPO", "CartPole-v1", 4096),
        "sac": lambda: learn("SAC", "HalfCheetah-v5", 300),
        "pictures": lambda: batched_ppo("CnnPolicy", speed_tasks.Pictures, speed_tasks.PICTURES),
        "many": lambda: batched_ppo("MlpPolicy", speed_tasks.cart_pole, speed_tasks.MANY),
        "first rollout": lambda: fresh_ppo(2048),
        "command": lambda: fresh_ppo(20_480),
        "trpo": lambda: contributed("TRPO", "MlpPolicy", 2048),
        "recurrent ppo": lambda: contributed(
            "RecurrentPPO", "MlpLstmPolicy", 128, policy_kwargs={"lstm_hidden_size": 64}
        ),
    }
)
