"""Finds the variables that a learner holds, and moves their values to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import foreign
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import migrations
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.optimize.vectors import Variable
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Array

Groups = dict[str, list[Variable]]
_SEEDS = " seeds"


def variables_by_attribute(learner: object) -> Groups:
    """The variables under each attribute. A group's name has spaces for the underscores."""
    groups: Groups = {}
    for attribute, leaves in leaves_by_attribute(learner).items():
        name = attribute.strip("_").replace("_", " ")
        for leaf in leaves:
            variables, seeds = _variables_of(leaf)
            for group, found in ((name, variables), (name + _SEEDS, seeds)):
                if found:
                    groups.setdefault(group, []).extend(found)
    return groups


def pools_by_attribute(learner: object) -> dict[str, ReplayPool]:
    """The replay pools under each attribute, named by it and by their position in it."""
    return {
        f"{attribute}/{index}": leaf
        for attribute, leaves in leaves_by_attribute(learner).items()
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, ReplayPool) and attribute != "pool"
    }


def read(groups: Groups) -> dict[str, list[Array]]:
    """The variables' values. Weights must be finite: a diverged run keeps its last checkpoint."""
    arrays = {name: list(map(np.asarray, tf_variables(group))) for name, group in groups.items()}
    for name, group in groups.items():
        for variable, array in zip(group, arrays[name], strict=True):
            # A plain variable may well be infinite, as a best score so far is at the start.
            is_weight = isinstance(variable, keras.Variable)
            if np.isnan(array).any() or (is_weight and np.isinf(array).any()):
                raise FloatingPointError(f"Not saved: a weight of the {name} is not finite.")
    return arrays


def assign(
    groups: Groups, stored: Mapping[str, Sequence[Array]], source: str, version: int
) -> None:
    """Gives the variables the values of a checkpoint, or raises before any of them has changed."""
    groups = migrations.stored_variables(groups, stored, version, foreign.is_foreign)
    for name in {**groups, **stored}:
        wanted = [tuple(each.shape) for each in groups.get(name, [])]
        if wanted != (found := [each.shape for each in stored.get(name, [])]):
            raise ValueError(
                f"{source} does not fit the {name}: expected {wanted}, got {found}."
                + migrations.misfit_advice(version)
            )
    for name, group in groups.items():
        for variable, value in zip(tf_variables(group), stored[name], strict=True):
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))


def leaves_by_attribute(learner: object) -> dict[str, list[Any]]:
    """Whatever the learner holds in each attribute, and in the lists and dicts there."""
    found = {}
    for attribute, value in vars(learner).items():
        if attribute == "history" or isinstance(value, (set, frozenset)):
            continue  # The history is long, and sets have no order to store by.
        try:
            found[attribute] = tree.flatten(value)
        except TypeError:  # Keys that cannot be sorted.
            found[attribute] = _in_given_order(value)
    return found


def _in_given_order(value: Any) -> list[Any]:
    if not isinstance(value, (Mapping, list, tuple)):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value
    return [leaf for part in parts for leaf in _in_given_order(part)]


def _variables_of(leaf: Any) -> tuple[list[Variable], list[Variable]]:
    """The leaf's variables, and apart from them the seeds of its layers, such as dropout's."""
    if isinstance(leaf, (keras.Variable, tf.Variable)):
        return [leaf], []
    if isinstance(leaf, keras.Layer):
        weights = set(map(id, leaf.weights))
        return leaf.weights, [each for each in leaf.variables if id(each) not in weights]
    if isinstance(leaf, (Optimizer, keras.Optimizer, tf.Module)):
        return list(leaf.variables), []
    if isinstance(leaf, (tf.random.Generator, keras.random.SeedGenerator)):
        return [leaf.state], []
    return [], []
