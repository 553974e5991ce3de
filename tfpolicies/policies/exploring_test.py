"""An exploring policy's log-prob is the rate at which it takes the action."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tfpolicies
from tfpolicies import ActorPolicy, ExploringPolicy, heads, learners, networks, testing
from tools import suite

_X = spaces.Box(-1, 1, (2,))
_FORCE = spaces.Box(1, 5, (1,))
_CHOICE = spaces.Discrete(4, start=-1)
_MASKED = spaces.Dict(x=_X, action_mask=spaces.MultiBinary(4))
_ROW = {"x": np.float32([0.3, -0.8]), "action_mask": np.int8([1, 0, 1, 1])}
_DRAWS = 40_000


def _shaken(*arguments, **options):
    keras.utils.set_random_seed(0)
    policy = ActorPolicy(*arguments[:2], networks.MLP((8,), "tanh"), *arguments[2:], **options)
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.4, weight.shape))
    return policy


def _steps(policy, row):
    rows = keras.tree.map_structure(lambda x: np.broadcast_to(x, (_DRAWS, *np.shape(x))), row)
    step = policy.act(rows, seed=0)
    assert_allclose(policy.log_probs(rows, step.action, info=step.info), step.log_prob, 1e-5, 1e-5)
    return keras.tree.map_structure(np.asarray, step)


class ExploringTest(parameterized.TestCase):
    def test_its_settings_cannot_change_behind_its_traces(self):
        policy = ExploringPolicy(_shaken(_MASKED, _CHOICE), epsilon=0.5)
        with self.assertRaisesRegex(AttributeError, "epsilon is fixed.*new ExploringPolicy"):
            policy.epsilon = 0.1
        other = ExploringPolicy(policy.policy, epsilon=0.1)
        rows = {name: row[None] for name, row in _ROW.items()}
        with self.assertRaisesRegex(ValueError, "epsilon: expected 0.5 in all, got 0.1"):
            tfpolicies.distributions.concat([each.distribution(rows) for each in (policy, other)])

    @parameterized.parameters(0.0, 1.0)
    def test_as_an_encoder_it_has_a_kl_to_the_uniform(self, temperature):
        encoder = ExploringPolicy(_shaken(_X, _CHOICE), 0.2, temperature)
        decoder = _shaken({"observation": _X, "latent": _CHOICE}, _FORCE)
        kl = tfpolicies.LatentPolicy(encoder, decoder).act(_ROW["x"]).info["kl"]
        chances = np.exp(encoder.distribution(_ROW["x"]).log_prob(np.arange(-1, 3)))
        assert_allclose(kl, stats.entropy(chances, np.full(4, 0.25)), 1e-4)

    def assert_rates(self, actions, log_probs):
        """Each distinct row of `actions` comes as often as its log-prob says."""
        _, first, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
        chances = np.exp(log_probs[first].astype(float))
        self.assertAlmostEqual(chances.sum(), 1, delta=1e-4)
        self.assertGreater(stats.chisquare(counts, chances / chances.sum() * _DRAWS).pvalue, 1e-3)

    @parameterized.parameters((0.2, 0), (0.2, 1), (0, 2.5), (0, 0), (1, 1))
    def test_a_masked_choice(self, epsilon, temperature):
        inner = _shaken(_MASKED, _CHOICE)
        policy = ExploringPolicy(inner, epsilon, temperature)
        own = inner.distribution(_ROW).probs_parameter().numpy().astype(float)
        tempered = own ** (1 / temperature) if temperature else own == own.max()
        wanted = (1 - epsilon) * tempered / tempered.sum() + epsilon * _ROW["action_mask"] / 3
        distribution = policy.distribution(_ROW)
        assert_allclose(distribution.prob(np.arange(-1, 3)), wanted, atol=1e-6)
        assert_allclose(distribution.entropy(), stats.entropy(wanted), atol=1e-5)
        step = _steps(policy, _ROW)
        assert_allclose(np.bincount(step.action + 1, minlength=4) / _DRAWS, wanted, atol=0.01)
        self.assertEqual(policy.actions(_ROW, deterministic=True), own.argmax() - 1)

    def test_one_toss_decides_a_whole_dependent_action(self):
        table = spaces.Dict(x=_X, action_mask=spaces.Dict(b=spaces.MultiBinary([3, 2])))
        action = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2))
        inner = _shaken(table, action, depends_on={"b": ["a"]})
        row = {"x": _ROW["x"], "action_mask": {"b": np.int8([[1, 1], [0, 0], [0, 1]])}}
        step = _steps(ExploringPolicy(inner, 0.3, temperature=0), row)
        pairs = np.stack([step.action["a"], step.action["b"]], axis=1)
        assert_array_equal(np.unique(pairs, axis=0), [[0, 0], [0, 1], [2, 1]])
        self.assert_rates(pairs, step.log_prob)
        greedy = list(inner.actions(row, deterministic=True).values())
        self.assertGreater((pairs == np.array(greedy)).all(axis=1).mean(), 0.76)

    def test_a_constant_policy_explores_what_the_mask_allows(self):
        constant = tfpolicies.ConstantPolicy(_MASKED, _CHOICE, 1)
        chances = ExploringPolicy(constant, 0.3).distribution(_ROW).prob(np.arange(-1, 3))
        assert_allclose(chances, [0.1, 0, 0.8, 0.1], atol=1e-6)
        plain = ExploringPolicy(tfpolicies.ConstantPolicy(_X, _CHOICE, 1), 0.4)
        assert_allclose(np.exp(plain.log_probs(_ROW["x"], 2)), 0.1, atol=1e-6)

    def test_noise_on_a_deterministic_head(self):
        inner = _shaken(_X, _FORCE, heads.Deterministic())
        normal = stats.norm(inner.actions(_ROW["x"])[0], 0.6 * 2)
        policy = ExploringPolicy(inner, 0.25, noise_scale=0.6)
        actions, log_probs, *_ = _steps(policy, _ROW["x"])
        actions, inside = actions[:, 0], (actions[:, 0] > 1) & (actions[:, 0] < 5)
        density = 0.75 * normal.pdf(actions[inside]) + 0.25 / 4
        assert_allclose(np.exp(log_probs[inside]), density, rtol=1e-4)
        for bound, mass in ((1, normal.cdf(1)), (5, normal.sf(5))):
            assert_allclose(np.exp(log_probs[actions == bound]), 0.75 * mass, rtol=1e-4)
            self.assertAlmostEqual((actions == bound).mean(), 0.75 * mass, delta=0.01)
        below = 0.75 * normal.cdf(2) + 0.25 / 4
        self.assertAlmostEqual((actions < 2).mean(), below, delta=0.01)

    def test_weights_of_one_over_the_propensity_measure_the_rows_own_bounds(self):
        observed = spaces.Dict(x=_X, limits=spaces.Box(1, 5, (2, 1)))
        inner = _shaken(observed, _FORCE, bounds_key="limits")
        row = {"x": _ROW["x"], "limits": np.float32([[2], [3.5]])}
        step = _steps(ExploringPolicy(inner, 0.5, temperature=0.5), row)
        self.assertTrue(2 <= step.action.min() and step.action.max() <= 3.5)
        self.assertAlmostEqual(np.exp(-step.log_prob).mean(), 1.5, delta=0.02)

    @suite.long
    def test_it_collects_for_a_learner_and_smooths(self):
        env = testing.CountingEnv(action_space=_FORCE)
        inner = _shaken(env.observation_space, _FORCE)
        policy = tfpolicies.SmoothedPolicy(ExploringPolicy(inner, 0.5))
        rollout = learners.Collector(policy, env, seed=0).collect(20)
        own = np.exp(inner.log_probs(rollout["observation"], rollout["action"]))
        assert_allclose(np.exp(rollout["log_prob"]), 0.5 * own + 0.5 / 4, rtol=1e-3)

    @parameterized.parameters(
        (_FORCE, None, {"epsilon": 1.5}, "epsilon: expected a number from 0 to 1"),
        (_FORCE, None, {"temperature": float("nan")}, "temperature: expected a finite"),
        (_FORCE, None, {"temperature": 0}, "0 is for categorical"),
        (_FORCE, None, {"noise_scale": 0.1}, "for Deterministic heads"),
        (_FORCE, heads.Deterministic, {"epsilon": 0.1}, "noise_scale too"),
        (spaces.Box(0, np.inf, (1,)), None, {"epsilon": 0.1}, "no uniform distribution"),
    )
    def test_refusals(self, action, head, options, message):
        with self.assertRaisesRegex(ValueError, message):
            ExploringPolicy(_shaken(_X, action, head and head()), **options)

    def test_a_small_epsilon_hardly_changes_the_entropy_its_gradient_or_the_kl(self):
        inner = _shaken(_X, spaces.Dict(force=_FORCE, gears=spaces.MultiDiscrete([2, 3])))
        found = []
        for policy in (inner, ExploringPolicy(inner, 0.001)):
            with tf.GradientTape() as tape:
                entropy = policy.distribution(_ROW["x"]).entropy()
            gradient = tape.gradient(entropy, inner.head["force"].dense.bias.value)
            kl = policy.distribution(_ROW["x"]).kl_divergence(policy.distribution(0.8 * _ROW["x"]))
            found.append([entropy, *gradient, 10 * kl])
        assert_allclose(*found, atol=0.15, rtol=0.2)

    def test_ppo_refuses_what_it_could_not_train(self):
        env = testing.CountingEnv()
        policy = ExploringPolicy(_shaken(env.observation_space, env.action_space), 0.1, 0)
        with self.assertRaisesRegex(ValueError, "pass no gradient"):
            learners.PPO(policy, env)

    def test_it_does_not_bypass_another_wrapper(self):
        with self.assertRaisesRegex(TypeError, "Explore inside it"):
            ExploringPolicy(tfpolicies.SmoothedPolicy(_shaken(_X, _FORCE)), 0.1)


if __name__ == "__main__":
    absltest.main()
