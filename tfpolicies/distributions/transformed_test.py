"""Transformed against TFP's own distributions, SciPy and Jacobians."""

import functools

import hypothesis
import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from hypothesis import strategies
from scipy import integrate, stats

from tfpolicies import bijectors, distributions
from tfpolicies.distributions import ClippedNormal, SquashedNormal, Transformed

tfb, tfd = tfp.bijectors, tfp.distributions
_LOW, _HIGH = [-2.0, 0.0, -np.inf], [3.0, np.inf, np.inf]
_close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)


def setUpModule():
    keras.utils.set_random_seed(0)


def _normal(seed, *shape):
    return tf.constant(np.random.default_rng(seed).normal(0, 0.5, shape), tf.float32)


def _made():
    network = tfb.AutoregressiveNetwork(2, [3], True, [2], hidden_units=[6], activation="tanh")
    network(tf.zeros([1, 3]), conditional_input=tf.zeros([1, 2]))
    return network


@functools.cache
def _case(name):
    """Arguments for a batch of 4, and the same bijector as TFP takes it."""
    context = _normal(1, 4, 2)
    if name == "real_nvp":
        layer = keras.layers.Dense(4, "tanh", kernel_initializer=keras.initializers.HeNormal(0))

        def make(rows):
            def network(x, _):
                return tf.split(layer(tf.concat([x, rows], -1)), 2, -1)

            return tfb.RealNVP(1, shift_and_log_scale_fn=network)

        return {"bijector": make, "context": context}, make(context)
    if name == "iaf":
        made = _made()
        ours = tfb.Invert(tfb.MaskedAutoregressiveFlow(made))
        bound = functools.partial(made, conditional_input=context)
        theirs = tfb.Invert(tfb.MaskedAutoregressiveFlow(bound))
        return {"bijector": ours, "context": {"conditional_input": context}}, theirs
    lower = tfb.ScaleMatvecTriL(0.5 * _normal(2, 4, 3, 3) + tf.eye(3))
    bijector = {
        "sinh_arcsinh": tfb.SinhArcsinh(_normal(3, 4, 3), tf.exp(0.5 * _normal(4, 4, 1))),
        "constant": tfb.Scale(-2.0),
        "chain": tfb.Chain([tfb.Invert(tfb.Sinh()), tfb.Permute([2, 0, 1]), lower]),
    }[name]
    return {"bijector": bijector}, bijector


_CASES = ("sinh_arcsinh", "constant", "chain", "real_nvp", "iaf")


