"""The tasks and the settings that our workloads and the peers' have in common."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

# Stable-Baselines3's for Atari, and a rollout of 8,192 for many environments.
PICTURES = {"envs": 8, "rollout": 128, "batch": 256, "epochs": 4}
MANY = {"envs": 256, "rollout": 32, "batch": 1024, "epochs": 4}


class Pictures(gymnasium.Env):
    """Stacks of four frames of noise. They cost next to nothing, so the learner is what counts."""

    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = spaces.Discrete(6)
    _frames = np.random.default_rng(0).integers(256, size=(64, 84, 84, 4), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        return self._frames[0], {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._frames[self._steps % 64], float(action == 0), self._steps == 500, False, {}


def cart_pole() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")
