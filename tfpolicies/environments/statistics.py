"""The running statistics of wrappers such as `NormalizeObservation` and `NormalizeReward`.

They outlive episodes, so replaying one does not bring them back; and they are no part of the
policy, so no export has them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfpolicies._system import notices
from tfpolicies.environments.processes import Processes, Worker

# What a `RunningMeanStd` holds, in Gymnasium, in `gym` and in their many copies.
_MOMENTS = ("mean", "var", "count")
# The names under which reward wrappers keep the discounted return so far.
_RETURNS = ("discounted_reward", "accumulated_reward", "returns")
# How Gymnasium's own wrappers are recognised in another process.
_REMOTE = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class Statistics:
    """Finds the statistics in an environment, a list of them or a vector environment.

    Attributes:
        wrappers: The class names of the wrappers that keep any.
        remote_wrappers: Those in an `AsyncVectorEnv`, whose statistics are out of reach.
    """

    def __init__(self, env: object) -> None:
        self.wrappers: set[str] = set()
        self.remote_wrappers: set[str] = set()
        self._of_observations: set[str] = set()
        self._places: list[tuple[str, object, str, str]] = []
        self._processes = env if isinstance(env, Processes) else None
        if self._processes is not None:
            wrappers, of_observations, stored = zip(*self._processes.call(_find), strict=True)
            self.wrappers.update(*wrappers)
            self._of_observations.update(*of_observations)
            self._processes.statistics = list(stored)
        for layer in layers(env):
            if isinstance(layer, gymnasium.vector.AsyncVectorEnv):
                self._find_remote(layer)
            for name, value in _attributes(layer).items():
                if all(_is_numeric(_attributes(value).get(each)) for each in _MOMENTS):
                    self._add(layer, name)

    def read(self) -> list[tuple[str, Any]]:
        """A copy of each statistic, with its name, for a checkpoint."""
        if self._processes is not None:
            return list(itertools.chain(*self._processes.statistics))
        return [(place[0], _copy(_fetch(*place[1:]))) for place in self._places]

    def write(self, stored: list[tuple[str, Any]]) -> bool:
        """Takes back what `read` gave, and returns whether that had every statistic."""
        if not all(np.isfinite(value).all() for _, value in stored):
            return False  # One NaN from the environment has spoiled them for good.
        if self._processes is not None and self.wrappers:
            rest = iter(stored)
            shares = [list(itertools.islice(rest, len(own))) for own in self._processes.statistics]
            completes, written = zip(*self._processes.call(_write, shares), strict=True)
            self._processes.statistics = list(written)
            return all(completes)
        complete = len(stored) >= len(self._places)
        for (label, layer, holder, name), (stored_label, value) in zip(self._places, stored):
            if label == stored_label and np.shape(value) == np.shape(_fetch(layer, holder, name)):
                setattr(getattr(layer, holder) if holder else layer, name, _copy(value))
            else:
                complete = False
        return complete

    def require_raw_observations(self) -> None:
        """Raises `ValueError` if a policy that is trained here would not work without a wrapper."""
        if self._of_observations:
            raise ValueError(
                f"{min(self._of_observations)} keeps its statistics in the environment, so a saved "
                "or exported policy would act wrongly on raw observations. Drop the wrapper: a "
                "policy with normalize=True keeps its own. To go on with a stored run, set the "
                "wrapper's update_running_mean to False, and apply it wherever the policy acts."
            )

    def _add(self, layer: object, holder: str) -> None:
        wrapper, own = type(layer).__name__, _attributes(layer)
        self.wrappers.add(wrapper)
        kinds = gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper
        is_fixed = not getattr(layer, "update_running_mean", True)  # Then it is like any wrapper.
        if not is_fixed and (isinstance(layer, kinds) or holder.lstrip("_").startswith("ob")):
            self._of_observations.add(wrapper)
        places = [(holder, name) for name in _MOMENTS]
        places += [("", name) for name in _RETURNS if _is_numeric(own.get(name))]
        self._places += [(f"{wrapper}/{at}/{name}", layer, at, name) for at, name in places]

    def _find_remote(self, env: gymnasium.vector.AsyncVectorEnv) -> None:
        for attribute, wrapper in _REMOTE.items():
            if any(env.call("has_wrapper_attr", attribute)):
                self.remote_wrappers.add(wrapper)
                if attribute == "obs_rms":
                    self._of_observations.add(wrapper)


def warn_lost(wrappers: set[str]) -> None:
    """Says that a resumed run goes on without these wrappers' statistics."""
    for wrapper in sorted(wrappers):
        notices.warn_once(
            f"The statistics of {wrapper} cannot be restored from this checkpoint, so the run "
            "goes on at another scale. A policy's normalize=True and a learner's "
            "normalize_rewards keep statistics that every checkpoint restores."
        )


def layers(env: object) -> Iterator[object]:
    """Each wrapper and environment in this process, from the outside in."""
    if isinstance(env, (list, tuple)):
        for member in env:
            yield from layers(member)
        return
    yield env
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from layers(env.envs)
    elif hasattr(inner := _attributes(env).get("env"), "step") and inner is not env:
        yield from layers(inner)


def _find(worker: Worker) -> tuple[set[str], set[str], list[tuple[str, Any]]]:
    found = Statistics(worker.env)
    return found.wrappers, found._of_observations, found.read()


def _write(worker: Worker, stored: list[tuple[str, Any]]) -> tuple[bool, list[tuple[str, Any]]]:
    found = Statistics(worker.env)
    return found.write(stored), found.read()


def _fetch(layer: object, holder: str, name: str) -> Any:
    """Looked up each time, since a user may give the wrapper another `RunningMeanStd`."""
    return getattr(getattr(layer, holder) if holder else layer, name)


def _copy(value: Any) -> Any:
    """NumPy's scalars become arrays: as JSON they would lose their dtype, and round otherwise."""
    return np.array(value) if isinstance(value, (np.ndarray, np.number)) else value


def _attributes(value: object) -> Mapping[str, Any]:
    """Its own attributes: `gym` wrappers would pass `getattr` on to what they wrap."""
    return getattr(value, "__dict__", {})


def _is_numeric(value: object) -> bool:
    return isinstance(value, (int, float, np.number, np.ndarray))
