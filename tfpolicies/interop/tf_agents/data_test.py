"""Specs, environments and trajectories between the two libraries, and the import checks."""

import json
import os
import subprocess
import sys
import tempfile

import gym
import gymnasium
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment, gym_wrapper, utils
from tf_agents.policies import py_tf_eager_policy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType

import tfpolicies
from tfpolicies import networks, specs
from tfpolicies.interop import tf_agents
from tools import suite


class SpecsTest(parameterized.TestCase):
    def test_agrees_with_the_gym_wrapper_of_tf_agents(self):
        old = gym.spaces
        space = old.Dict(
            box=old.Tuple([old.Box(np.float32([0, -1]), np.float32([1, 2])), old.Discrete(3)]),
            flags=old.MultiBinary(3),
            image=old.Box(0, 255, (4, 4, 1), np.uint8),
        )
        ours = tensor_spec.to_array_spec(tf_agents.as_tensor_spec(space))
        self.assertEqual(ours, gym_wrapper.spec_from_gym_space(space))

    @parameterized.parameters(
        (spaces.Box(-2, 2, (2, 3)),),
        (spaces.Box(-np.inf, np.inf, (2,), np.float64),),
        (spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 1])),),
        (spaces.Box(0, 255, (4, 4), np.uint8),),
        (spaces.Discrete(4, start=-2),),
        (spaces.MultiDiscrete([2, 5]),),
        (specs.Spec((2,), bool, kind="binary"),),
    )
    def test_round_trip(self, space):
        nest = {"a": (space,)}
        converted = tf_agents.as_tensor_spec(nest, "action")
        self.assertEqual(converted["a"][0].name, "action/a/0")
        self.assertEqual(specs.from_space(converted), specs.from_space(nest))

    @parameterized.parameters(
        (spaces.Box(0, 255, (4, 4), np.uint8),),
        (spaces.Box(-1, 1, (2,), np.float16),),
        (spaces.MultiBinary(3),),
        (spaces.MultiDiscrete([2, 5]),),
    )
    def test_tf_agents_can_sample_it_to_build_a_network(self, space):
        sample = tensor_spec.sample_spec_nest(tf_agents.as_tensor_spec(space), outer_dims=[50])
        self.assertTrue(specs.from_space(space).contains(sample.numpy()))


