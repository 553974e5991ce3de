import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized

from tfpolicies.learners.replicas import CompiledUpdate


class CompiledUpdateTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_every_kind_of_leaf_arrives_whole_in_one_trace(self, xla):
        traces = []
        echo = CompiledUpdate(lambda nest, flag: traces.append(flag) or nest, xla)
        random = np.random.default_rng(0)
        for _ in range(2):
            nest = {
                "transposed": random.random((3, 2), np.float32).T,
                "large": random.random((200, 100), np.float32),
                "others": (random.random(2), random.integers(9, size=3), random.random(2) > 0.5),
                "empty": np.zeros((4, 0), np.float32),
                "float": float(random.random(dtype=np.float32)),
                "tensor": tf.constant(random.random(2, np.float32)),
            }
            for found, given in zip(
                tree.flatten(echo(nest, True)), tree.flatten(nest), strict=True
            ):
                self.assertEqual(found.shape, np.shape(given))
                np.testing.assert_array_equal(found, given)
        self.assertEqual(traces, [True])


if __name__ == "__main__":
    absltest.main()
