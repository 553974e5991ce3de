"""Estimates against textbook sums, and against returns that are known."""

import copy
import tempfile
from unittest import mock

import hypothesis
import keras
import numpy as np
import pyarrow
import pyarrow.parquet
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import (
    ActorPolicy,
    ExploringPolicy,
    heads,
    learners,
    networks,
    offline,
    testing,
    values,
)
from tfpolicies.offline.importance import Estimator
from tfpolicies.replay.logs import Logs, piles
from tfpolicies.specs import Spec
from tools import suite

_X, _CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1)
_FORCE = spaces.Box(0, 4, (1,))


def _shaken(observation, action, head=None, torso=None, seed=0):
    keras.utils.set_random_seed(seed)
    policy = ActorPolicy(observation, action, torso or networks.MLP((8,), "tanh"), head)
    random = np.random.default_rng(seed)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.2, weight.shape))
    return policy


def _bandit(policy, rows, reward):
    x = np.random.default_rng(0).uniform(-1, 1, (rows, 2)).astype(np.float32)
    action, log_prob, _, info = keras.tree.map_structure(np.array, policy.act(x, seed=1))
    return dict(
        observation=x, action=action, log_prob=log_prob, info=info, reward=reward(x, action)
    )


def _pays(x, action):
    return x[:, 0] + np.reshape(action, -1) ** 2


def _textbook(episodes, gamma, self_normalized):
    """Thomas and Brunskill's sum, on episodes of (ratio, reward - Q, V) padded to one length."""
    longest = max(map(len, episodes))
    padded = np.array([each + [(1, 0, 0)] * (longest - len(each)) for each in episodes], float)
    weights = np.cumprod(padded[..., 0], axis=1)
    total = weights.sum(axis=0) if self_normalized else np.full(longest, len(episodes))
    weights = np.divide(weights, total, out=np.zeros_like(weights), where=total > 0)
    before = np.hstack([np.full((len(episodes), 1), 1 / len(episodes)), weights[:, :-1]])
    return np.sum(
        gamma ** np.arange(longest) * (weights * padded[..., 1] + before * padded[..., 2])
    )


def _estimator(episodes, gamma, self_normalized, unfinished=(), blocks=1):
    ratios, errors, state_values = np.array(sum(episodes, []), float).T
    lengths = np.array(list(map(len, episodes)))
    has_end = ~np.isin(np.arange(len(lengths)), unfinished)
    logs = Logs({}, np.arange(len(ratios)), lengths, lengths > 0, has_end)
    with np.errstate(divide="ignore"):
        estimator = Estimator(gamma, self_normalized, np.random.default_rng(0), blocks)
        for block in np.array_split(np.arange(len(lengths)), min(blocks, len(lengths))):
            part = logs.only(np.isin(np.arange(len(lengths)), block))
            rows = part.places
            estimator.add(part, np.log(ratios[rows]), errors[rows], state_values[rows])
    return estimator


def _survival(streams, steps, seed=0):
    """A uniform policy's logs. Each step pays 1 and may be the last, for a mean return of 10."""
    random, count = np.random.default_rng(seed), streams * steps
    rows = dict(
        observation=np.zeros((count, 2)), action=random.integers(1, 4, count),
        log_prob=np.full(count, -np.log(3)), reward=np.ones(count), done=random.random(count) < 0.1,
    )  # fmt: skip
    fields = dict(observation=_X, action=_CHOICE, log_prob=Spec(), reward=Spec())
    pool = tfpolicies.ReplayPool(fields | {"done": Spec((), bool)}, count)
    pool.add_samples(rows, streams=np.arange(count) % streams)
    return pool


_STEP = strategies.tuples(
    strategies.sampled_from([0, 0.2, 1, 3.5]),
    strategies.integers(-3, 3),
    strategies.integers(-3, 3),
)


