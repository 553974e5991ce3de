"""Keeps a policy that is already good near where it started, until its critics can be trusted."""

from __future__ import annotations

import tensorflow as tf

from tfpolicies._core import substitution, training
from tfpolicies._core.layers import tf_variables
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.lowering import float_weights
from tfpolicies.specs import Nest


class Anchor(tf.Module):
    """A copy of a policy's weights.

    Critics that have seen only a good policy's steps overrate the states that it avoids, and an
    actor that follows them goes there. The KL to the copy holds it back (Wu et al., 2019).
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._copies = [tf.Variable(each, trainable=False) for each in _weights(policy)]

    def follow(self, policy: Policy) -> None:
        """In a graph: takes the policy's weights as they are now."""
        for copy, weight in zip(self._copies, _weights(policy), strict=True):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=weight)

    def divergence(self, policy: Policy, observation: Nest, action: Nest) -> tf.Tensor:
        """In a graph: the KL from the policy to the copy, for each row.

        For a distribution that has no KL, it is minus the log-prob of the replayed `action`.
        """
        copies = [tf.convert_to_tensor(each) for each in self._copies]
        with training.inference(), substitution.with_weights(float_weights(policy), copies):
            start = policy.distribution(observation)
        now = policy.distribution(observation)
        try:
            return now.kl_divergence(start)
        except NotImplementedError:
            return -now.log_prob(action)


def _weights(policy: Policy) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(each) for each in tf_variables(float_weights(policy))]
