"""The ranking head, against the enumeration of all rankings."""

import itertools

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from scipy import special, stats

import tfpolicies
from tfpolicies import ActorPolicy, heads, learners, networks, specs
from tfpolicies.distributions.categorical import PlackettLuce
from tools import suite

_USER = spaces.Box(-1, 1, (3,))
_SET = spaces.Dict(features=spaces.Box(-1, 1, (5, 3)), valid=spaces.MultiBinary(5))
_SLATE = spaces.MultiDiscrete([5] * 3)
_ALL = np.array(list(itertools.product(range(5), repeat=3)))
_LOGITS, _MASK = np.array([0.5, -1.0, 9.0, 1.5, 0.0]), np.array([1, 1, 0, 1, 1], bool)
_FEATURES = np.random.default_rng(0).uniform(-1, 1, (5, 3))


def _oracle(logits, mask, ranking):
    left, total = list(np.flatnonzero(mask)), 0.0
    for item in ranking:
        if item not in left:
            return -np.inf
        total += logits[item] - special.logsumexp(logits[left])
        left.remove(item)
    return total


def _log_probs(logits, mask=_MASK):
    return np.array([_oracle(logits, mask, each) for each in _ALL])


def _distribution(logits, mask=_MASK, space=_SLATE):
    return PlackettLuce(
        tf.cast(logits, tf.float32), tf.constant(mask), spec=specs.from_space(space)
    )


def _policy(observation, action=_SLATE, head=None, **options):
    keras.utils.set_random_seed(0)
    sets = {key: networks.SetEncoder(8) for key, part in observation.items() if part is _SET}
    torso = networks.MLP((8,), "tanh")
    policy = ActorPolicy(
        observation, action, torso, head or heads.Ranking(), preprocessors=sets, **options
    )
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape))
    return policy


class _Feed(gymnasium.Env):
    """Pays for the match between the user and each item shown, less so further down."""

    observation_space = spaces.Dict(user=_USER, items=_SET)
    action_space = _SLATE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        user, *items = self.np_random.uniform(-1, 1, (6, 3)).astype(np.float32)
        valid = (np.arange(5) != self.np_random.integers(5)).astype(np.int8)
        self.now = {"user": user, "items": {"features": np.array(items), "valid": valid}}
        self.worth = np.where(valid, np.array(items) @ user, -np.inf)
        self.best = np.argsort(-self.worth)[:3]
        return self.now, {}

    def step(self, action):
        assert len(set(action)) == 3
        paid, best = (self.worth[each] @ [1, 0.5, 0.25] for each in (action, self.best))
        return self.now, paid, True, False, {"best": best}


class PlackettLuceTest(parameterized.TestCase):
    @parameterized.parameters(1.0, 300.0)
    def test_every_value_scores_as_the_formula_says(self, scale):
        wanted = _log_probs(scale * _LOGITS)
        np.testing.assert_allclose(special.logsumexp(wanted), 0, atol=1e-9)
        distribution = _distribution(scale * _LOGITS)
        np.testing.assert_allclose(distribution.log_prob(_ALL), wanted, 1e-5, 1e-5)
        np.testing.assert_array_equal(distribution.log_prob([[0, 1, 5], [-1, 1, 3]]), -np.inf)
        np.testing.assert_array_equal(distribution.mode(), [3, 0, 4])

    def test_samples_follow_it(self):
        samples, drawn = _distribution(_LOGITS).sample_and_log_prob(20_000, seed=0)
        wanted, codes = _log_probs(_LOGITS), samples.numpy() @ [25, 5, 1]
        np.testing.assert_allclose(drawn, wanted[codes], atol=1e-5)
        counts = np.bincount(codes, minlength=125)[wanted > -np.inf]
        self.assertGreater(
            stats.chisquare(counts, 20_000 * np.exp(wanted[wanted > -np.inf]))[1], 0.01
        )

    def test_an_illegal_item_is_impossible_in_the_last_place_too(self):
        whole = _distribution(_LOGITS, space=spaces.MultiDiscrete([5] * 4, start=[7] * 4))
        scores = whole.log_prob([[7, 8, 10, 11], [7, 8, 10, 9]])
        np.testing.assert_allclose(scores, [_oracle(_LOGITS, _MASK, [0, 1, 3, 4]), -np.inf], 1e-5)
        short = _distribution(_LOGITS, space=spaces.MultiDiscrete([5] * 5))
        self.assertTrue(np.isnan(short.draw(None).log_prob))

    def test_entropy_and_kl_and_their_gradients(self):
        def exact(logits):
            own, other = _log_probs(logits), _log_probs(_LOGITS[::-1] / 9)
            return stats.entropy(np.exp(own)), stats.entropy(np.exp(own), np.exp(other))

        logits = tf.constant(_LOGITS)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            p = _distribution(logits)
            both = tf.stack([p.entropy(), p.kl_divergence(_distribution(_LOGITS[::-1] / 9))])
        np.testing.assert_allclose(both, exact(_LOGITS), atol=0.05)
        steps = 1e-5 * np.eye(5)
        slopes = [np.subtract(exact(_LOGITS + x), exact(_LOGITS - x)) / 2e-5 for x in steps]
        got = tape.jacobian(both, logits)
        np.testing.assert_allclose(got, np.transpose(slopes), atol=0.05)
        self.assertEqual(p.kl_divergence(p), 0)
        self.assertEqual(p.kl_divergence(_distribution(_LOGITS, ~np.eye(5, dtype=bool)[0])), np.inf)
        np.testing.assert_allclose(p.standard().entropy(), np.log(4 * 3 * 2), 1e-5)


class RankingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    def test_reordering_the_set_reorders_the_ranking_and_padding_is_ignored(self):
        policy, order = _policy({"user": _USER, "items": _SET}), np.array([3, 1, 4, 0, 2])

        def scores(features, valid, rankings):
            given = {"user": [0.5, 0, -1], "items": {"features": features, "valid": valid}}
            return policy.distribution(given).log_prob(rankings).numpy()

        plain = scores(_FEATURES, _MASK, _ALL)
        np.testing.assert_array_equal(np.isfinite(plain), np.isfinite(_log_probs(_LOGITS)))
        self.assertGreater(np.ptp(plain[np.isfinite(plain)]), 0.05)
        garbage = np.where(_MASK[:, None], _FEATURES, 1e30)
        moved = scores(garbage[order], _MASK[order], np.argsort(order)[_ALL])
        np.testing.assert_allclose(moved, plain, 1e-4)

    def test_a_mask_temperature_and_exploration(self):
        policy = _policy({"user": _USER, "action_mask": spaces.MultiBinary(5)})
        given = {"user": [0.5, 0, -1], "action_mask": _MASK}
        logits = policy.distribution(given).logits.numpy().astype(float)
        cold = policy.distribution(given, temperature=0.1).log_prob(_ALL)
        np.testing.assert_allclose(cold, _log_probs(10 * logits), 1e-4, 1e-5)
        mixed = 0.7 * np.exp(_log_probs(logits)) + 0.3 * np.exp(_log_probs(0 * logits))
        explored = tfpolicies.ExploringPolicy(policy, 0.3).distribution(given)
        np.testing.assert_allclose(explored.prob(_ALL), mixed, 1e-4)
        is_top = np.all(_ALL == policy.actions(given, deterministic=True).numpy(), axis=-1)
        greedy = tfpolicies.ExploringPolicy(policy, 0.3, temperature=0).distribution(given)
        mixed = 0.7 * is_top + 0.3 * np.exp(_log_probs(0 * logits))
        np.testing.assert_allclose(greedy.prob(_ALL), mixed, 1e-4)
        with self.assertRaisesRegex(ValueError, "action_mask: a row allows fewer items than.* 3"):
            policy.act(given | {"action_mask": [1, 0, 0, 1, 0]})

    def test_extra_items_fill_a_short_set(self):
        policy = _policy({"items": _SET}, spaces.MultiDiscrete([7] * 3))
        action = policy.actions({"items": {"features": _FEATURES, "valid": [0, 0, 1, 0, 0]}})
        self.assertCountEqual(action.numpy(), [2, 5, 6])

    def test_a_parent_that_leaves_too_few_items_is_forbidden(self):
        observation = {"action_mask": {"slate": spaces.MultiBinary([3, 5])}, "user": _USER}
        action = {"shelf": spaces.Discrete(3), "slate": _SLATE}
        policy = _policy(
            observation, action, {"slate": heads.Ranking()}, depends_on={"slate": ["shelf"]}
        )
        table = [[1, 1, 0, 0, 0], [0, 1, 1, 1, 0], _MASK]
        distribution = policy.distribution({"action_mask": {"slate": table}, "user": [0, 0, 0]})
        every = {"shelf": np.repeat([0, 1, 2], 125), "slate": np.tile(_ALL, (3, 1))}
        probs = distribution.prob(every).numpy().reshape(3, 125)
        np.testing.assert_array_equal((probs > 0).sum(axis=1), [0, 6, 24])
        np.testing.assert_allclose(probs.sum(), 1, 1e-5)

    def test_which_set_it_scores(self):
        for head, count, is_set in ((None, 5, True), (False, 5, False), (None, 20, False)):
            policy = _policy(
                {"items": _SET}, spaces.MultiDiscrete([count] * 3), heads.Ranking(head)
            )
            self.assertEqual(bool(policy.head.entity_size), is_set)

    def test_refusals(self):
        bad = [[5, 4], [2, 2, 2], [[5, 5]]]
        for action in (*map(spaces.MultiDiscrete, bad), spaces.Discrete(5), _USER):
            with self.assertRaisesRegex(ValueError, r"action: .*MultiDiscrete\(\[n\] \* k\)"):
                _policy({"user": _USER}, action)
        with self.assertRaisesRegex(ValueError, r"one mask for all .* or \(5,\) .* got \(3, 5\)"):
            _policy({"user": _USER, "action_mask": spaces.MultiBinary([3, 5])})
        with self.assertRaisesRegex(ValueError, r"Ranking\(entities=None\) to name one"):
            _policy({"ours": _SET, "theirs": _SET})
        with self.assertRaisesRegex(ValueError, "a choice for each of the 5 slots"):
            _policy({"items": _SET}, spaces.MultiDiscrete([4, 4]), heads.Ranking("items"))


@suite.long
class LearningTest(parameterized.TestCase):
    @parameterized.parameters("ppo", "trpo", "cloning")
    def test_it_comes_near_the_best_ranking(self, algo):
        keras.utils.set_random_seed(0)
        env = _Feed()
        policy = ActorPolicy(
            env.observation_space, _SLATE, networks.MLP((32,)), heads.Ranking(hidden_size=16),
            preprocessors={"items": networks.SetEncoder(16, num_layers=0)},
        )  # fmt: skip
        if algo == "cloning":
            rows = [{"observation": env.reset(seed=i)[0], "action": env.best} for i in range(3000)]
            learners.Cloning(
                policy, tfpolicies.TensorDict.stack(list(map(tfpolicies.TensorDict, rows)))
            ).learn(1000)
        else:
            getattr(learners, algo.upper())(policy, env).learn(16_000)
        played = learners.play_episodes(policy, env, 300, seed=10_000)
        self.assertGreater(played["return"].mean() / played["info"]["best"].mean(), 0.9)


if __name__ == "__main__":
    absltest.main()
