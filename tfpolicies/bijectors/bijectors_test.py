import keras
import mpmath
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from tfpolicies.bijectors import Bounds, CouplingFlow, couplings
from tools import suite

tfb, tfd = tfp.bijectors, tfp.distributions

_LOW, _HIGH = (-np.inf, 2, -np.inf, -1, 0), (np.inf, np.inf, 3, 1, 10)
_LARGEST = np.finfo(np.float32).max
_DTYPES = ((np.float32, 1e-4), (np.float64, 1e-10))


def _normal(*shape, dtype=np.float32, seed=0):
    return tf.constant(np.random.default_rng(seed).standard_normal(shape), dtype)


def _flow(size, bins=None, context=None, layers=2, dtype=np.float32, **options):
    keras.utils.set_random_seed(0)
    width = CouplingFlow.conditioner_size(size, bins)
    conditioners = [keras.layers.Dense(width, "tanh", dtype=dtype.__name__) for _ in range(layers)]
    return CouplingFlow(conditioners, size, context, bins, **options)


def _jacobian(function, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        columns = tf.unstack(function(x), axis=-1)
    return np.stack([tape.gradient(column, x) for column in columns], axis=-2)


class BoundsTest(parameterized.TestCase):
    @parameterized.parameters(*_DTYPES)
    def test_each_kind_of_interval(self, dtype, tolerance):
        bounds, x = Bounds(_LOW, _HIGH, dtype), _normal(20, 5, dtype=dtype)
        a, b, c, d, e = x.numpy().T
        expected = [a, 2 + np.logaddexp(0, b), 3 - np.logaddexp(0, -c), np.tanh(d), 5 * np.tanh(e)]
        y = np.transpose(expected) + np.array([0, 0, 0, 0, 5], dtype)
        np.testing.assert_allclose(bounds.forward(x), y, atol=tolerance)
        np.testing.assert_allclose(bounds.inverse(y), x, atol=tolerance)
        log_det = np.linalg.slogdet(_jacobian(Bounds(_LOW, _HIGH, dtype).forward, x + 0))[1]
        np.testing.assert_allclose(bounds.forward_log_det_jacobian(x, 1), log_det, atol=tolerance)
        np.testing.assert_allclose(bounds.inverse_log_det_jacobian(y, 1), -log_det, atol=tolerance)

    def test_log_det_is_exact_at_saturation(self):
        x = np.array([-1e30, -1000, -12, 0, 9, 50, 1000, 1e30], np.float32)
        with mpmath.workdps(50):
            expected = [float(mpmath.log(2 * mpmath.sech(float(each)) ** 2)) for each in x]
        np.testing.assert_allclose(Bounds(-2, 2).forward_log_det_jacobian(x), expected, rtol=1e-6)

    @settings(
        derandomize=True, deadline=None, database=None, max_examples=150 if suite.IS_LONG else 40
    )
    @given(
        ends=st.lists(st.floats(allow_nan=False, width=32), min_size=2, max_size=2).map(sorted),
        x=st.floats(-(2.0**100), 2.0**100, width=32),
    )
    def test_any_bounds_give_finite_values_inside_and_back(self, ends, x):
        low, high = ends
        if low >= _LARGEST or high <= -_LARGEST:
            with self.assertRaisesRegex(ValueError, "finite number"):
                Bounds(low, high)
            return
        bounds = Bounds(low, high)
        y = float(bounds.forward(x))
        # TensorFlow flushes subnormal numbers to zero.
        self.assertBetween(y, low - 1.2e-38, high + 1.2e-38)
        results = [y, bounds.inverse(y), bounds.forward_log_det_jacobian(x)]
        self.assertTrue(np.isfinite(results).all(), results)

    def test_the_largest_float32_counts_as_infinite(self):
        bounds, x = Bounds(-_LARGEST, _LARGEST), _normal(4)
        self.assertFalse(bounds.is_bounded)
        np.testing.assert_array_equal(bounds.forward(x), x)

    def test_bounds_are_rounded_inwards(self):
        low, high = Bounds(-0.1, 0.1).forward([-50.0, 50.0]).numpy().astype(np.float64)
        self.assertTrue(-0.1 <= low < -0.0999999 and 0.0999999 < high <= 0.1)

    def test_zero_width(self):
        bounds = Bounds([3, -1], [3, 1])
        np.testing.assert_array_equal(bounds.forward([7.0, 0.0]), [3, 0])
        np.testing.assert_allclose(bounds.forward_log_det_jacobian([7.0, 0.0]), 0, atol=1e-6)

    def test_inside_tfp(self):
        chain = tfb.Chain([Bounds(0, 10), tfb.Shift(0.0)])
        squashed = tfd.TransformedDistribution(tfd.Normal(0.0, 1.0), chain)
        self.assertAlmostEqual(float(squashed.log_prob(5.0)), -2.5284, places=4)
        self.assertAlmostEqual(float(squashed.cdf(5.0)), 0.5)
        self.assertEqual(float(tfb.Invert(Bounds(0, 10).copy()).forward(5.0)), 0)

    def test_bad_arguments(self):
        for low, high in ((1, 0), (np.nan, 1)):
            with self.assertRaisesRegex(ValueError, "low <= high"):
                Bounds(low, high)
        with self.assertRaisesRegex(TypeError, "constant bounds"):
            tf.function(lambda low: Bounds(low).forward(0.0))(tf.constant(0.0))
        with self.assertRaisesRegex(TypeError, "constant bounds"):
            Bounds(tf.Variable(0.0))
        with self.assertRaisesRegex(TypeError, "float32 or float64"):
            Bounds(dtype=tf.int32)


class SplineTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_matches_the_spline_of_tfp(self, inverse):
        x = 3 * _normal(200, 1, dtype=np.float64)
        raw = 2 * _normal(200, 1, 14, dtype=np.float64, seed=1).numpy()
        sizes = [8 * (0.004 + 0.98 * special.softmax(raw[..., i : i + 5], -1)) for i in (0, 5)]
        slopes = 0.01 + 0.99 * np.logaddexp(0, raw[..., 10:]) / np.log(2)
        oracle = tfb.RationalQuadraticSpline(*sizes, slopes, range_min=-4)
        oracle = tfb.Invert(oracle) if inverse else oracle
        y, log_slope = couplings.spline(x, tf.constant(raw), inverse)
        np.testing.assert_allclose(y, oracle.forward(x), atol=1e-9)
        np.testing.assert_allclose(log_slope, oracle.forward_log_det_jacobian(x), atol=1e-8)

    @parameterized.product(kind=[(couplings.affine, 2), (couplings.spline, 23)], inverse=[0, 1])
    def test_extreme_settings_stay_finite(self, kind, inverse):
        couple, width = kind
        x = tf.constant(np.r_[np.linspace(-4, 4, 401), -1e6, 1e6][:, None], tf.float32)
        raw = 100 * _normal(403, 1, width)
        with tf.GradientTape() as tape:
            tape.watch([x, raw])
            results = couple(x, raw, inverse)
        for each in (*results, *tape.gradient(results, [x, raw])):
            self.assertTrue(np.isfinite(each).all())


class CouplingFlowTest(parameterized.TestCase):
    @parameterized.product(
        size=(1, 2, 3) if suite.IS_LONG else (3,), bins=(None, 4), precision=_DTYPES
    )
    def test_inverse_and_log_det_against_autodiff(self, size, bins, precision):
        dtype, tolerance = precision
        flow = _flow(size, bins, _normal(6, 2, dtype=dtype, seed=1), dtype=dtype)
        x = 2 * _normal(6, size, dtype=dtype)
        log_det = np.linalg.slogdet(_jacobian(flow.forward, x))[1]
        y = flow.forward(x).numpy()
        np.testing.assert_allclose(flow.forward_log_det_jacobian(x), log_det, atol=tolerance)
        np.testing.assert_allclose(flow.inverse_log_det_jacobian(y), -log_det, atol=tolerance)
        np.testing.assert_allclose(flow.inverse(y), x, atol=tolerance)

    @parameterized.parameters(None, 4)
    def test_zeros_give_the_identity(self, bins):
        zeros = lambda x: tf.zeros([len(x), CouplingFlow.conditioner_size(3, bins)])
        x = 3 * _normal(9, 3)
        y, log_det = CouplingFlow([zeros] * 2, 3, spline_bins=bins).forward_and_log_det(x)
        np.testing.assert_allclose(y, x, atol=2e-6)
        np.testing.assert_allclose(log_det, 0, atol=2e-6)

    def test_all_dimensions_meet(self):
        self.assertTrue(np.all(_jacobian(_flow(5, layers=6).forward, _normal(1, 5))))

    def test_dimensions_that_are_not_free_neither_move_nor_matter(self):
        jacobian = _jacobian(_flow(3, free=[True, False, True]).forward, _normal(1, 3))[0]
        np.testing.assert_array_equal([jacobian[1], jacobian[:, 1]], [[0, 1, 0]] * 2)

    def test_the_context_broadcasts_and_may_be_a_variable_or_any_float(self):
        context = tf.Variable(_normal(4, 2))
        flow, x = _flow(3, context=context), _normal(5, 1, 3)
        before = flow.forward(x)
        self.assertEqual(before.shape, (5, 4, 3))
        wide = _flow(3, context=context.numpy().astype(np.float64))
        np.testing.assert_allclose(wide.forward(x), before, atol=1e-6)
        context.assign_add(tf.ones_like(context))
        self.assertFalse(np.allclose(flow.forward(x), before))

    @parameterized.parameters(lambda function: function, tf.function)
    def test_every_weight_is_listed_and_trains_inside_tfp(self, run):
        flow, data = _flow(3, context=_normal(2)), tf.tanh(_normal(16, 3))
        base = tfd.MultivariateNormalDiag(tf.zeros(3))
        model = tfd.TransformedDistribution(base, tfb.Chain([Bounds(), flow]))
        self.assertLen(model.trainable_variables, 4)
        before = [each.numpy() for each in flow.trainable_variables]

        @run
        def step():
            with tf.GradientTape() as tape:
                loss = -tf.reduce_mean(model.log_prob(data))
            for variable, slope in zip(
                flow.trainable_variables, tape.gradient(loss, flow.trainable_variables)
            ):
                variable.assign_sub(0.01 * slope)
            return loss

        self.assertTrue(np.all(np.diff([step() for _ in range(3)]) < 0))
        for old, new in zip(before, flow.trainable_variables):
            self.assertFalse(np.array_equal(old, new))

    @parameterized.parameters(
        "forward", "inverse", "forward_log_det_jacobian", "inverse_log_det_jacobian"
    )
    def test_no_cached_result_outlives_the_weights(self, method):
        flow, x = _flow(3), _normal(4, 3)
        held = flow.forward(x), flow.inverse(x), getattr(flow, method)(x)
        for variable in flow.trainable_variables:
            variable.assign(variable / 2)
        self.assertFalse(np.allclose(getattr(flow, method)(x), held[-1]))

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "at least 2"):
            _flow(3, bins=1)
        with self.assertRaisesRegex(ValueError, "size: expected"):
            CouplingFlow([], 0)
        with self.assertRaisesRegex(ValueError, r"free: expected shape \(3,\)"):
            _flow(3, free=[True])
        with self.assertRaisesRegex(ValueError, "context: expected"):
            _flow(3, context=1.0)
        with self.assertRaisesRegex(ValueError, r"expected shape \(..., 3\)"):
            _flow(3).forward(tf.zeros([2]))
        with self.assertRaisesRegex(ValueError, "expected 6 outputs, got 3"):
            CouplingFlow([tf.identity], 3).forward(tf.zeros([3]))


if __name__ == "__main__":
    absltest.main()
