"""Vector environments: evaluation, lists of them, and final observations as arrays."""

import functools

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.environments import adapters
from tfpolicies.testing import CountingEnv
from tools import suite


class _Random(CountingEnv):
    """Lasts 1 to 9 steps by its seed, pays the action, and succeeds if that length is odd."""

    def _begin(self):
        self._length = int(self.np_random.integers(1, 10))
        return super()._begin()

    def step(self, action):
        observation, _, ended, *_ = super().step(action)
        info = {"cost": 2.0, "is_success": ended and self._length % 2 == 1}
        return observation, 1.0 + action, ended, False, info


class _Simulator(gymnasium.vector.VectorEnv):
    """Counts to 2 and to 3, all in arrays, as simulators on accelerators do."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    num_envs, final_rows = 2, slice(None)
    single_observation_space = spaces.Dict(clock=spaces.Dict(time=spaces.Box(0, 9, (1,))))
    single_action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros((2, 1), np.float32)
        return {"clock": {"time": self.time}}, {}

    def step(self, actions):
        last = self.time + 1
        ended = last[:, 0] == [2, 3]
        self.time = np.where(ended[:, None], 0, last)
        info = {"final_obs": {"clock": {"time": last[self.final_rows]}, "_clock": ended}}
        return {"clock": {"time": self.time}}, np.ones(2), np.zeros(2, bool), ended, info


def _counting(lengths, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([functools.partial(CountingEnv, n) for n in lengths], autoreset_mode=mode)


@functools.cache
def _actor(has_memory=False):
    keras.utils.set_random_seed(0)
    env = CountingEnv()
    if not has_memory:
        return tfpolicies.CompiledPolicy(
            tfpolicies.ConstantPolicy(env.observation_space, env.action_space), 3
        )
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.Recurrent(4))
    policy.set_weights(
        [np.random.default_rng(1).normal(size=x.shape) for x in policy.get_weights()]
    )
    return policy


class EvaluationTest(parameterized.TestCase):
    @parameterized.product(mode=list(AutoresetMode), has_memory=suite.cases([False], [True]))
    def test_a_vector_plays_the_episodes_that_one_environment_does(self, mode, has_memory):
        play = functools.partial(learners.play_episodes, _actor(has_memory), episodes=8, seed=5)
        together = play(SyncVectorEnv([_Random] * 3, autoreset_mode=mode))
        np.testing.assert_equal(together.to_dict(), play(_Random()).to_dict())
        np.testing.assert_array_equal(together["info"]["cost"], 2 * together["length"])
        np.testing.assert_array_equal(together["is_success"], together["length"] % 2)

    def test_short_episodes_count_no_more_than_long_ones(self):
        returns = learners.evaluate(_actor(), _counting([1, 20]), 6)
        np.testing.assert_array_equal(returns, [1, 20] * 3)

    def test_cuts(self):
        with self.assertLogs(level="WARNING") as logs:
            returns = learners.evaluate(_actor(), _counting([2, 99]), 9, max_steps=4, max_cut=2)
        np.testing.assert_array_equal(returns, [2, 4, 2, 4])
        self.assertRegex("".join(logs.output), "Episode 2 did not end.*2 of 4 episodes were cut")

    @suite.long
    def test_the_callback_and_a_list_of_vectors_in_training(self):
        make = functools.partial(gymnasium.make_vec, "CartPole-v1")
        learner = learners.for_env([make(5), make(3, "sync")], 30_000)
        learner.learn(30_000, callbacks=[learners.Evaluation(make(16), 30_000)])
        self.assertGreater(learner.history[-1]["eval_return"], 200)


class AdaptersTest(absltest.TestCase):
    def test_for_env_refuses_a_mask_that_its_policy_would_not_see(self):
        taxi = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
        with self.assertRaisesRegex(ValueError, "offers an action mask"):
            learners.for_env(gymnasium.make_vec(taxi, 2))

    def test_a_list_of_vectors_gives_true_steps_and_replays(self):
        def make():
            modes = zip([[2, 3], [4], [1, 2, 5]], AutoresetMode)
            return adapters.adapt([_counting(*each) for each in modes])

        env, ends = make(), [[] for _ in range(6)]
        env.reset(0)
        for _ in range(7):
            before, first = env.observation, env.first
            step = env.step(np.zeros(6, np.int64))
            np.testing.assert_array_equal((step.next_observation - before)[step.valid], 1)
            np.testing.assert_array_equal(first[step.valid], before[step.valid, 0] == 0)
            for member in np.flatnonzero(step.terminated):
                ends[member].append(step.next_observation[member, 0])
        self.assertEqual(list(map(set, ends)), [{2}, {3}, {4}, {1}, {2}, {5}])
        self.assertLen(env.take_endings(), sum(map(len, ends)))
        again = make()
        again.reset(1)
        self.assertTrue(again.replay(env.history()))
        np.testing.assert_array_equal(again.observation, env.observation)

    def test_each_vector_gets_its_own_rows_of_the_action(self):
        env = adapters.adapt([SyncVectorEnv([_Random] * count) for count in (1, 3)])
        env.reset(0)
        np.testing.assert_array_equal(env.step(np.array([1, 0, 0, 1])).reward, [2, 1, 1, 2])

    def test_lists_that_are_refused(self):
        vector = _counting([2])
        with self.assertRaisesRegex(TypeError, "cannot be among single ones"):
            adapters.adapt([vector, CountingEnv()])
        with self.assertRaisesRegex(ValueError, "the same one twice"):
            adapters.adapt([vector, gymnasium.vector.VectorWrapper(vector)])
        with self.assertRaisesRegex(ValueError, "env/1: expected the spaces"):
            adapters.adapt([vector, _Simulator()])

    def test_final_observations_as_a_dict_of_arrays(self):
        env = adapters.adapt(simulator := _Simulator())
        env.reset(0)
        times = [env.step(np.zeros(2, int)).next_observation["clock"]["time"] for _ in range(5)]
        np.testing.assert_array_equal(np.hstack(times), [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]])
        simulator.final_rows = slice(1)
        with self.assertRaisesRegex(ValueError, r"final_obs.*clock/time: expected shape \(2, 1\)"):
            env.step(np.zeros(2, int))


if __name__ == "__main__":
    absltest.main()
