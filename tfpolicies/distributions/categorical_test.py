import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from tfpolicies.distributions import Bernoulli, Categorical
from tfpolicies.specs import Spec
from tools import suite

tfd = tfp.distributions

_CHOICE = st.tuples(st.floats(-30, 30), st.floats(-30, 30), st.booleans())


class CategoricalTest(parameterized.TestCase):
    @parameterized.parameters(
        (True, np.float32),
        (False, np.float64),
        *[(False, np.float32), (True, np.float64)] if suite.IS_LONG else [],
    )
    def test_a_masked_action_counts_for_nothing(self, xla, dtype):
        @tf.function(jit_compile=xla)
        def run(logits, temperature):
            with tf.GradientTape() as tape:
                tape.watch([logits, temperature])
                p = Categorical(logits / temperature, mask=[1, 0, 1, 1])
                actions, log_probs = p.sample_and_log_prob(500, seed=0)
                scores = [p.entropy(), p.kl_divergence(p), p.log_prob(0), p.log_prob(1)]
            return actions, scores, tape.gradient([log_probs, scores], [logits, temperature])

        actions, scores, slopes = run(tf.constant([2, 9, 2, 2], dtype), tf.constant(1, dtype))
        self.assertSameElements(actions.numpy(), [0, 2, 3])
        np.testing.assert_allclose(scores, [np.log(3), 0, -np.log(3), -np.inf], atol=1e-6)
        self.assertTrue(np.isfinite([*slopes[0], slopes[1]]).all())
        self.assertEqual(slopes[0][1], 0)

    def test_the_greedy_action_is_legal(self):
        self.assertEqual(Categorical([9.0, 1, 0], mask=[0, 1, 1]).mode(), 1)

    def test_huge_logits_never_outrank_the_mask(self):
        p = Categorical([[0, -1e36, -2e36], [np.nan, 1e36, -1e36]], mask=[0, 1, 1])
        actions, log_probs = p.sample_and_log_prob(seed=0)
        np.testing.assert_array_equal([actions, log_probs, p.entropy()], [[1, 1], [0, 0], [0, 0]])

    def test_a_row_that_allows_nothing(self):
        mask = tf.constant([[0, 0, 0], [0, 1, 0]])
        with self.assertRaisesRegex(ValueError, "allows no action"):
            Categorical(tf.zeros([3]), mask=mask)
        draw = lambda mask: Categorical(tf.zeros([3]), mask=mask).sample_and_log_prob()
        found = tf.function(draw, jit_compile=True)(mask)
        np.testing.assert_array_equal(found, [[0, 1], [np.nan, 0]])

    @parameterized.parameters(False, True)
    def test_nan_logits_give_a_nan_log_prob_and_an_action_in_range(self, xla):
        draw = lambda logits: Categorical(logits, mask=[0, 1, 1]).sample_and_log_prob()
        action, log_prob = tf.function(draw, jit_compile=xla)(tf.fill([3], np.nan))
        self.assertBetween(action, 0, 2)
        self.assertFalse(np.isfinite(log_prob))

    @parameterized.parameters([(0.7, 0.2, 0.1)], [(14, 4, 2)], [(0.899, 0, 0.1, 0.001)])
    def test_probabilities_are_sampled_at_their_rates(self, *weights):
        weights = np.ravel(weights)
        samples = Categorical(probs=weights).sample(50_000, seed=0)
        counts, possible = np.bincount(samples), weights > 0
        self.assertFalse(counts[~possible].any())
        expected = 50_000 * weights[possible] / weights.sum()
        self.assertGreater(stats.chisquare(counts[possible], expected).pvalue, 0.01)

    def test_probabilities_may_be_a_variable_with_zeros(self):
        probs = tf.Variable([0.5, 0.0, 0.5])
        p = Categorical(probs=probs)
        probs.assign([0.25, 0.0, 0.75])
        with tf.GradientTape() as tape:
            log_prob = p.log_prob(0)
        np.testing.assert_allclose(tape.gradient(log_prob, probs), [3, 0, -1], rtol=1e-6)
        self.assertLen(p.trainable_variables, 1)

    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(rows=st.lists(_CHOICE, min_size=1, max_size=6).filter(lambda r: any(c[2] for c in r)))
    def test_formulas_against_scipy(self, rows):
        ours, theirs, mask = map(np.array, zip(*rows))
        log_p, log_q = (special.log_softmax(np.where(mask, x, -np.inf)) for x in (ours, theirs))
        p, q = Categorical(ours, mask=mask), Categorical(theirs, mask=mask)
        np.testing.assert_allclose(p.log_prob(np.arange(len(rows))), log_p, atol=1e-12)
        np.testing.assert_allclose(p.probs_parameter(), np.exp(log_p), atol=1e-12)
        expected = stats.entropy(np.exp(log_p)), stats.entropy(np.exp(log_p), np.exp(log_q))
        np.testing.assert_allclose([p.entropy(), p.kl_divergence(q)], expected, atol=1e-12)
        self.assertAlmostEqual(float(p.standard().entropy()), np.log(mask.sum()))

    def test_kl_is_infinite_only_where_the_other_forbids_more(self):
        wide, narrow = Categorical([0.0, 0.0]), Categorical([0.0, -np.inf])
        self.assertEqual(wide.kl_divergence(narrow), np.inf)
        self.assertAlmostEqual(float(narrow.kl_divergence(wide)), np.log(2))

    def test_offsets(self):
        p = Categorical(tf.zeros([4]), spec=Spec((), np.int64, -2, 1, "discrete"))
        self.assertSameElements(p.sample(200, seed=0).numpy(), [-2, -1, 0, 1])
        np.testing.assert_allclose(p.prob([-3, -2, 1, 2]), [0, 0.25, 0.25, 0], rtol=1e-6)

    def test_elements_of_unequal_size_are_independent(self):
        spec = Spec((2, 1), np.int16, [[5], [-1]], [[6], [3]], "discrete")
        p = Categorical(tf.zeros([2, 1, 5]), spec=spec)
        actions, log_probs = p.sample_and_log_prob(10_000, seed=0)
        self.assertEqual((actions.shape, actions.dtype), ((10_000, 2, 1), tf.int16))
        self.assertTrue(spec.contains(actions))
        np.testing.assert_allclose([*-log_probs.numpy(), p.entropy()], np.log(10), rtol=1e-6)
        counts = np.unique(actions, axis=0, return_counts=True)[1]
        self.assertLen(counts, 10)
        self.assertGreater(stats.chisquare(counts).pvalue, 0.01)

    def test_bad_arguments(self):
        for arguments, message in (
            (dict(), "either logits or probs"),
            (dict(logits=[0.0], probs=[1.0]), "either logits or probs"),
            (dict(logits=0.0), "got a scalar"),
            (dict(probs=[-0.5, 1.5]), "non-negative"),
            (dict(probs=tf.Variable([-0.5, 1.5])), "non-negative"),
            (dict(logits=[0.0, 0.0], mask=[1, 1, 1]), r"mask: expected a shape ending in \(2,\)"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                Categorical(**arguments)
        with self.assertRaisesRegex(ValueError, "got 0.5"):
            Categorical([0.0, 0.0]).log_prob(0.5)


class BernoulliTest(parameterized.TestCase):
    @parameterized.parameters(np.float32, np.float64)
    def test_matches_tfp_with_no_clipping(self, dtype):
        logits = np.array([[-1000, 0.3, 40], [2, -1, 0]], dtype)
        p, q = Bernoulli(logits), Bernoulli(logits[::-1])
        tp, tq = (tfd.Independent(tfd.Bernoulli(each), 1) for each in (logits, logits[::-1]))
        for found, expected in (
            (p.log_prob([1, 1, 0]), tp.log_prob([1, 1, 0])),
            (p.entropy(), tp.entropy()),
            (p.kl_divergence(q), tp.kl_divergence(tq)),
            (p.mode(), tp.mode()),
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-6)

    def test_rates_and_masks(self):
        p = Bernoulli([1.0, -2.0, 9.0], mask=[[1, 1], [1, 1], [1, 0]])
        rates = np.mean(p.sample(20_000, seed=0), axis=0)
        np.testing.assert_allclose(rates, [*special.expit([1, -2]), 0], atol=0.01)
        self.assertEqual(p.log_prob([0, 0, 1]), -np.inf)

    def test_wrong_logits_are_reported_as_they_came(self):
        with self.assertRaisesRegex(ValueError, r"ending in \(3,\), got \(4,\)"):
            Bernoulli(tf.zeros([4]), spec=Spec((3,), np.int8, kind="binary"))


if __name__ == "__main__":
    absltest.main()
