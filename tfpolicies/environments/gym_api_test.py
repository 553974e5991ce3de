"""Environments that reuse their buffers or break the API, under the collector and `evaluate`."""

import functools
from unittest import mock

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import tfpolicies
from tfpolicies import learners
from tfpolicies._system import notices
from tfpolicies.learners import collector as collecting
from tfpolicies.testing import CountingEnv


@functools.cache
def uniform():
    return tfpolicies.UniformPolicy(CountingEnv().observation_space, CountingEnv().action_space)


@functools.cache
def compiled(rows):
    return tfpolicies.CompiledPolicy(uniform(), rows)


def collector(env):
    """Compiling takes longer than these tests, in which the actions do not matter."""
    with mock.patch.object(collecting, "TrainingActor", lambda _, rows, random: compiled(rows)):
        return learners.Collector(uniform(), env, seed=0)


def collect(env, steps=4):
    return {name: x for name, x in collector(env).collect(steps).items() if name != "action"}


def evaluate(env):
    return learners.evaluate(compiled(1), env, 1, max_steps=5)


def altered(reset=lambda *values: values, step=lambda *values: values):
    env, inner = CountingEnv(), CountingEnv()
    env.reset = lambda **options: reset(*inner.reset(**options))
    env.step = lambda action: step(*inner.step(action))
    return env


class InPlace(CountingEnv):
    """Pays 1, 2, 3, ... All instances write into the same four arrays."""

    count, reward = np.zeros(1, np.float32), np.zeros(())
    terminated, truncated = np.zeros((), bool), np.zeros((), bool)

    def reset(self, **options):
        self.count[:], info = super().reset(**options)
        return self.count, info

    def step(self, action):
        self.count[:], _, self.terminated[()], self.truncated[()], info = super().step(action)
        self.reward[()] = self.count[0]
        return self.count, self.reward, self.terminated, self.truncated, info


class Zoo:
    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(0, 1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, np.zeros(1)), {}

    def step(self, actions):
        raise AssertionError("It is refused before this.")


class SharingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        notices.warn_once.cache_clear()

    def test_rewards_and_flags_that_are_updated_in_place(self):
        counting = collector(InPlace(3))
        rollout = counting.collect(5)
        self.assertEqual(rollout["reward"].ravel().tolist(), [1, 2, 3, 1, 2])
        self.assertEqual(rollout["terminated"].ravel().tolist(), [0, 0, 1, 0, 0])
        self.assertEqual(counting.episodes, [(6, 3)])

    def test_buffers_that_environments_share(self):
        rollout = collect([InPlace(3), InPlace(2, truncate=True)])
        self.assertEqual(rollout["reward"].T.tolist(), [[1, 2, 3, 1], [1, 2, 1, 2]])
        self.assertEqual(rollout["terminated"].T.tolist(), [[0, 0, 1, 0], [0, 0, 0, 0]])
        self.assertEqual(rollout["truncated"].T.tolist(), [[0, 0, 0, 0], [0, 1, 0, 1]])

    def test_one_environment_under_two_wrappers_is_refused(self):
        env = CountingEnv()
        for both in (
            [gymnasium.Wrapper(env), gymnasium.Wrapper(env)],
            SyncVectorEnv([lambda: env] * 2),
        ):
            with self.assertRaisesRegex(ValueError, "same one twice"):
                collect(both)

    def test_same_step_autoreset_does_not_overwrite_the_last_observation(self):
        env = SyncVectorEnv([InPlace], autoreset_mode=AutoresetMode.SAME_STEP)
        self.assertEqual(collect(env)["next_observation"].ravel().tolist(), [1, 2, 3, 1])
        self.assertIsInstance(env.envs[0], InPlace)

    def test_in_another_process_that_is_refused_unless_the_episode_is_a_round_trip(self):
        reusing, round_trip = (
            AsyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)
            for make in (InPlace, lambda: altered(step=lambda o, *rest: (o % 3, *rest)))
        )
        self.addCleanup(reusing.close)
        self.addCleanup(round_trip.close)
        with self.assertRaisesRegex(ValueError, "overwritten.*final_obs.*Return a copy"):
            collect(reusing)
        self.assertEqual(collect(round_trip)["next_observation"].ravel().tolist(), [1, 2, 0, 1])

    @parameterized.parameters(*AutoresetMode)
    def test_infos_as_a_list(self, mode):
        def vector():
            return SyncVectorEnv([CountingEnv, lambda: CountingEnv(2)], autoreset_mode=mode)

        with self.assertNoLogs("tfpolicies", "WARNING"):
            rollout = collect(gymnasium.wrappers.vector.DictInfoToList(vector()), 7)
        np.testing.assert_equal(rollout, collect(vector(), 7))
        self.assertEqual(rollout["next_observation"][:3, 0, 0].tolist(), [1, 2, 3])


class BrokenApiTest(parameterized.TestCase):
    @parameterized.parameters(
        (r"env.reset: .*\(observation, info\).*shape \(1,\)", {"reset": lambda o, info: o}),
        ("env.reset: .*got None", {"reset": lambda o, info: None}),
        ("env.step: expected 5 or 4 values, got None", {"step": lambda *values: None}),
        ("env.step: .*info is missing", {"step": lambda *values: values[:4]}),
        ("env.step: .*reward.*None", {"step": lambda o, r, *rest: (o, None, *rest)}),
        ("env.step: .*reward.*'1'", {"step": lambda o, r, *rest: (o, "1", *rest)}),
        (r"env.step: .*reward.*\(2,\)", {"step": lambda o, r, *rest: (o, np.ones(2), *rest)}),
        ("env.step: .*terminated.*'a'", {"step": lambda o, r, t, *rest: (o, r, {"a": t}, *rest)}),
        ("env.step: .*terminated.*0.5", {"step": lambda o, r, t, *rest: (o, r, 0.5, *rest)}),
    )
    def test_the_call_is_named(self, message, changes):
        for run in (collect, evaluate):
            with self.assertRaisesRegex(ValueError, message):
                run(altered(**changes))

    @parameterized.parameters(
        (r"env.reset .*expected shape \(1,\)", {"reset": lambda o, info: (np.ones(2), info)}),
        ("env.step .*got None", {"step": lambda o, *rest: (None if rest[1] else o, *rest)}),
    )
    def test_an_observation_that_does_not_fit(self, message, changes):
        with self.assertRaisesRegex(ValueError, message):
            collect(altered(**changes))

    @parameterized.parameters(("PettingZoo", Zoo()), ("the class CountingEnv", CountingEnv))
    def test_what_is_no_environment(self, message, env):
        for run in (collect, evaluate, learners.ActionMaskWrapper):
            with self.assertRaisesRegex(TypeError, message):
                run(env)

    def test_harmless_departures_work_after_a_warning(self):
        notices.warn_once.cache_clear()
        env = altered(lambda o, info: (o, None), lambda o, r, t, *_: [o, [r], int(t), None, None])
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            self.assertEqual(evaluate(env).tolist(), [3])
            np.testing.assert_equal(collect(env), collect(CountingEnv()))
        self.assertLen(logs.output, 2)


if __name__ == "__main__":
    absltest.main()
