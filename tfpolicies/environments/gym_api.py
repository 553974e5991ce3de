"""Calls one environment the same way, be it Gymnasium's or a legacy `gym` one.

Whatever breaks the API is named here. Environments may reuse their buffers, so what is kept
from one call to the next must be a copy.
"""

from __future__ import annotations

import collections
import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import gymnasium
import numpy as np

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies._system import notices
from tfpolicies.environments.statistics import layers
from tfpolicies.specs import Array, Nest, Spec

StepResult: TypeAlias = tuple[Nest, Any, Any, Any, Mapping[str, Any]]

# Values of these types cannot change, and need no closer look.
_NUMBERS = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
_FLAGS = frozenset({bool, np.bool_})


class Env(Protocol):
    """A Gymnasium or legacy `gym` environment. Their methods differ in arguments and results."""

    observation_space: Any
    action_space: Any

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...


def require_env(env: object) -> None:
    """Refuses anything but an environment for one agent, with its two spaces."""
    _refuse_other_apis(env)
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise TypeError(
                f"env: expected a Gymnasium or gym environment, got {env!r}, which has no {name}."
            )


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The spaces of one observation and of one action, also for a vector environment."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def reset(env: Env, seed: int | None = None) -> tuple[Nest, Mapping[str, Any]]:
    """The first observation and its info."""
    if isinstance(env, gymnasium.Env):
        return read_reset(env, env.reset(seed=seed))
    _refuse_other_apis(env)
    if getattr(env, "num_envs", 1) != 1:
        raise TypeError(f"env: expected one environment, got a vector of them: {env!r}.")
    if seed is not None and not takes(env, "reset", "seed"):
        if hasattr(env, "seed"):
            env.seed(seed)
        seed = None
    result = env.reset() if seed is None else env.reset(seed=seed)
    if result is None:
        raise ValueError("env.reset: expected it to return the first observation, got None.")
    return result if _has_info(env, result) else (result, {})


def read_reset(env: Env, result: Any) -> tuple[Nest, Mapping[str, Any]]:
    """What the `reset` of a Gymnasium environment returned, as the observation and its info."""
    is_sequence = isinstance(result, (tuple, list))
    if is_sequence and len(result) == 2 and isinstance(result[1], (dict, Mapping)):
        return result[0], result[1]
    expected = "env.reset: expected it to return (observation, info), where info is a dict"
    if is_sequence and result and _fits(env.observation_space, result[0]):
        notices.warn_once(f"{expected}. What follows the observation is ignored.")
        return result[0], {}
    raise ValueError(
        f"{expected}; got {_describe(result)}. End it with `return observation, {{}}`."
    )


def step(env: Env, action: Nest) -> StepResult:
    """The observation, reward, terminated, truncated and info. The middle three are scalars."""
    result = env.step(action)
    if type(result) is not tuple or len(result) != 5:
        result = _five_values(result)
    observation, reward, terminated, truncated, info = result
    if type(reward) not in _NUMBERS:
        reward = _reward(reward)
    if type(terminated) not in _FLAGS:
        terminated = _flag(terminated, "terminated")
    if type(truncated) not in _FLAGS:
        truncated = _flag(truncated, "truncated")
    return observation, reward, terminated, truncated, info


def vector_step(
    env: gymnasium.vector.VectorEnv, actions: Nest
) -> tuple[Nest, Array, Array, Array, Any]:
    """As `step`, with a new array `[num_envs]` for each of the middle three."""
    result = env.step(actions)
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise ValueError(f"env.step: expected 5 values, got {_describe(result)}.")
    reward, terminated, truncated = arrays = list(map(np.array, result[1:4]))
    shape = (env.num_envs,)
    for name, array in zip(("reward", "terminated", "truncated"), arrays):
        if array.shape != shape or array.dtype.kind not in "biuf":
            raise ValueError(
                f"env.step: expected {name} to have shape {shape}, got {_describe(array)}."
            )
    return result[0], reward, terminated, truncated, result[4]


def read_observation(
    layout: Layout, observation: Nest, method: str, batch_shape: tuple[int, ...] = ()
) -> Nest:
    """A copy, as arrays, of the observation that `env.<method>` returned."""
    try:
        if isinstance(layout.nest, Spec):
            return _own_array(observation, batch_shape + layout.nest.shape, layout.name)
        shapes = [batch_shape + spec.shape for spec in layout.specs]
        return layout.unflatten(
            [*map(_own_array, layout.flatten(observation), shapes, layout.names)]
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"env.{method} does not follow its observation_space. {error}") from None


