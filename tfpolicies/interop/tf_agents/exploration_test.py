"""Masks under the TF-Agents policies that explore around ours."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tf_agents.policies import boltzmann_policy, epsilon_greedy_policy, random_tf_policy
from tf_agents.trajectories import time_step

import tfpolicies
from tfpolicies import networks
from tfpolicies.interop import tf_agents
from tools import suite

ROWS = 400
SPACE = {"x": spaces.Box(-1, 1, (2,)), "action_mask": spaces.MultiBinary(4)}


def actor(action_space):
    policy = tfpolicies.ActorPolicy(SPACE, action_space, networks.MLP((4,)))
    random = np.random.default_rng(0)
    for weight in policy.trainable_variables:
        weight.assign(random.normal(0, 0.5, weight.shape))
    return policy


def start(*masks):
    rows = np.tile(np.int32(masks), (ROWS // len(masks), 1))
    return time_step.restart({"x": tf.ones([ROWS, 2]), "action_mask": tf.constant(rows)}, ROWS)


def random_policy(policy):
    splitter = policy.observation_and_action_constraint_splitter
    return random_tf_policy.RandomTFPolicy(
        policy.time_step_spec,
        policy.action_spec,
        observation_and_action_constraint_splitter=splitter,
    )


EXPLORERS = {
    "epsilon": lambda policy: epsilon_greedy_policy.EpsilonGreedyPolicy(policy, 0.5),
    "boltzmann": lambda policy: boltzmann_policy.BoltzmannPolicy(policy, 50.0),
    "random": random_policy,
}


class ExplorationTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        tf.random.set_seed(0)

    @parameterized.product(name=tuple(EXPLORERS), emit=(False, True))
    def test_only_legal_actions_are_explored(self, name, emit):
        policy = actor(spaces.Discrete(4, start=-1))
        explorer = EXPLORERS[name](tf_agents.as_tf_policy(policy, emit_log_probability=emit))
        for act in suite.cases([explorer.action], [tf.function(explorer.action)]):
            actions = act(start([0, 1, 0, 0], [1, 0, 1, 1])).action.numpy()
            self.assertEqual((set(actions[::2]), set(actions[1::2])), ({0}, {-1, 1, 2}))

    def test_an_empty_mask_after_the_last_step(self):
        explorer = EXPLORERS["epsilon"](tf_agents.as_tf_policy(actor(spaces.Discrete(4))))
        last = time_step.termination(start([0, 0, 0, 0]).observation, tf.zeros(ROWS))
        self.assertContainsSubset(explorer.action(last).action.numpy(), range(4))

    @parameterized.parameters((spaces.MultiDiscrete([2, 2]),), (spaces.MultiBinary(4),))
    def test_boltzmann_is_our_temperature(self, action_space):
        policy, now = actor(action_space), start([0, 1, 1, 1])
        explorer = boltzmann_policy.BoltzmannPolicy(tf_agents.as_tf_policy(policy), 3.0)
        actions = explorer.action(now).action
        np.testing.assert_allclose(
            explorer.distribution(now).action.log_prob(actions),
            policy.log_probs(now.observation, actions, temperature=3.0),
            atol=1e-5,
        )

    def test_a_mask_that_tf_agents_cannot_apply_is_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "action constraints"):
            EXPLORERS["epsilon"](tf_agents.as_tf_policy(actor(spaces.MultiDiscrete([2, 2]))))


if __name__ == "__main__":
    absltest.main()
