"""A Gymnasium or `gym` environment as a `PyEnvironment`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments import PyEnvironment
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import TimeStep, time_step

from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec
from tfpolicies.layout import Layout
from tfpolicies.specs import Nest


def as_py_environment(env: Any, *, seed: int | None = None) -> PyEnvironment:
    """One environment, whose `step` returns five values or four, as a `PyEnvironment`.

    A terminated episode ends with discount 0. A truncated one ends with discount 1, so that
    agents bootstrap through a time limit. The step after an episode's end resets.

    Args:
        env: A Gymnasium or `gym` environment.
        seed: Seeds the first reset.
    """
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "step")):
        raise TypeError(f"env: expected a Gymnasium or gym environment, got {env!r}.")
    if any(base.__name__ == "VectorEnv" for base in type(env).__mro__):
        raise TypeError(
            "env: expected one environment, got a vector of them. Convert each one, and join "
            "them with tf_agents.environments.BatchedPyEnvironment."
        )
    return _Environment(env, seed)


class _Environment(PyEnvironment):
    def __init__(self, env: Any, seed: int | None) -> None:
        super().__init__(handle_auto_reset=True)
        self._env, self._seed = env, seed
        self._observation = Layout(env.observation_space, "observation")
        self._action = Layout(env.action_space, "action")
        self._observation_spec, self._action_spec = (
            tensor_spec.to_array_spec(as_tensor_spec(layout.nest, layout.name))
            for layout in (self._observation, self._action)
        )
        self._info: Any = {}

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def get_info(self) -> Any:
        return self._info

    def seed(self, seed: int) -> None:
        """Seeds the next reset."""
        self._seed = seed

    def render(self, mode: str = "rgb_array") -> Any:
        # Gymnasium fixes the mode when the environment is made.
        return self._env.render(mode=mode) if self._takes("render", "mode") else self._env.render()

    def close(self) -> None:
        self._env.close()

    def _reset(self) -> TimeStep:
        seed, self._seed = self._seed, None
        if seed is not None and not self._takes("reset", "seed") and hasattr(self._env, "seed"):
            self._env.seed(seed)
            seed = None
        result = self._env.reset() if seed is None else self._env.reset(seed=int(seed))
        observation, self._info = result if self._has_info(result) else (result, {})
        return time_step.restart(self._observe(observation))

    def _step(self, action: Nest) -> TimeStep:
        leaves = _one_value(self._action, action)
        # Environments use a Discrete action as an index or a key.
        leaves = [x.item() if not x.ndim and x.dtype.kind in "iu" else x.copy() for x in leaves]
        result = self._env.step(self._action.unflatten(leaves))
        if len(result) == 5:
            observation, reward, terminated, truncated, self._info = result
        elif len(result) == 4:
            observation, reward, done, self._info = result
            truncated = done and self._info.get("TimeLimit.truncated", False)
            terminated = done and not truncated
        else:
            raise ValueError(f"env.step: expected 5 or 4 values, got {len(result)}.")
        if np.size(reward) != 1:
            raise ValueError(f"env.step: expected one reward, got {reward!r}.")
        observation, reward = self._observe(observation), np.reshape(np.float32(reward), ())
        if terminated:
            return time_step.termination(observation, reward)
        return (time_step.truncation if truncated else time_step.transition)(observation, reward)

    def _observe(self, observation: Nest) -> Nest:
        leaves = _one_value(self._observation, observation)
        # `astype` copies, which matters because environments reuse their buffers.
        pairs = zip(leaves, tf.nest.flatten(self._observation_spec), strict=True)
        return self._observation.unflatten(leaf.astype(spec.dtype) for leaf, spec in pairs)

    def _has_info(self, result: Any) -> bool:
        """Whether `reset` gave `(observation, info)`; old environments give no info."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        nest = self._observation.nest
        could_be_bare = isinstance(nest, tuple) and len(nest) == 2 and isinstance(nest[1], dict)
        return not (could_be_bare and set(nest[1]) == set(result[1]))

    def _takes(self, method: str, argument: str) -> bool:
        # Wrappers take any keyword, so only the innermost signature tells.
        innermost = getattr(self._env, "unwrapped", self._env)
        return argument in inspect.signature(getattr(innermost, method)).parameters


def _one_value(layout: Layout, value: Nest) -> list[Any]:
    leaves, batch_shape = layout.arrays(value)
    if batch_shape:
        raise ValueError(f"{layout.name}: expected one value, got a batch of shape {batch_shape}.")
    return leaves