def detach(value: Any) -> Any:
    """A copy of the arrays and the plain containers in a value. Other objects stay as they are."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (dict, collections.OrderedDict):
        return type(value)({key: detach(part) for key, part in value.items()})
    if type(value) in (tuple, list):
        return type(value)(map(detach, value))
    return value


def plain_action(layout: Layout, action: Nest) -> Nest:
    """A copy that the environment may change, with scalars for the choices that it indexes by."""
    if isinstance(layout.nest, Spec):
        return _plain(layout.nest, action)
    return layout.map(_plain, action)


def plain_actions(layout: Layout, actions: Nest) -> Iterable[Nest]:
    """The `plain_action` of each row."""
    if isinstance(layout.nest, Spec) and layout.nest.kind == "discrete" and not layout.nest.shape:
        return actions  # Its rows are scalars, which cannot be changed.
    return (plain_action(layout, row) for row in split(layout, actions))


def split(layout: Layout, batch: Nest) -> Iterable[Nest]:
    """The rows of a nest of arrays."""
    if isinstance(layout.nest, Spec):
        return batch
    return map(layout.unflatten, zip(*layout.flatten(batch), strict=True))


def takes(env: Env, method: str, argument: str) -> bool:
    """Whether the method has this argument. Wrappers take any, so the innermost one tells."""
    innermost = getattr(env, "unwrapped", env)
    return argument in inspect.signature(getattr(innermost, method)).parameters


def has_time_limit(env: Env) -> bool:
    """Whether a `TimeLimit` wrapper, or an Atari emulator's own limit, ends every episode."""
    spec = getattr(env, "spec", None)
    if isinstance(env, gymnasium.vector.VectorEnv) and getattr(spec, "max_episode_steps", None):
        return True
    arguments = getattr(spec, "kwargs", None) or {}
    # By name, since `gym` has a class of its own.
    kinds = {kind.__name__ for layer in layers(env) for kind in type(layer).__mro__}
    return "TimeLimit" in kinds or bool(arguments.get("max_num_frames_per_episode"))


def _refuse_other_apis(env: object) -> None:
    expected = "env: expected a Gymnasium or gym environment"
    if isinstance(env, type):
        raise TypeError(f"{expected}, got the class {env.__name__}; make an instance of it.")
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        raise TypeError(f"{expected}, got {env!r}.")
    space = getattr(env, "observation_space", None)
    if inspect.ismethod(space) or (hasattr(env, "possible_agents") and not specs.is_space(space)):
        raise TypeError(
            f"{expected}, got {type(env).__name__}, which has PettingZoo's API for several "
            "agents. Wrap it in a vector environment with a row for each, as docs/recipes.md shows."
        )
    if space is None and hasattr(env, "observation_spec"):
        raise TypeError(
            f"{expected}, got {type(env).__name__}, which has the API of dm_env or TF-Agents. "
            "Wrap it in a gymnasium.Env."
        )


def _five_values(result: Any) -> StepResult:
    if not isinstance(result, (tuple, list)) or len(result) not in (4, 5):
        got = len(result) if isinstance(result, (tuple, list)) else _describe(result)
        raise ValueError(
            f"env.step: expected 5 or 4 values, got {got}. Return (observation, reward, "
            "terminated, truncated, info)."
        )
    if len(result) == 5:
        return tuple(result)
    observation, reward, done, info = result
    if isinstance(info, (bool, np.bool_)):
        raise ValueError(
            "env.step: its 4 values end in a flag, so info is missing. Return (observation, "
            "reward, terminated, truncated, info)."
        )
    done = done if type(done) in _FLAGS else _flag(done, "done")
    truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
    return observation, reward, bool(done) and not truncated, truncated, info


def _reward(reward: Any) -> float:
    number = _one_number(reward)
    if number is None:
        raise ValueError(f"env.step: expected one reward, a number, got {_describe(reward)}.")
    return number


def _flag(flag: Any, name: str) -> bool:
    expected = f"env.step: expected {name} to be True or False"
    if flag is None:
        notices.warn_once(f"{expected}, got None, which is taken for False.")
        return False
    number = _one_number(flag)
    if number not in (0, 1):
        raise ValueError(f"{expected}, got {_describe(flag)}.")
    return bool(number)


def _one_number(value: Any) -> float | None:
    """The number in a scalar, or in an array, tensor or list of one; else `None`."""
    try:
        item = np.asarray(value).item()
        return None if isinstance(item, (str, bytes)) else float(item)
    except (TypeError, ValueError):
        return None


def _own_array(value: Any, shape: tuple[int, ...], name: str) -> Array:
    array = np.array(value)
    if array.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {_describe(value)}.")
    if array.dtype.hasobject:
        raise TypeError(f"{name}: expected numbers, got {_describe(value)}.")
    return array


def _fits(space: Any, observation: Nest) -> bool:
    try:
        read_observation(Layout(space, "observation"), observation, "reset")
    except (TypeError, ValueError):
        return False
    return True


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return reprlib.repr(value)


def _has_info(env: Env, result: object) -> bool:
    """Whether `reset` gave `(observation, info)`, and not a Tuple observation that looks so."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return False
    nest = specs.from_space(env.observation_space, "observation")
    could_be_bare = isinstance(nest, tuple) and len(nest) == 2 and isinstance(nest[1], dict)
    return not (could_be_bare and set(nest[1]) == set(result[1]))


def _plain(spec: Spec, value: Any) -> Any:
    return np.array(value)[()] if spec.kind == "discrete" else np.array(value)
