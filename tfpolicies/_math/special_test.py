import contextlib

import mpmath
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from scipy import integrate, stats
from scipy.special import expit, log_ndtr

from tfpolicies._math import special

_DTYPES = (np.float32, np.float64)


def _exact(function, values):
    with mpmath.workdps(50):
        return np.array([float(function(mpmath.mpf(float(each)))) for each in values])


class NumericsTest(parameterized.TestCase):
    @parameterized.parameters(contextlib.nullcontext, special.tracing_for_litert)
    def test_softplus_is_accurate_in_both_tails(self, context):
        x = tf.constant(np.r_[np.linspace(-80, 80, 641), 1e4, 1e30], tf.float32)
        with context():
            y = special.softplus(x)
        expected = _exact(lambda x: max(x, 0) + mpmath.log1p(mpmath.exp(-abs(x))), x.numpy())
        np.testing.assert_allclose(y, expected, rtol=4e-6)

    @parameterized.parameters(contextlib.nullcontext, special.tracing_for_litert)
    def test_inverse_softplus(self, context):
        y = np.geomspace(1e-14, 1e4, 200, dtype=np.float32)
        with context():
            x = special.inverse_softplus(tf.constant(y))
        expected = _exact(lambda y: mpmath.log(mpmath.expm1(y)), y)
        np.testing.assert_allclose(x, expected, rtol=1e-6, atol=2e-6)

    @parameterized.parameters((np.float32, 1e-6), (np.float64, 2e-7))
    def test_normal_log_cdf(self, dtype, tolerance):
        z = tf.constant(np.r_[-1e6, -1e3, np.linspace(-40, 40, 321), 1e6], dtype)
        with tf.GradientTape() as tape:
            tape.watch(z)
            log_cdf = special.normal_log_cdf(z)
        wide = z.numpy().astype(np.float64)
        np.testing.assert_allclose(log_cdf, log_ndtr(wide), rtol=tolerance, atol=tolerance)
        slope = _exact(lambda z: mpmath.npdf(z) / mpmath.ncdf(z), wide)
        np.testing.assert_allclose(tape.gradient(log_cdf, z), slope, rtol=1e-4, atol=1e-6)

    @parameterized.parameters(
        (special.expected_softplus, lambda v: np.logaddexp(0, v)),
        (special.expected_sigmoid, expit),
    )
    def test_quadrature_on_both_sides_of_its_switch(self, expectation, function):
        def reference(loc, scale):
            bend = np.clip((np.array([-30, 0, 30]) - loc) / scale, -10, 10)
            integrand = lambda z: function(loc + scale * z) * np.exp(-z * z / 2)
            return integrate.quad(integrand, -10, 10, points=bend)[0] / np.sqrt(2 * np.pi)

        loc, scale = np.meshgrid([-50, -4, 0, 0.7, 9, 1e3], [1e-6, 0.3, 1, 1.99, 2, 3, 10, 500])
        expected = np.vectorize(reference)(loc, scale)
        for dtype in _DTYPES:
            found = expectation(tf.constant(loc, dtype), tf.constant(scale, dtype))
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6)

    @parameterized.parameters((np.float32, 3e-6), (np.float64, 2e-10))
    def test_gamma_remainders_and_their_slopes(self, dtype, tolerance):
        z = tf.constant(np.r_[np.geomspace(1e-3, 1e8, 60), 5.999, 6, 6.001], dtype)
        with tf.GradientTape() as tape:
            tape.watch(z)
            stirling = special.stirling_remainder(z)
        stirlings = lambda z: (z - 0.5) * mpmath.log(z) - z + mpmath.log(2 * mpmath.pi) / 2
        expected = _exact(lambda z: mpmath.loggamma(z) - stirlings(z), z.numpy())
        np.testing.assert_allclose(stirling, expected, rtol=tolerance, atol=tolerance)
        expected = _exact(lambda z: mpmath.log(z) - mpmath.digamma(z), z.numpy())
        close = dict(rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(special.digamma_remainder(z), expected, **close)
        np.testing.assert_allclose(tape.gradient(stirling, z), 0.5 / z - expected, **close)

    def test_exponential_noise_is_exponential_and_never_zero(self):
        pairs = np.random.default_rng(0).standard_normal((20_000, 2), np.float32)
        self.assertGreater(stats.kstest(special.exponential(pairs), "expon").pvalue, 0.01)
        self.assertGreater(special.exponential(tf.zeros([2])), 0)


if __name__ == "__main__":
    absltest.main()
