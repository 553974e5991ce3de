"""A Gymnasium or `gym` environment as a `PyEnvironment`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree
from tf_agents.environments import PyEnvironment
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import TimeStep, time_step

from tfpolicies._core.layout import Layout
from tfpolicies.environments import gym_api
from tfpolicies.environments.py_environment import as_gymnasium
from tfpolicies.environments.statistics import Statistics
from tfpolicies.interop.tf_agents.decoding import Decoding
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.specs import Nest


def as_py_environment(
    env: gym_api.Env, *, seed: int | None = None, latent_policy: LatentPolicy | None = None
) -> PyEnvironment:
    """One environment, whose `step` returns five values or four, as a `PyEnvironment`.

    A terminated episode ends with discount 0. A truncated one ends with discount 1, so that
    agents bootstrap through a time limit. The step after an episode's end resets.
    Observations, rewards and the arrays in `info` are copies.

    Args:
        env: A Gymnasium or `gym` environment, or a `PyEnvironment`.
        seed: Seeds the first reset.
        latent_policy: If given, the action is its latent, so that an agent can train its
            `encoder`. A step plays the decoder for `hold` steps, and adds up their rewards.
            The agent's discount then applies once for each latent.
    """
    gym_api.require_env(env := as_gymnasium(env))
    if any(base.__name__ == "VectorEnv" for base in type(env).__mro__):
        raise TypeError(
            "env: expected one environment, got a vector of them. Convert each one, and join "
            "them with tf_agents.environments.BatchedPyEnvironment."
        )
    Statistics(env).require_raw_observations()
    return _Environment(env if latent_policy is None else Decoding(env, latent_policy), seed)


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
        self._info: Mapping[str, Any] = {}

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def get_info(self) -> Mapping[str, Any]:
        return self._info

    def seed(self, seed: int) -> None:
        """Seeds the next reset."""
        self._seed = seed

    def render(self, mode: str = "rgb_array") -> Any:
        # Gymnasium fixes the mode when the environment is made.
        legacy = gym_api.takes(self._env, "render", "mode")
        return self._env.render(mode=mode) if legacy else self._env.render()

    def close(self) -> None:
        self._env.close()

    def _reset(self) -> TimeStep:
        seed, self._seed = self._seed, None
        observation, info = gym_api.reset(self._env, None if seed is None else int(seed))
        self._info = gym_api.detach(info)
        return time_step.restart(self._observe(observation, "reset"))

    def _step(self, action: Nest) -> TimeStep:
        leaves, batch_shape = self._action.arrays(action)
        if batch_shape:
            raise ValueError(f"action: expected one value, got a batch of shape {batch_shape}.")
        action = gym_api.plain_action(self._action, self._action.unflatten(leaves))
        result = gym_api.step(self._env, action)
        observation, reward, terminated, truncated, info = result
        self._info = gym_api.detach(info)
        observation, reward = self._observe(observation, "step"), np.array(reward, np.float32)
        if terminated:
            return time_step.termination(observation, reward)
        return (time_step.truncation if truncated else time_step.transition)(observation, reward)

    def _observe(self, observation: Nest, method: str) -> Nest:
        observation = gym_api.read_observation(self._observation, observation, method)
        leaves, _ = self._observation.arrays(observation)
        pairs = zip(leaves, tree.flatten(self._observation_spec), strict=True)
        return self._observation.unflatten(
            leaf.astype(spec.dtype, copy=False) for leaf, spec in pairs
        )
