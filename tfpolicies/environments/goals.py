"""Finds how a goal environment judges goals, through its wrappers, lists and processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium

from tfpolicies.environments.statistics import layers

_NAMES = ("compute_reward", "compute_terminated")


def goal_functions(env: object) -> dict[str, Callable[..., Any]]:
    """The outermost `compute_reward` and `compute_terminated`, of those that there are."""
    found: dict[str, Callable[..., Any]] = {}
    for layer in layers(env):
        if isinstance(layer, gymnasium.vector.AsyncVectorEnv):
            # A copy in this process saves a round trip for each batch.
            with contextlib.closing(layer.env_fns[0]()) as local:
                return goal_functions(local) | found
        for name in _NAMES:
            if name not in found and callable(function := getattr(layer, name, None)):
                found[name] = function
    return found
