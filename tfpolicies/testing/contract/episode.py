"""The recorded episode that the contract's checks compare against, and how they compare."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import choices, examples
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality import masks
from tfpolicies._core.legality.dependencies import Dependencies
from tfpolicies.distributions.categorical import is_ranking, item_count
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.compiled import CompiledPolicy
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.step import describe
from tfpolicies.specs import Array, Nest, TensorLike
from tfpolicies.step import Step

ROWS = 3
_STEPS, _STATEFUL_STEPS = 5, 50


class ContractError(AssertionError):
    """A policy breaks the contract."""


class Moment(NamedTuple):
    """What one step of `ROWS` rows is given, apart from the state."""

    observation: Nest
    first: np.ndarray
    seed: Any  # One pair for each row, or a generator.
    greedy: Any  # One flag for all rows.


class Episode:
    """A policy, inputs for it, and what it does with them. The same policy gets the same ones."""

    def __init__(
        self,
        policy: Policy,
        observations: Nest,
        custom_objects: Mapping[str, Any] | None,
        directory: pathlib.Path,
    ) -> None:
        self.policy, self.custom_objects, self.directory = policy, custom_objects, directory
        self.interface = describe(policy)
        layout, self.ranked = self.interface.observation, _ranked(policy)
        self._pool = None if observations is None else _rows(layout, observations)
        random = np.random.default_rng(0)
        self.moments = [
            Moment(
                self.observations((ROWS,), random),
                first=(random.random(ROWS) < 0.1) | (time == 0),
                seed=random.integers(-(2**63), 2**63, (ROWS, 2)),
                greedy=time % 5 == 2,
            )
            for time in range(_STATEFUL_STEPS if self.interface.has_state else _STEPS)
        ]

    def observations(
        self, batch_shape: tuple[int, ...], seed: int | np.random.Generator = 1
    ) -> Nest:
        """Valid observations with this batch shape."""
        random, layout = np.random.default_rng(seed), self.interface.observation
        if self._pool is None:
            rankings = [self.interface.action.specs[index] for index in self.ranked]
            can_spare_half = all(2 * spec.size <= item_count(spec) + 1 for spec in rankings)
            made_up = examples.example(layout, batch_shape, random, with_zeros=can_spare_half)
            return self.interface.with_valid_bounds(made_up)
        rows = random.integers(len(self._pool[0]), size=batch_shape)
        return layout.unflatten(leaf[rows] for leaf in self._pool)

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The live policy's step at each moment, in NumPy."""
        steps, state = [], self.interface.state.zeros([ROWS])
        for moment in self.moments:
            steps.append(to_numpy(act(self.policy, moment, state)))
            state = steps[-1].state
        return steps

    @functools.cached_property
    def compiled(self) -> CompiledPolicy:
        """The policy compiled for `ROWS` rows. The checks share it, since converting is slow."""
        return CompiledPolicy(self.policy, ROWS)

    @property
    def states(self) -> list[Nest]:
        """The state before each moment."""
        return [self.interface.state.zeros([ROWS]), *(step.state for step in self.steps[:-1])]

    def named(self, step: Step) -> Arrays:
        """A step's arrays, under the names that an export gives them."""
        arrays = {"log_prob": step.log_prob}
        for part in (self.interface.action, self.interface.state, self.interface.info):
            arrays |= part.named(getattr(step, part.name))
        return to_numpy(arrays)


def act(policy: Policy | CompiledPolicy, moment: Moment, state: Nest) -> Step:
    """One step. A flag for each row lets one trace serve greedy and sampled steps."""
    greedy = (
        tf.fill([ROWS], moment.greedy) if tf.is_tensor(moment.greedy) else [moment.greedy] * ROWS
    )
    return policy.act(
        moment.observation, state, first=moment.first, seed=moment.seed, deterministic=greedy
    )


