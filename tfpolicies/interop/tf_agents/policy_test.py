"""Runs `as_tf_policy` with TF-Agents' drivers, buffers, wrappers and savers."""

import collections

import gym
import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tf_agents import policies
from tf_agents.drivers import dynamic_episode_driver, dynamic_step_driver, py_driver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment, suite_gym
from tf_agents.policies import greedy_policy, py_tf_eager_policy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import StepType, TimeStep, policy_step, time_step
from tf_agents.utils import common

import tfpolicies
from tfpolicies import heads, networks
from tfpolicies.interop import tf_agents
from tools import suite

BOX = spaces.Box(-1, 1, (2,))


class Garage(gymnasium.Env):
    """Three steps of a nested, masked action. Nothing is legal after the last one."""

    observation_space = spaces.Dict(x=BOX, action_mask=spaces.Dict(gear=spaces.MultiBinary(3)))
    action_space = spaces.Dict(arm=BOX, gear=spaces.Discrete(3), lamps=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action):
        if not self.action_space.contains(action) or not self._mask[action["gear"]]:
            raise ValueError(f"Illegal action {action}.")
        self._time += 1
        return self._observe(), 1.0, self._time == 3, False, {}

    def _observe(self):
        self._mask = self.np_random.permutation([0, 1, 1]) * (self._time < 3)
        return {"x": self.np_random.uniform(-1, 1, 2), "action_mask": {"gear": self._mask}}


def actor(torso=None, observation=Garage.observation_space, action=Garage.action_space, **options):
    return tfpolicies.ActorPolicy(observation, action, torso or networks.MLP((4,)), **options)


def recurrent():
    return actor(networks.Recurrent(4))


def latent():
    decoder = actor(observation={"observation": Garage.observation_space, "latent": BOX})
    return tfpolicies.LatentPolicy(actor(action=BOX, mask_key=None), decoder, hold=2)


POLICIES = {
    "flow": lambda: actor(head={"arm": heads.Flow(hidden_sizes=(4,))}),
    "recurrent": recurrent,
    "latent": latent,
    "smoothed": lambda: tfpolicies.SmoothedPolicy(recurrent()),
    "uniform": lambda: tfpolicies.UniformPolicy(Garage.observation_space, Garage.action_space),
    "constant": lambda: tfpolicies.ConstantPolicy(Garage.observation_space, Garage.action_space),
}


def garages():
    envs = [tf_agents.as_py_environment(Garage(), seed=seed) for seed in range(2)]
    return TFPyEnvironment(BatchedPyEnvironment(envs, multithreading=False))


def assert_close(actual, expected):
    for pair in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(*(np.asarray(each, float) for each in pair), atol=1e-4)


class PolicyTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.parameters(list(POLICIES) if suite.IS_LONG else ["latent", "constant"])
    def test_drivers_store_steps_that_rescore_exactly(self, name):
        policy, env = POLICIES[name](), garages()
        wrapped = tf_agents.as_tf_policy(policy, emit_log_probability=True)
        self.assertIsInstance(wrapped, policies.TFPolicy)
        buffer = TFUniformReplayBuffer(wrapped.collect_data_spec, 2, 20)
        driver = dynamic_step_driver.DynamicStepDriver(
            env, wrapped, [buffer.add_batch], num_steps=12
        )
        common.function(driver.run)()
        steps = buffer.gather_all()
        self.assertEqual(steps.step_type.shape, (2, 7))
        acted = ~steps.is_boundary()
        info = {key: steps.policy_info[key] for key in policy.info_spec} or None
        distribution, _ = policy.unroll(
            steps.observation, first=steps.is_first(), info=info, valid=acted
        )
        parts = policy_step.get_log_probability(steps.policy_info)
        self.assertCountEqual(parts, ["arm", "gear", "lamps"])
        assert_close(sum(parts.values())[acted], distribution.log_prob(steps.action)[acted])

    @parameterized.parameters(list(POLICIES) if suite.IS_LONG else ["flow", "smoothed"])
    def test_agrees_with_act_and_resets_on_first(self, name):
        policy = POLICIES[name]()
        wrapped = tf_agents.as_tf_policy(policy, emit_log_probability=True)
        start = garages().reset()
        state = wrapped.action(start, wrapped.get_initial_state(2)).state
        now = start._replace(step_type=tf.constant([0, 1]))
        step = wrapped.action(now, state, seed=7)
        cleared = tf.nest.map_structure(lambda x: tf.stack([tf.zeros_like(x[0]), x[1]]), state)
        expected = policy.act(now.observation, cleared, seed=7)
        assert_close((step.action, step.state), (expected.action, expected.state))
        assert_close({key: step.info[key] for key in expected.info}, expected.info)
        assert_close(sum(policy_step.get_log_probability(step.info).values()), expected.log_prob)

        step = greedy_policy.GreedyPolicy(wrapped).action(now, state)
        expected = policy.act(now.observation, cleared, deterministic=True)
        assert_close((step.action, step.state), (expected.action, expected.state))
        assert_close({key: step.info[key] for key in expected.info}, expected.info)

    @suite.long
    def test_a_sequence_is_a_run_of_steps(self):
        policy = latent()
        wrapped = tf_agents.as_tf_policy(policy)
        steps = tf.nest.map_structure(lambda x: tf.stack([x] * 3, 1), garages().reset())
        steps = steps._replace(step_type=tf.constant([[0, 1, 1], [0, 0, 1]]))
        seeds = np.arange(12).reshape(2, 3, 2)
        whole, state = wrapped.action(steps, wrapped.get_initial_state(2), seeds), None
        for time in range(3):
            now, part = tf.nest.map_structure(lambda x, t=time: x[:, t], (steps, whole.action))
            step = policy.act(now.observation, state, first=now.is_first(), seed=seeds[:, time])
            assert_close(part, step.action)
            state = step.state
        assert_close(whole.state, state)
        distributions = wrapped.distribution(steps, wrapped.get_initial_state(2)).action
        self.assertEqual(distributions["arm"].batch_shape, (2, 3))

    @parameterized.parameters(False, True)
    def test_seeds(self, traced):
        wrapped, now = tf_agents.as_tf_policy(actor(None, BOX, BOX)), time_step.restart(tf.ones(2))
        action = tf.function(wrapped.action) if traced else wrapped.action
        draw = lambda seed: tuple(action(now, seed=seed).action.numpy())
        self.assertEqual(draw(7), draw(7))
        self.assertEqual(draw(tf.constant([7, 0])), draw(7))
        self.assertNotEqual(draw(7), draw(8))
        self.assertNotEqual(draw(None), draw(None))

    def test_takes_the_hashed_seeds_of_wrapping_policies(self):
        wrapped = policies.EpsilonGreedyPolicy(tf_agents.as_tf_policy(actor(None, BOX, BOX)), 0.5)
        noisy = policies.gaussian_policy.GaussianPolicy(wrapped.wrapped_policy, scale=1e-9)
        now = time_step.restart(tf.ones([1, 2]), 1)
        assert_close(noisy.action(now, seed=3).action, noisy.action(now, seed=3).action)
        self.assertEqual(wrapped.action(now, seed=3).action.shape, (1, 2))

    def test_log_probability_is_exact_when_saturated(self):
        policy = actor(None, BOX, BOX)
        policy.head.dense.bias.assign([20.0, 20.0, 0.0, 0.0])
        wrapped = tf_agents.as_tf_policy(policy, emit_log_probability=True)
        step = wrapped.action(time_step.restart(tf.zeros([1, 2]), 1), seed=0)
        u = step.info["unsquashed"].numpy().astype(float).sum(axis=-2)
        expected = -0.5 * (u - 20) ** 2 - 0.5 * np.log(2 * np.pi) + 2 * np.log(np.cosh(u))
        assert_close(step.info["log_probability"], expected.sum(axis=-1))

    def test_distribution(self):
        policy, now = actor(), garages().reset()
        parts = tf_agents.as_tf_policy(policy).distribution(now).action
        action = tf.nest.map_structure(lambda part: part.sample(seed=2**200), parts)
        total = common.log_probability(parts, action, tf_agents.as_tensor_spec(policy.action_spec))
        assert_close(total, policy.log_probs(now.observation, action))
        assert_close(parts["gear"].entropy(), np.log([2, 2]))

    def test_an_empty_mask_is_an_error_until_the_episode_ends(self):
        wrapped, now = tf_agents.as_tf_policy(actor()), garages().reset()
        now.observation["action_mask"]["gear"] *= 0
        for step_type in (StepType.FIRST, StepType.MID):
            with self.assertRaisesRegex(ValueError, "allows no action"):
                wrapped.action(now._replace(step_type=tf.fill([2], step_type)))
        wrapped.action(now._replace(step_type=tf.fill([2], StepType.LAST)))

    @suite.long
    def test_episode_driver_and_python_driver(self):
        wrapped, seen = tf_agents.as_tf_policy(recurrent(), emit_info=False), []
        dynamic_episode_driver.DynamicEpisodeDriver(garages(), wrapped, [seen.append]).run()
        self.assertLen(seen, 4)
        self.assertEqual(seen[0].policy_info, ())
        env, seen = tf_agents.as_py_environment(Garage()), []
        in_python = py_tf_eager_policy.PyTFEagerPolicy(wrapped, use_tf_function=True)
        driver = py_driver.PyDriver(env, in_python, [seen.append], max_episodes=2)
        driver.run(env.reset(), in_python.get_initial_state(1))
        self.assertLen(seen, 8)

    def test_variables_update_and_checkpoint(self):
        source, target, restored = (actor(normalize=True) for _ in range(3))
        source.update_normalizer(tf.nest.map_structure(np.array, garages().reset().observation))
        wrapped, before = tf_agents.as_tf_policy(source), target.get_weights()
        self.assertLen(wrapped.variables(), len(source.variables))
        tf_agents.as_tf_policy(target).update(wrapped, tau=0.25)
        expected = [0.75 * old + 0.25 * new for old, new in zip(before, source.get_weights())]
        assert_close(target.get_weights(), expected)
        directory = self.create_tempdir().full_path
        common.Checkpointer(directory, policy=wrapped).save(0)
        common.Checkpointer(directory, policy=tf_agents.as_tf_policy(restored))
        assert_close(restored.get_weights(), source.get_weights())

    def test_policy_saver(self):
        policy = (
            tfpolicies.SmoothedPolicy(latent())
            if suite.IS_LONG
            else actor(None, action=BOX, mask_key=None)
        )
        directory = self.create_tempdir().full_path
        wrapped = tf_agents.as_tf_policy(policy, emit_log_probability=True)
        policies.PolicySaver(wrapped, seed=5).save(directory)
        loaded = py_tf_eager_policy.SavedModelPyTFEagerPolicy(
            directory, load_specs_from_pbtxt=True, batch_time_steps=False
        )
        now, state = garages().reset(), loaded.get_initial_state(2)
        assert_close(loaded.action(now, state), wrapped.action(now, state, seed=5))

    def test_specs_of_the_pipeline(self):
        Pair = collections.namedtuple("Pair", "b a")
        observed = Pair(tf.TensorSpec([2], tf.float64), tf.TensorSpec([]))
        action = [BoundedTensorSpec([2], tf.int8, 0, 1), BoundedTensorSpec([], tf.float64, 0, 1)]
        specs = {"time_step_spec": time_step.time_step_spec(observed), "action_spec": action}
        wrapped = tf_agents.as_tf_policy(actor(None, observed, action), **specs)
        observation = Pair(tf.zeros([2], tf.float64), tf.zeros([]))
        step = wrapped.action(TimeStep(tf.constant(0), 0.0, 1.0, observation))
        self.assertEqual([each.dtype for each in step.action], [tf.int8, tf.float64])
        with self.assertRaisesRegex(ValueError, "action/0: the policy has"):
            tf_agents.as_tf_policy(actor(None, observed, action[::-1]), **specs)

    def test_greedy_with_log_probability_in_a_suite_gym_environment(self):
        env = TFPyEnvironment(suite_gym.load("MountainCar-v0", max_episode_steps=3))
        policy, seen = actor(None, env.observation_spec(), env.action_spec()), []
        greedy = greedy_policy.GreedyPolicy(
            tf_agents.as_tf_policy(policy, emit_log_probability=True)
        )
        dynamic_episode_driver.DynamicEpisodeDriver(env, greedy, [seen.append]).run()
        self.assertEqual([float(each.policy_info.log_probability[0]) for each in seen], [0] * 4)

    def test_legacy_gym_spaces(self):
        old = gym.spaces
        space = old.Dict(
            a=old.Tuple([old.Box(-1, 2, (2,)), old.Discrete(3, start=-1)]),
            b=old.MultiDiscrete([2, 5]),
            c=old.MultiBinary(3),
        )
        for policy in (actor(None, space, space), tfpolicies.UniformPolicy(space, space)):
            action = tf.nest.map_structure(lambda x: x.numpy(), policy.actions(space.sample()))
            self.assertTrue(space.contains(action), action)


if __name__ == "__main__":
    absltest.main()
