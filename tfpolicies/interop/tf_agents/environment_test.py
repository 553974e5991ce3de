"""A `PyEnvironment` under our learners, and a latent policy's decoder inside one."""

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tf_agents import agents, environments, specs, trajectories
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import tfpolicies
from tfpolicies import heads, learners, networks
from tfpolicies.environments import adapters
from tfpolicies.interop import tf_agents
from tools import suite

LINE = spaces.Box(-1, 1, (1,))


class Cards(environments.PyEnvironment):
    """Action 0 draws a card and earns 1. Action 1 stops."""

    def observation_spec(self):
        return {"cards": specs.BoundedArraySpec((1,), np.int32, minimum=0)}

    def action_spec(self):
        return specs.BoundedArraySpec((), np.int32, 0, 1)

    def _reset(self):
        self.cards = np.zeros(1, np.int32)
        return trajectories.restart({"cards": self.cards})

    def _step(self, action):
        assert action.dtype == np.int32
        if action:
            return trajectories.termination({"cards": self.cards}, 0.0)
        self.cards += 1  # It reuses its buffer.
        return trajectories.transition({"cards": self.cards}, 1.0, discount=0.9)


def cards():
    return environments.TimeLimit(Cards(), 3)


class PyEnvironmentTest(absltest.TestCase):
    def test_a_discount_of_zero_terminates_and_a_time_limit_truncates(self):
        env = adapters.adapt(cards())
        env.reset(0)
        steps = [env.step(np.int64(action)) for action in (0, 1, 0, 0, 0)]
        self.assertEqual([each.next_observation["cards"][0] for each in steps], [1, 1, 1, 2, 3])
        self.assertEqual([each.terminated for each in steps], [0, 1, 0, 0, 0])
        self.assertEqual([each.truncated for each in steps], [0, 0, 0, 0, 1])

    def test_evaluate(self):
        policy = tfpolicies.ConstantPolicy({"cards": spaces.Box(0, 9, (1,))}, spaces.Discrete(2), 0)
        self.assertEqual(learners.evaluate(policy, cards(), 2).tolist(), [3, 3])

    @suite.long
    def test_ppo_learns(self):
        learner = learners.for_env([cards(), cards()], 3000, rollout_steps=128)
        learner.learn(3000, callbacks=[learners.Evaluation(cards(), every=3000, episodes=1)])
        self.assertEqual(learner.history[-1]["eval_return"], 3)

    def test_a_batched_or_shared_one_is_refused(self):
        batched, env = environments.BatchedPyEnvironment([cards()]), cards()
        self.addCleanup(batched.close)
        for given in (batched, environments.TFPyEnvironment(cards())):
            self.assertRaisesRegex(TypeError, "which is batched", adapters.adapt, given)
        self.assertRaisesRegex(ValueError, "same one twice", adapters.adapt, [env, env])


class Follow(gymnasium.Env):
    """Seven steps, each paid by how near the action is to the episode's goal."""

    observation_space = action_space = LINE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.played = np.float32(self.np_random.choice([-0.5, 0.5], 1)), []
        return self.goal, {}

    def step(self, action):
        self.played.append(action[0])
        return self.goal, -abs(action[0] - self.goal[0]), False, len(self.played) == 7, {}


def latent_policy(torso=None, decoder_torso=None, **options):
    """Its decoder plays about the latent itself."""
    keras.utils.set_random_seed(0)
    head = heads.Gaussian(scale="global", init_scale=0.5)
    encoder = tfpolicies.ActorPolicy(LINE, LINE, torso or networks.MLP((8,)), head, normalize=False)
    decoder = tfpolicies.ActorPolicy(
        {"observation": LINE, "latent": LINE}, LINE, decoder_torso or networks.MLP(()),
        heads.Deterministic(), observation_keys=["latent"],
    )  # fmt: skip
    decoder.head.dense.kernel.assign(np.ones(decoder.head.dense.kernel.shape))
    return tfpolicies.LatentPolicy(encoder, decoder, hold=3, **options)


class DecodingTest(parameterized.TestCase):
    def test_a_step_plays_what_the_whole_policy_would(self):
        policy, task = latent_policy(decoder_torso=networks.Recurrent(2)), Follow()
        env = tf_agents.as_py_environment(task, seed=0, latent_policy=policy)
        for _ in range(2):
            seen, state, wanted = env.reset().observation, None, []
            for index in range(7):
                step = policy.act(seen, state, seed=index)
                state = step.state
                wanted.append(step.action[0])
                if step.info["drawn"]:
                    last = env.step(step.info["latent"].numpy())
                    paid = -np.abs(np.array(task.played[index:]) - seen).sum()
                    self.assertAlmostEqual(last.reward, paid, places=5)
            np.testing.assert_allclose(task.played, wanted, atol=1e-6)
            self.assertTrue(last.is_last() and last.discount == 1)

    def test_an_encoder_that_would_act_otherwise_is_refused(self):
        for policy, message in (
            (latent_policy(mode="mean"), "mode='mean'"),
            (latent_policy(prior=networks.Prior([()])), "its prior"),
            (latent_policy(networks.Recurrent(2)), "recurrent encoder"),
            (latent_policy().encoder, "expected a LatentPolicy"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                tf_agents.as_py_environment(Follow(), latent_policy=policy)

    @suite.long
    def test_ppo_trains_the_encoder(self):
        policy = latent_policy()
        env = tf_agents.as_py_environment(Follow(), seed=0, latent_policy=policy)
        env = environments.TFPyEnvironment(env)
        agent = agents.PPOClipAgent(
            env.time_step_spec(), env.action_spec(), tf.keras.optimizers.legacy.Adam(1e-2),
            tf_agents.as_actor_network(policy.encoder), ValueNetwork(env.observation_spec()),
            importance_ratio_clipping=0.2, num_epochs=5, normalize_observations=False,
        )  # fmt: skip
        tf_agents.check_agent(agent)
        buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, 200)
        driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=90)
        collect, train = tf.function(driver.run), tf.function(agent.train)
        self.assertLess(learners.evaluate(policy, Follow(), 10).mean(), -3)
        for _ in range(12):
            collect()
            train(buffer.gather_all())
            buffer.clear()
        self.assertGreater(learners.evaluate(policy, Follow(), 10).mean(), -1)


if __name__ == "__main__":
    absltest.main()
