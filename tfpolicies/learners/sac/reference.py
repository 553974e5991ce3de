"""Keeps a policy that is already good near where it started, until its critics can be trusted."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfpolicies._core import substitution, training
from tfpolicies._core.layers import tf_variables
from tfpolicies._core.module_weights import ModuleWeight
from tfpolicies.learners.sac.batches import Transitions
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.step import step_weights
from tfpolicies.specs import Array


class ReferencePolicy:
    """A copy of a policy's weights, to which the actor pays a KL penalty.

    Critics that have seen only a good policy's steps overrate the states that it avoids, and an
    actor that follows them goes there. The KL to the copy holds it back (Wu et al., 2019).

    Attributes:
        is_set: Whether `set` has been called.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._weights = policy, step_weights(policy)
        self._copies = [
            tf.Variable(x.numpy(), trainable=False) for x in tf_variables(self._weights)
        ]
        self.is_set = False

    def set(self, values: Sequence[Array] | None = None) -> None:
        """Takes what `get` gave, or else the policy's weights as they are now."""
        values = values or [each.numpy() for each in tf_variables(self._weights)]
        for copy, value in zip(self._copies, values, strict=True):
            copy.assign(value)
        self.is_set = True

    def get(self) -> list[Array]:
        return [each.numpy() for each in self._copies]

    def divergence(self, batch: Transitions) -> tf.Tensor:
        """In a graph: the KL from the policy to the copy, for each row.

        Where that is not to be had, it is minus the log-prob of the replayed action: for a
        distribution with no KL, and for a `tf.Module`, which may read its own variables anyway.
        """
        now, action = batch.distribution(self._policy), batch.rows["action"]
        if any(isinstance(each, ModuleWeight) and each.trainable for each in self._weights):
            return -now.log_prob(action)
        copies = [tf.convert_to_tensor(each) for each in self._copies]
        with training.inference(), substitution.with_weights(self._weights, copies):
            start = batch.distribution(self._policy)
        try:
            return now.kl_divergence(start)
        except NotImplementedError:
            return -now.log_prob(action)
