"""Heads, through a policy, against known answers."""

import keras
import mpmath
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from tfpolicies import ActorPolicy, distributions, heads, networks
from tools import suite

_UNIT = spaces.Box(-1, 1, (1,))
_ONE = np.zeros(1, np.float32)


def setUpModule():
    keras.utils.set_random_seed(0)


def _policy(action_space, head, bias=None):
    """Zero observations give zero features, so the head's outputs are `bias`."""
    policy = ActorPolicy(_UNIT, action_space, networks.MLP(()), head)
    if bias is not None:
        policy.head.dense.bias.assign(bias)
    return policy


def _direct(size, inputs="logits", masked=True, **options):
    """The observation `x` is the logits."""
    observation = {"x": spaces.Box(-np.inf, np.inf, (size,))}
    if masked:
        observation["action_mask"] = spaces.MultiBinary(size)
    head = heads.Categorical(inputs=inputs, **options)
    return ActorPolicy(observation, spaces.Discrete(size), networks.MLP(()), head)


class GaussianTest(parameterized.TestCase):
    @parameterized.parameters((12, 1.0), (1000, 1.0), (-1000, 1e-6), (0.5, 1e-6))
    def test_saturation_against_fifty_digits(self, loc, scale):
        head = heads.Gaussian(scale="fixed", init_scale=scale, min_scale=1e-7)
        policy = _policy(_UNIT, head, [loc])
        with mpmath.workdps(50):
            exact = float(mpmath.log(mpmath.cosh(loc) ** 2 * mpmath.npdf(0, 0, scale)))
        if loc == 12:
            self.assertAlmostEqual(exact, 21.6948, 4)
        assert_allclose(policy.act(_ONE, deterministic=True).log_prob, exact, 1e-5, 1e-4)
        step = tf.nest.map_structure(np.asarray, policy.act(_ONE, seed=0))
        assert_allclose(policy.log_probs(_ONE, step.action, info=step.info), step.log_prob, 1e-6)

    def test_stored_actions_on_the_bounds_have_finite_gradients(self):
        policy = _policy(_UNIT, heads.Gaussian(), [12, 0])
        with tf.GradientTape() as tape:
            scores = policy.log_probs(np.zeros((3, 1)), np.float32([[-1], [1], [1.0000001]]))
        for value in (scores, *tape.gradient(scores, policy.trainable_variables)):
            self.assertTrue(np.isfinite(value).all())

    def test_greedy(self):
        policy = _policy(spaces.Box(-2, 2, (1,)), heads.Gaussian(), [3, 0])
        assert_allclose(policy.actions(_ONE, deterministic=True), [1.9901], atol=1e-4)

    def test_jacobian_and_diagnostics(self):
        policy = _policy(spaces.Box(0, 10, (1,)), heads.Gaussian())
        assert_allclose(policy.log_probs(_ONE, [5]), -2.5284, atol=1e-4)
        found = _policy(_UNIT, heads.Gaussian(), [12, 0]).diagnostics(_ONE)
        assert_allclose(
            [found[k] for k in ("entropy", "scale", "saturation")], [-21.1948, 1, 1], 1e-3
        )

    @parameterized.parameters(("predicted", 2), ("global", 3), ("fixed", 2))
    def test_scale_and_temperature(self, source, weights):
        head = heads.Gaussian(scale=source, init_scale=0.5, min_scale=0.1)
        policy = _policy(spaces.Box(-np.inf, np.inf, (1,)), head)
        self.assertLen(policy.trainable_variables, weights)
        for weight in policy.trainable_variables:
            weight.assign(np.ones(weight.shape))
        scale = 0.5 if source == "fixed" else 0.1 + 0.4 * np.log1p(np.e) / np.log(2)
        scores = policy.log_probs(np.zeros((2, 1)), [[0.3], [0.3]], temperature=[1, 3])
        assert_allclose(scores, stats.norm(1, [scale, 3 * scale]).logpdf(0.3), 1e-5)

    def test_without_squashing_a_bound_scores_its_tail(self):
        policy = _policy(_UNIT, heads.Gaussian(squash=False))
        scores = policy.log_probs(np.zeros((2, 1)), [[0.5], [1]])
        assert_allclose(scores, [stats.norm.logpdf(0.5), stats.norm.logsf(1)], 1e-5)

    def test_half_open_and_widest_bounds(self):
        largest = np.finfo(np.float32).max
        low, high = [-np.inf, 0, -1, -largest], [np.inf, np.inf, 1, largest]
        policy = _policy(
            spaces.Box(np.float32(low), np.float32(high)), heads.Gaussian(scale="fixed"), [-3] * 4
        )
        wanted = [-3, np.log1p(np.exp(-3)), np.tanh(-3), -3]
        assert_allclose(policy.actions(_ONE, deterministic=True), wanted, 1e-5)


