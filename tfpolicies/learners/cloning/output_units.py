"""Lets a new head learn actions whose units are far from its own, as if they were standardised."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfpolicies import heads
from tfpolicies.bijectors import Bounds
from tfpolicies.networks.normalizer import Moments
from tfpolicies.networks.trunk import is_trained
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array, Nest

# The heads whose last layer's outputs have a known meaning.
_KNOWN = (heads.Beta, heads.Deterministic, heads.Flow, heads.Gaussian, heads.Mixture)
# Actions that spread by between these, before any squashing, need no help.
_NARROW, _WIDE = 1 / 16, 4.0
# A Beta's outputs are its concentrations, which a close fit takes into the hundreds.
_CONCENTRATION = 30.0
# Where tanh is within a hundredth of its bound.
_SATURATED = 2.65


class OutputUnits:
    """Multiplies the optimizer's steps for each output of a head by the spread of its action.

    Adam moves every weight by about the learning rate. That is too slow to reach an unsquashed
    action of 300, and too coarse for one that fills a thousandth of its bounds.

    Attributes:
        factors: For each head that this knows, a factor for each output of its last layer.
    """

    def __init__(self, policy: Policy) -> None:
        self._actor = actor = _last_to_act(policy)
        leaves = tree.flatten(policy.action_spec)
        is_known = isinstance(actor, ActorPolicy) and actor.action_spec == policy.action_spec
        self._heads = {
            index: head
            for index, head in enumerate(tree.flatten(actor.head) if is_known else ())
            # Within bounds from the observation, a head has a spec of its own, in ordinary units.
            if type(head) in _KNOWN and head.spec == leaves[index] and head.trainable_variables
            if head.cells == 1  # The cells of a map share their outputs.
        }
        self.factors = [np.ones(head.dense.units, np.float32) for head in self._heads.values()]

    def fit(self, actions: Nest, weights: Array) -> None:
        """For an untrained policy, finds the factors and centres the outputs on the actions."""
        if is_trained(self._actor):
            return
        for (index, head), factors in zip(self._heads.items(), self.factors, strict=True):
            if isinstance(head, heads.Beta):
                factors[:] = _CONCENTRATION
                continue
            points = _unsquashed(head, tree.flatten(actions)[index][weights > 0])
            moments = Moments.empty(points.shape[1]).merged(points)
            centre, spread = moments.mean, np.sqrt(moments.variance) * ~moments.is_constant
            is_far = (spread < _NARROW) | (np.maximum(spread, np.abs(centre)) > _WIDE)
            columns, bias = _centre_columns(head), head.dense.bias.numpy()
            factors[columns] = np.where(is_far & (spread > 0), spread, 1.0)
            bias[columns] += np.where(is_far, centre, 0.0)
            if getattr(head, "scale", None) == "predicted":
                # The scales follow the centres. Below 0, such an output is about a log-scale.
                is_narrow = (spread > 0) & (spread < _NARROW)
                bias[columns + len(spread)] += np.log(np.where(is_narrow, spread, 1.0))
            head.dense.bias.assign(bias)
            head.dense.kernel.assign(head.dense.kernel.numpy() * factors)

    @contextlib.contextmanager
    def scaling_steps(self) -> Iterator[None]:
        """A context for one update."""
        scaled = [
            (weight, weight.numpy(), factors)
            for head, factors in zip(self._heads.values(), self.factors, strict=True)
            if np.any(factors != 1)
            for weight in head.dense.weights
        ]
        yield
        for weight, before, factors in scaled:
            weight.assign(before + (weight.numpy() - before) * factors)


def _last_to_act(policy: Policy) -> Any:
    """The policy within wrappers, or a latent policy's decoder."""
    inner = getattr(policy, "decoder", None) or getattr(policy, "policy", None)
    return _last_to_act(inner) if isinstance(inner, Policy) else policy


def _unsquashed(head: heads.Head, actions: Array) -> Array:
    """`[N, size]`: the outputs at which the head would give these actions."""
    actions = actions.reshape(len(actions), -1)
    if not getattr(head, "squash", True):
        return actions.astype(np.float64)
    bounds = Bounds(head.spec.low.ravel(), head.spec.high.ravel())
    points = bounds.inverse(tf.constant(actions, tf.float32)).numpy().astype(np.float64)
    is_squashed = np.isfinite(bounds.low) & np.isfinite(bounds.high)
    return np.where(is_squashed, np.clip(points, -_SATURATED, _SATURATED), points)


def _centre_columns(head: heads.Head) -> Array:
    """`[components, size]`: the outputs of the last layer that are the centres."""
    columns, size = np.arange(head.dense.units), head.spec.size
    if isinstance(head, heads.Mixture):
        return columns.reshape(head.components, -1)[:, 1 : 1 + size]
    return columns[None, :size]
