"""What every distribution must do, with full and with broadcast parameters."""

import functools
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter

from tfpolicies import distributions as ds
from tfpolicies._math import special
from tfpolicies.specs import Spec
from tools import suite

tfd = tfp.distributions

_LOW, _HIGH = (-2, 0, -np.inf), (1, np.inf, np.inf)
_MASK = (True, False, True)


@functools.cache
def _conditioners():
    with tf.init_scope():
        initializer = keras.initializers.RandomNormal(stddev=0.1, seed=0)
        layers = [keras.layers.Dense(24, kernel_initializer=initializer) for _ in range(2)]
        for layer in layers:
            layer.build((None, 6))
        return layers


def _joint(x):
    nothing = ds.Deterministic(x[..., :0])
    return ds.Joint({"b": (ds.Categorical(x), nothing), "a": ds.SquashedNormal([0.5, 1], 2)})


def _with_latent(x):
    posterior, latent = ds.SquashedNormal(x, 0.5), tf.constant([0.1, 0.2, 0.3], x.dtype)
    action = ds.SquashedNormal(-x, 1)
    return ds.WithLatent(action, posterior, posterior.standard(), latent, x[..., 0] > 0)


# Each makes a distribution from `[..., 3]`; its other parameters have no batch axes.
_KINDS = {
    "Bernoulli": ds.Bernoulli,
    "Beta": lambda x: ds.Beta(1 + tf.exp(x), 2),
    "Categorical": lambda x: ds.Categorical(x, mask=_MASK),
    "Clamped": lambda x: ds.Clamped(ds.SquashedNormal(x, 0.7, _LOW, _HIGH), -9, 9 + tf.abs(x)),
    "ClippedNormal": lambda x: ds.ClippedNormal(0.2, tf.exp(x), _LOW, _HIGH),
    "Deterministic": ds.Deterministic,
    "Flow": lambda x: ds.Flow([0], [1, 0.5, 2], x, _conditioners(), _LOW, _HIGH, spline_bins=3),
    "Joint": _joint,
    "SquashedNormal": lambda x: ds.SquashedNormal(x, 0.7, _LOW, _HIGH),
    "Transformed": lambda x: ds.Transformed(
        tf.constant([0.1, 0.2, 0.3], x.dtype),
        0.7,
        tfp.bijectors.Scale(tf.exp(0.3 * x)),
        _LOW,
        _HIGH,
    ),
    "WithLatent": _with_latent,
}
_each_kind = parameterized.named_parameters(*_KINDS.items())


def _these_kinds_or_all(*names):
    """For slow checks of what the kinds share, which only the long suite makes on each."""
    return parameterized.named_parameters(
        (name, make) for name, make in _KINDS.items() if suite.IS_LONG or name in names
    )


def _inputs(*batch, dtype=np.float32):
    return tf.constant(np.random.default_rng(0).standard_normal((*batch, 3)), dtype)


def _assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def _everything(make, x, noise):
    p, q = make(x), make(0.5 * x)
    value, log_prob, record = p.draw(noise)
    scores = [p.with_record(record).score(value), q.score(value), p.kl_divergence(q)]
    return [each for each in tf.nest.flatten([value, log_prob, scores]) if 0 not in each.shape]


