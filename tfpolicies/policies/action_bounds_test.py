"""Bounds that come from the observation, against SciPy and integration."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from scipy import special, stats

import tfpolicies
from tfpolicies import ActorPolicy, heads, networks, serving
from tools import suite

_X = spaces.Box(-1, 1, (3,))


def _policy(action, bounds, seed=0, **options):
    observation = {"x": _X, "limits": bounds}
    torso = networks.MLP((8,), "tanh")
    policy = ActorPolicy(
        observation, action, torso, bounds_key="limits", observation_keys=["x"], **options
    )
    random = np.random.default_rng(seed)
    for weight in policy.trainable_weights:
        weight.assign(random.normal(0, 0.2, weight.shape))
    return policy


def _vector(size, seed=0, dtype=np.float32, **options):
    action = spaces.Box(-np.inf, np.inf, (size,), dtype)
    return _policy(action, spaces.Box(-np.inf, np.inf, (2, size), dtype), seed, **options)


def _observe(limits, count=None):
    row = {"x": np.array([0.3, -0.5, 0.9]), "limits": np.array(limits)}
    return row if count is None else {key: np.stack([x] * count) for key, x in row.items()}


class BoundsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    @parameterized.parameters(heads.Gaussian, heads.Beta, heads.Flow)
    def test_density_entropy_kl_and_moments(self, head):
        p, q = (_vector(1, s, head=head()).distribution(_observe([[3], [10]])) for s in (0, 1))
        width = 7 / 20_000
        grid = 3 + width * (np.arange(20_000)[:, None] + 0.5)
        density, other = (np.exp(each.log_prob(grid).numpy().astype(float)) for each in (p, q))
        np.testing.assert_allclose(density.sum() * width, 1, 2e-3)
        np.testing.assert_allclose(p.entropy(), special.entr(density).sum() * width, atol=0.02)
        wanted = special.rel_entr(density, other).sum() * width
        np.testing.assert_allclose(p.kl_divergence(q), wanted, 0.05, 0.005)
        mean = density @ grid * width
        np.testing.assert_allclose(p.mean(), mean, 0.01)
        np.testing.assert_allclose(p.variance(), density @ (grid - mean) ** 2 * width, 0.03)
        np.testing.assert_array_equal(p.log_prob([[2.99], [10.01]]), -np.inf)
        self.assertTrue(np.isfinite(p.log_prob([[3.0], [10.0]])).all())

    def test_a_pinned_element_adds_nothing(self):
        policy = _vector(2, head=heads.Beta())
        observation = _observe([[1, -4], [3, -4]])
        unit = policy.distribution(observation).base
        oracle = stats.beta(unit.alpha[0], unit.beta[0], 1, 2)
        step = policy.act(_observe([[1, -4], [3, -4]], 5), seed=0)
        np.testing.assert_array_equal(step.action[:, 1], -4)
        np.testing.assert_allclose(step.log_prob, oracle.logpdf(step.action[:, 0]), atol=1e-4)
        np.testing.assert_allclose(
            policy.distribution(observation).entropy(), oracle.entropy(), 1e-4
        )
        with tf.GradientTape() as tape:
            log_prob = policy.log_probs(_observe([[2, -4], [2, -4]]), [2, -4])
        self.assertEqual(log_prob, 0)
        for gradient in tape.gradient(log_prob, policy.trainable_weights):
            np.testing.assert_array_equal(gradient, 0)

    @parameterized.parameters(np.float32, np.float64)
    def test_saturated_actions_in_narrow_bounds_are_inside_and_rescore(self, dtype):
        policy = _vector(2, dtype=dtype)
        low = np.random.default_rng(0).uniform(-1000, 1000, (500, 2)).astype(dtype)
        observations = {**_observe(0, 500), "limits": np.stack([low, low + dtype(0.01)], 1)}
        step = policy.act(observations, seed=0, temperature=8.0)
        action = step.action.numpy()
        self.assertTrue(np.all((low <= action) & (action <= low + dtype(0.01))))
        scores = policy.log_probs(observations, action, info=step.info, temperature=8.0)
        np.testing.assert_allclose(scores, step.log_prob, atol=1e-4)

    def test_bounds_are_cut_to_the_action_space(self):
        policy = _policy(spaces.Box(0, 5, ()), spaces.Box(-np.inf, np.inf, (2,)))
        actions = policy.actions(_observe([-100, 2], 2000), seed=0, temperature=20.0).numpy()
        self.assertEqual((actions.min(), actions.max()), (0, 2))

    def test_a_deterministic_head_has_no_jacobian(self):
        policy, observation = _vector(1, head=heads.Deterministic()), _observe([[900], [900.5]])
        step = policy.act(observation)
        self.assertBetween(step.action[0], 900, 900.5)
        self.assertEqual((step.log_prob, policy.log_probs(observation, step.action)), (0, 0))

    def test_a_table_follows_the_parent_and_forbids_one_with_no_room(self):
        action = {"job": spaces.Discrete(3), "amount": spaces.Box(0, 9, (1,))}
        bounds = {"amount": spaces.Box(0, 9, (3, 2, 1))}
        policy = _policy(action, bounds, depends_on={"amount": ["job"]})
        table = np.array([[1, 2], [5, 4], [6, 9]])[..., None]
        distribution = policy.distribution({"x": [0, 1, 0], "limits": {"amount": table}})
        job, amount = np.meshgrid(np.arange(3), (np.arange(90_000) + 0.5) / 1e4, indexing="ij")
        density = distribution.prob({"job": job, "amount": amount[..., None]}).numpy()
        inside = (table[:, 0] < amount) & (amount < table[:, 1])
        np.testing.assert_array_equal(density[~inside], 0)
        np.testing.assert_allclose(density.sum() / 1e4, 1, 5e-3)
        np.testing.assert_allclose(
            distribution.entropy(), special.entr(density).sum() / 1e4, atol=0.02
        )

    def test_crossed_bounds_are_loud(self):
        policy, observations = _vector(1), _observe([[0], [1]], 2)
        observations["limits"][1] = [[1], [0]]
        message = r"limits \(low <= high, within the action space\): a row allows no action"
        with self.assertRaisesRegex(ValueError, message):
            policy.act(observations)
        p, q = (policy.distribution(_observe([[0], [high]])) for high in (1, 2))
        with self.assertRaisesRegex(ValueError, "the same bounds"):
            p.kl_divergence(q)

    @suite.long
    def test_the_runtimes_are_loud_about_bounds_that_allow_nothing(self):
        policy = _policy(spaces.Box(20, 50, (1,)), spaces.Box(-100, 100, (2, 1)))
        compiled = tfpolicies.CompiledPolicy(policy, 2)
        exported = serving.load_export(tfpolicies.export(policy, self.create_tempdir()))
        message = r"limits \(low <= high, within the action space\): a row allows no action"
        for crossed_or_beside in ([[31], [30]], [[60], [70]]):
            observations = _observe([[30], [31]], 2)
            observations["limits"][1] = crossed_or_beside
            step = compiled.act(observations)
            np.testing.assert_array_equal(
                np.isnan([step.log_prob, step.action[:, 0]]), [[0, 1]] * 2
            )
            self.assertRaisesRegex(ValueError, message, exported.act, observations)

    def test_bounds_beside_the_action_space_allow_nothing(self):
        wide, amount = spaces.Box(-100, 100, (2, 1)), spaces.Box(20, 50, (1,))
        policy, beside = _policy(amount, wide), _observe([[60], [70]])
        self.assertRaisesRegex(ValueError, "allows no action", policy.act, beside)
        padded = {key: leaf[None] for key, leaf in _observe([[60], [70]], 2).items()}
        self.assertTrue(
            np.isfinite(policy.unroll(padded, valid=[[False, False]])[0].entropy()).all()
        )
        action = {"job": spaces.Discrete(2), "amount": amount}
        tables = {"amount": spaces.Box(-100, 100, (2, 2, 1))}
        policy = _policy(action, tables, depends_on={"amount": ["job"]})
        observation = {"x": [0, 0, 0], "limits": {"amount": [[[60], [70]], [[0], [30]]]}}
        np.testing.assert_array_equal(policy.distribution(observation).sample(50)["job"], 1)

    def test_integer_bounds_that_float32_rounds(self):
        policy = _policy(spaces.Box(0, 1e9, (1,)), spaces.Box(0, 10**9, (2, 1), np.int64))
        actions = policy.actions(_observe([[2**24 + 1], [2**24 + 19]], 200), temperature=20.0)
        np.testing.assert_allclose(np.float64(actions), 2**24 + 10, 0, 9)

    def test_a_space_whose_ones_would_cross(self):
        bounds = spaces.Box(np.float32([[2], [0]]), np.float32([[3], [5]]))
        action = _policy(spaces.Box(0, 5, (1,)), bounds).actions(_observe([[2], [4]]))
        self.assertBetween(action[0], 2, 4)

    @parameterized.parameters(
        (spaces.Box(0, 1, (3,)), spaces.Box(0, 1, (3, 2)), None, r"a Box of shape \(2, 3\)"),
        (spaces.Discrete(3), spaces.Box(0, 1, (2,)), None, "bounds no continuous action"),
        ({"a": _X}, {"b": spaces.Box(0, 1, (2, 3))}, None, r"limits/b bounds no .*'action/a'"),
        (_X, spaces.Box(0, 1, (2, 3)), lambda: heads.Gaussian(squash=False), "mass on its bounds"),
        (spaces.Box(0, 1, (1,), np.float16), spaces.Box(0, 1, (2, 1)), None, "float16"),
    )
    def test_refusals(self, action, bounds, head, message):
        with self.assertRaisesRegex(ValueError, message):
            _policy(action, bounds, head=head and head())

    def test_an_unknown_key(self):
        with self.assertRaisesRegex(ValueError, "bounds_key: 'limits' is not in the observation"):
            ActorPolicy({"x": _X}, _X, bounds_key="limits")


if __name__ == "__main__":
    absltest.main()
