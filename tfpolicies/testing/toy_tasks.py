"""Toy environments whose right answers are known."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfpolicies.specs import Nest

StepResult = tuple[Nest, float, bool, bool, dict[str, Any]]


class _Timed(gymnasium.Env):
    """Counts the steps of an episode."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._begin(), {}

    def _begin(self) -> Nest:
        raise NotImplementedError


class CountingEnv(_Timed):
    """Observes 0, 1, 2, ... and pays 1 a step, whatever the action.

    Args:
        length: The steps in an episode.
        truncate: Whether episodes end by a time limit, rather than by termination.
        action_space: Default: `Discrete(2)`.
    """

    def __init__(
        self, length: int = 3, *, truncate: bool = False, action_space: spaces.Space | None = None
    ) -> None:
        self._length, self._truncate = length, truncate
        self.observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def _begin(self) -> Nest:
        return np.zeros(1, np.float32)

    def step(self, action: Nest) -> StepResult:
        self._time += 1
        ended = self._time >= self._length
        observation = np.array([self._time], np.float32)
        return observation, 1.0, ended and not self._truncate, ended and self._truncate, {}


class MemoryEnv(_Timed):
    """Shows a cue, then nothing; the last action earns 1 if it repeats the cue.

    Without memory the mean return is 0.5.

    Args:
        delay: The steps between the cue and the answer.
    """

    def __init__(self, delay: int = 5) -> None:
        self._delay = delay
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(2)

    def _begin(self) -> Nest:
        self._cue = int(self.np_random.integers(2))
        return np.array([2 * self._cue - 1, 0], np.float32)

    def step(self, action: Nest) -> StepResult:
        self._time += 1
        ended = self._time > self._delay
        observation = np.array([0, self._time == self._delay], np.float32)
        return observation, float(ended and action == self._cue), ended, False, {}


class GoalTrackingEnv(_Timed):
    """A point in a square must stay on a goal that circles the centre, for 50 steps.

    The observation is `{"position", "goal"}`, and the action is a velocity. Each step pays
    `1 - distance`. Heading straight for the goal returns about 49; standing still, 15.
    """

    def __init__(self) -> None:
        square = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(position=square, goal=square)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def _begin(self) -> Nest:
        self._angle, self._position = self.np_random.uniform(0, 2 * np.pi), np.zeros(2)
        return self._observe()

    def step(self, action: Nest) -> StepResult:
        self._time += 1
        self._angle += 0.05
        self._position = np.clip(self._position + 0.2 * np.asarray(action), -1, 1)
        observation = self._observe()
        distance = np.linalg.norm(observation["goal"] - observation["position"])
        return observation, 1.0 - float(distance), False, self._time >= 50, {}

    def _observe(self) -> Nest:
        goal = 0.7 * np.array([np.cos(self._angle), np.sin(self._angle)], np.float32)
        return {"position": self._position.astype(np.float32), "goal": goal}
