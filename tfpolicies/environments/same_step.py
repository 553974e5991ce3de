"""Keeps an episode's last observation true under same-step autoreset.

Gymnasium does not copy it before the reset, which overwrites an array that is reused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium
import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._core.partial import part_of
from tfpolicies.environments import gym_api
from tfpolicies.specs import Array, Nest


def final_batch(info: Any, specs: Nest) -> Nest:
    """`final_obs` if it is a dict of arrays `[num_envs, ...]`, else `None`."""
    final = info.get("final_obs") if isinstance(info, Mapping) else None
    if isinstance(final, Mapping) and isinstance(specs, dict) and specs.keys() <= final.keys():
        return part_of(final, specs)  # Without Gymnasium's `_key` flags.
    return None


def final_observations(info: Any, ended: Array) -> list[Nest]:
    """From a dict of arrays, or from the list of dicts that `DictInfoToList` makes of it."""
    try:
        return [
            info[index]["final_obs"] if isinstance(info, Sequence) else info["final_obs"][index]
            for index in np.flatnonzero(ended).tolist()
        ]
    except (LookupError, TypeError):
        raise ValueError(
            "env.step: under same-step autoreset, expected the last observation of each "
            "episode in info['final_obs']."
        ) from None


class Guard:
    """Makes the copy for a `SyncVectorEnv`. Elsewhere it can only refuse what was overwritten."""

    def __init__(self, env: gymnasium.vector.VectorEnv, observations: Layout) -> None:
        self._core = cast(Any, env.unwrapped)
        self._observations = observations
        self._is_sync = isinstance(self._core, gymnasium.vector.SyncVectorEnv)
        self._copying = [_Copying(each) for each in self._core.envs] if self._is_sync else []
        # The leaves that the environments might keep in one buffer, until that is disproved.
        self._suspects = {
            index
            for index, spec in enumerate(observations.specs)
            if spec.shape and not self._is_sync
        }

    def step(
        self, env: gymnasium.vector.VectorEnv, actions: Nest
    ) -> tuple[Nest, Array, Array, Array, Any]:
        """As `gym_api.vector_step`."""
        if not self._is_sync:
            return gym_api.vector_step(env, actions)
        members, self._core.envs = self._core.envs, self._copying
        try:
            return gym_api.vector_step(env, actions)
        finally:
            self._core.envs = members

    def check(self, before: Nest, last: Nest, after: Nest) -> None:
        """Takes the last observations of some episodes, and those just before and after them."""
        before, last, after = map(self._observations.flatten, (before, last, after))
        self._suspects = {i for i in self._suspects if np.array_equal(last[i], after[i])}
        moved = [i for i in sorted(self._suspects) if not np.array_equal(last[i], before[i])]
        if not moved:
            return
        # An episode may also truly end where the next one starts.
        if isinstance(self._core, gymnasium.vector.AsyncVectorEnv):
            self._suspects &= self._reused_leaves()
        elif not all(map(np.array_equal, last, after)):
            return
        if overwritten := self._suspects.intersection(moved):
            raise ValueError(
                f"{self._observations.names[min(overwritten)]}: same-step autoreset has "
                "overwritten info['final_obs'] with the start of the next episode. Return a copy "
                "of the array from the environment, or use another autoreset_mode."
            )

    def _reused_leaves(self) -> set[int]:
        """Those that a reset overwrites, in one more environment that is made in this process."""
        with contextlib.closing(self._core.env_fns[0]()) as env:
            gym_api.reset(env, 0)
            stepped = gym_api.step(env, env.action_space.sample())[0]
            pairs = zip(*map(self._observations.flatten, (stepped, gym_api.reset(env, 0)[0])))
            return {
                i for i, (old, new) in enumerate(pairs) if old is new or np.shares_memory(old, new)
            }


class _Copying:
    """An environment whose last step of each episode is a copy."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def step(self, action: Nest) -> Any:
        _, _, terminated, truncated, _ = result = self._env.step(action)
        return gym_api.detach(result) if terminated or truncated else result
