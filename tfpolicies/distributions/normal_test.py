"""The squashed and the clipped normal."""

import mpmath
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from tfpolicies.distributions import ClippedNormal, SquashedNormal
from tfpolicies.specs import Spec

tfd = tfp.distributions

_INTERVALS = ((-2, 3), (1, np.inf), (-np.inf, 1), (-np.inf, np.inf))


def _exact_log_prob(loc, scale, noise, new_loc=None):
    with mpmath.workdps(50):
        loc, scale, noise = (mpmath.mpf(float(each)) for each in (loc, scale, noise))
        point = loc + scale * noise
        density = mpmath.npdf(point, loc if new_loc is None else float(new_loc), scale)
        return float(mpmath.log(density * mpmath.cosh(point) ** 2))


class SquashedNormalTest(parameterized.TestCase):
    @parameterized.parameters(np.float32, np.float64)
    def test_known_answers(self, dtype):
        def normal(loc, scale=1, low=-1, high=1):
            return SquashedNormal(np.array([loc], dtype), scale, low, high)

        for found, expected in (
            (normal(12).draw(tf.zeros([1])).log_prob, 21.6948),
            (normal(3, 1, -2, 2).mode()[0], 1.9901),
            (tfd.kl_divergence(normal(0), normal(1)), 0.5),
            (normal(0).entropy(), 0.6698),
            (normal(0, 5).entropy(), -3.6940),
            (normal(12).entropy(), -21.1948),
            (normal(0, 1, 0, 10).log_prob([5]), -2.5284),
        ):
            self.assertEqual((found.shape, found.dtype), ((), dtype))
            self.assertAlmostEqual(float(found), expected, delta=1e-4)

    @parameterized.product(
        precision=[(np.float32, 1e-5, 1e-4), (np.float64, 1e-12, 1e-10)], xla=[False, True]
    )
    def test_saturation_fresh_and_stored(self, precision, xla):
        dtype, rtol, atol = precision
        grid = np.meshgrid([-1000, -12, 0, 3, 8, 12, 1000], [1e-6, 1e-3, 1, 30], [-3, 0, 0.7])
        loc, scale, noise = (each.reshape(-1, 1).astype(dtype) for each in grid)
        expected = np.vectorize(_exact_log_prob)(loc, scale, noise)[:, 0]

        @tf.function(jit_compile=xla)
        def draw(loc, scale, noise):
            return SquashedNormal(loc, scale).draw(noise)

        @tf.function(jit_compile=xla)
        def rescore(loc, scale, action, record):
            return SquashedNormal(loc, scale).with_record(record).log_prob(action)

        action, log_prob, record = map(np.array, draw(loc, scale, noise))
        np.testing.assert_allclose(log_prob, expected, rtol, atol)
        np.testing.assert_allclose(rescore(loc, scale, action, record), expected, rtol, atol)
        expected = np.vectorize(_exact_log_prob)(loc, scale, noise, loc + scale)[:, 0]
        found = rescore(loc + scale, scale, action, record)
        np.testing.assert_allclose(found, expected, rtol, atol)

    @parameterized.parameters(np.float32, np.float64)
    def test_the_bounds_score_finitely_and_beyond_them_is_impossible(self, dtype):
        loc, scale = tf.Variable([12.0], dtype=dtype), tf.Variable([1.0], dtype=dtype)
        actions = tf.constant([[-1], [1], [1.0000001]], dtype)
        with tf.GradientTape() as tape:
            tape.watch(actions)
            log_probs = SquashedNormal(loc, scale).log_prob(actions)
        for each in (log_probs, *tape.gradient(log_probs, [loc, scale, actions])):
            self.assertTrue(np.isfinite(each).all())
        found = SquashedNormal(loc, scale).log_prob([[1.001], [-7], [np.inf], [np.nan]])
        np.testing.assert_array_equal(found, [-np.inf, -np.inf, -np.inf, np.nan])

    def test_a_record_serves_only_the_action_it_was_drawn_with(self):
        normal = SquashedNormal([12.0], 1.0)
        recorded = normal.with_record(normal.draw(tf.zeros([1])).record)
        self.assertEqual(recorded.log_prob([0.5]), normal.log_prob([0.5]))

    def test_a_narrow_interval_far_from_zero_is_not_taken_for_rounding(self):
        normal = SquashedNormal([0.0], 1.0, 1000, 1000.02)
        recorded = normal.with_record(normal.draw(tf.zeros([1])).record)
        self.assertEqual(recorded.log_prob([1000.015]), normal.log_prob([1000.015]))
        self.assertEqual(normal.log_prob([1000.025]), -np.inf)

    @settings(derandomize=True, deadline=None, database=None, max_examples=25)
    @given(loc=st.floats(-2, 2), scale=st.floats(0.1, 1.5), ends=st.sampled_from(_INTERVALS))
    def test_mass_entropy_mean_and_kl_against_integration(self, loc, scale, ends):
        p = SquashedNormal(np.array([loc]), scale, *ends)
        q = SquashedNormal(np.array([0.3]), 0.8, *ends)
        x = p.bounds.forward(np.linspace(loc - 7 * scale, loc + 7 * scale, 8001)[:, None]).numpy()
        log_p, log_q = p.log_prob(x).numpy(), q.log_prob(x).numpy()
        found = [1, p.entropy(), p.mean()[0], p.kl_divergence(q)]
        integrands = np.exp(log_p) * np.array([np.ones(len(x)), -log_p, x[:, 0], log_p - log_q])
        np.testing.assert_allclose(found, integrate.trapezoid(integrands, x[:, 0]), atol=1e-4)

    def test_samples_are_normal_before_the_tanh(self):
        samples = SquashedNormal([0.3], 0.5).sample(20_000, seed=0)[:, 0]
        self.assertGreater(stats.kstest(np.arctanh(samples), stats.norm(0.3, 0.5).cdf).pvalue, 0.01)

    def test_its_bijector_gives_the_same_density_in_tfp(self):
        ours = SquashedNormal([0.3, -1.0], [0.5, 2.0], [-2, 0], [2, np.inf])
        theirs = tfd.TransformedDistribution(tfd.Sample(tfd.Normal(0.0, 1.0), 2), ours.bijector)
        actions, log_probs = theirs.experimental_sample_and_log_prob(20, seed=(0, 1))
        np.testing.assert_allclose(ours.log_prob(actions), log_probs, atol=1e-4)

    @parameterized.parameters(0.01, 0.99, 1.01, 20.0)
    def test_gradients_against_finite_differences(self, scale):
        def outputs(parameters):
            normal = SquashedNormal(parameters[:1], parameters[1:], -2, 3)
            value, log_prob, _ = normal.draw(tf.constant([0.4]))
            return [value[0], log_prob, normal.entropy(), normal.mean()[0]]

        point = tf.Variable([0.7, scale], dtype=tf.float64)
        with tf.GradientTape(persistent=True) as tape:
            results = outputs(point)
        steps = 1e-6 * np.eye(2)
        expected = [np.subtract(outputs(point + h), outputs(point - h)) / 2e-6 for h in steps]
        found = [tape.gradient(each, point) for each in results]
        np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-5, atol=1e-6)

    @parameterized.parameters(np.inf, np.finfo(np.float32).max)
    def test_mixed_bounds(self, infinite):
        low, high = (-infinite, 0, -1, 4), (infinite, infinite, 1, 4)
        normal = SquashedNormal([[-1000.0] * 4, [0] * 4, [1000] * 4], 1.0, low, high)
        actions, log_probs = normal.sample_and_log_prob(50, seed=0)
        self.assertTrue(normal.spec.contains(actions))
        for each in (actions, log_probs, normal.log_prob(actions), normal.entropy()):
            self.assertTrue(np.isfinite(each).all())
        np.testing.assert_array_equal(normal.mode()[2], [1000, 1000, 1, 4])

    @parameterized.product(shape=[(), (2, 3)], dtype=[np.float16, np.float64])
    def test_a_spec_gives_values_their_shape_and_dtype(self, shape, dtype):
        spec = Spec(shape, dtype, -0.1, 0.7)
        normal = SquashedNormal(tf.zeros([4, spec.size]), 9.0, spec=spec)
        actions = normal.sample(5, seed=0)
        self.assertEqual((actions.shape, actions.dtype), ((5, 4, *shape), dtype))
        self.assertTrue(spec.contains(actions))
        self.assertTrue(np.isfinite(normal.log_prob(actions)).all())

    def test_diagnostics(self):
        found = SquashedNormal([[0.0, 1000.0], [-1000.0, 1000.0]], 1e-6).diagnostics()
        np.testing.assert_allclose(found["scale"], 1e-6, rtol=1e-4)
        np.testing.assert_allclose(found["saturation"], [0.5, 1])

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "same shape, dtype and bounds"):
            SquashedNormal([0.0], 1.0).kl_divergence(SquashedNormal([0.0], 1.0, -2, 2))
        with self.assertRaisesRegex(ValueError, "scale: expected positive numbers, got 0"):
            SquashedNormal([0.0], 0.0)
        with self.assertRaisesRegex(ValueError, "last axis"):
            SquashedNormal(0.0, 1.0)
        with self.assertRaisesRegex(ValueError, r"bounds of shape \(\) or \(3,\)"):
            SquashedNormal(tf.zeros([3]), 1.0, [0, 0], 1)
        with self.assertRaisesRegex(ValueError, r"expected shape \(..., 3\), got \(2,\)"):
            SquashedNormal(tf.zeros([3]), 1.0).log_prob([0.0, 0.0])
        with self.assertRaisesRegex(ValueError, r"record: expected shape \(..., 2, 3\)"):
            SquashedNormal(tf.zeros([3]), 1.0).with_record(tf.zeros([2, 1]))