class Counter(gymnasium.Env):
    """Counts up from `start` in one reused buffer, and ends after `length` steps."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, length=2, truncates=False, start=0):
        self._length, self._truncates, self._start = length, truncates, start
        self._count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self._count[0] = self._start
        return self._count, {}

    def step(self, action):
        self._count += 1
        over = self._count[0] == self._start + self._length
        flags = over and not self._truncates, over and self._truncates
        return self._count, float(self._count[0]), *flags, {"count": int(self._count[0])}


class OldCounter(gym.Env):
    """The API before seeds were given to `reset`. Its observation looks like `(x, info)`."""

    observation_space = gym.spaces.Tuple(
        [gym.spaces.Discrete(9), gym.spaces.Dict(key=gym.spaces.Discrete(9))]
    )
    action_space = gym.spaces.Discrete(2)

    def seed(self, seed=None):
        self._seed = seed

    def reset(self):
        return 0, {"key": self._seed}

    def step(self, action):
        return (1, {"key": self._seed}), 1, {0: False, 1: True}[action], {}


class EnvironmentTest(parameterized.TestCase):
    @parameterized.parameters((False, 0), (True, 1))
    def test_five_values(self, truncates, discount):
        env = tf_agents.as_py_environment(Counter(2, truncates))
        steps = [env.reset(), *(env.step([0.0]) for _ in range(4))]
        self.assertEqual([step.step_type for step in steps], [0, 1, 2, 0, 1])
        self.assertEqual([step.observation[0] for step in steps], [0, 1, 2, 0, 1])
        self.assertEqual([step.reward for step in steps], [0, 1, 2, 0, 1])
        self.assertEqual([step.discount for step in steps], [1, 1, discount, 1, 1])
        self.assertEqual(env.get_info(), {"count": 1})

    @parameterized.parameters((0, 1), (1, 0))
    def test_four_values(self, action, discount):
        env = tf_agents.as_py_environment(gym.wrappers.TimeLimit(OldCounter(), 1), seed=5)
        self.assertEqual(env.reset().observation, (0, {"key": 5}))
        step = env.step(np.array(action))
        self.assertEqual((step.step_type, step.discount), (StepType.LAST, discount))

    @parameterized.product(library=(gym, gymnasium), name=("MountainCar-v0", "Pendulum-v1"))
    def test_real_environments(self, library, name):
        env = tf_agents.as_py_environment(library.make(name), seed=3)
        first = env.reset().observation
        expected = library.make(name).reset(seed=3)
        np.testing.assert_array_equal(first, expected if library is gym else expected[0])
        self.assertFalse(np.array_equal(env.reset().observation, first))
        utils.validate_py_environment(env, episodes=1)

    def test_a_reused_reward_and_info_are_copied(self):
        inner, info = Counter(3), {}
        step = inner.step

        def reusing(action):
            count, _, terminated, truncated, _ = step(action)
            info["count"] = count
            return count, count, terminated, truncated, info

        inner.step = reusing
        env = tf_agents.as_py_environment(inner)
        env.reset()
        kept = [(env.step([0.0]), env.get_info()) for _ in range(3)]
        self.assertEqual([each.reward for each, _ in kept], [1, 2, 3])
        self.assertEqual([each["count"][0] for _, each in kept], [1, 2, 3])

    def test_normalize_observation_is_named(self):
        with self.assertRaisesRegex(ValueError, "NormalizeObservation.*normalize=True"):
            tf_agents.as_py_environment(gymnasium.wrappers.NormalizeObservation(Counter()))

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "expected a Gymnasium"):
            tf_agents.as_py_environment("CartPole-v1")
        with self.assertRaisesRegex(TypeError, "BatchedPyEnvironment"):
            tf_agents.as_py_environment(gymnasium.vector.SyncVectorEnv([Counter]))
        env = tf_agents.as_py_environment(Counter())
        env.reset()
        with self.assertRaisesRegex(ValueError, "action: expected one value"):
            env.step(np.zeros((2, 1)))


class ReplayTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.policy = tfpolicies.ActorPolicy(
            Counter.observation_space, Counter.action_space, networks.MLP((4,))
        )
        self.wrapped = tf_agents.as_tf_policy(self.policy, emit_log_probability=True)
        self.fields = tf_agents.replay_fields(self.wrapped.collect_data_spec)

    def test_live_and_from_a_buffer(self):
        counters = [Counter(2), Counter(3, truncates=True, start=100)]
        envs = list(map(tf_agents.as_py_environment, counters))
        env = TFPyEnvironment(BatchedPyEnvironment(envs, multithreading=False))
        live, later = (tfpolicies.ReplayPool(self.fields, 100) for _ in range(2))
        buffer = TFUniformReplayBuffer(self.wrapped.collect_data_spec, 2, 100)
        observers = [tf_agents.ReplayObserver(live), buffer.add_batch]
        driver = dynamic_step_driver.DynamicStepDriver(env, self.wrapped, observers, num_steps=20)
        (tf.function(driver.run) if suite.IS_LONG else driver.run)()
        tf_agents.ReplayObserver(later)(buffer.gather_all())

        rows = live.last_n_batch(100)
        np.testing.assert_equal(later.last_n_batch(100), rows)
        self.assertLen(live, np.sum(~buffer.gather_all().is_boundary()[:, :-1]))
        following = rows["next_observation"][:, 0]
        np.testing.assert_array_equal(following, rows["observation"][:, 0] + 1)
        np.testing.assert_array_equal(rows["reward"], following)
        np.testing.assert_array_equal(rows["terminated"], following == 2)
        np.testing.assert_array_equal(rows["truncated"], following == 103)
        scores = self.policy.log_probs(rows["observation"], rows["action"], info=rows["info"])
        np.testing.assert_allclose(scores, rows["log_prob"], atol=1e-4)
        windows = live.random_sequence_batch(50, 3, seed=0)
        np.testing.assert_array_equal(np.diff(windows["reward"]), windows["valid"][:, 1:])

    @parameterized.parameters((1, []), (2, [1, 1]), (3, [1, 2, 3, 1, 2]))
    def test_a_reset_from_outside_joins_no_episodes(self, steps, rewards):
        pool = tfpolicies.ReplayPool({"reward": self.fields["reward"]}, 100)
        env = tf_agents.as_py_environment(Counter(3))
        policy = py_tf_eager_policy.PyTFEagerPolicy(self.wrapped)
        driver = py_driver.PyDriver(
            env, policy, [tf_agents.ReplayObserver(pool)], max_steps=steps,
            end_episode_on_boundary=False,
        )  # fmt: skip
        for _ in range(2):
            driver.run(env.reset())
        rows = pool.last_n_batch(100, episode_indices=True)
        np.testing.assert_array_equal(rows["reward"], rewards)
        np.testing.assert_array_equal(rows["episode_index_forwards"], rows["reward"] - 1)

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "expected a TF-Agents Trajectory"):
            tf_agents.replay_fields(self.wrapped.time_step_spec)
        pool = tfpolicies.ReplayPool({"rewards": specs.Spec()}, 5)
        steps = tensor_spec.zero_spec_nest(self.wrapped.collect_data_spec, [1, 2])
        with self.assertRaisesRegex(ValueError, "rows/rewards is missing"):
            tf_agents.ReplayObserver(pool)(steps)


# Runs here, with the flag, and in a process without it.
NUMBERS = """
import keras, numpy as np, tensorflow as tf, tfpolicies
from tfpolicies import heads, networks
from tfpolicies.specs import Spec

