"""The Beta, the flow, and the estimates that stand in where there is no formula."""

import keras
import mpmath
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from scipy import integrate, special, stats

from tfpolicies.bijectors import CouplingFlow
from tfpolicies.distributions import Beta, Flow, SquashedNormal
from tools import suite

tfd = tfp.distributions

_CONCENTRATIONS = ((0.2, 0.5), (1, 1), (2, 2), (1, 500), (30, 7), (1e4, 3e4))


def _conditioners(size, bins=None, spread=0.3):
    initializers = [keras.initializers.RandomNormal(stddev=spread, seed=seed) for seed in (0, 1)]
    width = CouplingFlow.conditioner_size(size, bins)
    layers = [keras.layers.Dense(width, "tanh", kernel_initializer=each) for each in initializers]
    for layer in layers:
        layer.build((None, size + 2))
    return layers


def _flow(size, bins=None, spread=0.3, loc=0.1, scale=0.5, context=(1.0, -0.5), **options):
    layers = _conditioners(size, bins, spread)
    return Flow(tf.zeros([size]) + loc, scale, context, layers, spline_bins=bins, **options)


class BetaTest(parameterized.TestCase):
    def test_known_answers(self):
        beta = Beta([2.0], 2.0, -2, 2)
        self.assertAlmostEqual(float(beta.log_prob([0.0])), -0.9808, places=4)
        self.assertTrue(np.isfinite(beta.log_prob([[2.0], [-2.0]])).all())
        modes = Beta([1.0, 3, 1, 5, 0.5], [1.0, 2, 5, 1, 0.5], 0, 3).mode()
        np.testing.assert_allclose(modes, [1.5, 2, 0, 3, 1.5], atol=1e-5)

    @parameterized.parameters((np.float32, 5e-5), (np.float64, 1e-7))
    def test_formulas_against_50_digits(self, dtype, tolerance):
        def reference(a, b, x, c, d):
            a, b, x, c, d = (mpmath.mpf(float(each)) for each in (a, b, x, c, d))
            up, down = (mpmath.digamma(each) - mpmath.digamma(a + b) for each in (a, b))
            log_beta = lambda a, b: mpmath.log(mpmath.beta(a, b))
            mean_log = lambda a, b: (a - 1) * up + (b - 1) * down - log_beta(a, b)
            log_prob = (a - 1) * mpmath.log(x) + (b - 1) * mpmath.log(1 - x) - log_beta(a, b)
            return log_prob, -mean_log(a, b), a / (a + b), mean_log(a, b) - mean_log(c, d)

        a, b = np.repeat(np.array(_CONCENTRATIONS, dtype), 5, axis=0).T[..., None]
        x = stats.beta.ppf(np.resize([0.1, 0.3, 0.45, 0.6, 0.95], a.shape), a, b).astype(dtype)
        c, d = np.roll(a, 2) * dtype(1.01), np.roll(b, 2)
        with mpmath.workdps(50):
            expected = np.array(np.vectorize(reference)(a, b, x, c, d), np.float64)[..., 0]
        p = Beta(a, b, 0, 1)
        found = [p.log_prob(x), p.entropy(), p.mean()[:, 0], p.kl_divergence(Beta(c, d, 0, 1))]
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)

    def test_extreme_concentrations_give_finite_values_and_gradients(self):
        alpha, beta = tf.Variable([[1.0], [500], [1e-3], [1e7]]), tf.Variable([[[500.0]], [[1]]])
        with tf.GradientTape() as tape:
            p, q = Beta(alpha, beta), Beta(beta, alpha)
            results = [*p.sample_and_log_prob(100, seed=0), p.entropy(), p.kl_divergence(q)]
            results += [p.log_prob([-1.0]), p.log_prob([1.0]), p.draw(None).log_prob]
        for each in (*results, *tape.gradient(results, [alpha, beta])):
            self.assertTrue(np.isfinite(each).all())

    @parameterized.parameters(*_CONCENTRATIONS)
    def test_samples_and_their_gradients(self, a, b):
        count = 50_000
        parameters = tf.Variable(np.tile(np.array([a, b], np.float32), (count, 1)))
        with tf.GradientTape() as tape:
            beta = Beta(parameters[:, :1], parameters[:, 1:], 0, 1)
            draw = beta.draw(np.random.default_rng(0).standard_normal((count, beta.noise_size)))
        # The record keeps the samples that round to a bound apart.
        x = special.expit(2 * draw.record.numpy().astype(np.float64).sum(axis=(1, 2)))
        self.assertGreater(stats.kstest(x, "beta", (a, b)).pvalue, 0.01)
        slopes = tape.gradient(draw.value, parameters).numpy().astype(np.float64)
        error = slopes.mean(axis=0) - np.array([b, -a]) / (a + b) ** 2
        np.testing.assert_array_less(np.abs(error), 4 * stats.sem(slopes))

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "finite bounds"):
            Beta([1.0], 1.0, 0, np.inf)
        with self.assertRaisesRegex(ValueError, "beta: expected positive"):
            Beta([1.0], -1.0)


