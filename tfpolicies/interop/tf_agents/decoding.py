"""The task that the encoder of a `LatentPolicy` faces."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
import tree

from tfpolicies._core.layout import Layout
from tfpolicies.environments import gym_api
from tfpolicies.interop.tf_agents.tensor_specs import checked_spec
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.specs import Nest


class Decoding(gymnasium.Env[Nest, Nest]):
    """Its action is a latent, on which the decoder acts for `hold` steps, or to the end."""

    def __init__(self, env: gym_api.Env, policy: LatentPolicy) -> None:
        _check(policy)
        self._actions = Layout(env.action_space, "action")
        checked_spec(env.observation_space, policy.encoder.caller.spaces["observation"])
        checked_spec(env.action_space, policy.caller.spaces["action"])
        self.observation_space, self.action_space = (
            env.observation_space,
            policy.encoder.action_spec,
        )
        self.env, self._policy, self._random = env, policy, np.random.default_rng()
        self._observation = self._state = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, Any]:
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self._observation, info = gym_api.reset(self.env, seed)
        self._state = None
        return self._observation, info

    def step(self, action: Nest) -> Any:
        total = 0.0
        for _ in range(self._policy.hold):
            observed = {"observation": self._observation, "latent": action}
            step = self._policy.decoder.act(observed, self._state, seed=self._random)
            played = gym_api.plain_action(
                self._actions, tree.map_structure(np.asarray, step.action)
            )
            self._observation, reward, terminated, truncated, info = gym_api.step(self.env, played)
            self._state, total = step.state, total + reward
            if terminated or truncated:
                break
        return self._observation, total, terminated, truncated, info

    def render(self) -> Any:
        return self.env.render()  # type: ignore[attr-defined]

    def close(self) -> None:
        self.env.close()  # type: ignore[attr-defined]


def _check(policy: LatentPolicy) -> None:
    """Refuses an encoder that would act otherwise under an agent than inside its policy."""
    if not isinstance(policy, LatentPolicy):
        raise TypeError(f"latent_policy: expected a LatentPolicy, got {type(policy).__name__}.")
    if policy.mode != "sample":
        fault = f"with mode={policy.mode!r} it does not play the encoder's samples"
    elif policy.prior is not None:
        fault = "an agent would train neither its prior, nor the KL to that"
    elif policy.hold > 1 and policy.encoder.has_memory:
        fault = "an agent would not show a recurrent encoder the steps of a hold"
    else:
        return
    raise ValueError(f"latent_policy: {fault}. Train it with tfpolicies.learners.")
