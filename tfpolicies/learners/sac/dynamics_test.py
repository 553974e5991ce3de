import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest
from gymnasium import spaces

from tfpolicies import networks, values
from tfpolicies.learners.sac.dynamics import DynamicsHeads

ACTION = spaces.Box(0, 3, (2,))


class DynamicsTest(absltest.TestCase):
    def test_errors_are_in_units_of_each_float_s_own_change(self):
        keras.utils.set_random_seed(0)
        random = np.random.default_rng(0)
        space = {"arm": spaces.Box(-np.inf, np.inf, (2, 2)), "mode": spaces.Discrete(3)}
        heads = DynamicsHeads([values.ActionValue(space, ACTION, networks.MLP((3,)))] * 2)
        change = random.normal(size=(64, 4)) * [1e-25, 1e25, 1e-6, 1]
        change[0, 2] = 7  # A lone jump, which is 8 in its unit.
        change[::2, 3] = 0  # Like a contact, so it is left out.
        before = {"arm": np.zeros((64, 2, 2), np.float32), "mode": np.zeros(64, int)}
        after = {"arm": change.reshape(64, 2, 2).astype(np.float32), "mode": np.ones(64, int)}
        embeddings = random.normal(size=(2, 64, 3)).astype(np.float32)

        expected = change[:, :3] / np.sqrt(np.mean(change[:, :3] ** 2, axis=0))
        expected[0, 2] = 5
        predicted = (embeddings @ np.stack(heads.get_weights()[::2]))[..., :3]
        errors = heads.errors(list(map(tf.constant, embeddings)), before, after)
        np.testing.assert_allclose(errors, np.mean((predicted - expected) ** 2, (0, 2)), rtol=1e-4)

    def test_with_no_floats_there_is_nothing_to_predict(self):
        heads = DynamicsHeads([values.ActionValue(spaces.Discrete(3), ACTION, networks.MLP((3,)))])
        self.assertEmpty(heads.weights)
        np.testing.assert_array_equal(heads.errors([tf.ones([2, 3])], [0, 1], [1, 2]), [0, 0])

    def test_a_critic_s_values_are_linear_in_its_embeddings(self):
        keras.utils.set_random_seed(0)
        critic = values.ActionValue(ACTION, ACTION, networks.MLP((5,), "tanh"))
        given = np.random.default_rng(0).uniform(0, 3, (2, 4, 3, 2)).astype(np.float32)
        found, embeddings = critic.values_and_embeddings(*given)
        self.assertEqual(embeddings.shape, (4, 3, critic.embedding_size))
        np.testing.assert_allclose(found, critic(*given), atol=1e-6)
        (kernel,) = [each for each in critic.get_weights() if each.shape == (5, 1)]
        np.testing.assert_allclose(found, embeddings.numpy() @ kernel[:, 0], atol=1e-6)


if __name__ == "__main__":
    absltest.main()