class OracleTest(parameterized.TestCase):
    @parameterized.parameters(*_CASES)
    def test_agrees_with_tfp_however_it_is_batched(self, name):
        arguments, theirs = _case(name)
        loc, scale, noise = _normal(5, 4, 3), tf.exp(_normal(6, 3)), _normal(7, 4, 3)
        ours = Transformed(loc, scale, low=_LOW, high=_HIGH, **arguments)
        whole = tfb.Chain([bijectors.Bounds(_LOW, _HIGH), theirs])
        oracle = tfd.TransformedDistribution(tfd.MultivariateNormalDiag(loc, scale), whole)
        value, log_prob, record = ours.draw(noise)
        _close(value, whole.forward(loc + scale * noise))
        _close(log_prob, oracle.log_prob(value.numpy()))
        _close(ours.log_prob(value), log_prob)
        _close(ours.bijector.forward(noise), value)
        base = tfd.MultivariateNormalDiag(tf.zeros(3)).log_prob(noise)
        _close(base - ours.bijector.forward_log_det_jacobian(noise, 1), log_prob)
        order = np.array([[3, 0], [1, 1]])
        moved = ours.with_record(record)[order]
        _close(moved.log_prob(tf.gather(value, order)), tf.gather(log_prob, order))
        returned = tf.function(lambda given: distributions.reshape(given, [2, 2]))(ours)
        _close(returned.log_prob(tf.reshape(value, [2, 2, 3])), tf.reshape(log_prob, [2, 2]))

    @hypothesis.settings(max_examples=10, deadline=None, derandomize=True, database=None)
    @hypothesis.given(strategies.integers(0, 999), strategies.floats(-6, 0), strategies.booleans())
    def test_a_record_rescores_exactly_at_any_scale_and_saturation(self, seed, log_scale, far):
        loc, scale = _normal(seed, 4, 3) * (40.0 if far else 1.0), 10.0**log_scale
        ours = Transformed(loc, scale, _case("sinh_arcsinh")[1])
        value, log_prob, record = ours.draw(_normal(seed + 1, 4, 3))
        _close(ours.with_record(record).log_prob(value.numpy()), log_prob)

    def test_a_saturated_record_is_scored_under_another_bijector_with_its_gradient(self):
        draw = Transformed([6.0], 1.0, tfb.Scale(2.0)).draw(tf.constant([0.5]))
        factor = tf.constant(2.5)
        with tf.GradientTape() as tape:
            tape.watch(factor)
            other = Transformed([6.0], 1.0, tfb.Scale(factor)).with_record(draw.record)
            ratio = other.log_prob(draw.value) - draw.log_prob
        _close(ratio, stats.norm(15, 2.5).logpdf(13) - stats.norm(12, 2).logpdf(13))
        _close(tape.gradient(ratio, factor), (13 / 2.5 - 6) * 13 / 2.5**2 - 1 / 2.5)

    def test_the_masks_of_an_autoregressive_network_survive_any_update(self):
        made = _made()
        for seed, weight in enumerate(made.weights):
            weight.assign(_normal(seed, *weight.shape))
        flow, context = tfb.MaskedAutoregressiveFlow(made), {"conditional_input": tf.ones([2])}
        ours = Transformed(tf.zeros(3), 1.0, flow, -np.inf, np.inf, context=context)
        noise = _normal(9, 3)
        steps = 1e-2 * np.eye(3, dtype="f")
        jacobian = (ours.draw(noise + steps).value - ours.draw(noise - steps).value) / 2e-2
        wanted = stats.norm.logpdf(noise).sum() - np.linalg.slogdet(jacobian)[1]
        self.assertAlmostEqual(float(ours.draw(noise).log_prob), wanted, delta=2e-3)

    def test_gradients_reach_the_weights_unless_detached(self):
        made = _made()
        flow, context = tfb.MaskedAutoregressiveFlow(made), {"conditional_input": tf.ones([2])}
        with tf.GradientTape(persistent=True) as tape:
            ours = Transformed(tf.zeros(3), 1.0, flow, context=context)
            live, held = (
                each.log_prob([0.1, 0.2, 0.3]) for each in (ours, distributions.detach(ours))
            )
        self.assertTrue(all(np.any(each) for each in tape.gradient(live, made.weights)))
        self.assertFalse(any(np.any(each) for each in tape.gradient(held, made.weights)))

    def test_estimates_are_near_the_formulas(self):
        lower = np.array([[1.0, 0.0], [0.6, 0.5]])
        theirs = [tfd.MultivariateNormalTriL(np.zeros(2), each) for each in (lower, lower * 1.5)]
        p, q = (
            Transformed(np.zeros(2), 1.0, tfb.ScaleMatvecTriL(each), -np.inf, np.inf)
            for each in (lower, lower * 1.5)
        )
        _close(p.entropy(), theirs[0].entropy())
        _close(p.stddev(), theirs[0].stddev(), rtol=0.08)
        _close(p.kl_divergence(q), theirs[0].kl_divergence(theirs[1]), rtol=0.15)

    def test_a_dimension_without_width_is_left_out(self):
        bijector = tfb.SinhArcsinh(0.3, 1.2)
        both = Transformed([0.1, 0.2], 1.0, bijector, [-1, 2], [1, 2])
        _close(both.log_prob([0.4, 2.0]), Transformed([0.1], 1.0, bijector).log_prob([0.4]))

    def test_a_flows_bijector_is_its_map_from_noise(self):
        layer = keras.layers.Dense(6, "tanh")
        layer.build((None, 5))
        flow = distributions.Flow(_normal(0, 4, 3), 0.7, _normal(1, 4, 2), [layer], temperature=2.0)
        noise = _normal(2, 4, 3)
        _close(flow.bijector.forward(noise), flow.draw(noise).value)
        self.assertIsInstance(flow, Transformed)

    def test_a_squashed_normal_is_the_case_with_no_bijector(self):
        normal, noise = SquashedNormal(_normal(0, 4, 3), 0.7, _LOW, _HIGH), _normal(2, 4, 3)
        _close(normal.bijector.forward(noise), normal.draw(noise).value)
        self.assertIsInstance(normal, Transformed)

    def test_a_trace_is_shared_only_between_equal_bijectors(self):
        mode = tf.function(lambda each: each.mode(), autograph=False)
        inline = lambda shift: tfb.Inline(
            lambda x: x + shift, lambda y: y - shift, tf.zeros_like, forward_min_event_ndims=0
        )
        cases = [(tfb.Shift, 1.0, 1), (tfb.Shift, 2.0, 1), (inline, 1.0, 2), (inline, 2.0, 3)]
        for kind, shift, traces in cases:
            _close(mode(Transformed([0.0], 1.0, kind(shift))), np.tanh([shift]))
            self.assertEqual(mode.experimental_get_tracing_count(), traces)


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        (tfb.Tanh, "whole real line"),
        (tfb.Exp, "whole real line"),
        (tfb.Log, "whole real line"),
        (tfb.Softsign, "whole real line"),
        (tfb.NormalCDF, "whole real line"),
        (tfb.AbsoluteValue, "whole real line"),
        (lambda: tfb.Sigmoid(low=-100.0, high=100.0), "whole real line"),
        (tfb.IteratedSigmoidCentered, "another of that size"),
        (lambda: tfb.Reshape([1, 3]), "another of that size"),
        (lambda: tfb.Shift([1.0, 2.0]), "parameters for 2 numbers"),
        (lambda: _case("real_nvp")[1], "context=features"),
        (lambda: _case("iaf")[1], "context=features"),
    )
    def test_a_bijector_that_does_not_fit(self, make, message):
        with self.assertRaisesRegex(ValueError, message):
            Transformed(tf.zeros([4, 3]), 1.0, make())

    def test_other_mistakes(self):
        with self.assertRaisesRegex(ValueError, "low == high"):
            Transformed([0.0, 0.0], 1.0, tfb.Permute([1, 0]), [0, 0], [1, 0])
        with self.assertRaisesRegex(TypeError, "expected a TFP bijector"):
            Transformed([0.0], 1.0, tfb.Sinh)
        with self.assertRaisesRegex(ValueError, "same bijectors"):
            pair = [tfb.Permute([1, 0]), tfb.Permute([0, 1])]
            distributions.concat([Transformed([[0.0, 0.0]], 1.0, each) for each in pair])


