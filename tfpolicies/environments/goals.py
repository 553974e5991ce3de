"""Finds how a goal environment judges goals, through its wrappers, lists and processes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np
import tree

from tfpolicies._system.rollback import undoing_changes
from tfpolicies.environments.processes import Processes
from tfpolicies.environments.statistics import layers

_NAMES = ("compute_reward", "compute_terminated")
_OBSERVATION_WRAPPERS = gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper


def goal_functions(env: object) -> dict[str, Callable[..., Any]]:
    """The outermost `compute_reward` and `compute_terminated`, of those that there are."""
    found: dict[str, Callable[..., Any]] = {}
    for layer in layers(env):
        if make_env := _remote_maker(layer):
            # A copy in this process saves a round trip for each batch.
            with contextlib.closing(make_env()) as local:
                return goal_functions(local) | found
        for name in _NAMES:
            if name not in found and callable(function := getattr(layer, name, None)):
                found[name] = function
    return found


def changing_wrapper(env: Any, methods: Collection[str], keys: Collection[str]) -> str | None:
    """The name of a wrapper that changes these keys of the observation, outside such a method.

    The method would be given goals in other units than its own. Under a sparse reward, no rollout
    need ever show that.
    """
    if isinstance(env, (list, tuple)):
        return next(filter(None, (changing_wrapper(each, methods, keys) for each in env)), None)
    own = getattr(env, "__dict__", {})  # Some wrappers pass `getattr` on to what they wrap.
    further_in = [name for name in methods if name not in own and not hasattr(type(env), name)]
    if not further_in:
        return None
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return changing_wrapper(env.envs, further_in, keys)
    if make_env := _remote_maker(env):
        with contextlib.closing(make_env()) as local:
            return changing_wrapper(local, further_in, keys)
    if (inner := own.get("env", env)) is env:
        return None
    if _changes(env, inner, keys):
        return type(env).__name__
    return changing_wrapper(inner, further_in, keys)


def _remote_maker(env: object) -> Callable[[], Any] | None:
    """What made the environments, if they are in other processes."""
    if isinstance(env, gymnasium.vector.AsyncVectorEnv):
        return env.env_fns[0]
    return env.make_env if isinstance(env, Processes) else None


def _changes(wrapper: Any, inner: Any, keys: Collection[str]) -> bool:
    """Shows the wrapper a made-up step, so that the episode in progress is not disturbed."""
    is_gymnasiums = type(wrapper).__module__.startswith("gymnasium.")
    if is_gymnasiums and not isinstance(wrapper, _OBSERVATION_WRAPPERS):
        return False
    with contextlib.suppress(Exception):  # It may need more of a step, such as an info.
        given, action = _sample(inner.observation_space), _sample(wrapper.action_space)
        no = np.zeros(getattr(inner, "num_envs", ()), bool)[()]
        with undoing_changes(wrapper), undoing_changes(inner):
            inner.step = lambda _: (copy.deepcopy(given), 0.0 * no, no, no, {})
            shown = wrapper.step(action)[0]
        before, after = (tree.flatten([each[key] for key in keys]) for each in (given, shown))
        return not all(map(np.allclose, before, after))
    return False


def _sample(space: gymnasium.Space) -> Any:
    """From a copy, so that the space's own generator stays where it is."""
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()
