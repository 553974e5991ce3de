"""Training and resuming under wrappers that keep running statistics."""

import pathlib
import tempfile

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies._system import notices
from tfpolicies.environments.statistics import Statistics
from tfpolicies.learners import checkpoint
from tools import suite


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


def normalized():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(pendulum()))


def normalized_vector():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([pendulum] * 2))
    return wrappers.vector.NormalizeReward(env)


_NORMALIZED = (
    normalized,
    lambda: [normalized(), normalized()],
    normalized_vector,
    lambda: SyncVectorEnv([normalized] * 2),
)


class Fading(gymnasium.RewardWrapper):
    """State of a kind that no checkpoint knows."""

    scale = 1.0

    def reward(self, reward):
        self.scale *= 0.9
        return reward * self.scale


class Idle(learners.Learner):
    def iterate(self):
        self.collect(12)
        return {}


class StatisticsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        notices.warn_once.cache_clear()
        env = pendulum()
        self.policy = tfpolicies.ActorPolicy(
            env.observation_space, env.action_space, networks.MLP(())
        )
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "run.zip")

    def train(self, env):
        learner = Idle(self.policy, env).learn(1)
        learner.save(self.path)
        return learner

    @parameterized.parameters(zip(_NORMALIZED if suite.IS_LONG else _NORMALIZED[:1]))
    def test_a_new_run_and_a_stored_one_are_refused(self, make):
        refused = Idle(self.policy, make())
        refused.save(self.path)
        for learner in (refused, Idle(self.policy, make()).restore(self.path)):
            with self.assertRaisesRegex(ValueError, "NormalizeObservation.*export.*normalize=True"):
                learner.learn(1)

    def test_a_run_with_scaled_rewards_resumes_exactly(self):
        first = self.train(wrappers.NormalizeReward(pendulum()))
        resumed = Idle(self.policy, wrappers.NormalizeReward(pendulum())).restore(self.path)
        np.testing.assert_equal(resumed.collect(9), first.collect(9))

    @parameterized.parameters(*_NORMALIZED)
    def test_it_is_found_in_every_kind_of_environment(self, make):
        with self.assertRaisesRegex(ValueError, "NormalizeObservation"):
            Statistics(make()).require_raw_observations()

    def test_a_stored_run_goes_on_once_its_statistics_are_fixed(self):
        env, fixed = (wrappers.NormalizeObservation(pendulum()) for _ in range(2))
        Idle(self.policy, env).save(self.path)
        fixed.update_running_mean = False
        Idle(self.policy, fixed).restore(self.path).learn(1)
        np.testing.assert_equal(vars(fixed.obs_rms), vars(env.obs_rms))

    def test_statistics_are_kept_when_the_episodes_restart(self):
        env, fresh = (wrappers.vector.NormalizeReward(SyncVectorEnv([pendulum] * 2)) for _ in "ab")
        self.train(env)
        state = checkpoint.read(self.path)
        state["collector"]["history"] = None  # As after a long run.
        checkpoint.write(self.path, state)
        Idle(self.policy, fresh).restore(self.path)
        self.assertEqual(vars(fresh.return_rms), vars(env.return_rms))

    @suite.long
    def test_a_checkpoint_without_them_warns(self):
        self.train(pendulum())
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            Idle(self.policy, wrappers.NormalizeReward(pendulum())).restore(self.path)
        self.assertRegex("".join(logs.output), "NormalizeReward cannot be restored")

    def test_other_state_shows_in_the_replayed_rewards(self):
        self.train(Fading(pendulum()))
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            Idle(self.policy, Fading(pendulum())).restore(self.path)
        self.assertRegex(logs.output[0], "other rewards")

    @suite.long
    def test_wrappers_in_other_processes(self):
        self.train(pendulum())
        env = AsyncVectorEnv([normalized] * 2)
        self.addCleanup(env.close)
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            learner = Idle(self.policy, env).restore(self.path)
        self.assertRaisesRegex(ValueError, "NormalizeObservation", learner.learn, 1)
        self.assertRegex(logs.output[-1], "NormalizeReward cannot be restored")


if __name__ == "__main__":
    absltest.main()
