"""Keeps some parts of an observation, such as all but a text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from tfpolicies import specs
from tfpolicies._core.layout import MASK_KEY, path_name
from tfpolicies.specs import Nest, Path


class SelectObservation(gymnasium.ObservationWrapper):
    """The observation with only the chosen parts, and the action mask if there is one.

    A Tuple that loses parts becomes a Dict, so that the others keep their indices.

    Args:
        env: An environment whose observation is a Dict or a Tuple.
        keys: The leaves or branches to keep, as paths such as `"arm/angle"`.
        argument: What errors call `keys`.
    """

    def __init__(self, env: gymnasium.Env, keys: Sequence[str], argument: str = "keys") -> None:
        super().__init__(env)
        known = [path_name(path) for path in _paths(env.observation_space)]
        if not known:
            raise ValueError(f"{argument}: the observation is one array, which has no keys.")
        if unknown := [key for key in keys if key not in known]:
            raise ValueError(
                f"{argument}: {unknown[0]!r} is not in the observation, whose keys are "
                f"{', '.join(known)}."
            )
        self._kept = _tree(env.observation_space, {*keys, MASK_KEY}, ())
        self.observation_space = _select(env.observation_space, self._kept, spaces.Dict)

    def observation(self, observation: Nest) -> Nest:
        return _select(observation, self._kept, dict)


def keys_of_fixed_shape(space: gymnasium.Space, path: Path = ()) -> list[str]:
    """The fewest keys that cover every leaf that a policy can observe."""
    try:
        specs.from_space(space)
    except TypeError:
        parts = _parts(space).items()
        return [key for name, part in parts for key in keys_of_fixed_shape(part, (*path, name))]
    return [path_name(path)]


def _parts(space: gymnasium.Space) -> dict[Any, gymnasium.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def _paths(space: gymnasium.Space, path: Path = ()) -> Iterator[Path]:
    """The path of every branch and leaf below the top."""
    for name, part in _parts(space).items():
        yield (*path, name)
        yield from _paths(part, (*path, name))


def _tree(space: gymnasium.Space, keys: set[str], path: Path) -> dict[Any, Any]:
    """The parts to keep: `True` for a whole one, or a dict of its own parts."""
    found = {
        name: path_name((*path, name)) in keys or _tree(part, keys, (*path, name))
        for name, part in _parts(space).items()
    }
    return {name: kept for name, kept in found.items() if kept}


def _select(nest: Nest, kept: dict[Any, Any], make: type) -> Any:
    return make(
        {
            name: nest[name] if inner is True else _select(nest[name], inner, make)
            for name, inner in kept.items()
        }
    )
