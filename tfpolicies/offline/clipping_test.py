"""Which logged actions on a bound count as clipped."""

import types

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest

from tfpolicies import ActorPolicy, distributions, heads, networks
from tfpolicies.offline import clipping
from tfpolicies.specs import Spec


class _Reversed(heads.Head):
    """Its bijector takes a point far below zero to one that saturates the upper bound."""

    def set_up(self, spec, feature_size):
        pass

    def distribution(self, features, temperature, mask):
        loc = tf.zeros_like(features[:, :1]) - 12.0
        return distributions.Transformed(loc, 0.1, tfp.bijectors.Scale(-1.0), spec=self.spec)


class ClippingTest(absltest.TestCase):
    def test_a_saturated_action_after_a_bijector_is_told_by_its_record(self):
        unit = Spec((1,), low=-1, high=1)
        policy = ActorPolicy(unit, unit, networks.MLP((2,)), _Reversed())
        step = tf.nest.map_structure(np.asarray, policy.act(np.zeros((3, 1)), seed=0))
        np.testing.assert_array_equal(step.action, 1)
        for info, wanted in (({"info": step.info}, False), ({}, True)):
            logs = types.SimpleNamespace(places=range(3), rows={"action": step.action, **info})
            np.testing.assert_array_equal(clipping.clipped_rows(policy, logs), wanted)


if __name__ == "__main__":
    absltest.main()
