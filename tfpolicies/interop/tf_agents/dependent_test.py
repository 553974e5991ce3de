"""Dependent actions and bounds from the observation, under TF-Agents."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest
from gymnasium import spaces
from tf_agents.policies import epsilon_greedy_policy
from tf_agents.trajectories import policy_step, time_step

import tfpolicies
from tfpolicies import networks
from tfpolicies.interop import tf_agents


def setUpModule():
    keras.utils.set_random_seed(0)


class DependentTest(absltest.TestCase):
    def test_dependent_leaves_act_but_do_not_train(self):
        policy = tfpolicies.ActorPolicy(
            {"action_mask": {"amount": spaces.MultiBinary([3, 3])}},
            {"target": spaces.Discrete(3), "amount": spaces.Discrete(3)},
            networks.MLP((4,)),
            depends_on={"amount": ["target"]},
        )
        wrapped = tf_agents.as_tf_policy(policy, emit_log_probability=True)
        start = time_step.restart({"action_mask": {"amount": tf.eye(3, 3, [50], tf.int32)}}, 50)
        step = wrapped.action(start, seed=0)
        np.testing.assert_array_equal(step.action["amount"], step.action["target"])
        parts = policy_step.get_log_probability(step.info)
        np.testing.assert_allclose(parts["target"], -np.log(3), atol=0.05)
        np.testing.assert_allclose(parts["amount"], 0, atol=1e-6)
        with self.assertRaisesRegex(NotImplementedError, "depend on each other"):
            wrapped.distribution(start)
        with self.assertRaisesRegex(TypeError, "would ignore depends_on"):
            tf_agents.as_actor_network(policy)

    def test_bounds_hold_in_a_network_and_uniform_exploration_is_refused(self):
        policy = tfpolicies.ActorPolicy(
            {"limits": spaces.Box(0, 9, (2, 1))},
            spaces.Box(0, 9, (1,)),
            networks.MLP((4,)),
            bounds_key="limits",
        )
        observation = {"limits": tf.constant([[[4.0], [5.0]]] * 50)}
        distribution, _ = tf_agents.as_actor_network(policy)(observation)
        rebuilt = type(distribution)(**distribution.parameters)
        actions = distribution.sample(seed=0)
        np.testing.assert_allclose(actions, 4.5, atol=0.5)
        np.testing.assert_allclose(
            rebuilt.log_prob(actions), policy.log_probs(observation, actions), atol=1e-5
        )
        last = time_step.termination(
            {"limits": tf.constant([[[5.0], [4.0]], [[2.0], [2.0]]])}, tf.zeros(2)
        )
        self.assertEqual(tf_agents.as_tf_policy(policy).action(last).action[1], 2)
        explorer = epsilon_greedy_policy.EpsilonGreedyPolicy
        with self.assertRaisesRegex((NotImplementedError, ValueError), "bounds|BoundedTensorSpec"):
            explorer(tf_agents.as_tf_policy(policy), 0.5).action(time_step.restart(observation, 50))


if __name__ == "__main__":
    absltest.main()