class ConformanceTest(parameterized.TestCase):
    def test_every_kind_is_listed(self):
        classes = {name for name in ds.__all__ if name[0].isupper()} - {"Distribution", "Draw"}
        self.assertSameElements(_KINDS, classes)

    @_each_kind
    def test_it_is_a_working_tf_module(self, make):
        self.assertEqual(make(_inputs(2)).trainable_variables, ())

    @_each_kind
    def test_shapes_dtypes_and_rescoring(self, make):
        cases = {(): tf.float32, (2, 3): tf.float64}
        if suite.IS_LONG:
            cases |= {(0,): tf.float32, (3,): tf.float64, (3, 2): tf.float32}
        for batch, dtype in cases.items():
            p = make(_inputs(*batch, dtype=dtype))
            self.assertEqual(p.batch_shape, batch)
            value, log_prob = p.experimental_sample_and_log_prob([4, 1], seed=0)
            self.assertEqual((log_prob.shape, log_prob.dtype), ((4, 1, *batch), dtype))
            tf.nest.map_structure(lambda s, v: self.assertTrue(s.contains(v)), p.spec, value)
            _assert_close(p.log_prob(tf.nest.map_structure(np.array, value)), log_prob, 1e-3)
            scores = [p.entropy(), tfd.kl_divergence(p, p), p.unnormalized_log_prob(p.mode())]
            for each in (*scores, *p.diagnostics().values()):
                self.assertEqual(each.shape, batch)
                self.assertTrue(np.isfinite(each).all())
            np.testing.assert_allclose(scores[1], 0, atol=1e-5)
            if (standard := p.standard()) is not None:
                self.assertEqual((standard.spec, standard.batch_shape), (p.spec, batch))

    @_these_kinds_or_all("Joint")
    def test_a_graph_of_unknown_batch_size_with_autograph(self, make):
        def run(x):
            p = make(x)
            shuffled = ds.reshape(ds.concat(ds.split(ds.detach(p), 2)[::-1]), [2, -1])[1]
            modes = [shuffled.mode(), p[[-1, 0]].mode(), p[x[:, 1] > 0].mode()]
            return p.sample_and_log_prob(2, seed=7), p.diagnostics(), modes

        traced = tf.function(run, input_signature=[tf.TensorSpec([None, 3])])
        with mock.patch.dict(os.environ, AUTOGRAPH_STRICT_CONVERSION="1"):
            _assert_close(traced(_inputs(4)), run(_inputs(4)))

    @_these_kinds_or_all("Categorical", "SquashedNormal")
    def test_xla_and_litert_agree(self, make):
        x, run = _inputs(4), functools.partial(_everything, make)
        # Mild noise: without its record, a value near a bound magnifies the last digit of tanh.
        noise = 0.4 * tf.random.stateless_normal([4, make(x).noise_size + 1], (0, 0))
        function = lambda x, noise: run(x, noise[:, 1:])  # LiteRT takes no empty input.
        expected = function(x, noise)
        _assert_close(tf.function(function, jit_compile=True, autograph=False)(x, noise), expected)
        with special.tracing_for_litert():
            concrete = tf.function(function, autograph=False).get_concrete_function(x, noise)
        holder = tf.Module()
        holder.weights = list(concrete.variables)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], holder)
        converter.canonicalizing_inf_as_min_max_float = False
        runner = Interpreter(model_content=converter.convert()).get_signature_runner()
        found = runner(x=x, noise=noise)
        _assert_close([found[name] for name in sorted(found)], expected, 1e-4)

    @_each_kind
    def test_rebatching_keeps_the_kind_and_the_rows(self, make):
        x = _inputs(4, 2)
        p, flags = make(x), np.array([True, False, False, True])
        cases = [(p[i], x.numpy()[i]) for i in (1, np.s_[1:, 0], np.s_[:, -1], [3, -4], flags)]
        cases += [
            (p[..., 0], x[:, 0]),
            (p[tf.constant([2])], x[2:3]),
            (ds.reshape(p, [-1]), tf.reshape(x, [8, 3])),
            (ds.split(p, [1, 3])[1], x[1:]),
            (ds.concat(ds.split(p, 2, axis=-1)[::-1], axis=1), x[:, ::-1]),
            (ds.concat([make(x[:1]), p[1:]]), x),
        ]
        for found, rows in cases:
            self.assertIs(type(found), type(p))
            _assert_close(found.draw(None)[:2], make(tf.constant(rows)).draw(None)[:2])

    @_each_kind
    def test_a_record_travels_with_its_rows(self, make):
        p = make(5 * _inputs(4))
        value, log_prob, record = p.draw(tf.random.stateless_normal([4, p.noise_size], (0, 0)))
        shapes = tf.nest.map_structure(lambda spec: tf.zeros([4, *spec.shape]), p.record_spec)
        _assert_close(tf.nest.map_structure(tf.zeros_like, record), shapes)
        last = tf.nest.map_structure(lambda leaf: leaf[2:], value)
        _assert_close(p.with_record(record)[2:].log_prob(last), log_prob[2:])

    @_each_kind
    def test_detach_is_a_snapshot_without_gradients(self, make):
        x = tf.Variable(_inputs(2))
        with tf.GradientTape(persistent=True) as tape:
            live, detached = make(x), ds.detach(make(x))
            before = [
                [each for each in tf.nest.flatten(p.draw(None)[:2]) if each.dtype.is_floating]
                for p in (live, detached)
            ]
        self.assertIsNotNone(tape.gradient(before[0], x))
        self.assertIsNone(tape.gradient(before[1], x))
        expected = detached.draw(None)
        x.assign(-x)
        _assert_close(detached.draw(None), expected, 0)


