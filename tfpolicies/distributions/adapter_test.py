"""Adapted TFP distributions, with TFP's own log_prob and samples as the oracle."""

import hypothesis
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from hypothesis import strategies

from tfpolicies import bijectors, distributions
from tfpolicies.distributions.adapter import adapt
from tfpolicies.specs import Spec
from tools import suite

tfb, tfd = tfp.bijectors, tfp.distributions
_FREE, _UNIT, _WIDE = Spec((2,)), Spec((2,), low=-1, high=1), Spec((2,), low=[-2, 0], high=[2, 5])
_Transformed = tfd.TransformedDistribution


def _random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.6, shape).astype(np.float32)


def _normal(*shape, seed=0):
    return tfd.Normal(_random(3, *shape, seed=seed), np.exp(_random(3, *shape, seed=seed + 1) / 2))


def _tril(*shape, seed=0):
    tril = _random(3, *shape, 2, 2, seed=seed) / 2 + np.diag(np.float32([1, -1]))
    return tfd.MultivariateNormalTriL(_random(3, *shape, 2, seed=seed), tril)


def _beta(*shape):
    return tfd.Beta(1 + np.exp(_random(3, *shape)), 3.0)


def _mixed(components, seed=0):
    logits = 2 * _random(*components.batch_shape, seed=seed + 5)
    return tfd.MixtureSameFamily(tfd.Categorical(logits), components)


def _to_wide(*first, sign=1.0):
    return tfb.Chain([tfb.Shift([0.0, 2.5]), tfb.Scale([2.0, 2.5 * sign]), *first])


_CASES = {
    "normal": lambda: (_normal(2), _FREE),
    "scalar": lambda: (_normal(), Spec(())),
    "matrix": lambda: (_Transformed(_normal(2, 2), tfb.Tanh()), Spec((2, 2), low=-1, high=1)),
    "diagonal": lambda: (tfd.MultivariateNormalDiag(_random(3, 2), [0.5, -2.0]), _FREE),
    "tril": lambda: (_Transformed(_tril(), bijectors.Bounds(_WIDE.low, _WIDE.high)), _WIDE),
    "flipped": lambda: (_Transformed(_tril(), _to_wide(tfb.Tanh(), sign=-1.0)), _WIDE),
    "sigmoid": lambda: (_Transformed(_normal(2), tfb.Sigmoid(_WIDE.low, _WIDE.high)), _WIDE),
    "narrower": lambda: (_Transformed(_normal(2), tfb.Tanh()), Spec((2,), low=-1, high=3)),
    "softplus": lambda: (_Transformed(_normal(2), tfb.Softplus()), Spec((2,), low=0)),
    "beta": lambda: (
        _Transformed(_beta(2), tfb.Chain([tfb.Shift(_WIDE.low), tfb.Scale([4.0, 5.0])])),
        _WIDE,
    ),
    "batched_bijector": lambda: (
        _Transformed(tfd.Normal(0.0, 0.7), _to_wide(tfb.Tanh(), tfb.Shift(_random(3, 2)))),
        _WIDE,
    ),
    "mixture": lambda: (
        _Transformed(_mixed(_tril(4)), tfb.Chain([tfb.Sigmoid(-1.0, 1.0), tfb.SinhArcsinh(0.3)])),
        _UNIT,
    ),
    "squashed_components": lambda: (
        _mixed(tfd.Independent(_Transformed(_normal(4, 2), tfb.Tanh()), 1)),
        _UNIT,
    ),
    "mixture_per_dimension": lambda: (tfd.Independent(_mixed(_normal(2, 4)), 1), _FREE),
    "mixture_of_betas": lambda: (_mixed(_beta(4)), Spec((1,), low=0, high=1)),
    "multi_discrete": lambda: (
        tfd.Categorical(np.where([[1, 1, 0], [1, 1, 1]], _random(3, 2, 3), -np.inf).astype("f")),
        Spec((2,), np.int64, 0, [1, 2], "discrete"),
    ),
    "masked_by_hand": lambda: (
        tfd.Categorical(_random(3, 3) - np.float32([0, 1e9, 0])),
        Spec((), np.int64, 0, 2, "discrete"),
    ),
    "flags": lambda: (tfd.Bernoulli(_random(3, 2)), Spec((2,), np.int8, kind="binary")),
    "certain_flags": lambda: (
        tfd.Bernoulli(probs=[[0.0, 0.3], [1.0, 0.5], [0.9, 0.1]]),
        Spec((2,), np.int8, kind="binary"),
    ),
}


def _oracle(theirs, values):
    """TFP's log-prob of values `[S, 3, ...]`, summed over each row."""
    values = np.reshape(values, [len(values), *theirs.batch_shape, *theirs.event_shape])
    scores = theirs.log_prob(values.astype(theirs.dtype.as_numpy_dtype))
    return np.reshape(scores, [len(values), 3, -1]).sum(axis=-1)


