import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tfpolicies._math import seeds

_INT64 = st.integers(-(2**63), 2**63 - 1)
_RUNNERS = (
    ("eager", lambda function: function),
    ("traced", tf.function),
    ("xla", lambda function: tf.function(function, jit_compile=True)),
)


def _noise(seed, rows, count):
    return seeds.normal(tf.constant(seeds.row_seeds(seed, [rows])), count).numpy()


class GeneratorTest(parameterized.TestCase):
    @parameterized.named_parameters(*_RUNNERS)
    def test_threefry_gives_the_known_answers_of_random123(self, run):
        rows = [  # Counter, key, output.
            (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
            (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C, 0x483DF7A0),
        ]
        words = tf.unstack(np.array(rows, np.uint32).view(np.int32), axis=1)
        np.testing.assert_array_equal(run(seeds.threefry)(words[2:4], words[:2]), words[4:])

    def test_every_runtime_gives_the_same_noise(self):
        rows = seeds.row_seeds(np.random.default_rng(0), [64])
        function = lambda rows: seeds.normal(rows, 7)
        expected = function(tf.constant(rows))
        np.testing.assert_allclose(
            tf.function(function, jit_compile=True)(rows), expected, atol=2e-6
        )
        concrete = tf.function(function).get_concrete_function(tf.constant(rows))
        model = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert()
        (found,) = Interpreter(model_content=model).get_signature_runner()(rows=rows).values()
        np.testing.assert_allclose(found, expected, atol=2e-6)

    @parameterized.named_parameters(
        ("one_seed", 7),
        *[
            (f"counting_in_word_{word}", np.arange(20_000)[:, None] * step)
            for word, step in enumerate([(1, 0), (2**32, 0), (0, 1), (0, 2**32)])
        ],
    )
    def test_noise_is_standard_normal_and_independent(self, seed):
        noise = _noise(seed, 20_000, 5).astype(np.float64)
        self.assertGreater(stats.kstest(noise.ravel(), "norm").pvalue, 0.001)
        neighbours = np.concatenate([noise[:-1], noise[1:]], axis=1)
        for power in (1, 2):
            np.testing.assert_allclose(np.corrcoef(neighbours.T**power), np.eye(10), atol=0.03)

    def test_a_seeded_row_depends_on_nothing_but_its_seed(self):
        rows = seeds.row_seeds(3, [6])
        np.testing.assert_allclose(_noise(rows[[4, 1]], 2, 3), _noise(3, 6, 3)[[4, 1]], atol=1e-6)

    @parameterized.parameters((0, 3), (3, 0), (1, 1))
    def test_shape(self, rows, count):
        self.assertEqual(_noise(0, rows, count).shape, (rows, count))

    @parameterized.named_parameters(*_RUNNERS)
    def test_fresh_noise_ignores_the_global_seed(self, run):
        self.addCleanup(tf.random.set_seed, None)
        draws = []
        for _ in range(2):
            tf.random.set_seed(0)
            function = run(lambda: seeds.fresh_normal([4]))
            draws += [tuple(function().numpy()), tuple(function().numpy())]
        self.assertLen(set(draws), 4)


class RowSeedsTest(parameterized.TestCase):
    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(seed=_INT64 | st.tuples(_INT64, _INT64), shape=st.lists(st.integers(0, 3), max_size=3))
    def test_numpy_and_tensorflow_agree_and_rows_differ(self, seed, shape):
        rows = seeds.row_seeds(seed, shape)
        self.assertEqual((rows.shape, rows.dtype), ((*shape, 2), np.int64))
        self.assertLen(np.unique(rows.reshape(-1, 2), axis=0), rows.size // 2)
        found = seeds.row_seed_tensor(seed, tf.constant(shape, tf.int32), shape)
        np.testing.assert_array_equal(found, rows)
        np.testing.assert_array_equal(seeds.row_seeds(rows, shape), rows)

    @parameterized.parameters(2**64 - 1, np.uint8(7), np.int32(-7))
    def test_any_integer_type_will_do(self, seed):
        np.testing.assert_array_equal(
            seeds.row_seed_tensor(seed, [2], [2]), seeds.row_seeds(seed, [2])
        )

    def test_no_seed_and_a_generator_move_on(self):
        for seed in (None, np.random.default_rng(0)):
            self.assertFalse(np.any(seeds.row_seeds(seed, [3]) == seeds.row_seeds(seed, [3])))

    def test_a_generator_is_refused_in_a_graph(self):
        generator = np.random.default_rng(0)
        with self.assertRaisesRegex(TypeError, "would freeze"):
            tf.function(lambda: seeds.row_seed_tensor(generator, [2], [2]))()

    @parameterized.parameters(
        (1.5, TypeError),
        (True, TypeError),
        ("seven", TypeError),
        (2**64, TypeError),
        ([1, 2, 3], ValueError),
        ([[1, 2]] * 3, ValueError),
    )
    def test_bad_seeds_are_refused(self, seed, error):
        with self.assertRaisesRegex(error, "seed: expected"):
            seeds.row_seeds(seed, [4])
        with self.assertRaisesRegex(error, "seed: expected"):
            seeds.row_seed_tensor(seed, [4], [4])


if __name__ == "__main__":
    absltest.main()
