"""Moves an environment's action mask into its observation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfpolicies._core.layout import MASK_KEY
from tfpolicies.environments import gym_api
from tfpolicies.specs import Array, Nest

_FREE, _FORCED = 2, 3


class FlagMask(spaces.Box):
    """The space of a MultiBinary's mask. It may hold a 2 or a 3, but is encoded as flags are."""

    holds_flags = True


class ActionMaskWrapper(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Puts `info["action_mask"]`, or else `env.action_masks()`, into the observation.

    A Dict observation gains the key `"action_mask"`; any other becomes
    `{"observation": ..., "action_mask": ...}`. For nested actions the mask is a nest over
    the discrete leaves, and a leaf that it leaves out is unmasked. A MultiDiscrete's mask
    is one vector, or one for each element.

    A MultiBinary's mask may have two values for each flag, as in sb3-contrib: whether it may be
    off, and whether it may be on. The environment is reset once to see that. With one value for
    each, 0s and 1s say which flags may be set. But if the first mask holds a 2, all are read as
    Gymnasium does: 0 forces a flag off, 1 forces it on, and 2 leaves it free.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        gym_api.require_env(env)
        # This lets `env.spec` make the wrapped environment again, as `check_env` does.
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        first_mask = functools.cache(
            lambda: self._given_mask(gym_api.reset(env)[1], required=False)
        )
        mask_space = _mask_space(env.action_space, first_mask)
        if mask_space is None:
            raise ValueError(f"action: expected a discrete part to mask, got {env.action_space}.")
        inner = env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if MASK_KEY in parts:
            raise ValueError(f"observation: it has {MASK_KEY!r} already, so it needs no wrapper.")
        self._mask_space = mask_space
        self._is_three_valued: dict[str, bool] = {}  # For each mask of flags, once that shows.
        self.observation_space = spaces.Dict({**parts, MASK_KEY: mask_space})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, dict[str, Any]]:
        observation, info = gym_api.read_reset(self.env, self.env.reset(seed=seed, options=options))
        return self._with_mask(observation, info, ended=False), gym_api.detach(info)

    def step(self, action: Nest) -> tuple[Nest, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = gym_api.step(self.env, action)
        observation = self._with_mask(observation, info, ended=terminated)
        return observation, reward, terminated, truncated, gym_api.detach(info)

    def _given_mask(self, info: Mapping[str, Any], required: bool) -> Any:
        if info and MASK_KEY in info:
            return info[MASK_KEY]
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        if required:
            raise ValueError(f"The environment has neither info[{MASK_KEY!r}] nor action_masks().")
        return None

    def _with_mask(self, observation: Nest, info: Mapping[str, Any], ended: bool) -> Nest:
        mask = self._given_mask(info, required=not ended)
        is_dict = isinstance(self.env.observation_space, spaces.Dict)
        if is_dict and not isinstance(observation, Mapping):
            raise TypeError(
                "observation: expected a mapping, as the environment's observation_space says, "
                f"got {type(observation).__name__}."
            )
        parts = observation if is_dict else {"observation": observation}
        return {
            **gym_api.detach(dict(parts)),
            MASK_KEY: self._read(self._mask_space, mask, MASK_KEY, ended),
        }

    def _read(self, space: Any, mask: Any, name: str, ended: bool) -> Nest:
        if isinstance(space, spaces.Dict):
            given = _by_key(space, mask, name)
            return {
                key: self._read(part, given.get(key), f"{name}/{key}", ended)
                for key, part in space.items()
            }
        if mask is None:
            return np.ones(space.shape, space.dtype)
        flat = _flatten(mask)
        if flat.size != math.prod(space.shape):
            raise ValueError(f"{name}: expected {math.prod(space.shape)} flags, got {flat.size}.")
        values = (flat != 0).astype(space.dtype)
        if isinstance(space, FlagMask):
            values[flat == _FREE] = _FREE
            if not ended:  # Nothing is drawn from the last mask, so it may hold anything.
                values = self._unambiguous(values, name)
        return values.reshape(space.shape)

    def _unambiguous(self, values: Array, name: str) -> Array:
        """A policy reads each mask by itself, and takes a 1 for "may be set" unless it sees a 2."""
        if not values.any():
            return values
        has_two = _FREE in values
        is_three_valued = self._is_three_valued.setdefault(name, has_two)
        if has_two and not is_three_valued:
            raise ValueError(
                f"{name}: this mask has a 2, so its 1s force flags on, but the earlier masks had "
                "none and their 1s only allowed them. Give two values for each flag instead: "
                "whether it may be off, and whether it may be on."
            )
        return values * _FORCED if is_three_valued and not has_two else values


def with_mask(env: Any) -> Any:
    """The environment, in an `ActionMaskWrapper` if it offers a mask beside its observation.

    Resets it to find out.
    """
    space, _ = gym_api.spaces_of(env)
    if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
        return env
    if not isinstance(env, gymnasium.vector.VectorEnv):
        is_offered = env.has_wrapper_attr("action_masks") or MASK_KEY in gym_api.reset(env)[1]
        return ActionMaskWrapper(env) if is_offered else env
    if hasattr(env.unwrapped, "action_masks") or MASK_KEY in env.reset()[1]:
        raise ValueError(
            "env: it offers an action mask, which a vector environment must have in its "
            f"observation, under the key {MASK_KEY!r}. Put each of its environments in an "
            "ActionMaskWrapper."
        )
    return env


def _mask_space(action: spaces.Space, first_mask: Callable[[], Any]) -> spaces.Space | None:
    """`first_mask` gives this action's. It takes a reset, so it is called only for flags."""
    if isinstance(action, spaces.Discrete):
        return spaces.MultiBinary(int(action.n))
    if isinstance(action, spaces.MultiDiscrete):
        return spaces.MultiBinary(int(action.nvec.sum()))
    if isinstance(action, spaces.MultiBinary):
        pairs = 2 * math.prod(action.shape)
        if _flatten(first_mask()).size == pairs:
            return spaces.MultiBinary(pairs)
        return FlagMask(0, _FORCED, action.shape, np.int8)
    if not isinstance(action, (spaces.Dict, spaces.Tuple)):
        return None
    # A Tuple's mask is a Dict keyed by position, so that continuous parts can be left out.
    items = action.spaces.items() if isinstance(action, spaces.Dict) else enumerate(action.spaces)
    parts: dict[Any, Any] = {}
    for key, part in items:
        if (mask := _mask_space(part, functools.partial(_part, first_mask, key))) is not None:
            parts[key] = mask
    return spaces.Dict(parts) if parts else None


def _part(whole: Callable[[], Any], key: Any) -> Any:
    mask = whole()
    given = dict(enumerate(mask)) if isinstance(mask, (tuple, list)) else mask
    return given.get(key) if isinstance(given, Mapping) else None


def _by_key(space: spaces.Dict, mask: Any, name: str) -> dict[Any, Any]:
    """The parts of a nested mask that are given."""
    given = dict(enumerate(mask)) if isinstance(mask, (tuple, list)) else mask
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name}: expected masks for {list(space)}, got {type(mask).__name__}.")
    given = {key: part for key, part in (given or {}).items() if part is not None}
    if unknown := given.keys() - space.keys():
        raise ValueError(f"{name}: expected masks for {list(space)}, got one for {unknown}.")
    return given


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, (tuple, list)):
        return np.concatenate([_flatten(part) for part in mask])
    return np.ravel(mask)