keras.utils.set_random_seed(0)
action = {"arm": Spec((2,), low=-1, high=1), "gear": Spec((), int, 0, 2, "discrete")}
head = {"arm": heads.Flow(hidden_sizes=(4,))}
policy = tfpolicies.ActorPolicy(Spec((3,)), action, networks.Recurrent(4), head)
observations = np.linspace(-1, 1, 6, dtype="f").reshape(2, 3)
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(policy.act(observations, seed=0).log_prob)
keras.optimizers.Adam(0.1).apply(
    tape.gradient(loss, policy.trainable_variables), policy.trainable_variables
)
tfpolicies.save(policy, directory + "/policy.keras")
policy = tfpolicies.load(directory + "/policy.keras")
numbers = [x.numpy().tolist() for x in tf.nest.flatten(policy.act(observations, seed=1))]
"""

WITHOUT_FLAG = """
import json, os, sys

def failure():
    try:
        from tfpolicies.interop.tf_agents import as_tf_policy
    except ImportError as error:
        return str(error)

sys.modules["tf_agents"] = None  # As if it were not installed.
import tfpolicies.interop
report = {"missing": failure(), "light": "tensorflow" not in sys.modules}
del sys.modules["tf_agents"]
report["unset"] = failure()
if len(sys.argv) > 1:  # The rest starts TensorFlow.
    directory = sys.argv[1]
    exec(sys.argv[2])
    report.update(keras=tf.keras.layers.Layer.__module__, numbers=numbers)
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    report["late"] = failure()
print(json.dumps(report))
"""


class FlagTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path[1:])}
        env["PYTHONPATH"] += os.pathsep + os.path.dirname(os.path.dirname(tfpolicies.__file__))
        del env["TF_USE_LEGACY_KERAS"]
        directory = cls.enter_context(tempfile.TemporaryDirectory())
        command = [sys.executable, "-c", WITHOUT_FLAG, *suite.cases([], [directory, NUMBERS])]
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
        cls.report = json.loads(output.splitlines()[-1])

    def test_the_package_alone_needs_nothing(self):
        self.assertTrue(self.report["light"])

    def test_errors_say_what_to_do(self):
        self.assertIn("pip install --no-deps tf-agents==0.19.0", self.report["missing"])
        self.assertIn("export TF_USE_LEGACY_KERAS=1", self.report["unset"])

    @suite.long
    def test_a_flag_that_is_set_too_late_is_named(self):
        self.assertIn("set too late", self.report["late"])

    @suite.long
    def test_the_library_gives_the_same_numbers_with_and_without_the_flag(self):
        self.assertStartsWith(self.report["keras"], "keras.")
        self.assertStartsWith(tf.keras.layers.Layer.__module__, "tf_keras.")
        scope = {"directory": self.create_tempdir().full_path}
        exec(NUMBERS, scope)
        self.assertEqual(scope["numbers"], self.report["numbers"])


if __name__ == "__main__":
    absltest.main()
