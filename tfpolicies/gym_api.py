"""Calls one environment the same way, be it Gymnasium's or a legacy `gym` one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium

from tfpolicies.layout import Layout
from tfpolicies.specs import Nest, Spec


def reset(env: Any, seed: int | None = None) -> tuple[Nest, Mapping[str, Any]]:
    """The first observation and its info."""
    if isinstance(env, gymnasium.Env):
        return env.reset(seed=seed)
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except TypeError as error:
        if "seed" not in str(error):
            raise
        if hasattr(env, "seed"):
            env.seed(seed)
        result = env.reset()
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        try:  # A Tuple observation can look like an observation and its info.
            Layout(env.observation_space, "observation").flatten(result[0])
        except (TypeError, ValueError):
            return result, {}
        return result
    return result, {}


def step(env: Any, action: Nest) -> tuple[Nest, Any, Any, Any, Mapping[str, Any]]:
    """The observation, reward, terminated, truncated and info."""
    result = env.step(action)
    if len(result) == 5:
        return result
    observation, reward, done, info = result
    truncated = bool(done and info.get("TimeLimit.truncated", False))
    return observation, reward, done and not truncated, truncated, info


def plain_action(layout: Layout, action: Nest) -> Nest:
    """Discrete actions as scalars, since environments use them as keys and indices."""
    if isinstance(layout.nest, Spec):
        return _plain(layout.nest, action)
    return layout.map(_plain, action)


def _plain(spec: Spec, value: Any) -> Any:
    return value[()] if spec.kind == "discrete" else value
