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

    def test_each_element_of_a_nested_action_has_its_own_values(self):
        observed = {"x": _MASKED["x"], "action_mask": {"gears": spaces.MultiBinary(5)}}
        action = {"gears": spaces.MultiDiscrete([2, 3]), "tool": spaces.Discrete(2, start=4)}
        critic = values.DiscreteActionValues(observed, action, networks.MLP(()), dueling=True)
        kernel, bias = critic.trainable_weights
        x, mask = np.array([1.0, -2.0, 0.5]), [1, 1, 1, 0, 1]
        value, *raw = x @ kernel.numpy() + bias.numpy()
        gears = value + np.array([[*raw[:2], -np.inf], raw[2:5]])
        gears -= [[np.mean(raw[:2])], [np.mean(raw[2:5:2])]]
        tool = value + raw[5:] - np.mean(raw[5:])
        given = {"x": x, "action_mask": {"gears": mask}}
        assert_allclose(critic(given)["gears"], gears, atol=1e-5)
        assert_allclose(critic(given)["tool"], tool, atol=1e-5)
        temperature = {"gears": 2.0, "tool": 0.5}
        parts = tfpolicies.QPolicy(critic).distribution(given, temperature=temperature).parts
        gears[1, 1] = -np.inf
        assert_allclose(parts["gears"].probs_parameter(), special.softmax(gears / 2, 1), atol=1e-6)
        assert_allclose(parts["tool"].probs_parameter(), special.softmax(2 * tool), atol=1e-6)

    def test_mistakes_name_the_fix(self):
        with self.assertRaisesRegex(ValueError, "deterministic=True"):
            tfpolicies.QPolicy(self.critic, temperature=0)
        with self.assertRaisesRegex(TypeError, "expected a values.DiscreteActionValues"):
            tfpolicies.QPolicy(values.StateValue(_MASKED))
        with self.assertRaisesRegex(TypeError, "Wrap it in tfpolicies.QPolicy"):
            tfpolicies.export(self.critic, "unused")


if __name__ == "__main__":
    absltest.main()