class CitizenTest(parameterized.TestCase):
    @parameterized.product(kind=[SquashedNormal, ClippedNormal], loc=[0.3, 2.5], scale=[0.01, 2.0])
    def test_moments_match_integration(self, kind, loc, scale):
        def action(z):
            point = loc + scale * z
            return 0.5 + 1.5 * np.tanh(point) if kind is SquashedNormal else np.clip(point, -1, 2)

        def expect(function):
            return integrate.quad(lambda z: function(z) * stats.norm.pdf(z), -8, 8, limit=200)[0]

        ours, mean = kind([loc], scale, -1.0, 2.0, name="ours"), expect(action)
        variance = expect(lambda z: (action(z) - mean) ** 2)
        _close(ours.mean(), [mean])
        _close(ours.variance(), [variance], rtol=1e-3, atol=1e-10)
        self.assertEqual(ours[None].name, "ours")

    def test_kl_to_tfps_counterparts(self):
        loc, scale = _normal(0, 4, 3), tf.exp(_normal(1, 4, 3))
        same = tfd.MultivariateNormalDiag(loc, scale)
        other = tfd.MultivariateNormalDiag(_normal(2, 3), [0.5, 1.0, 2.0])
        independent = tfd.Independent(tfd.Normal(other.mean(), other.stddev()), 1)
        for theirs, low, high in (
            (other, -np.inf, np.inf),
            (independent, -np.inf, np.inf),
            (tfd.TransformedDistribution(other, tfb.Tanh()), -1, 1),
            (tfd.TransformedDistribution(independent, bijectors.Bounds(_LOW, _HIGH)), _LOW, _HIGH),
        ):
            ours = SquashedNormal(loc, scale, low, high)
            _close(tfd.kl_divergence(ours, theirs), same.kl_divergence(other))
            _close(tfd.kl_divergence(theirs, ours), other.kl_divergence(same))
        with self.assertRaisesRegex(ValueError, "leaves the action's bounds"):
            tfd.kl_divergence(SquashedNormal(loc, scale), other)
        with self.assertRaisesRegex(TypeError, "Laplace is not among"):
            tfd.kl_divergence(ours, tfd.Independent(tfd.Laplace(loc, scale), 1))


if __name__ == "__main__":
    absltest.main()
