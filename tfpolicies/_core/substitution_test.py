"""Which reads of a variable see its substitute."""

from concurrent import futures

import tensorflow as tf
from absl.testing import absltest

from tfpolicies._core import substitution


class ReadingTest(absltest.TestCase):
    def test_only_the_graph_being_traced_reads_the_substitute(self):
        variable = tf.Variable([1.0, 2.0])
        inner, elsewhere = tf.function(lambda: variable[0]), []

        @tf.function(autograph=False)
        def outer(value):
            with substitution.reading([variable], [value]):
                with futures.ThreadPoolExecutor(1) as pool:
                    elsewhere.append(pool.submit(lambda: float(variable[0])).result())
                with substitution.reading([variable], [-value]):
                    nested = variable[0]
                branch = tf.cond(value[0] > 0, lambda: variable[1], lambda: 0.0)
                return tf.stack([variable[0], tf.gather(variable, 1), branch, nested, inner()])

        self.assertEqual(outer(tf.constant([5.0, 6.0])).numpy().tolist(), [5, 6, 6, -5, 1])
        self.assertEqual(elsewhere, [1.0])
        self.assertNotIn("value", vars(variable))


if __name__ == "__main__":
    absltest.main()
