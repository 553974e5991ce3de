"""The mixture head, against TFP's mixture and numerical integration."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import bijectors, heads, learners, networks
from tfpolicies.distributions import bounded, sources
from tfpolicies.heads.head import attach
from tfpolicies.specs import Spec
from tfpolicies.testing.contract import live
from tools import suite

tfd = tfp.distributions
_LINE = Spec((1,), np.float64, -2, 2)


def _ours(parameters):
    logits, loc, log_scale = tf.unstack(parameters[:, None, None])
    free = np.ones(1, bool)
    components = bounded.Normal(loc[..., None], tf.exp(log_scale)[..., None], free=free)
    return bounded.Bounded(sources.Mixture(logits, components, free=free), _LINE)


def _on_grid(parameters):
    """The log-density on a grid before the bounds, each cell's mass, and the bounds' log-slope."""
    grid = np.linspace(-15, 15, 6001)
    normals = tfd.Normal(parameters[1], tf.exp(parameters[2]))
    log_p = tfd.MixtureSameFamily(tfd.Categorical(parameters[0]), normals).log_prob(grid)
    return log_p, tf.exp(log_p) * (grid[1] - grid[0]), np.log(2 / np.cosh(grid) ** 2)


class MixtureTest(parameterized.TestCase):
    @parameterized.parameters("predicted", "global", "fixed")
    def test_the_density_is_tfps_at_any_temperature(self, scale):
        spec = Spec((3,), low=[-2, 0, -np.inf], high=[3, np.inf, np.inf])
        head = attach(heads.Mixture(4, scale=scale, init_scale=0.5), spec, 2, "action")
        random = np.random.default_rng(0)
        head.set_weights([random.normal(0, 0.3, each.shape) for each in head.weights])
        features = np.float32(random.normal(size=(5, 2)))
        plain = head.distribution(features, None, None).source
        warm = head.distribution(features, tf.fill([5, 1], 1.5), None)
        normals = plain.components
        scales = 1.5 * (normals.scale + 0 * normals.loc)
        theirs = tfd.TransformedDistribution(
            tfd.MixtureSameFamily(
                tfd.Categorical(plain.logits[:, 0] / 1.5),
                tfd.MultivariateNormalDiag(normals.loc[:, 0], scales[:, 0]),
            ),
            bijectors.Bounds(spec.low, spec.high),
        )
        values, log_probs = warm.sample_and_log_prob(10, seed=0)
        np.testing.assert_allclose(log_probs, theirs.log_prob(values.numpy()), atol=1e-3)

    def test_entropy_and_kl_and_their_gradients_match_integrals(self):
        p = tf.Variable([[0.5, -1.0, 0.0], [-1.0, 0.2, 1.5], [-1.0, -0.3, -0.7]], dtype=tf.float64)
        q = tf.Variable(p + np.random.default_rng(0).normal(0, 0.3, (3, 3)))
        with tf.GradientTape(persistent=True) as tape:
            log_p, mass, log_slope = _on_grid(p)
            pairs = [
                (_ours(p).entropy()[0], tf.reduce_sum(mass * (log_slope - log_p))),
                (
                    _ours(p).kl_divergence(_ours(q))[0],
                    tf.reduce_sum(mass * (log_p - _on_grid(q)[0])),
                ),
            ]
        for pair in pairs:
            np.testing.assert_allclose(*pair, atol=0.01)
            gradients = [tape.gradient(each, [p, q], unconnected_gradients="zero") for each in pair]
            np.testing.assert_allclose(*gradients, atol=0.03)

    @suite.long
    def test_it_fits_two_modes_and_is_greedy_for_the_heavier(self):
        keras.utils.set_random_seed(0)
        box = spaces.Box(-2, 2, (2,))
        policy = tfpolicies.ActorPolicy(box, box, networks.MLP((8,)), heads.Mixture())
        modes = np.where(np.arange(200)[:, None] < 140, [1.0, -1.0], [-1.0, 1.0])
        actions = np.float32(modes + np.random.default_rng(0).normal(0, 0.1, (200, 2)))
        observations, optimizer = np.ones((200, 2), np.float32), keras.optimizers.Adam(0.02)

        @tf.function
        def fit():
            with tf.GradientTape() as tape:
                loss = -tf.reduce_mean(policy.log_probs(observations, actions))
            optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)

        for _ in range(400):
            fit()
        with live.eagerly():
            fitted = policy.distribution(observations[0])
        np.testing.assert_allclose(fitted.mode(), [1, -1], atol=0.25)
        samples = fitted.sample(2000, seed=0)
        for mode, share in (([1, -1], 0.7), ([-1, 1], 0.3)):
            near = np.abs(samples - mode).max(axis=-1) < 0.4
            self.assertAlmostEqual(near.mean(), share, delta=0.05)

    def test_sac_refuses_it(self):
        box = spaces.Box(-2, 2, (2,))
        policy = tfpolicies.ActorPolicy(box, box, networks.MLP((4,)), heads.Mixture())
        with self.assertRaisesRegex(ValueError, "biased for a Mixture.*PPO"):
            learners.SAC(policy, None)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "components"):
            heads.Mixture(0)
        with self.assertRaisesRegex(ValueError, "floating-point"):
            attach(heads.Mixture(), Spec((), np.int64, 0, 3), 2, "action")


if __name__ == "__main__":
    absltest.main()
