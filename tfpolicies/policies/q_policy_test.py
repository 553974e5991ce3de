"""A Q-network acts by SciPy's softmax of its values. The contract suite has the runtimes."""

import keras
import numpy as np
from absl.testing import absltest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from scipy import special

import tfpolicies
from tfpolicies import networks, values

_MASKED = spaces.Dict(x=spaces.Box(-9, 9, (3,)), action_mask=spaces.MultiBinary(4))


class QPolicyTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.critic = values.DiscreteActionValues(
            _MASKED, spaces.Discrete(4, start=-1), networks.MLP((8,)), normalize=True
        )

    def test_softmax_and_greedy_over_legal_actions(self):
        random = np.random.default_rng(0)
        mask = random.permuted(np.tile([1, 1, 1, 0], (50, 1)), axis=1)
        observations = {"x": random.normal(3, 2, (50, 3)), "action_mask": mask}
        policy = tfpolicies.QPolicy(self.critic, temperature=0.5)
        policy.update_normalizer(observations)
        self.assertEqual(policy.weights, self.critic.weights)
        q = np.where(mask, self.critic(observations), -np.inf)
        assert_equal(policy.actions(observations, deterministic=True).numpy(), q.argmax(1) - 1)
        probs = policy.distribution(observations, temperature=3.0).probs_parameter()
        assert_allclose(probs, special.softmax(q / 1.5, axis=1), atol=1e-6)

    def test_mistakes_name_the_fix(self):
        with self.assertRaisesRegex(ValueError, "deterministic=True"):
            tfpolicies.QPolicy(self.critic, temperature=0)
        with self.assertRaisesRegex(TypeError, "expected a values.DiscreteActionValues"):
            tfpolicies.QPolicy(values.StateValue(_MASKED))
        with self.assertRaisesRegex(TypeError, "Wrap it in tfpolicies.QPolicy"):
            tfpolicies.export(self.critic, "unused")


if __name__ == "__main__":
    absltest.main()