class AdapterTest(parameterized.TestCase):
    @parameterized.parameters("sigmoid", "tril", "affine")
    def test_a_tiny_scale_rescores_exactly(self, case):
        loc, skew = 3.0 + _random(3, 2), tfb.SinhArcsinh(0.2)
        base, *chain = {
            "sigmoid": (tfd.Normal(loc, 1e-6), tfb.Sigmoid(-1.0, 1.0), skew),
            "tril": (tfd.MultivariateNormalTriL(loc, 1e-6 * tf.eye(2)), tfb.Tanh(), skew),
            "affine": (tfd.Normal(0 * loc, 1.0), tfb.Tanh(), tfb.Shift(loc), tfb.Scale(1e-6)),
        }[case]
        ours = adapt(_Transformed(base, tfb.Chain(chain)), _UNIT, "action")
        value, log_prob, record = ours.draw(tf.constant(_random(50, 3, ours.noise_size)))
        np.testing.assert_allclose(ours.with_record(record).log_prob(value), log_prob, atol=1e-4)

    def test_a_squash_inside_a_blockwise_is_refused(self):
        blocks = tfb.Blockwise([tfb.Identity(), tfb.Sigmoid(-2.0, 2.0)], [1, 1])
        with self.assertRaisesRegex(ValueError, "Sigmoid must map the whole real line"):
            adapt(_Transformed(tfd.Independent(_normal(2), 1), blocks), _FREE, "action")

    @parameterized.parameters(*_CASES)
    def test_it_is_the_same_distribution(self, case):
        theirs, spec = _CASES[case]()
        ours = adapt(theirs, spec, "action")
        self.assertEqual((ours.spec, ours.batch_shape), (spec, [3]))
        values, log_probs = ours.sample_and_log_prob(4000, seed=0)
        np.testing.assert_allclose(log_probs[:20], _oracle(theirs, values[:20]), atol=2e-3)
        others = np.reshape(theirs.sample(4000, seed=[0, 1]), values.shape)
        scores = _oracle(theirs, others)
        np.testing.assert_allclose(ours.log_prob(others[:20]), scores[:20], atol=2e-3)
        for mean, stddev in [(np.mean(values, 0), np.std(values, 0)), (ours.mean(), ours.stddev())]:
            np.testing.assert_allclose(mean, others.mean(axis=0), atol=0.13)
            np.testing.assert_allclose(stddev, others.std(axis=0), atol=0.13)
        np.testing.assert_allclose(ours.entropy(), -scores.mean(axis=0), atol=0.12)
        np.testing.assert_allclose(ours.kl_divergence(theirs), 0, atol=1e-5)

        again = distributions.concat([ours[1:], distributions.detach(ours)[:1]])
        again = tf.function(lambda d: d, autograph=False)(again)
        np.testing.assert_allclose(
            again.log_prob(np.roll(others[0], -1, 0)), np.roll(scores[0], -1), atol=2e-3
        )

    @hypothesis.settings(max_examples=6, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        strategies.floats(-300, 300),
        strategies.sampled_from([1e-6, 1e-2, 3.0]),
        strategies.sampled_from([tfb.Sigmoid(_WIDE.low, _WIDE.high), _to_wide(tfb.Tanh())]),
    )
    def test_saturated_draws_score_again_exactly(self, centre, scale, bijector):
        loc = centre + _random(3, 4, 2)
        for base in (
            tfd.Normal(loc[:, 0], scale),
            tfd.MultivariateNormalTriL(loc[:, 0], scale * np.float32([[1, 0], [0.5, 1]])),
            _mixed(tfd.MultivariateNormalDiag(loc, [scale, scale])),
        ):
            ours = adapt(_Transformed(base, bijector), _WIDE, "action")
            draw = ours.draw(tf.constant(_random(3, ours.noise_size)))
            self.assertTrue(_WIDE.contains(draw.value))
            again = ours.with_record(draw.record).log_prob(draw.value.numpy())
            np.testing.assert_allclose(again, draw.log_prob, rtol=1e-6, atol=1e-4)
            self.assertTrue(np.isfinite(ours.log_prob([_WIDE.low, _WIDE.high, _WIDE.low])).all())

    @suite.long
    def test_under_autograph(self):
        for case in ("mixture", "narrower"):
            ours = adapt(*_CASES[case](), "action")
            traced = tf.function(lambda d: d.diagnostics())(ours)
            np.testing.assert_allclose(traced["entropy"], ours.entropy(), atol=1e-5)

    def test_a_narrower_betas_prior_is_uniform_over_its_own_support(self):
        prior = adapt(_beta(2), _UNIT, "action").standard()
        np.testing.assert_allclose(prior.log_prob([0.2, 0.9]), 0, atol=1e-5)
        np.testing.assert_array_equal(prior.log_prob([-0.5, 0.9]), -np.inf)

    def test_tfps_wrappers_can_index_it(self):
        ours = adapt(*_CASES["mixture"](), "action")
        row = tfd.Independent(ours, 0)[1]
        np.testing.assert_allclose(row.log_prob([0.1, 0.2]), ours.log_prob([0.1, 0.2])[1], 1e-5)

    def test_the_mask_is_applied_and_choices_start_at_the_offset(self):
        spec, mask = Spec((), np.int64, 5, 7, "discrete"), tf.constant([[False, True, True]])
        ours = adapt(tfd.Categorical([[9.0, 1.0, 0.0]]), spec, "action", mask)
        self.assertEqual(ours.mode(), 6)
        np.testing.assert_allclose(
            ours.log_prob([7]), tfd.Categorical([1.0, 0.0]).log_prob(1), 1e-6
        )

    @parameterized.parameters(
        (lambda: tfd.Laplace(_random(3, 2), 1.0), _FREE, "Laplace is not among"),
        (lambda: tfd.Independent(tfd.LogNormal(_random(3, 2), 1.0), 1), _FREE, "LogNormal is not"),
        (lambda: _mixed(tfd.Gamma(tf.ones([3, 2, 4]), 1.0)), _FREE, "Gamma is not among"),
        (lambda: _normal(2), _WIDE, "leaves the action's bounds.*bijectors.Bounds"),
        (lambda: _Transformed(_normal(2), tfb.Tanh()), _WIDE, "leaves the action's bounds"),
        (lambda: _Transformed(_normal(2), tfb.NormalCDF()), _UNIT, "NormalCDF"),
        (lambda: _Transformed(_beta(2), tfb.Exp()), _FREE, "Exp acts on values that are already"),
        (lambda: _Transformed(_beta(2), tfb.Shift(_random(3, 2))), _FREE, "constants"),
        (lambda: _Transformed(_beta(2), tfb.Shift(tf.Variable(0.0))), _FREE, "constants"),
        (lambda: _mixed(_Transformed(_normal(2, 2), tfb.Shift(1.0))), _FREE, "whole mixture"),
        (lambda: _normal(3), _FREE, r"values of shape \(2,\)"),
        (lambda: tfd.Bernoulli(_random(3, 2)), _FREE, "not of the kind"),
        (lambda: tfd.Categorical(_random(3, 4)), Spec((), "i", 0, 2, "discrete"), "3 categories"),
    )
    def test_refusals(self, make, spec, message):
        with self.assertRaisesRegex((TypeError, ValueError), f"^action: .*{message}"):
            adapt(make(), spec, "action")

    def test_a_subclass_is_accepted_unless_it_has_its_own_density(self):
        class Plain(tfd.Normal):
            pass

        class Tilted(tfd.Normal):
            def log_prob(self, value):
                return super().log_prob(value) + value

        np.testing.assert_equal(adapt(Plain([[1.0, 2.0]], 1.0), _FREE, "").mode().numpy(), [[1, 2]])
        with self.assertRaisesRegex(TypeError, "Tilted is not among"):
            adapt(Tilted([[1.0, 2.0]], 1.0), _FREE, "")


