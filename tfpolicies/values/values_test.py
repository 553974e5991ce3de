"""Critics, and the formulas on their values."""

import pickle

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import special

from tfpolicies import QPolicy, networks, values

_VECTOR = spaces.Box(-1, 1, (2,))
_MASKED = {"x": _VECTOR, "action_mask": spaces.MultiBinary(3)}


def setUpModule():
    keras.utils.set_random_seed(0)


class FunctionsTest(parameterized.TestCase):
    def test_soft_value(self):
        assert_allclose(values.soft_value([1, 50, 3], 1.0, [1, 0, 1]), 3.1269, atol=1e-4)
        q, temperature = np.float32([[1, 2, 3], [900, 0, -900]]), np.float32([0.5, 0.01])
        wanted = temperature * special.logsumexp(q / temperature[:, None], axis=-1)
        assert_allclose(values.soft_value(q, temperature), wanted, 1e-6)

    def test_soft_value_has_finite_gradients_under_a_mask(self):
        q, temperature = tf.Variable([1, -np.inf, 3]), tf.Variable(1.0)
        with tf.GradientTape() as tape:
            value = values.soft_value(q, temperature, [True, False, True])
        by_q, by_temperature = tape.gradient(value, [q, temperature])
        shares = special.softmax([1, 3])
        assert_allclose(by_q, [shares[0], 0, shares[1]], 1e-5)
        assert_allclose(by_temperature, special.entr(shares).sum(), 1e-5)

    def test_dueling(self):
        assert_allclose(values.dueling(10, [1, 50, 3], [1, 0, 1]).numpy()[[0, 2]], [9, 11])

    @parameterized.parameters(
        ({"mask": [0, 0]}, "allows no action"),
        ({"mask": [1, 1, 1]}, r"mask: expected shape \(..., 2\)"),
        ({"temperature": 0.0}, "temperature"),
    )
    def test_bad_input(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            values.soft_value([1.0, 2.0], **options)

    @parameterized.product(batch=[(), (2,), (2, 2)], event=[(), (2,), (2, 3)])
    def test_policy_gradient_against_finite_differences(self, batch, event):
        start = np.random.default_rng(0).normal(size=batch + event)
        actions, gain = tf.Variable(start), tf.Variable(np.float64(1.5))

        def q_function(nest):
            return tf.reduce_sum(tf.sin(gain * nest["a"]), list(range(len(batch), start.ndim)))

        with tf.GradientTape() as tape:
            loss = values.deterministic_policy_loss(
                q_function, {"a": 1 * actions, "n": tf.constant(1)}
            )
        by_action, by_critic = tape.gradient(loss, [actions, gain])
        self.assertEqual(loss.shape, batch)
        self.assertIsNone(by_critic)
        assert_allclose(loss, -q_function({"a": start}))
        steps = 1e-6 * np.eye(start.size).reshape(-1, *start.shape)
        slopes = [
            np.sum(q_function({"a": start + h}) - q_function({"a": start - h})) for h in steps
        ]
        assert_allclose(np.ravel(by_action), -np.array(slopes) / 2e-6, atol=1e-7)

    def test_policy_gradient_is_clipped(self):
        actions = tf.Variable([0.1, 5.0])
        with tf.GradientTape() as tape:
            loss = values.deterministic_policy_loss(lambda a: tf.reduce_sum(a**2), 1 * actions, 1.0)
        assert_allclose(tape.gradient(loss, actions), [-0.2, -1], 1e-6)


class CriticsTest(parameterized.TestCase):
    @parameterized.parameters([()], [(1,)], [(2, 2)])
    def test_state_value_has_the_batch_shape(self, batch):
        critic = values.StateValue(_VECTOR, networks.MLP(()))
        critic.set_weights([np.float32([[1], [2]]), np.float32([3])])
        found = critic(np.ones((*batch, 2)))
        self.assertEqual(found.shape, batch)
        assert_allclose(found, 6)

    def test_action_value_encodes_nested_actions(self):
        action = {
            "a": spaces.Box(0, 10, (1, 1)),
            "b": spaces.Box(0, np.inf, ()),
            "c": spaces.Discrete(2, start=5),
        }
        critic = values.ActionValue(_VECTOR, action, networks.MLP(()))
        kernel = np.float32([1, 2, 4, 8, 16, 32])
        critic.set_weights([kernel[:, None], np.zeros(1)])
        move = tf.constant([[7.5]])
        with tf.GradientTape() as tape:
            tape.watch(move)
            found = critic([1, -1], {"a": move, "b": 3, "c": 6})
        assert_allclose(found, kernel @ [1, -1, 0.5, 3, 0, 1])
        assert_allclose(tape.gradient(found, move), [[4 / 5]])
        with self.assertRaisesRegex(ValueError, r"action: expected batch shape \(3,\)"):
            critic(np.zeros((3, 2)), {"a": move, "b": 3, "c": 6})

    def test_action_value_refuses_a_choice_outside_the_space(self):
        critic = values.ActionValue(_VECTOR, spaces.MultiDiscrete([2, 3]), networks.MLP((2,)))
        actions = np.array([[1, 2], [2, 0], [0, -1], [0, 2**32]])
        for action in actions[1:]:
            with self.assertRaisesRegex(ValueError, "action: expected values from 0 to 2"):
                critic([0, 0], action)
        found = tf.function(critic.__call__, jit_compile=True)(np.zeros((4, 2)), actions)
        self.assertEqual(np.isnan(found).tolist(), [False, True, True, True])

    def test_a_dueling_policy_leaves_an_empty_mask_to_its_caller(self):
        torso, space = networks.MLP(()), spaces.Discrete(3)
        policy = QPolicy(values.DiscreteActionValues(_MASKED, space, torso, dueling=True))
        rows = {"x": np.zeros((2, 2)), "action_mask": [[0, 1, 0], [0, 0, 0]]}

        @tf.function(autograph=False)
        def step():
            given = policy.caller.unpack(policy.caller.read(rows))
            return policy.pure_step(given.rows, None).action[0], given.checks.passed()

        np.testing.assert_equal([each.numpy() for each in step()], [1, [True, False]])
        with self.assertRaisesRegex(ValueError, "allows no action"):
            policy.critic(rows)

    def test_dueling_values_are_centred_over_legal_actions(self):
        critic = values.DiscreteActionValues(
            _MASKED, spaces.Discrete(3), networks.MLP(()), dueling=True
        )
        critic.set_weights([np.zeros((2, 4)), np.float32([10, 1, 50, 3])])
        for each in (critic, pickle.loads(pickle.dumps(critic))):
            assert_allclose(each({"x": [0, 0], "action_mask": [1, 0, 1]}).numpy()[[0, 2]], [9, 11])
        with self.assertRaisesRegex(ValueError, "expected only discrete"):
            values.DiscreteActionValues(_VECTOR, _VECTOR)

    def test_a_recurrent_critic_unrolls_as_it_steps(self):
        critic = values.ActionValue(_VECTOR, _VECTOR, networks.Recurrent(3), normalize=True)
        observations, actions = np.random.default_rng(0).normal(size=(2, 2, 3, 2))
        critic.update_normalizer(observations)
        first = np.array([[0, 0, 1], [0, 1, 0]], bool)
        unrolled, _ = critic.unroll(observations, actions, first=first)
        _, state = critic.unroll(observations[:, :2], actions[:, :2], first=first[:, :2])
        last = critic(observations[:, 2], actions[:, 2], state, first=first[:, 2])
        assert_allclose(unrolled[:, 2], last, atol=1e-6)
        fresh = critic(observations[:, 2], actions[:, 2])
        self.assertEqual(np.isclose(last, fresh, atol=1e-6).tolist(), [True, False])

    def test_nan_is_loud(self):
        with self.assertRaisesRegex(ValueError, "observation: expected finite"):
            values.StateValue(_VECTOR, networks.MLP((2,)))([np.nan, 0])


if __name__ == "__main__":
    absltest.main()
