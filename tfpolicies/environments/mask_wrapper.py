"""Moves an environment's action mask into its observation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfpolicies.specs import Nest

_KEY = "action_mask"


class ActionMaskWrapper(gymnasium.Wrapper):
    """Puts `info["action_mask"]`, or else `env.action_masks()`, into the observation.

    A Dict observation gains the key `"action_mask"`; any other becomes
    `{"observation": ..., "action_mask": ...}`. For nested actions the mask is a nest over
    the discrete leaves, and a leaf that it leaves out is unmasked. A MultiDiscrete's mask
    is one vector, or one for each element; a MultiBinary's says which flags may be set.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        mask_space = _mask_space(env.action_space)
        if mask_space is None:
            raise ValueError(f"action: expected a discrete part to mask, got {env.action_space}.")
        inner = env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if _KEY in parts:
            raise ValueError(f"observation: it has {_KEY!r} already, so it needs no wrapper.")
        self._mask_space = mask_space
        self.observation_space = spaces.Dict({**parts, _KEY: mask_space})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(observation, info, ended=False), info

    def step(self, action: Nest) -> tuple[Nest, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = self._with_mask(observation, info, ended=terminated)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, observation: Nest, info: Mapping[str, Any], ended: bool) -> Nest:
        if _KEY in info:
            mask = info[_KEY]
        elif self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        elif ended:
            mask = None
        else:
            raise ValueError(f"The environment has neither info[{_KEY!r}] nor action_masks().")
        is_dict = isinstance(self.env.observation_space, spaces.Dict)
        parts = observation if is_dict else {"observation": observation}
        return {**parts, _KEY: _read(self._mask_space, mask, _KEY)}


def offers_mask(env: gymnasium.Env) -> bool:
    """Whether the environment has a mask that is not yet in its observation. Resets it."""
    space = env.observation_space
    if isinstance(space, spaces.Dict) and _KEY in space.spaces:
        return False
    return env.has_wrapper_attr("action_masks") or _KEY in env.reset()[1]


def _mask_space(action: spaces.Space) -> spaces.Space | None:
    if isinstance(action, spaces.Discrete):
        return spaces.MultiBinary(int(action.n))
    if isinstance(action, spaces.MultiDiscrete):
        return spaces.MultiBinary(int(action.nvec.sum()))
    if isinstance(action, spaces.MultiBinary):
        return action
    if not isinstance(action, (spaces.Dict, spaces.Tuple)):
        return None
    # A Tuple's mask is a Dict keyed by position, so that continuous parts can be left out.
    items = action.spaces.items() if isinstance(action, spaces.Dict) else enumerate(action.spaces)
    parts: dict[Any, Any] = {
        key: mask for key, part in items if (mask := _mask_space(part)) is not None
    }
    return spaces.Dict(parts) if parts else None


def _read(space: Any, mask: Any, name: str) -> Nest:
    if isinstance(space, spaces.Dict):
        given = dict(enumerate(mask)) if isinstance(mask, (tuple, list)) else mask
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name}: expected masks for {list(space)}, got {type(mask).__name__}.")
        given = {key: part for key, part in (given or {}).items() if part is not None}
        if unknown := given.keys() - space.keys():
            raise ValueError(f"{name}: expected masks for {list(space)}, got one for {unknown}.")
        return {key: _read(part, given.get(key), f"{name}/{key}") for key, part in space.items()}
    if mask is None:
        return np.ones(space.shape, space.dtype)
    flat = _flatten(mask)
    if flat.size != np.prod(space.shape):
        raise ValueError(f"{name}: expected {np.prod(space.shape)} flags, got {flat.size}.")
    return (flat != 0).astype(space.dtype).reshape(space.shape)


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, (tuple, list)):
        return np.concatenate([_flatten(part) for part in mask])
    return np.ravel(mask)