class OtherContinuousTest(parameterized.TestCase):
    def test_beta(self):
        policy = _policy(spaces.Box(-2, 2, (1,)), heads.Beta(), [np.log(np.e - 1)] * 2)
        scores = policy.log_probs(np.zeros((2, 1)), [[0], [2]])
        assert_allclose(scores[0], -0.9808, atol=1e-4)
        self.assertTrue(np.isfinite(scores[1]))
        cooler = policy.log_probs(_ONE, [1], temperature=0.5)
        assert_allclose(cooler, stats.beta(3, 3, -2, 4).logpdf(1), 1e-5)

    @parameterized.parameters(heads.Beta, heads.Deterministic, heads.Flow, heads.Gaussian)
    def test_gradient_of_an_action_matches_finite_differences(self, kind):
        policy = _policy(spaces.Box(-2, 2, (1,)), kind())
        bias = policy.head.dense.bias
        with tf.GradientTape() as tape:
            action = policy.actions(_ONE, seed=3)
        slope, start = tape.gradient(action, bias)[0], bias.numpy()
        moved = []
        for change in (0.02, -0.02):
            bias.assign(start + change * np.eye(len(start))[0])
            moved.append(policy.actions(_ONE, seed=3)[0])
        assert_allclose(slope, (moved[0] - moved[1]) / 0.04, 1e-2)

    @parameterized.parameters(["affine", "spline"] if suite.IS_LONG else ["affine"])
    def test_flow_starts_as_the_gaussian_and_learns_every_coupling(self, coupling):
        keras.utils.set_random_seed(0)
        action = spaces.Box(-1, 1, (3,))
        policy = _policy(action, heads.Flow(coupling=coupling, hidden_sizes=(8,)))
        observations, actions = np.float32([[-1], [1]]), np.float32([[0.1, -0.4, 0.6]] * 2)
        gaussian = _policy(action, heads.Gaussian()).log_probs(observations, actions)
        assert_allclose(policy.log_probs(observations, actions), gaussian, atol=0.2)

        self.assertLen(policy.trainable_variables, 2 + 2 * 4)
        before = [each.numpy() for each in policy.trainable_variables]
        optimizer = keras.optimizers.SGD(0.1)
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = -policy.log_probs(observations, actions * observations)
            optimizer.apply(
                tape.gradient(loss, policy.trainable_variables), policy.trainable_variables
            )
        for old, new in zip(before, policy.trainable_variables, strict=True):
            self.assertFalse(np.array_equal(old, new))
        policy.head.dense.kernel.assign(np.zeros((1, 6)))  # Now only the couplings see it.
        self.assertNotAlmostEqual(*policy.log_probs(observations, actions).numpy(), 3)


class DiscreteTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_masked_entropy_kl_and_gradients(self, jit_compile):
        policy = _direct(4, learned_temperature="global")

        @tf.function(jit_compile=jit_compile, autograph=False)
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                d = policy.distribution({"x": x, "action_mask": [1, 0, 1, 1]})
                values = d.entropy(), d.kl_divergence(d), d.log_prob(0)
            return values, d.log_prob(1), tape.gradient(values, [x, *policy.trainable_variables])

        values, illegal, gradients = run(tf.constant([2.0, 9, 2, 2]))
        assert_allclose(values, [np.log(3), 0, -np.log(3)], atol=1e-6)
        self.assertEqual(illegal, -np.inf)
        self.assertTrue(all(np.isfinite(each).all() for each in gradients))

    def test_greedy_is_legal_and_the_mask_is_required(self):
        policy = _direct(3)
        self.assertEqual(
            policy.actions({"x": [9, 1, 0], "action_mask": [0, 1, 1]}, deterministic=True), 1
        )
        with self.assertRaisesRegex(ValueError, "observation/action_mask is missing"):
            policy.act({"x": [9, 1, 0]})

    def test_a_row_that_allows_nothing(self):
        policy = _direct(3)
        rows = {"x": np.zeros((2, 3), np.float32), "action_mask": np.int8([[0, 1, 0], [0, 0, 0]])}
        with self.assertRaisesRegex(ValueError, "action_mask: a row allows no action"):
            policy.act(rows)
        step = tf.function(policy.act, jit_compile=True)(rows)
        assert_array_equal(step.log_prob, [0, np.nan])
        self.assertIn(step.action[1].numpy(), range(3))

    def test_probabilities_are_sampled_at_their_rates(self):
        rates = [0.7, 0.2, 0.1, 0.0]
        actions = _direct(4, "probs", masked=False).actions(
            {"x": np.tile(rates, (20000, 1))}, seed=0
        )
        counts = np.bincount(actions, minlength=4)
        assert_allclose(counts / 20000, rates, atol=0.01)
        self.assertEqual(counts[3], 0)

    def test_temperatures_multiply(self):
        policy = _direct(3, masked=False, learned_temperature="global")
        policy.head.raw_temperature.assign([1.0])
        learned = 0.01 + 0.99 * np.log1p(np.e) / np.log(2)
        score = policy.log_probs({"x": [2, 1, 0]}, 2, temperature=2.0)
        assert_allclose(score, special.log_softmax(np.array([2, 1, 0]) / (2 * learned))[2], 1e-5)

    def test_offsets_and_unequal_sizes(self):
        action = spaces.Tuple(
            [spaces.Discrete(4, start=-2), spaces.MultiDiscrete([[2, 5]], start=[[3, -9]])]
        )
        step = _policy(action, None).act(np.zeros((500, 1)), seed=0)
        self.assertEqual(set(step.action[0].numpy()), {-2, -1, 0, 1})
        self.assertEqual(set(step.action[1].numpy()[:, 0, 0]), {3, 4})
        self.assertEqual(set(step.action[1].numpy()[:, 0, 1]), set(range(-9, -4)))
        assert_allclose(step.log_prob, -np.log(4 * 2 * 5), 1e-6)

    def test_bernoulli_does_not_clip(self):
        policy = _policy(spaces.MultiBinary([1, 2]), None, [200, -1])
        self.assertIsInstance(policy.head, heads.Bernoulli)
        assert_allclose(policy.log_probs(_ONE, [[0, 0]]), special.log_expit([-200, 1]).sum(), 1e-6)