class FormulaTest(absltest.TestCase):
    @hypothesis.settings(
        max_examples=150 if suite.IS_LONG else 40, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(
        strategies.lists(strategies.lists(_STEP, min_size=1, max_size=5), min_size=1, max_size=5),
        strategies.sampled_from([0, 0.9, 1]),
        strategies.booleans(),
        strategies.integers(1, 3),
    )
    def test_ragged_episodes_and_their_resamples(self, episodes, gamma, self_normalized, blocks):
        estimator = _estimator(episodes, gamma, self_normalized, blocks=blocks)
        counts = np.ones(len(episodes))
        assert_allclose(estimator(counts), _textbook(episodes, gamma, self_normalized), atol=1e-9)
        counts[0] = 0
        counts[-1] += 1
        resample = [each for each, n in zip(episodes, counts) for _ in range(int(n))]
        assert_allclose(estimator(counts), _textbook(resample, gamma, self_normalized), atol=1e-9)

    def test_episodes_that_go_on_stand_in_for_an_unfinished_one(self):
        short, long = [(2, 1, 3)], [(0.5, 2, 1), (3, -1, 2), (1, 4, 5)]
        for self_normalized in (True, False):
            estimator = _estimator([short, long[:1], long], 0.9, self_normalized, unfinished=[1])
            assert_allclose(
                estimator(np.ones(3)), _textbook([short, long, long], 0.9, self_normalized)
            )

    def test_the_expected_size_sees_the_heavy_tail_that_a_sample_lacks(self):
        episodes = [[(1 + 0.2 * (-1) ** (i + t), 0, 0) for t in range(100)] for i in range(100)]
        estimator = _estimator(episodes, 1, True)
        assert_allclose([estimator.effective_size, estimator.expected_size], [100, 100 / 1.04**100])

    def test_many_episodes_are_resampled_in_groups_with_the_spread_of_single_ones(self):
        random = np.random.default_rng(0)
        rewards = np.sort(random.exponential(size=20_000))  # Neighbours are alike.
        estimator = _estimator([[(1, reward, 0)] for reward in rewards], 1, True)
        self.assertLess(groups := estimator.groups, len(rewards))
        self.assertAlmostEqual(estimator(np.ones(groups)), rewards.mean())
        resampled = list(map(estimator, random.multinomial(groups, [1 / groups] * groups, 500)))
        error = rewards.std() / len(rewards) ** 0.5
        self.assertAlmostEqual(np.std(resampled), error, delta=0.1 * error)

    def test_only_unfinished_episodes_of_uneven_lengths_leave_a_share_unseen(self):
        episodes = [[(1, 1, 0)] * length for length in (1, 1, 1, 3)]
        self.assertEqual(_estimator(episodes, 1, True).unseen_share, 0)
        self.assertEqual(_estimator(episodes[2:], 1, True, unfinished=[0]).unseen_share, 0)
        # The long one stands for two, so the lengths are 1, 1, 3, 3, and 4 more may be unseen.
        found = _estimator(episodes, 0.9, True, unfinished=[0]).unseen_share
        self.assertAlmostEqual(found, 4 / 4 * np.std([1, 1, 3, 3]) / 2 * 0.9**3)

    def test_weights_beyond_float64(self):
        for ratio in (1e-3, 1e3):
            estimator = _estimator([[(ratio, 1, 0)] * 500, [(ratio, 3, 0)] * 500], 1, True)
            assert_allclose([estimator(np.ones(2)), estimator.effective_size], [1000, 2])


class EstimateTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enter_context(suite.op_by_op())
        cls.new = _shaken(_X, _CHOICE, seed=1)
        cls.shared_logs = _bandit(ExploringPolicy(_shaken(_X, _CHOICE), 0.5, 0), 2000, _pays)

    def setUp(self):
        super().setUp()
        self.logs = copy.deepcopy(self.shared_logs)

    def true_value(self, policy):
        return _bandit(policy, 50_000, _pays)["reward"].mean()

    @parameterized.parameters(True, False)
    def test_a_bandit(self, self_normalized):
        result = offline.estimate(self.new, self.logs, self_normalized=self_normalized)
        x, action, reward = (self.logs[name] for name in ("observation", "action", "reward"))
        weights = np.exp(self.new.log_probs(x, action).numpy() - self.logs["log_prob"], dtype=float)
        total = weights.sum() if self_normalized else len(weights)
        assert_allclose(result.value, (weights * reward).sum() / total, rtol=1e-6)
        assert_allclose(result.effective_size, weights.sum() ** 2 / (weights**2).sum(), rtol=1e-6)
        self.assertBetween(self.true_value(self.new), result.low, result.high)
        self.assertEmpty(result.warnings)
        if not self_normalized:
            half = 1.96 * (weights * reward).std() / len(weights) ** 0.5
            assert_allclose((result.high - result.low) / 2, half, rtol=0.1)

    def test_a_true_critic_narrows_the_interval_and_a_false_one_does_not_bias_it(self):
        critic = values.DiscreteActionValues(_X, _CHOICE, networks.MLP(()))
        plain, true = offline.estimate(self.new, self.logs), self.true_value(self.new)
        critic.set_weights([np.float32([[1, 1, 1], [0, 0, 0]]), np.float32([1, 4, 9])])
        good = offline.estimate(self.new, self.logs, critic=critic)
        self.assertLess(good.high - good.low, 0.5 * (plain.high - plain.low))
        self.assertAlmostEqual(good.value, true, delta=0.06)
        critic.set_weights([np.zeros((2, 3)), np.float32([9, 0, -5])])
        bad = offline.estimate(self.new, self.logs, critic=critic)
        self.assertAlmostEqual(bad.value, true, delta=bad.high - bad.low)

    @suite.long
    def test_continuous_actions_with_an_action_value(self):
        logs = _bandit(ExploringPolicy(_shaken(_X, _FORCE), 0.3), 3000, _pays)
        new = _shaken(_X, _FORCE, heads.Beta(), seed=1)
        result = offline.estimate(
            new, logs, critic=values.ActionValue(_X, _FORCE, networks.MLP((4,)))
        )
        self.assertBetween(self.true_value(new), result.low, result.high)

    def test_saturated_logs_of_the_policy_itself_have_weights_of_one(self):
        policy = _shaken(_X, _FORCE)
        policy.head.dense.bias.assign([14, 0])
        result = offline.estimate(policy, _bandit(policy, 100, _pays))
        self.assertAlmostEqual(result.effective_size, 100, delta=0.01)

    @suite.long
    def test_a_recurrent_policy_from_interleaved_episodes_in_a_pool_that_wrapped(self):
        env = testing.MemoryEnv(delay=2)
        specs = env.observation_space, env.action_space
        new = _shaken(*specs, torso=networks.Recurrent(8))
        new.head.dense.kernel.assign(4 * new.head.dense.kernel)
        fields = tfpolicies.ReplayPool.for_transitions(*specs, 1).fields | {"log_prob": Spec()}
        pool, envs = tfpolicies.ReplayPool(fields, 9000), [testing.MemoryEnv(2) for _ in range(7)]
        pool.add_rollout(learners.Collector(new, envs, seed=0).collect(1400))
        own = offline.estimate(new, pool, gamma=0.5)
        self.assertAlmostEqual(own.effective_size, own.episodes - 7, delta=0.01)
        # The 800 rows that are gone end with the first steps of 2 episodes, and
        # all 7 environments are in mid-episode.
        self.assertRegex(" ".join(own.warnings), "start were left out: 2. Unfinished .*: 7.")

        pool = tfpolicies.ReplayPool(fields, 9000)
        uniform = tfpolicies.UniformPolicy(*specs)
        pool.add_rollout(learners.Collector(uniform, envs, seed=1).collect(1200))
        result = offline.estimate(new, pool, gamma=0.5, confidence=0.999)
        self.assertBetween(own.value, result.low, result.high)

    def test_a_clipped_action_counts_for_nothing_under_a_squashed_policy(self):
        noisy = ExploringPolicy(_shaken(_X, _FORCE, heads.Deterministic()), noise_scale=1)
        logs, new = _bandit(noisy, 5000, _pays), _shaken(_X, _FORCE, heads.Gaussian(init_scale=1.3))
        result = offline.estimate(new, logs, confidence=0.999)
        self.assertBetween(self.true_value(new), result.low, result.high)
        with self.assertRaisesRegex(ValueError, "on a bound.*Log the info"):
            offline.estimate(new, logs | {"info": {}})

    def test_unfinished_episodes_do_not_bias_the_estimate(self):
        uniform = tfpolicies.UniformPolicy(_X, _CHOICE)
        result = offline.estimate(uniform, _survival(200, 100))
        self.assertBetween(10, result.low, result.high)  # The finished ones have a mean near 9.
        with self.assertRaisesRegex(ValueError, "cannot say what long episodes earn"):
            offline.estimate(uniform, _survival(200, 20))
        discounted = offline.estimate(uniform, _survival(200, 20), gamma=0.5, confidence=0.999)
        self.assertBetween(1 / (1 - 0.5 * 0.9), discounted.low, discounted.high)

    def test_a_file_in_blocks_gives_the_estimate_of_its_rows(self):
        rows = {name: self.logs[name] for name in ("observation", "action", "log_prob", "reward")}
        ids = np.arange(2000) % 900
        rows |= {"episode": ids, "done": (np.arange(2000) >= 1100) & (ids % 10 != 5)}
        path = f"{self.enter_context(tempfile.TemporaryDirectory())}/logs.parquet"
        pyarrow.parquet.write_table(pyarrow.table({k: x.tolist() for k, x in rows.items()}), path)
        whole = offline.estimate(self.new, rows, 0.1)
        self.assertEqual(offline.estimate(self.new, path, 0.1), whole)
        with mock.patch.object(piles, "BLOCK_BYTES", 200_000):
            found = offline.estimate(self.new, path, 0.1)
        assert_allclose(
            [found.value, found.effective_size], [whole.value, whole.effective_size], 1e-6
        )
        assert_allclose(found.high - found.low, whole.high - whole.low, 0.15)
        self.assertEqual((found.episodes, found.warnings), (900, whole.warnings))

    def test_with_first_alone_the_last_episode_may_be_unfinished(self):
        for length in (10, 27):
            logs = _bandit(self.new, 2000, lambda x, _: np.ones(len(x)))
            result = offline.estimate(self.new, logs | {"first": np.arange(2000) % length == 0})
            assert_allclose([result.value, result.low, result.high], length, rtol=1e-5)

    def test_a_rare_step_without_overlap_is_refused(self):
        policy = tfpolicies.UniformPolicy(_X, _CHOICE)
        first = np.arange(20_000) % 200 == 0  # Here the logging policy had one choice.
        logs = _bandit(policy, 20_000, _pays) | {"first": first}
        logs["log_prob"][first] = 0
        with self.assertRaisesRegex(ValueError, "about 67% of the policy's episodes"):
            offline.estimate(policy, logs)

    def test_greedy_rows_among_sampled_ones_are_refused(self):
        x = self.logs["observation"]
        step = self.new.act(x, seed=0, deterministic=np.arange(len(x)) % 2 == 0)
        logs = self.logs | {"action": step.action, "log_prob": step.log_prob}
        with self.assertRaisesRegex(ValueError, "greedy steps are mixed in"):
            offline.estimate(ExploringPolicy(self.new, temperature=0), logs)

    def test_a_chunk_of_floats_has_a_propensity(self):
        policy = tfpolicies.ChunkedPolicy(_shaken(_X, spaces.Box(0, 4, (2, 1))))
        logs = _bandit(policy, 50, _pays) | {"first": np.ones(50, bool), "done": np.ones(50, bool)}
        assert_allclose(offline.estimate(policy, logs).value, logs["reward"].mean(), rtol=1e-4)

    @suite.long
    def test_a_latent_policy_must_draw_its_latents_as_the_logs_did(self):
        option = spaces.Discrete(2)
        parts = _shaken(_X, option), _shaken(spaces.Dict(observation=_X, latent=option), _CHOICE)
        policy = tfpolicies.LatentPolicy(*parts)
        logs = _bandit(policy, 80, _pays) | {"first": np.arange(80) % 2 == 0}
        self.assertAlmostEqual(offline.estimate(policy, logs).effective_size, 40, delta=0.01)
        with self.assertRaisesRegex(ValueError, "mode='sample'"):
            offline.estimate(policy.with_mode("mean"), logs)
        with self.assertRaisesRegex(ValueError, "holds its latent for other steps"):
            offline.estimate(tfpolicies.LatentPolicy(*parts, hold=2), logs)

    def test_logs_that_lack_the_policys_actions_are_refused(self):
        greedy = ExploringPolicy(self.new, temperature=0)
        with self.assertRaisesRegex(ValueError, "about 67% of the policy's actions"):
            offline.estimate(tfpolicies.UniformPolicy(_X, _CHOICE), _bandit(greedy, 2000, _pays))
        with self.assertRaisesRegex(ValueError, "each episode has an action that the policy never"):
            offline.estimate(greedy, self.logs | {"first": np.arange(2000) % 100 == 0})

    def test_a_discount_needs_episodes(self):
        with self.assertRaisesRegex(ValueError, "each row would be an episode"):
            offline.estimate(self.new, self.logs, gamma=0.9)
        marked = offline.estimate(self.new, self.logs | {"first": np.ones(2000, bool)}, gamma=0.9)
        self.assertEqual(marked, offline.estimate(self.new, self.logs))

    def test_logs_that_a_few_episodes_carry_are_refused(self):
        self.logs["log_prob"][5] = -12
        with self.assertRaisesRegex(ValueError, "2,000 episodes are worth .*needs 30"):
            offline.estimate(self.new, self.logs)

    @parameterized.parameters(
        ("log_prob", np.nan, "row 7 .*finite log_prob, got nan"),
        ("log_prob", None, "row 7 .*finite log_prob"),
        ("log_prob", -np.inf, "row 7 .*got -inf"),
        ("log_prob", 0.3, "row 7 .*at most 0, got 0.3"),
        ("reward", np.inf, "row 7 .*finite reward"),
        ("action", 0, "row 7 .*expected action within"),
    )
    def test_a_bad_row_is_named(self, name, value, message):
        self.logs[name] = self.logs[name].tolist()
        self.logs[name][7] = value
        with self.assertRaisesRegex(ValueError, message):
            offline.estimate(self.new, self.logs)

    def test_refusals(self):
        cases = [
            (self.new, {"log_prob": None}, "'log_prob' is missing"),
            (self.new, {"info": {"latent": np.zeros(2000)}}, r"info has \['latent'\]"),
            (self.new, {"finished": np.ones(2000)}, "'finished' may mark episodes"),
            (self.new, {"first": np.zeros(2000, bool)}, "no episode has both"),
            (_shaken(_X, _FORCE, heads.Deterministic()), {}, "noise_scale"),
            (tfpolicies.SmoothedPolicy(_shaken(_X, _FORCE)),
             {"action": np.ones((2000, 1)), "first": np.arange(2000) % 2 == 0}, "carries over"),
        ]  # fmt: skip
        for policy, changes, message in cases:
            with self.assertRaisesRegex(ValueError, message):
                offline.estimate(policy, self.logs | changes)


if __name__ == "__main__":
    absltest.main()