class TfpTest(parameterized.TestCase):
    @parameterized.parameters(dict(), dict(autograph=False), dict(jit_compile=True))
    def test_seeds(self, **options):
        p = ds.SquashedNormal(_inputs(2), 1.0)
        seeded = tf.function(lambda seed: p.sample(seed=seed), **options)
        _assert_close([seeded(tf.constant(7)), seeded(tf.constant(7))], [p.sample(seed=7)] * 2)
        self.assertFalse(np.any(seeded(tf.constant(7)) == seeded(tf.constant(8))))
        for fresh in (p.sample, tf.function(p.sample, **options)):
            self.assertFalse(np.any(fresh() == fresh()))

    def test_each_row_may_have_its_own_seed(self):
        p, rows = ds.Beta(tf.exp(_inputs(3)), 1.0), np.array([[1, 2], [3, 4], [5, 6]])
        _assert_close(p[2:].sample(4, seed=rows[2:]), p.sample(4, seed=rows)[:, 2:])

    @parameterized.parameters("Beta", "Categorical", "SquashedNormal")
    def test_wrappers(self, kind):
        p, q = _KINDS[kind](_inputs(2)), _KINDS[kind](-_inputs(2))
        whole = tfd.Independent(p, 1)
        value, log_prob = whole.experimental_sample_and_log_prob(5, seed=(0, 1))
        _assert_close(whole.log_prob(value), log_prob, 1e-3)
        _assert_close(whole.entropy(), tf.reduce_sum(p.entropy()))
        kl = tfd.kl_divergence(whole, tfd.Independent(q, 1))
        _assert_close(kl, tf.reduce_sum(p.cross_entropy(q) - p.entropy()))
        for wrapper in (tfd.Sample(p, 4), tfd.MixtureSameFamily(tfd.Categorical([0.0, 1]), p)):
            self.assertTrue(np.isfinite(wrapper.log_prob(wrapper.sample(3, seed=(0, 1)))).all())

    def test_as_the_base_of_a_transformed_distribution(self):
        scaled = tfd.TransformedDistribution(ds.Beta([2.0], 2.0), tfp.bijectors.Scale(2.0))
        self.assertAlmostEqual(float(scaled.log_prob([0.0])), -0.9808, places=4)
        self.assertEqual(scaled.sample(3, seed=(0, 1)).shape, (3, 1))

    @parameterized.parameters(ds.SquashedNormal, ds.ClippedNormal, ds.Beta)
    def test_variables_stay_live(self, kind):
        first = keras.Variable([0.5, 1.0])
        second = tfp.util.TransformedVariable([1.0, 2.0], tfp.bijectors.Softplus())
        p = ds.Joint({"only": kind(first, second)})
        first.assign([0.25, 2.0])
        with tf.GradientTape() as tape:
            loss = p.log_prob({"only": [0.1, 0.2]}) + p.entropy() + p.draw(None).log_prob
        self.assertLen(p.trainable_variables, 2)
        self.assertTrue(np.all(tape.gradient(loss, p.trainable_variables)))
        _assert_close(p.entropy(), kind([0.25, 2.0], [1.0, 2.0]).entropy())