class MisuseTest(parameterized.TestCase):
    @parameterized.parameters(
        (heads.Gaussian, spaces.Discrete(3), "floating-point Box"),
        (heads.Flow, spaces.MultiBinary(3), "floating-point Box"),
        (heads.Deterministic, spaces.Discrete(3), "floating-point Box"),
        (heads.Beta, spaces.Box(0, np.inf, (1,)), "finite"),
        (heads.Categorical, _UNIT, "discrete"),
        (heads.Bernoulli, spaces.Discrete(3), "two values"),
        (lambda: heads.Categorical(inputs="logits"), spaces.Discrete(3), "3 logits .* got 1"),
    )
    def test_a_head_that_does_not_fit_names_its_leaf(self, make, space, cause):
        with self.assertRaisesRegex(ValueError, f"action/arm: .* does not fit: .*{cause}"):
            _policy({"arm": space}, make())

    @parameterized.parameters(
        (heads.Gaussian, "scale", "learned"),
        (heads.Gaussian, "init_scale", 0),
        (heads.Flow, "coupling", "planar"),
        (heads.Flow, "couplings", 0),
        (heads.Categorical, "inputs", "odds"),
        (heads.Categorical, "learned_temperature", True),
    )
    def test_bad_options(self, kind, name, value):
        with self.assertRaisesRegex(ValueError, name):
            kind(**{name: value})

    @parameterized.parameters(
        (tuple, TypeError, "return a distributions.Draw, got tuple"),
        (lambda draw: draw._replace(record=None), ValueError, r"Draw\(value, log_prob\)"),
        (lambda draw: draw._replace(log_prob=draw.log_prob[:, None]), ValueError, "of shapes"),
        (lambda draw: draw._replace(value=draw.value[:, None]), ValueError, "of shapes"),
    )
    def test_a_faulty_draw_is_named(self, spoil, kind, cause):
        class Faulty(distributions.Categorical):
            def draw(self, noise):
                return spoil(super().draw(noise))

        class Head(heads.Categorical):
            def distribution(self, features, temperature, mask):
                return Faulty(self.dense(features), spec=self.spec)

        with self.assertRaisesRegex(kind, f"action/arm: expected Faulty.draw .*{cause}"):
            _policy({"arm": spaces.Discrete(3)}, Head())

    def test_a_head_that_ignores_a_mask_is_refused(self):
        class Careless(heads.Categorical):
            def distribution(self, features, temperature, mask):
                return super().distribution(features, temperature, None)

        def make(size, **options):
            observation = {"x": _UNIT, "action_mask": spaces.MultiBinary(size)}
            action = spaces.Discrete(size, start=-1)
            return ActorPolicy(observation, action, networks.MLP(()), Careless(), **options)

        with self.assertRaisesRegex(ValueError, "action: .* Careless.distribution ignores"):
            make(3)
        make(3, mask_key=None)
        make(1)  # There is nothing to forbid.

    def test_bins_without_a_spline_are_refused(self):
        self.assertRaisesRegex(ValueError, "pass coupling='spline'", heads.Flow, bins=16)

    def test_a_masked_policy_can_be_made_in_a_graph(self):
        with tf.Graph().as_default():
            self.assertLen(_direct(3, "features").trainable_weights, 2)

    def test_one_head_for_several_leaves_is_copied(self):
        policy = _policy((_UNIT, spaces.Box(0, 1, (2,))), heads.Gaussian(init_scale=0.3))
        self.assertEqual([head.init_scale for head in policy.head], [0.3, 0.3])
        self.assertLen(policy.trainable_variables, 4)


if __name__ == "__main__":
    absltest.main()