class FlowTest(parameterized.TestCase):
    @parameterized.product(
        size=(1, 2), bins=(None, 4), temperature=(1.0, 0.5) if suite.IS_LONG else (0.5,)
    )
    def test_mass_entropy_and_kl_against_integration(self, size, bins, temperature):
        p = _flow(size, bins, temperature=temperature)
        q = _flow(size, bins, loc=0.3, context=(0.5, 0.0))
        axis = np.linspace(-6, 6, 4001 if size == 1 else 301)
        points = np.stack(np.meshgrid(*[axis] * size), axis=-1).reshape(-1, size)
        volumes = np.prod((axis[1] - axis[0]) / np.cosh(points) ** 2, axis=-1)
        log_p, log_q = (each.log_prob(np.tanh(points)).numpy() for each in (p, q))
        masses = np.exp(log_p) * volumes
        self.assertAlmostEqual(masses.sum(), 1, delta=1e-3)
        self.assertAlmostEqual(float(p.entropy()), -masses @ log_p, delta=0.03)
        np.testing.assert_allclose(p.kl_divergence(q), masses @ (log_p - log_q), rtol=0.15)

    def test_samples_follow_the_density(self):
        flow, x = _flow(1, bins=4, spread=1.0), np.linspace(-1, 1, 4001)
        cdf = integrate.cumulative_trapezoid(flow.prob(x[:, None]), x, initial=0)
        samples = flow.sample(20_000, seed=0)[:, 0]
        self.assertGreater(stats.kstest(samples, lambda at: np.interp(at, x, cdf)).pvalue, 0.01)

    @parameterized.parameters(1, 3)
    def test_the_context_changes_the_log_prob(self, size):
        first, second = _flow(size, context=[[1.0, 0.0], [0.0, 1.0]]).log_prob(tf.zeros([size]))
        self.assertNotAlmostEqual(float(first), float(second), places=2)

    @parameterized.parameters(None, 4)
    def test_saturated_draws_rescore_exactly(self, bins):
        flow = _flow(3, bins, loc=[12.0, -1000, 0], scale=[1.0, 1e-6, 1e-6])
        action, log_prob, record = flow.draw(np.random.default_rng(0).standard_normal((50, 3)))
        np.testing.assert_allclose(flow.with_record(record).log_prob(action), log_prob, rtol=1e-6)
        self.assertTrue(np.isfinite(flow.log_prob(action)).all())

    def test_it_trains_its_conditioners_and_is_a_snapshot_of_them(self):
        layers, action = _conditioners(3), tf.constant([0.1, 0.2, -0.3])
        weights = [weight for layer in layers for weight in layer.weights]
        with tf.GradientTape() as tape:
            flow = Flow(tf.zeros([3]), 1.0, [1.0, 2.0], layers)
            before = flow.log_prob(action)
        for weight, slope in zip(weights, tape.gradient(before, weights)):
            self.assertTrue(np.any(slope))
            weight.assign_add(0.01 * slope)
        self.assertEqual(flow.log_prob(action), before)
        self.assertGreater(flow.copy(weights=None).log_prob(action), before)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "built Keras models"):
            Flow([0.0], 1.0, [0.0], [keras.layers.Dense(2)])
        with self.assertRaisesRegex(ValueError, "temperature: expected positive"):
            _flow(1, temperature=0.0)
        with self.assertRaisesRegex(ValueError, "weights: expected 4 tensors, got 0"):
            _flow(1, weights=[])


class EstimateTest(parameterized.TestCase):
    """A flow with zero conditioners is a squashed normal, whose answers are known."""

    @parameterized.parameters(1, 3, 6, 17)
    def test_entropy_and_kl(self, size):
        rng = np.random.default_rng(0)
        steps = np.geomspace(0.003, 1, 200)[:, None] / np.sqrt(size)
        loc, log_scale, shift, stretch = rng.standard_normal((4, 200, size)).astype(np.float32)
        scale = np.exp(0.5 * log_scale - 0.5)
        other = (loc + scale * steps * shift, scale * np.exp(steps * stretch))
        q = SquashedNormal(*map(tf.constant, np.float32(other)))
        exact, flow = SquashedNormal(loc, scale), _flow(size, spread=0.0, loc=loc, scale=scale)
        np.testing.assert_allclose(flow.entropy(), exact.entropy(), atol=0.015 * np.sqrt(size))
        error = np.abs(flow.kl_divergence(q) / exact.kl_divergence(q) - 1)
        self.assertLess(np.median(error), 0.07)
        self.assertLess(error.max(), 0.3)

    def test_kl_to_itself_is_flat_and_its_curvature_is_the_fisher_matrix(self):
        p = _flow(1, spread=0.0)
        point = tf.Variable([0.1, 0.5])
        with tf.GradientTape(persistent=True) as outer:
            with tf.GradientTape() as inner:
                kl = p.kl_divergence(p.copy(loc=point[:1], scale=point[1:]))
            slopes = tf.unstack(inner.gradient(kl, point))
        np.testing.assert_allclose([kl, *slopes], 0, atol=1e-6)
        hessian = [outer.gradient(each, point) for each in slopes]
        np.testing.assert_allclose(hessian, np.diag([4, 8]), rtol=0.1, atol=1e-4)

    def test_kl_between_kinds(self):
        beta, normal = Beta([3.0], 5.0), SquashedNormal([0.2], 0.6)
        x = np.linspace(-1, 1, 4001)[1:-1, None]
        for p, q in ((beta, normal), (normal, beta)):
            expected = integrate.trapezoid(p.prob(x) * (p.log_prob(x) - q.log_prob(x)), x[:, 0])
            np.testing.assert_allclose(tfd.kl_divergence(p, q), expected, rtol=0.15)


if __name__ == "__main__":
    absltest.main()
