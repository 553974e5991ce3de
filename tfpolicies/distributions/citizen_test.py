"""Our distributions among TensorFlow's and TFP's own things."""

import functools

import numpy as np
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
import tree
from absl.testing import absltest, parameterized

from tfpolicies import distributions
from tfpolicies.specs import Spec

tfd = tfp.distributions
_X = np.float32([[0.3, -1.2], [1.0, 0.4], [-0.5, 2.0]])


class _Shifted(distributions.Distribution):
    """A user's distribution, with a plain function among its arguments."""

    def __init__(self, loc, function):
        self.loc, self.function, self.noise_size = loc, function, 2
        super().__init__(Spec((2,)), {"loc": loc, "function": function}, True)

    @classmethod
    def _parameter_properties(cls, dtype, num_classes=None):
        return {"loc": tfp.util.ParameterProperties(event_ndims=1)}

    def draw(self, noise):
        value = self.function(self.loc) + (0.0 if noise is None else noise)
        return distributions.Draw(value, self.score(value))

    def score(self, value):
        return tf.reduce_sum(tfd.Normal(self.function(self.loc), 1.0).log_prob(value), axis=-1)


@functools.cache
def _times(factor):
    return lambda x: factor * x


def _every_kind(x, name=None):
    beta = distributions.Beta(tf.exp(x), 2.0, -1.0, 3.0, name=name)
    choice = distributions.Categorical(x, mask=[True, True], name=name)
    normal = distributions.SquashedNormal(x, 0.5)
    return [
        beta,
        choice,
        distributions.Bernoulli(x, name=name),
        distributions.Deterministic(x, name=name),
        distributions.Joint({"a": choice, "b": (beta, normal)}, name=name),
        distributions.Clamped(normal, -0.5, tf.abs(x), name=name),
        distributions.WithLatent(choice, normal, normal, tf.tanh(x), x[:, 0] > 0, name=name),
    ]


class _Unnamed(distributions.SquashedNormal):
    def __init__(self, loc, scale, low=-1.0, high=1.0, *, spec=None, record=None):
        super().__init__(loc, scale, low, high, spec=spec, record=record)


class _FromLogScale(distributions.SquashedNormal):
    def __init__(self, loc, log_scale):
        super().__init__(loc, tf.exp(log_scale))


class _Doubled(distributions.SquashedNormal):
    def __init__(self, loc, scale, **options):
        super().__init__(loc, 2.0 * scale, **options)


class _WithBonus(distributions.SquashedNormal):
    def __init__(self, *arguments, bonus=0.0, **options):
        super().__init__(*arguments, **options)
        self.bonus = bonus

    def _entropy(self):
        return super()._entropy() + self.bonus


class SubclassTest(parameterized.TestCase):
    def test_one_that_takes_no_name_is_copied(self):
        row = _Unnamed(tf.constant([[0.0], [1.0]]), 1.0)[1]
        np.testing.assert_allclose(row.mode(), np.tanh([1.0]), 1e-6)

    @parameterized.parameters(_FromLogScale, _Doubled, functools.partial(_WithBonus, bonus=5.0))
    def test_one_that_cannot_be_rebuilt_is_refused(self, kind):
        distribution = kind(tf.constant([0.3]), tf.constant([0.5]))
        with self.assertRaisesRegex(TypeError, "cannot be rebuilt from its `parameters`"):
            tf.function(lambda each: each.entropy(), autograph=False)(distribution)

    def test_one_that_holds_a_variable_stays_live_in_a_function(self):
        loc = tf.Variable([0.3])
        mode = tf.function(lambda distribution: distribution.mode())
        live = distributions.SquashedNormal(loc, 1.0)
        made = tf.function(lambda: distributions.SquashedNormal(loc, 1.0))
        for value in (0.3, -0.7):
            loc.assign([value])
            with tf.GradientTape() as tape:
                got = mode(live)
            np.testing.assert_allclose([got, made().mode()], np.tanh([[value]] * 2), 1e-6)
            np.testing.assert_allclose(tape.gradient(got, loc), 1 - np.tanh([value]) ** 2, 1e-5)

    def test_a_scalar_prior_serves_every_element(self):
        loc = np.float32([[0, 1, 2], [3, 4, 5]])
        ours, prior = distributions.SquashedNormal(loc, 1.0, -np.inf, np.inf), tfd.Normal(0.0, 2.0)
        wanted = tf.reduce_sum(tfd.Normal(loc, 1.0).kl_divergence(prior), -1)
        np.testing.assert_allclose(ours.kl_divergence(prior), wanted, 1e-5)


