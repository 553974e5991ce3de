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

    def test_composite_tensors_come_back_as_they_were_made(self):
        def made(x):
            ragged = tf.RaggedTensor.from_row_lengths(x, [1, 2])
            slices = tf.IndexedSlices(x, tf.constant([4, 0, 2]), tf.constant([5]))
            return [ragged, tf.sparse.from_dense(x), slices, None]

        ragged, sparse, slices, nothing = CompiledUpdate(made, xla=False)(np.float32([1, 0, 3]))
        self.assertEqual(ragged.to_list(), [[1], [0, 3]])
        self.assertEqual(sparse.values.numpy().tolist(), [1, 3])
        self.assertEqual(slices.indices.numpy().tolist(), [4, 0, 2])
        self.assertIsNone(nothing)


if __name__ == "__main__":
    absltest.main()