class KlTest(absltest.TestCase):
    def test_both_directions_match_tfp(self):
        x, y = _random(3, 2), _random(3, 2, seed=1)
        normal = distributions.SquashedNormal(x, np.exp(y), spec=_FREE)
        diagonal = tfd.MultivariateNormalDiag(x, np.exp(y))
        for ours, twin, other in [
            (distributions.Categorical(x), tfd.Categorical(x), tfd.Categorical(y)),
            (distributions.Bernoulli(x), tfd.Bernoulli(x), tfd.Bernoulli(probs=tf.sigmoid(y))),
            (distributions.Beta(np.exp(x), 2.0, 0.0, 1.0), tfd.Beta(np.exp(x), 2.0), _beta(2)),
            (normal, tfd.Normal(x, np.exp(y)), _normal(2, seed=4)),
            (normal, diagonal, _tril()),
            (adapt(_tril(seed=3), _FREE, ""), _tril(seed=3), _tril()),
            (
                distributions.SquashedNormal(x, 1.0),
                _Transformed(tfd.Normal(x, 1.0), tanh := tfb.Tanh()),
                _Transformed(_normal(2, seed=4), tanh),
            ),
        ]:
            for got, wanted in [
                (ours.kl_divergence(other), twin.kl_divergence(other)),
                (other.kl_divergence(ours), other.kl_divergence(twin)),
            ]:
                wanted = np.reshape(wanted, [3, -1]).sum(axis=-1)
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=ours.name)

    def test_other_bounds_are_refused(self):
        with self.assertRaisesRegex(ValueError, "same shape, dtype and bounds"):
            distributions.Beta([2.0], [2.0]).kl_divergence(tfd.Beta([2.0], [2.0]))


if __name__ == "__main__":
    absltest.main()