class ClippedNormalTest(parameterized.TestCase):
    def test_a_bound_scores_the_tail_beyond_it(self):
        found = ClippedNormal([0.5], 2.0).log_prob([[-1], [0.2], [1], [1.5]])
        normal = stats.norm(0.5, 2)
        expected = [normal.logcdf(-1), normal.logpdf(0.2), normal.logsf(1), -np.inf]
        np.testing.assert_allclose(found, expected, rtol=1e-6)

    def test_samples_land_on_a_bound_at_its_mass(self):
        actions = ClippedNormal([0.5], 2.0).sample(20_000, seed=0).numpy()
        self.assertAlmostEqual(np.mean(actions == 1), stats.norm.sf(0.25), delta=0.01)

    @parameterized.product(ends=_INTERVALS, dtype=[np.float32, np.float64])
    def test_entropy_and_kl_against_integration(self, ends, dtype):
        ours, theirs = stats.norm(0.5, 2), stats.norm(-1, 0.7)

        def mean_log_prob(of):
            x = np.linspace(max(ends[0], -20), min(ends[1], 20), 2001)
            tails = ours.cdf(x[0]) * of.logcdf(x[0]) + ours.sf(x[-1]) * of.logsf(x[-1])
            return tails + integrate.simpson(ours.pdf(x) * of.logpdf(x), x=x)

        p = ClippedNormal(np.array([0.5], dtype), 2, *ends)
        q = ClippedNormal(np.array([-1], dtype), 0.7, *ends)
        np.testing.assert_allclose(p.entropy(), -mean_log_prob(ours), rtol=1e-5)
        expected = mean_log_prob(ours) - mean_log_prob(theirs)
        np.testing.assert_allclose(p.kl_divergence(q), expected, rtol=1e-5)

    def test_far_beyond_a_bound_all_is_finite_and_the_kl_is_zero(self):
        loc = tf.Variable([[-1000.0], [-1.1], [6.0], [1000.0]])
        scale = tf.Variable([[[1e-6]], [[1e-2]]])
        with tf.GradientTape() as tape:
            p = ClippedNormal(loc, scale)
            kl = p.kl_divergence(ClippedNormal(1.5 * loc, 2 * scale))
            results = [p.log_prob([-1.0]), p.log_prob([1.0]), p.entropy(), kl]
        for each in (*results, *tape.gradient(results, [loc, scale])):
            self.assertTrue(np.isfinite(each).all())
        np.testing.assert_allclose(results[2:], 0, atol=1e-6)

    def test_there_is_no_kl_to_a_density(self):
        with self.assertRaisesRegex(TypeError, "mass on the bounds"):
            ClippedNormal([0.0], 1.0).kl_divergence(SquashedNormal([0.0], 1.0))


if __name__ == "__main__":
    absltest.main()
