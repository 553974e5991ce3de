"""Toy environments whose right answers are known."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfpolicies.specs import Array, Nest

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


class HybridEnv(_Timed):
    """Choose a `tool` and the `force` to use it with, for 10 steps. The best return is 8.

    Each step shows a new `position` from -1 to 1. Tool 0 pays 0.8 where that is negative and tool
    1 where it is not, and they pay 0.4 elsewhere. Tool 2 pays 1, but then only the tool that pays
    0.4 is legal, so always taking it returns 7. Each tool has its own best force, which moves with
    the position, and missing it costs `(error / 4) ** 2`.
    """

    _SLOPES = 4.0, -4.0, 2.0

    def __init__(self) -> None:
        masks = spaces.Dict(tool=spaces.MultiBinary(3))
        self.observation_space = spaces.Dict(position=spaces.Box(-1, 1, (1,)), action_mask=masks)
        self.action_space = spaces.Dict(tool=spaces.Discrete(3), force=spaces.Box(0, 10, (1,)))

    def _begin(self) -> Nest:
        return self._observe(is_resting=False)

    def step(self, action: Nest) -> StepResult:
        self._time += 1
        tool, position = int(action["tool"]), float(self._position[0])
        if not self._legal[tool]:
            raise ValueError(f"The tool {tool} is not legal now.")
        pay = 1.0 if tool == 2 else 0.8 if tool == (position >= 0) else 0.4
        error = float(action["force"][0]) - (5 + self._SLOPES[tool] * position)
        return self._observe(tool == 2), pay - (error / 4) ** 2, False, self._time >= 10, {}

    def _observe(self, is_resting: bool) -> Nest:
        self._position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        poor_tool = int(self._position[0] < 0)
        self._legal = np.eye(3, dtype=np.int8)[poor_tool] if is_resting else np.ones(3, np.int8)
        return {"position": self._position, "action_mask": {"tool": self._legal}}


class BitFlipEnv(_Timed):
    """Flip one bit a step until all equal the `desired_goal`. Every other step pays -1.

    Chance almost never reaches the goal, so it takes hindsight. An episode has at most as many
    steps as there are bits, and its `info["is_success"]` says whether it ended at the goal.

    Args:
        bits: How many there are.
    """

    def __init__(self, bits: int = 10) -> None:
        self._count, row = bits, spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)

    def _begin(self) -> Nest:
        self._bits = self._goal = self.np_random.integers(2, size=self._count, dtype=np.int8)
        while np.array_equal(self._bits, self._goal):
            self._goal = self.np_random.integers(2, size=self._count, dtype=np.int8)
        return {"achieved_goal": self._bits, "desired_goal": self._goal}

    def step(self, action: Nest) -> StepResult:
        self._time += 1
        self._bits = self._bits ^ (np.arange(self._count) == action)
        solved = bool(self.compute_terminated(self._bits, self._goal, {}))
        observation = {"achieved_goal": self._bits, "desired_goal": self._goal}
        is_late = self._time >= self._count and not solved
        return observation, solved - 1.0, solved, is_late, {"is_success": solved}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        """0 at the goal and else -1, for any batch shape."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        """Whether the goal is reached, for any batch shape."""
        return np.all(achieved_goal == desired_goal, axis=-1)
