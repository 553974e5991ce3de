"""Hindsight leaves the live task alone, and pays what the task would or is refused."""

import contextlib
import random
import types

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import tfpolicies
from tfpolicies import learners, specs
from tfpolicies._system import notices
from tfpolicies.environments.processes import Processes
from tfpolicies.learners.sac import goals
from tfpolicies.testing import BitFlipEnv, CountingEnv
from tools import suite

PLACE = spaces.Box(-5, 5, (2,))
OBSERVED = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)


class Reach(gymnasium.Env):
    """Its goals are too far to be reached, so that every reward is 0."""

    observation_space, action_space = OBSERVED, spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal, self.time = np.zeros(2, np.float32), self.far_goal(), 0
        return self.observe(), {}

    def far_goal(self):
        return self.np_random.uniform(4, 5, 2).astype(np.float32)

    def observe(self):
        return {"achieved_goal": self.at.copy(), "desired_goal": self.goal.copy()}

    def step(self, action):
        self.at, self.time = self.at + np.float32(0.15) * action, self.time + 1
        reward = self.compute_reward(self.at, self.goal, {})
        return self.observe(), reward, False, self.time == 10, {}

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.linalg.norm(achieved - desired, axis=-1) < 0.1)


class Continuing(Reach):
    """Hands out the next goal when it is asked about one that was reached."""

    def __init__(self):
        self.task = types.SimpleNamespace(successes=0, reached=[])

    def compute_terminated(self, achieved, desired, info):
        if np.linalg.norm(achieved - desired) < 0.1:
            self.goal[:], self.celebrated = self.far_goal(), True
            self.task.successes += 1
            self.task.reached.append(achieved)
        return False


def shrink(observation):
    return {key: value / 5 for key, value in observation.items()}


class Shrinking(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return shrink(observation), *rest


class ShrinkingAndJudging(Shrinking):
    def compute_reward(self, achieved, desired, info):
        return self.env.compute_reward(5 * achieved, 5 * desired, info)


class Counting(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


class Bonus(BitFlipEnv):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation, reward + 100 * terminated, terminated, *rest


_SUITED = lambda: [Reach(), Reach()], Reach, lambda: SyncVectorEnv([BitFlipEnv] * 2)


def make(env, setting="future"):
    return goals.make_hindsight(setting, env, specs.from_space(OBSERVED))


def one_step(achieved, desired, next_desired, reward):
    def observed(goal):
        return {"achieved_goal": np.float32([[achieved]]), "desired_goal": np.float32([[goal]])}

    yes = np.ones((1, 1), bool)
    outcome = {"reward": reward * yes, "terminated": ~yes, "valid": yes}
    return {"observation": observed(desired), "next_observation": observed(next_desired), **outcome}


class GoalsTest(parameterized.TestCase):
    def test_relabelling_leaves_the_live_task_alone(self):
        env = Continuing()
        given = env.observation_space, env.action_space
        pool = tfpolicies.ReplayPool.for_transitions(*given, 10)
        pool.add_rollout(learners.Collector(tfpolicies.UniformPolicy(*given), env, 0).collect(9))
        goal, generator = env.goal.tolist(), env.np_random.bit_generator.state
        batch = pool.random_n_step_batch(64, 1, 0.9, 0, hindsight=make(env))
        gaps = batch["next_observation"]["achieved_goal"] - batch["observation"]["desired_goal"]
        np.testing.assert_array_equal(batch["reward"], np.hypot(*gaps.T) < 0.1)
        self.assertTrue(batch["reward"].any())
        self.assertEqual((env.goal.tolist(), env.np_random.bit_generator.state), (goal, generator))
        self.assertEqual(vars(env.task), {"successes": 0, "reached": []})
        self.assertNotIn("celebrated", vars(env))

    @parameterized.parameters(
        lambda: wrappers.TransformObservation(Reach(), shrink, OBSERVED),
        lambda: Counting(Shrinking(Reach())),
        lambda: [Reach(), Shrinking(Reach())],
        lambda: SyncVectorEnv([lambda: Shrinking(Reach())]),
        lambda: wrappers.vector.TransformObservation(SyncVectorEnv([Reach]), shrink),
        lambda: ShrinkingAndJudging(Continuing()),  # Its compute_terminated is the inner one.
    )
    def test_a_wrapper_that_changes_the_goals_is_refused(self, make_env):
        with self.assertRaisesRegex(ValueError, "(Shrinking|Transform).* changes the goals"):
            make(make_env())

    def test_functions_that_know_of_the_wrapper_are_taken(self):
        env = ShrinkingAndJudging(Reach())
        self.assertEqual(make(env).compute_reward, env.compute_reward)
        env, own = Shrinking(Reach()), tfpolicies.Hindsight(lambda *_: 0.0)
        self.assertIs(make(env, own), own)
        with self.assertRaisesRegex(ValueError, "changes the goals"):
            make(env, tfpolicies.Hindsight(env.unwrapped.compute_reward))

    def test_trying_a_wrapper_leaves_no_trace(self):
        env = Counting(Reach())
        env.reset(seed=0)
        make(env)
        self.assertEqual((env.steps, env.unwrapped.time), (0, 0))
        self.assertNotIn("step", vars(env.unwrapped))

    @parameterized.named_parameters(
        ("right", [0, 0], [0, 0], [0, 0], 1, None),
        ("a_goal_shown_late", [0, 0], [0, 0], [4, 4], 0, None),
        ("rounded_out_of_reach", [0.10000001, 0], [0, 0], [0, 0], 1, None),
        ("out_of_reach", [0.101, 0], [0, 0], [0, 0], 1, "such as 1, differ"),
        ("a_bonus", [0, 0], [0, 0], [0, 0], 101, "such as 101, differ.*hindsight=None"),
    )
    def test_rewards_are_compared(self, achieved, desired, next_desired, reward, message):
        found = goals.disagreement(make(Reach()), one_step(achieved, desired, next_desired, reward))
        self.assertRegex(str(found), message or "^None$")

    def test_endings_are_compared(self):
        ending = tfpolicies.Hindsight(Reach().compute_reward, Reach().compute_reward)
        self.assertIn("goes on", goals.disagreement(ending, one_step([0, 0], [0, 0], [4, 4], 1)))

    @parameterized.parameters(zip(_SUITED if suite.IS_LONG else _SUITED[:1]))
    def test_a_goal_task_suits_and_the_global_generators_stay(self, make_env):
        before = random.getstate(), np.random.get_state()
        self.assertTrue(goals.suits(make_env()))
        np.testing.assert_equal((random.getstate(), np.random.get_state()), before)

    @parameterized.parameters(
        (lambda: Bonus(4), "such as 100, differ"),
        (lambda: Shrinking(Reach()), "changes the goals"),
        (lambda: wrappers.NormalizeReward(Reach()), "NormalizeReward rescales"),
    )
    def test_one_that_only_looks_so_says_why_not(self, make_env, cause):
        notices.warn_once.cache_clear()
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            self.assertFalse(goals.suits(make_env()))
        self.assertRegex(logs.output[-1], f"Training without hindsight.*{cause}")

    @suite.long
    def test_so_does_one_in_processes(self):
        env = self.enter_context(contextlib.closing(Processes(BitFlipEnv, 2)))
        self.assertTrue(goals.suits(env))

    def test_a_task_without_goals_is_not_even_reset(self):
        env = CountingEnv()
        env.reset = lambda **_: self.fail("It was reset.")
        self.assertFalse(goals.suits(env))


if __name__ == "__main__":
    absltest.main()