def to_numpy(nest: Nest) -> Nest:
    """The same nest of NumPy arrays."""
    return tree.map_structure(np.asarray, nest)


def expect(condition: TensorLike, problem: str) -> None:
    """Fails the current check unless `condition` holds everywhere."""
    if not np.all(condition):
        raise ContractError(problem)


def expect_close(got: TensorLike, wanted: TensorLike, tolerance: float, subject: str) -> None:
    """Fails unless the arrays agree, absolutely or relatively. NaN agrees with nothing."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    expect(got.shape == wanted.shape, f"{subject} has shape {got.shape}, expected {wanted.shape}.")
    if wanted.dtype.kind == "f":
        tolerance = max(tolerance, float(np.finfo(wanted.dtype).eps))  # One step of float16.
        same = np.isclose(got, wanted, tolerance, tolerance)
    else:
        same = got == wanted
    if not np.all(same):
        raise ContractError(f"{subject} is {got[~same][0]}, expected {wanted[~same][0]}.")


def expect_same_step(got: Arrays, wanted: Arrays, subject: str) -> None:
    """Compares the named arrays in `got`: actions within 1e-5, and the rest within 1e-4."""
    for name, array in got.items():
        tolerance = 1e-5 if name.partition("/")[0] == "action" else 1e-4
        expect_close(array, wanted[name], tolerance, f"{subject}, {name}")


def expect_legal(
    episode: Episode, observations: Nest, actions: Nest, index: int, subject: str
) -> None:
    """Fails unless the leaf at `index` is legal in every row, given what its parents chose."""
    policy, observation = episode.policy, episode.interface.observation
    action = episode.interface.action
    path, spec = action.paths[index], action.specs[index]
    subject = f"{subject}, {action.names[index]}"
    observed, values = observation.flatten(observations), action.flatten(actions)
    dependencies = Dependencies(action, policy.parent_paths)
    expect(spec.contains(values[index]), f"{subject} is outside {spec}.")

    if is_ranked := index in episode.ranked:
        expect(np.diff(np.sort(values[index])), f"{subject} holds an item twice.")

    def places(leaf: int) -> Array:
        return np.asarray(choices.indices(values[leaf], action.specs[leaf]))

    def entry(table: Array, parents: Sequence[int]) -> Array:
        return table[(np.arange(len(table)), *(places(parent).ravel() for parent in parents))]

    restricted, bounded = policy.mask_paths, policy.bounds_paths
    if found := [i for i, at in enumerate(observation.paths) if restricted.get(at) == path]:
        parents, read = masks.table_reader(
            observation, found, dependencies, index, subject, is_ranked
        )
        shape = (1, item_count(spec)) if is_ranked else choices.exists(spec).shape
        table = np.reshape(read(observed), (-1, *dependencies.sizes(parents), *shape))
        legal = np.take_along_axis(entry(table, parents), places(index)[..., None], axis=-1)
        expect(legal, f"{subject} is one that the mask forbids.")
    for table, at in zip(observed, observation.paths, strict=True):
        if bounded.get(at) == path:
            is_table = table.ndim > 2 + len(spec.shape)
            pairs = entry(table, dependencies.table_parents(index) if is_table else ())
            low, high = np.moveaxis(pairs, 1, 0).astype(np.float32)
            value = values[index].astype(np.float32)
            expect((low <= value) & (value <= high), f"{subject} is outside its row's bounds.")


def _ranked(policy: Policy) -> list[int]:
    """The indices of the action's leaves that are rankings."""
    return [i for i, leaf in enumerate(policy.traits().example.leaves()) if is_ranking(leaf)]


def _rows(layout: Layout, observations: Nest) -> list[np.ndarray]:
    leaves, batch_shape = layout.arrays(observations)
    if len(batch_shape) != 1 or not batch_shape[0]:
        raise ValueError(f"observations: expected batch shape (N,) with N > 0, got {batch_shape}.")
    return leaves