class FunctionTest(parameterized.TestCase):
    def test_every_kind_is_returned_and_passed(self):
        def make(x):
            normals = distributions.SquashedNormal(x, 0.5), distributions.ClippedNormal(x, 2.0)
            return [*_every_kind(x, "mine"), *normals, _Shifted(x, _times(2.0))]

        returned = tf.function(make, input_signature=[tf.TensorSpec([None, 2])])(_X)
        score = tf.function(lambda d, value: d.log_prob(value), autograph=False)
        for got, wanted in zip(returned, make(tf.constant(_X)), strict=True):
            self.assertEqual((type(got), got.name), (type(wanted), wanted.name))
            value = wanted.mode()
            np.testing.assert_allclose(score(got, value), wanted.log_prob(value), atol=1e-5)
        self.assertEqual({each.name for each in returned[:7]}, {"mine"})

    def test_a_trace_is_shared_only_if_all_but_the_tensors_is_equal(self):
        mode = tf.function(lambda d: d.mode(), autograph=False)
        for x, factor, traces in [(_X, 2.0, 1), (_X + 1, 2.0, 1), (_X, 3.0, 2)]:
            np.testing.assert_allclose(mode(_Shifted(tf.constant(x), _times(factor))), factor * x)
            self.assertEqual(mode.experimental_get_tracing_count(), traces)
        for x, high, traces in [(_X, 1.0, 3), (-_X, 1.0, 3), (_X, 5.0, 4)]:
            joint = distributions.Joint((distributions.SquashedNormal(x, 1.0, -high, high),))
            np.testing.assert_allclose(mode(joint)[0], high * np.tanh(x), rtol=1e-5)
            self.assertEqual(mode.experimental_get_tracing_count(), traces)

    def test_shapes_relax_and_control_flow_carries_distributions(self):
        @tf.function(reduce_retracing=True)
        def doubled(d, flag):
            twice = tf.cond(flag, lambda: d.copy(logits=2 * d.logits), lambda: d)
            return twice.entropy()

        for rows in (1, 2, 3):
            got = doubled(distributions.Categorical(_X[:rows]), tf.constant(True))
            np.testing.assert_allclose(got, tfd.Categorical(2 * _X[:rows]).entropy(), rtol=1e-5)
        self.assertEqual(doubled.experimental_get_tracing_count(), 2)

    @parameterized.parameters("logits", "probs")
    def test_variables_stay_listed_and_get_gradients(self, argument):
        variable, holder = tf.Variable([0.2, 0.8]), tf.Module()
        holder.distribution = distributions.Categorical(**{argument: variable})
        self.assertEqual([id(each) for each in holder.trainable_variables], [id(variable)])
        with tf.GradientTape(persistent=True) as tape:
            got = tf.function(lambda d: d)(holder.distribution).entropy()
            wanted = holder.distribution.entropy()
        np.testing.assert_allclose(*(tape.gradient(y, variable) for y in (got, wanted)), rtol=1e-5)


class MomentTest(absltest.TestCase):
    def test_moments_match_samples(self):
        x = tf.constant(_X)
        for each in [*_every_kind(x), _Shifted(x, _times(2.0))]:
            parts = each.sample(20_000, seed=0), each.mean(), each.stddev(), each.variance()
            for samples, mean, stddev, variance in zip(*map(tree.flatten, parts), strict=True):
                samples = np.float64(samples)
                np.testing.assert_allclose(mean, samples.mean(0), atol=0.03, err_msg=each.name)
                np.testing.assert_allclose(stddev, samples.std(0), atol=0.03, err_msg=each.name)
                np.testing.assert_allclose(variance, np.square(stddev), atol=1e-6)

    def test_exact_moments(self):
        beta = distributions.Beta([2.0], [5.0], -1.0, 3.0)
        np.testing.assert_allclose(beta.variance(), scipy.stats.beta(2, 5, -1, 4).var(), rtol=1e-6)
        spec = Spec((), np.int64, -2, 0, "discrete")
        choice = distributions.Categorical(probs=[0.5, 0.2, 0.5], mask=[1, 0, 1], spec=spec)
        np.testing.assert_allclose([choice.mean(), choice.variance()], [-1, 1], rtol=1e-6)


class SelectorTest(absltest.TestCase):
    def test_a_masked_categorical_selects_in_a_tfp_mixture(self):
        components = tfd.Normal([-10.0, 0.0, 10.0], tf.ones([2, 3]))
        selector = distributions.Categorical([0.0, 5.0, 1.0], mask=[[1, 0, 1], [1, 1, 0]])
        ours = tfd.MixtureSameFamily(selector, components)
        logits = [[0.0, -np.inf, 1.0], [0.0, 5.0, -np.inf]]
        theirs = tfd.MixtureSameFamily(tfd.Categorical(logits), components)
        np.testing.assert_allclose(ours.log_prob([9.0, 1.0]), theirs.log_prob([9.0, 1.0]), 1e-5)
        np.testing.assert_allclose(ours.variance(), theirs.variance(), rtol=1e-5)
        samples = tf.function(lambda d: d.sample(4000, seed=[1, 2]))(ours)
        np.testing.assert_allclose(np.mean(samples, axis=0), theirs.mean(), atol=0.5)
        single = tfd.MixtureSameFamily(selector[0], components)
        self.assertEqual(single.sample(5).shape, (5, 2))

    def test_a_selector_with_an_offset_is_refused(self):
        selector = distributions.Categorical([0.0, 0.0], spec=Spec((), np.int64, 1, 2, "discrete"))
        with self.assertRaisesRegex(ValueError, "count from 0"):
            tfd.MixtureSameFamily(selector, tfd.Normal([0.0, 1.0], 1.0))


if __name__ == "__main__":
    absltest.main()
