"""Trains `as_critic_network` with the real agents, on rewards whose values are known."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose
from tf_agents import agents
from tf_agents.trajectories import StepType, Trajectory, time_step
from tf_agents.utils import common

import tfpolicies
from tfpolicies import heads, networks, values
from tfpolicies.interop import tf_agents
from tools import suite

BOX, ARM, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 4, (1,)), spaces.Discrete(3)
MASKED = spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(3))
ROWS = 128


def adam(rate=0.02):
    return tf.keras.optimizers.legacy.Adam(rate)


def mlp():
    return networks.MLP((16,), "tanh")


def specs(observation, action):
    observed = tf_agents.as_tensor_spec(observation)
    return time_step.time_step_spec(observed), tf_agents.as_tensor_spec(action)


def experience(observation, action, reward):
    """Episodes `[B, 2]` of one step each, so that an action's value is its reward."""
    types = tf.tile([[StepType.FIRST, StepType.LAST]], [ROWS, 1])
    observation, action = tf.nest.map_structure(tf.constant, (observation, action))
    reward = tf.constant(reward, tf.float32)
    return Trajectory(types, observation, action, (), types[:, ::-1], reward, 0 * reward)


def train(agent, batch, updates):
    agent.initialize()
    step = common.function(agent.train)
    for _ in range(updates):
        step(batch)


def actor_critic(kind, policy, critic):
    options = {"actor_optimizer": adam(0.003), "critic_optimizer": adam()}
    options |= {} if kind is agents.Td3Agent else {"alpha_optimizer": adam()}
    if kind is agents.CqlSacAgent:
        options |= dict(cql_alpha=0.01, num_cql_samples=2, include_critic_entropy_term=False,
                        use_lagrange_cql_alpha=False, random_seed=0)  # fmt: skip
    return kind(
        *specs(BOX, ARM),
        actor_network=tf_agents.as_actor_network(policy),
        critic_network=tf_agents.as_critic_network(critic),
        **options,
    )


class CriticTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.random = np.random.default_rng(0)
        self.x = self.random.uniform(-1, 1, (ROWS, 2, 2)).astype(np.float32)

    @parameterized.parameters(
        suite.cases(
            [(agents.Td3Agent, heads.Deterministic)],
            [(agents.SacAgent, heads.Gaussian), (agents.CqlSacAgent, heads.Gaussian)],
        )
    )
    def test_the_critic_learns_the_reward_and_the_actor_follows(self, kind, head):
        policy = tfpolicies.ActorPolicy(BOX, ARM, mlp(), head())
        critic = values.ActionValue(BOX, ARM, mlp(), normalize=True)
        agent = actor_critic(kind, policy, critic)
        tf_agents.check_agent(agent)
        action = self.random.uniform(0, 4, (ROWS, 2, 1)).astype(np.float32)
        reward = -0.25 * (action[..., 0] - 3) ** 2
        train(agent, experience(self.x, action, reward), 300)
        self.assertLess(np.abs(critic(self.x, action) - reward).mean(), 0.1)
        self.assertAlmostEqual(np.mean(policy.actions(self.x, deterministic=True)), 3, delta=0.4)

    @parameterized.parameters(
        suite.cases(
            [(heads.Gaussian, mlp), (heads.Categorical, mlp)],
            [
                (lambda: heads.Flow(hidden_sizes=(4,)), mlp),
                (heads.Deterministic, lambda: networks.Recurrent(8)),
            ],
        )
    )
    def test_cloning(self, head, torso):
        space, action = ARM, 2 + self.x[..., :1]
        if head is heads.Categorical:
            space, action = CHOICE, np.where(self.x[..., 0] > 0, 2, 1)
        policy = tfpolicies.ActorPolicy(BOX, space, torso(), head())
        network = tf_agents.as_actor_network(policy)
        agent = agents.BehavioralCloningAgent(*specs(BOX, space), network, adam(), num_outer_dims=2)
        train(agent, experience(self.x, action, np.zeros((ROWS, 2))), 200)
        greedy = policy.actions(self.x[:, 0], deterministic=True)
        self.assertLess(np.abs(greedy - action[:, 0]).mean(), 0.1)

    @parameterized.parameters(suite.cases([False], [True]))
    def test_dqn_under_a_mask(self, recurrent):
        torso = networks.Recurrent(8) if recurrent else mlp()
        critic = values.DiscreteActionValues(MASKED, CHOICE, torso, dueling=True)
        given = *specs(MASKED, CHOICE), tf_agents.as_critic_network(critic), adam()
        with self.assertRaisesRegex(ValueError, "would take illegal actions"):
            tf_agents.check_agent(agents.DqnAgent(*given))
        split = lambda observation: (observation, observation["action_mask"])
        agent = agents.DqnAgent(*given, observation_and_action_constraint_splitter=split)
        tf_agents.check_agent(agent)
        mask = np.tile(
            np.int32([[1, 1, 0], [0, 0, 0]]), (ROWS, 1, 1)
        )  # Nothing is legal at the end.
        action = self.random.integers(0, 2, (ROWS, 2))
        reward = self.x[..., 0] * (2 * action - 1)
        train(agent, experience({"x": self.x, "action_mask": mask}, action, reward), 200)

        first = {"x": self.x[:, 0], "action_mask": mask[:, 0]}
        assert_allclose(critic(first)[:, 1], self.x[:, 0, 0], atol=0.15)
        ours = tfpolicies.QPolicy(critic).act(first, deterministic=True)
        start = time_step.restart(tf.nest.map_structure(tf.constant, first), ROWS)
        theirs = agent.policy.action(start, agent.policy.get_initial_state(ROWS))
        np.testing.assert_array_equal(ours.action, theirs.action)
        assert_allclose(ours.state, theirs.state, atol=1e-6)

    def test_a_state_value_has_the_batch_shape_and_its_regularisers(self):
        layer = keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        critic = values.StateValue(BOX, layer)
        network = tf_agents.as_critic_network(critic)
        assert_allclose(network(self.x)[0], critic(self.x))
        self.assertLen(network.losses, 2)
        policy = tf_agents.as_actor_network(tfpolicies.ActorPolicy(BOX, ARM, mlp()))
        agent = agents.PPOClipAgent(
            *specs(BOX, ARM), adam(), policy, network, normalize_observations=False
        )
        step = agent.collect_policy.action(time_step.restart(tf.constant(self.x[:, 0]), ROWS))
        self.assertEqual(step.action.shape, (ROWS, 1))
        self.assertRaisesRegex(ValueError, "critic: it never reads", tf_agents.check_agent, agent)

    def test_a_copy_is_a_twin(self):
        network = tf_agents.as_critic_network(values.ActionValue(BOX, ARM, mlp()))
        inputs = self.x[:, 0], np.ones((ROWS, 1))
        self.assertGreater(np.abs(network(inputs)[0] - network.copy()(inputs)[0]).mean(), 0.01)

    def test_mistakes_name_the_fix(self):
        critic = values.DiscreteActionValues(BOX, CHOICE, mlp())
        with self.assertRaisesRegex(TypeError, "as_critic_network"):
            agents.DqnAgent(*specs(BOX, CHOICE), critic, adam())
        with self.assertRaisesRegex(TypeError, "as_critic_network"):
            network = tf_agents.as_actor_network(tfpolicies.ActorPolicy(BOX, ARM, mlp()))
            agents.SacAgent(*specs(BOX, ARM), values.ActionValue(BOX, ARM), network, *[adam()] * 3)
        with self.assertRaisesRegex((TypeError, ValueError), "inputs of this DiscreteActionValues"):
            actor_critic(agents.SacAgent, tfpolicies.ActorPolicy(BOX, ARM, mlp()), critic)


if __name__ == "__main__":
    absltest.main()
