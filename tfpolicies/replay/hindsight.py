"""Replays steps as if their goal had been one that was reached (Andrychowicz et al., 2017)."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import Layout
from tfpolicies._system.rollback import undoing_changes
from tfpolicies.replay import transitions
from tfpolicies.specs import Array, Nest

GoalFunction: TypeAlias = Callable[[Any, Any, Any], Any]

STRATEGIES = ("future", "final")
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """How a pool's batches get other goals. The stored rows never change.

    The pool needs the fields of `ReplayPool.for_transitions`, and observations that are dicts with
    an `achieved_goal` and a `desired_goal`. If a function is a method, what it does to its object,
    such as drawing the next goal, is taken back after each batch.

    Attributes:
        compute_reward: `f(achieved_goal, desired_goal, info)`, as a goal environment has. It is
            tried on whole batches, and else called for each row. Each `info` is empty.
        compute_terminated: Likewise, whether that goal would have ended the episode. Without it,
            the stored `terminated` stays.
        strategy: The new goal is what was achieved after this or a later step of the episode,
            drawn uniformly (`"future"`), or after its last stored step (`"final"`).
        share: The chance that a row gets a new goal.
    """

    compute_reward: GoalFunction = dataclasses.field(repr=False)
    compute_terminated: GoalFunction | None = dataclasses.field(default=None, repr=False)
    strategy: str = "future"
    share: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.compute_reward):
            raise TypeError(f"compute_reward: expected a function, got {self.compute_reward!r}.")
        if not (self.compute_terminated is None or callable(self.compute_terminated)):
            raise TypeError(
                f"compute_terminated: expected a function, got {self.compute_terminated!r}."
            )
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy: expected one of {STRATEGIES}, got {self.strategy!r}.")
        if not 0 <= self.share <= 1:
            raise ValueError(f"share: expected a number from 0 to 1, got {self.share}.")


def require_goals(observation: Nest) -> None:
    """Raises `ValueError` unless these specs have two goals, of which one can replace the other."""
    if not isinstance(observation, dict) or not {ACHIEVED, DESIRED} <= observation.keys():
        raise ValueError(
            f"hindsight: expected observations with the keys {ACHIEVED!r} and {DESIRED!r}, got "
            f"{observation}."
        )
    achieved, desired = (
        Layout(observation[name], name).map(lambda spec: spec.shape) for name in (ACHIEVED, DESIRED)
    )
    if achieved != desired:
        raise ValueError(f"hindsight: expected goals of one shape, got {achieved} and {desired}.")


def require_fields(hindsight: object, layout: Layout) -> None:
    """Refuses a pool whose rows cannot be given other goals."""
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight: expected a tfpolicies.Hindsight, got {hindsight!r}.")
    for name in ("observation", "next_observation"):
        transitions.field(layout, name)
        require_goals(layout.nest[name])
    for name in ("reward", "terminated", "truncated"):
        if shape := layout.specs[transitions.leaf(layout, name)].shape:
            raise ValueError(f"hindsight: expected the field {name!r} to be scalar, got {shape}.")


def relabel(
    hindsight: Hindsight, steps: dict[str, Nest], goals: Nest, chosen: Array, burn_in: int
) -> None:
    """Gives the `chosen` sequences of `steps` `[B, T]` the `goals` `[B]`, in place.

    A sequence stops being `valid` once its new goal has ended it. Its first `burn_in` steps are
    only shown the goal.
    """
    judged = steps["valid"] & chosen[:, None]
    judged[:, :burn_in] = False
    old_goals = _rows(steps["observation"][DESIRED], judged)
    for name in ("observation", "next_observation"):
        for leaf, goal in zip(tree.flatten(steps[name][DESIRED]), tree.flatten(goals), strict=True):
            leaf[chosen] = goal[chosen, None]
    achieved = _rows(steps["next_observation"][ACHIEVED], judged)
    desired = _rows(steps["observation"][DESIRED], judged)
    steps["reward"] = steps["reward"].astype(np.result_type(steps["reward"], np.float32))
    steps["reward"][judged] = rewards(hindsight, achieved, desired)
    if hindsight.compute_terminated is not None:
        # What ended an episode without its goal, such as a fall, ends it under any goal.
        fell = steps["terminated"][judged].astype(bool)
        fell[fell] = ~endings(hindsight, *_rows((achieved, old_goals), fell))
        ended = np.zeros_like(judged)
        ended[judged] = fell | endings(hindsight, achieved, desired)
        steps["terminated"][judged] = ended[judged]
        steps["valid"] &= ended.cumsum(axis=1) == ended


def rewards(hindsight: Hindsight, achieved: Nest, desired: Nest) -> Array:
    """`compute_reward` for `[N]` pairs of goals."""
    return _apply(hindsight.compute_reward, "compute_reward", achieved, desired)


def endings(hindsight: Hindsight, achieved: Nest, desired: Nest) -> Array:
    """Likewise `compute_terminated`; all false if there is none."""
    if hindsight.compute_terminated is None:
        return np.zeros(len(tree.flatten(achieved)[0]), bool)
    return _apply(hindsight.compute_terminated, "compute_terminated", achieved, desired) != 0


def _apply(function: GoalFunction, name: str, achieved: Nest, desired: Nest) -> Array:
    if not len(tree.flatten(achieved)[0]):
        return np.zeros(0)
    with undoing_changes(getattr(function, "__self__", None)):
        return _for_each_pair(function, name, achieved, desired)


def _for_each_pair(function: GoalFunction, name: str, achieved: Nest, desired: Nest) -> Array:
    count = len(tree.flatten(achieved)[0])
    infos = np.array([{} for _ in range(count)], object)
    # A function for one pair may reduce a batch along the wrong axis. That must not look right.
    is_ambiguous = any(count in leaf.shape[1:] for leaf in tree.flatten(achieved))
    if is_ambiguous:
        padded = _rows((achieved, desired), np.r_[:count, 0])
        return _for_each_pair(function, name, *padded)[:count]
    results = None
    with contextlib.suppress(Exception):  # Any error that is real comes again below.
        results = np.asarray(function(achieved, desired, infos), np.float64)
    if results is None or results.shape not in ((count,), (count, 1)):
        pairs = zip(_unstack(achieved), _unstack(desired), infos, strict=True)
        try:
            results = np.array([np.asarray(function(*pair)).item() for pair in pairs], np.float64)
        except Exception as error:
            raise ValueError(
                f"hindsight: {name} must give one number from two goals and an empty info, since "
                f"no info is stored. The cause: {error!r}"
            ) from error
    if not np.isfinite(results).all():
        raise FloatingPointError(f"hindsight: {name} gave a number that is not finite.")
    return results.reshape(count)


def _rows(nest: Nest, index: Array) -> Nest:
    return tree.map_structure(lambda leaf: leaf[index], nest)


def _unstack(nest: Nest) -> list[Nest]:
    if isinstance(nest, np.ndarray):
        return list(nest)
    return [tree.unflatten_as(nest, leaves) for leaves in zip(*tree.flatten(nest), strict=True)]
