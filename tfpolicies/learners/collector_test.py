import functools
from unittest import mock

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners import collector as collecting
from tfpolicies.learners import evaluation
from tfpolicies.testing import CountingEnv
from tools import suite


def uniform(env):
    return tfpolicies.UniformPolicy(env.observation_space, env.action_space)


@functools.cache
def counting_actor(rows):
    return tfpolicies.CompiledPolicy(uniform(CountingEnv()), rows)


def counting_collector(env):
    """Compiling takes longer than these tests, in which the actions do not matter."""
    with mock.patch.object(
        collecting, "TrainingActor", lambda _, rows, random: counting_actor(rows)
    ):
        return learners.Collector(counting_actor(1).policy, env, seed=0)


class Changed(gymnasium.Wrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        return self.change(*self.env.step(action))


class Legacy:
    """A gym environment from before seeded resets, which also reuses its buffer."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)
    seeds = ()

    def seed(self, seed):
        self.seeds += (seed,)

    def reset(self):
        self.buffer = np.zeros(1)
        return self.buffer

    def step(self, action):
        self.buffer += {0: 1, 1: 1}[action]
        done = self.buffer[0] == 2
        return self.buffer, 1, done, {"TimeLimit.truncated": done and len(self.seeds) == 1}


class Game(gymnasium.vector.VectorEnv):
    """Two agents earn 1 a step for 5 steps, but the second leaves after 2."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    num_envs = 2
    single_observation_space = CountingEnv().observation_space
    single_action_space = CountingEnv().action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        no, lengths = np.zeros(2, bool), np.array([5, 2])
        if self.time == 5:
            return self.reset()[0], np.zeros(2), no, no, {}
        self.time += 1
        rewards, info = 1.0 * (self.time <= lengths), {"time": np.full(2, self.time)}
        return np.full((2, 1), self.time), rewards, self.time >= lengths, no, info


class CollectorTest(parameterized.TestCase):
    @parameterized.parameters(*AutoresetMode, "list")
    def test_every_stored_step_has_its_true_successor(self, mode):
        makers = [functools.partial(CountingEnv, 2), lambda: CountingEnv(3, truncate=True)]
        if mode == "list":
            env = [make() for make in makers]
        else:
            env = SyncVectorEnv(makers, autoreset_mode=mode)
        collector = counting_collector(env)
        parts = [collector.collect(steps) for steps in (2, 1, 9)]
        rollout = {k: np.concatenate([p[k] for p in parts]) for k in parts[0].keys() - {"info"}}
        valid, now = rollout["valid"], rollout["observation"][..., 0]
        np.testing.assert_array_equal(rollout["next_observation"][valid, 0], now[valid] + 1)
        np.testing.assert_array_equal(rollout["first"][valid], now[valid] == 0)
        for index, (length, end) in enumerate([(2, "terminated"), (3, "truncated")]):
            counts = now[valid[:, index], index]
            np.testing.assert_array_equal(counts, np.arange(len(counts)) % length)
            np.testing.assert_array_equal(
                rollout[end][valid[:, index], index], counts == length - 1
            )
        self.assertFalse(rollout["truncated"][:, 0].any() or rollout["terminated"][:, 1].any())
        self.assertEqual(set(collector.episodes), {(2.0, 2), (3.0, 3)})
        self.assertEqual(valid.all(), mode != AutoresetMode.NEXT_STEP)

    def test_an_agent_that_leaves_early_ends_one_episode(self):
        collector = counting_collector(Game())
        rollout = collector.collect(12)
        self.assertEqual(collector.episodes, [(2, 2), (5, 5)] * 2)
        self.assertEqual(rollout["valid"][:, 1].tolist(), [1, 1, 0, 0, 0, 0] * 2)
        self.assertEqual(rollout["terminated"][:, 1].tolist(), [0, 1, 0, 0, 0, 0] * 2)
        self.assertEqual(collector.take_info(), {"info/time": 3.5})

    def test_legacy_environment(self):
        rollout = counting_collector(Legacy()).collect(4)
        self.assertEqual(rollout["observation"].ravel().tolist(), [0, 1, 0, 1])
        self.assertEqual(rollout["next_observation"].ravel().tolist(), [1, 2, 1, 2])
        self.assertEqual(rollout["truncated"].ravel().tolist(), [False, True, False, False])
        self.assertEqual(rollout["terminated"].ravel().tolist(), [False, False, False, True])

    @suite.long
    def test_a_rollout_is_rescored_from_its_state(self):
        env = CountingEnv(3, action_space=spaces.Box(-1, 1, (2,)))
        policy = tfpolicies.ActorPolicy(
            env.observation_space, env.action_space, networks.Recurrent(4)
        )
        rollout = learners.Collector(policy, env, seed=0).collect(8)
        given = (rollout[name] for name in ("observation", "action", "state"))
        again = policy.log_probs(*given, first=rollout["first"], info=rollout["info"])
        np.testing.assert_allclose(again, rollout["log_prob"], atol=1e-4)

    @parameterized.parameters(
        ("non-finite reward: nan", lambda o, r, *rest: (o, np.nan, *rest)),
        ("non-finite observation: inf", lambda o, *rest: (o + np.inf, *rest)),
    )
    def test_non_finite_values_stop_it(self, message, change):
        collector = counting_collector(Changed(CountingEnv(), change))
        with self.assertRaisesRegex(FloatingPointError, message):
            collector.collect(3)

    def test_a_resume_gets_past_a_nan(self):
        seeds = []

        class Glitch(CountingEnv):
            def reset(self, *, seed=None, options=None):
                seeds.append(seed)
                return super().reset(seed=seed)

            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, np.nan if seeds[-1] == seeds[0] else 1.0, *rest

        failed, resumed = (
            counting_collector(gymnasium.wrappers.NormalizeReward(Glitch())) for _ in range(2)
        )
        self.assertRaises(FloatingPointError, failed.collect, 2)
        self.assertFalse(resumed.set_state(failed.get_state()))
        self.assertTrue(np.isfinite(resumed.collect(2)["reward"]).all())

    def test_refuses_other_spaces_and_non_environments(self):
        policy = uniform(CountingEnv())
        with self.assertRaisesRegex(ValueError, "policy's action space"):
            learners.Collector(policy, CountingEnv(action_space=spaces.Discrete(3)))
        with self.assertRaisesRegex(TypeError, "CartPole-v1"):
            learners.Collector(policy, "CartPole-v1")
        with self.assertRaisesRegex(ValueError, "env/1: expected the spaces"):
            learners.Collector(
                policy, [CountingEnv(), CountingEnv(action_space=spaces.Discrete(3))]
            )
        with self.assertRaisesRegex(ValueError, "same one twice"):
            learners.Collector(policy, [CountingEnv()] * 2)

    def test_a_rollout_that_was_cut_short_joins_no_episode(self):
        failures = iter([False, False, False, True])

        def fail(*outcome):
            if next(failures, False):
                raise OSError
            return outcome

        env = Changed(CountingEnv(9), fail)
        collector = counting_collector(env)
        pool = tfpolicies.ReplayPool.for_transitions(env.observation_space, env.action_space, 8)
        pool.add_rollout(collector.collect(2))
        self.assertRaises(OSError, collector.collect, 3)
        pool.add_rollout(collector.collect(3))
        self.assertEqual(pool.last_n_batch(8)["observation"].ravel().tolist(), [0, 1, 0, 1, 2])
        self.assertEqual(pool.episode_indices()[1].tolist(), [2, 3])

    @parameterized.parameters(False, True)
    def test_a_vector_of_one_does_not_replay_a_single_environment(self, backwards):
        envs = [CountingEnv(9), SyncVectorEnv([lambda: CountingEnv(9)])][:: -1 if backwards else 1]
        first, second = map(counting_collector, envs)
        first.collect(2)
        self.assertFalse(second.set_state(first.get_state()))
        self.assertTrue(second.collect(1)["first"].all())

    def test_evaluate(self):
        policy = uniform(CountingEnv())
        self.assertEqual(learners.evaluate(policy, CountingEnv(4), 2).tolist(), [4, 4])

    def test_episodes_give_the_sums_of_their_info(self):
        def tell(count, reward, terminated, truncated, _):
            info = {"cost": float(count[0]), "cost/fuel": 1, "note": "a", "is_success": terminated}
            return count, reward, terminated, truncated, info | {"arm/hits": count[0] == 2}

        played = learners.play_episodes(counting_actor(1), Changed(CountingEnv(3), tell), 2)
        self.assertCountEqual(played["info"], ["cost", "arm"])
        self.assertEqual(played["info"]["cost"].tolist(), [6, 6])
        self.assertEqual(played["info"]["arm/hits"].tolist(), [1, 1])

    def test_evaluate_plays_up_to_the_tasks_own_time_limit(self):
        actor = counting_actor(1)
        limited = gymnasium.Wrapper(gymnasium.wrappers.TimeLimit(CountingEnv(99), 12))
        with mock.patch.object(evaluation, "DEFAULT_CUT", 10):
            self.assertEqual(learners.evaluate(actor, limited, 1).tolist(), [12])
            self.assertEqual(learners.evaluate(actor, limited, 1, max_steps=5).tolist(), [5])
            self.assertEqual(learners.evaluate(actor, CountingEnv(99), 1).tolist(), [10])


class ActionMaskWrapperTest(absltest.TestCase):
    @suite.long
    def test_taxi_takes_only_legal_actions(self):
        name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
        env = learners.ActionMaskWrapper(gymnasium.make(name))
        rollout = learners.Collector(uniform(env), env, seed=0).collect(300)
        states, actions = rollout["observation"]["observation"][:, 0], rollout["action"][:, 0]
        legal = [env.unwrapped.action_mask(state)[a] for state, a in zip(states, actions)]
        self.assertTrue(all(legal))

    @suite.long
    def test_nested_masks_from_a_method(self):
        action = spaces.Tuple([spaces.Box(-1, 1), spaces.MultiDiscrete([2, 3]), spaces.Discrete(2)])
        inner = CountingEnv(action_space=action)
        inner.action_masks = lambda: (None, ([False, True], np.array([0, 0, 1])), None)
        env = learners.ActionMaskWrapper(inner)
        self.assertTrue(env.observation_space.contains(env.reset()[0]))
        _, masked, free = learners.Collector(uniform(env), env, seed=0).collect(30)["action"]
        self.assertTrue((masked == [1, 2]).all())
        self.assertEqual(set(free.ravel()), {0, 1})

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "neither info"):
            learners.ActionMaskWrapper(CountingEnv()).reset()
        inner = CountingEnv()
        inner.action_masks = lambda: [1, 1, 1]
        with self.assertRaisesRegex(ValueError, "expected 2 flags, got 3"):
            learners.ActionMaskWrapper(inner).reset()
        inner.action_masks = lambda: [0, 0]
        env = learners.ActionMaskWrapper(inner)
        with self.assertRaisesRegex(ValueError, "allows no action"):
            learners.Collector(uniform(env), env).collect(1)
        with self.assertRaisesRegex(ValueError, "allows no action"):
            learners.evaluate(uniform(env), env)


if __name__ == "__main__":
    absltest.main()
