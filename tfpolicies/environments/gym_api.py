"""Calls one environment the same way, be it Gymnasium's or a legacy `gym` one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies.specs import Nest, Spec


class Env(Protocol):
    """A Gymnasium or legacy `gym` environment. Their methods differ in arguments and results."""

    observation_space: Any
    action_space: Any

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...


def reset(env: Env, seed: int | None = None) -> tuple[Nest, Mapping[str, Any]]:
    """The first observation and its info."""
    if isinstance(env, gymnasium.Env):
        return env.reset(seed=seed)
    if seed is not None and not takes(env, "reset", "seed"):
        if hasattr(env, "seed"):
            env.seed(seed)
        seed = None
    result = env.reset() if seed is None else env.reset(seed=seed)
    return result if _has_info(env, result) else (result, {})


def step(env: Env, action: Nest) -> tuple[Nest, Any, Any, Any, Mapping[str, Any]]:
    """The observation, reward, terminated, truncated and info."""
    result = env.step(action)
    if len(result) == 5:
        return result
    if len(result) != 4:
        raise ValueError(f"env.step: expected 5 or 4 values, got {len(result)}.")
    observation, reward, done, info = result
    truncated = bool(done and info.get("TimeLimit.truncated", False))
    return observation, reward, done and not truncated, truncated, info


def plain_action(layout: Layout, action: Nest) -> Nest:
    """Discrete actions as scalars, since environments use them as keys and indices."""
    if isinstance(layout.nest, Spec):
        return _plain(layout.nest, action)
    return layout.map(_plain, action)


def takes(env: Env, method: str, argument: str) -> bool:
    """Whether the method has this argument. Wrappers take any, so the innermost one tells."""
    innermost = getattr(env, "unwrapped", env)
    return argument in inspect.signature(getattr(innermost, method)).parameters


def _has_info(env: Env, result: object) -> bool:
    """Whether `reset` gave `(observation, info)`, and not a Tuple observation that looks so."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return False
    nest = specs.from_space(env.observation_space, "observation")
    could_be_bare = isinstance(nest, tuple) and len(nest) == 2 and isinstance(nest[1], dict)
    return not (could_be_bare and set(nest[1]) == set(result[1]))


def _plain(spec: Spec, value: Any) -> Any:
    return value[()] if spec.kind == "discrete" else value
