"""Finds the variables that a learner holds, and moves their values to and from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core.layers import tf_variables
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.specs import Array

Groups = dict[str, list[keras.Variable | tf.Variable]]
_logger = logging.getLogger(__name__)


def variables_by_attribute(learner: object) -> Groups:
    """The variables under each attribute. A group's name has spaces for the underscores."""
    groups: Groups = {}
    for attribute, value in vars(learner).items():
        if attribute == "history":  # It is long, and holds only numbers.
            continue
        try:
            held = [each for leaf in tree.flatten(value) for each in _variables_of(leaf)]
        except TypeError:  # A dict whose keys cannot be sorted, and so have no stable order.
            continue
        if held:
            groups.setdefault(attribute.strip("_").replace("_", " "), []).extend(held)
    return groups


def read(groups: Groups) -> dict[str, list[Array]]:
    """The variables' values, which must be finite: a diverged run keeps its last checkpoint."""
    arrays = {name: list(map(np.asarray, tf_variables(group))) for name, group in groups.items()}
    for name, group in arrays.items():
        if not all(np.isfinite(each).all() for each in group):
            raise FloatingPointError(f"Not saved: a weight of the {name} is not finite.")
    return arrays


def assign(groups: Groups, stored: Mapping[str, Sequence[Array]], source: str) -> None:
    """Gives the variables their stored values, or raises before any of them has changed."""
    for name, arrays in stored.items():
        wanted = [tuple(each.shape) for each in groups.get(name, [])]
        if wanted != (found := [each.shape for each in arrays]):
            raise ValueError(f"{source} does not fit the {name}: expected {wanted}, got {found}.")
    for name, group in groups.items():
        if name not in stored:
            _logger.warning("%s holds nothing for the %s, whose values stay.", source, name)
            continue
        for variable, value in zip(tf_variables(group), stored[name], strict=True):
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))


def _variables_of(leaf: Any) -> list[keras.Variable | tf.Variable]:
    if isinstance(leaf, (keras.Variable, tf.Variable)):
        return [leaf]
    if isinstance(leaf, keras.Layer):
        return list(leaf.weights)
    if isinstance(leaf, (Optimizer, keras.Optimizer, tf.Module)):
        return list(leaf.variables)
    return []
