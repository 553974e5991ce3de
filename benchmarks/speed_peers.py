"""The workloads of Stable-Baselines3 or of SBX, named as the argument, at their defaults."""

import importlib
import sys
from typing import Any

import numpy as np
import worker

library = importlib.import_module(sys.argv[1])


def act() -> Any:
    model = library.SAC("MlpPolicy", "HalfCheetah-v5", buffer_size=1)
    observation = np.ones((1, 17), np.float32)
    return worker.repeated(lambda: model.predict(observation), 100)


def learn(algorithm: str, env_id: str, steps: int) -> Any:
    model = getattr(library, algorithm)("MlpPolicy", env_id, seed=0)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


worker.serve(
    {
        "act": act,
        "ppo": lambda: learn("PPO", "CartPole-v1", 4096),
        "sac": lambda: learn("SAC", "HalfCheetah-v5", 300),
    }
)