class CompositionTest(parameterized.TestCase):
    def test_a_joint_sums_its_parts_and_draws_them_independently(self):
        part = ds.SquashedNormal([0.0], 1.0)
        joint = ds.Joint((part, {"again": part}))
        value, log_prob = joint.sample_and_log_prob(5000, seed=0)
        first, second = tf.nest.flatten(value)
        self.assertLess(abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]), 0.05)
        _assert_close(joint.log_prob_parts(value), [part.log_prob(first), part.log_prob(second)])
        _assert_close(log_prob, part.log_prob(first) + part.log_prob(second), 1e-3)
        _assert_close([joint.entropy() / 2, joint.entropy_parts()], [part.entropy()] * 3)

    def test_a_point_mass(self):
        point = ds.Deterministic([[1.0, 2.0]])
        np.testing.assert_array_equal(point.log_prob([[1, 2], [1, 2.1]]), [0, -np.inf])
        self.assertEqual(point.kl_divergence(ds.Deterministic([1.0, 3.0])), np.inf)
        joint = ds.Joint((point, ds.Deterministic([[3]] * 4, spec=Spec((), np.int32))))
        _assert_close(joint.sample(seed=0), (np.float32([[1, 2]] * 4), np.int32([3] * 4)))

    def test_a_latent_counts_only_on_the_steps_that_drew_it(self):
        p = _with_latent(tf.constant([[1.0] * 3, [-1.0] * 3]))
        action = tf.zeros([3])
        extra = p.log_prob(action) - p.action.log_prob(action)
        _assert_close(extra, p.posterior.log_prob(p.latent) * [1, 0])
        _assert_close(p.prior_kl(), p.posterior.kl_divergence(p.prior) * [1, 0])

    def test_concat_refuses_what_it_would_change(self):
        x = _inputs(2)
        normal, flow = ds.SquashedNormal(x, 1.0), _KINDS["Flow"](x)
        for first, second, error, message in (
            (normal, ds.ClippedNormal(x, 1.0), TypeError, "ClippedNormal"),
            (ds.Joint((normal,)), ds.Joint((ds.ClippedNormal(x, 1.0),)), TypeError, "Clipped"),
            (normal, ds.SquashedNormal(x, 1.0, -2), ValueError, "same shape, dtype and bounds"),
            (ds.Categorical(x), ds.Categorical(x, mask=_MASK), ValueError, "mask"),
            (normal, normal.with_record(normal.draw(None).record), ValueError, "record"),
            (flow, flow.copy(weights=[w + 1 for w in flow.weights]), ValueError, "weights"),
            (normal[None], normal, ValueError, "batch shape"),
        ):
            for pair in ([first, second], [second, first]):
                with self.assertRaisesRegex(error, message):
                    ds.concat(pair)

    def test_concat_of_a_shared_scale_and_a_full_one(self):
        x = _inputs(2)
        parts = [ds.SquashedNormal(x, 1.0), ds.SquashedNormal(x, tf.exp(x))]
        _assert_close(ds.concat(parts).entropy(), tf.concat([p.entropy() for p in parts], 0))

    def test_bad_rebatching(self):
        p = ds.SquashedNormal(_inputs(4), 1.0)
        for sizes in (3, 0, [1, 1]):
            with self.assertRaisesRegex(ValueError, "split: expected"):
                ds.split(p, sizes)
        for shape in ([3], [3, -1], [-1, -1]):
            with self.assertRaisesRegex(ValueError, "reshape: expected"):
                ds.reshape(p, shape)
        for index in (4, [0, -5], (0, 0), [True]):
            with self.assertRaises(IndexError):
                p[index]
        with self.assertRaisesRegex(ValueError, "axis 1 is not in the batch shape"):
            ds.split(p, 2, axis=1)
        with self.assertRaisesRegex(TypeError, "tfpolicies distributions"):
            ds.Joint({"theirs": tfd.Normal(0.0, 1.0)})


if __name__ == "__main__":
    absltest.main()
