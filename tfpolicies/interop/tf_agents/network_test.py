"""Trains `as_actor_network` with the real agents."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from scipy import stats
from tf_agents import agents
from tf_agents.agents.ddpg.actor_network import ActorNetwork
from tf_agents.agents.ppo import ppo_utils
from tf_agents.agents.random.random_agent import RandomAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import Network, categorical_projection_network
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.policies import PolicySaver
from tf_agents.specs import BoundedTensorSpec, tensor_spec
from tf_agents.trajectories import StepType, TimeStep, Trajectory, time_step
from tf_agents.utils import common, nest_utils

import tfpolicies
from tfpolicies import heads, networks
from tfpolicies.heads.log_scale import LogScaleGaussian
from tfpolicies.interop import tf_agents
from tfpolicies.interop.tf_agents import agent_checks
from tfpolicies.values import StateValue
from tools import suite

BOX, ARM = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (2,))
MASKED = spaces.Dict(x=BOX, action_mask=spaces.Dict(gear=spaces.MultiBinary(4)))
MIXED = spaces.Dict(arm=ARM, gear=spaces.Discrete(4, start=-1), lamps=spaces.MultiBinary(2))
EPISODES, LENGTH = 16, 4


def actor(head=None, observation=BOX, action=ARM, torso=None, **options):
    keras.utils.set_random_seed(0)
    torso = torso or networks.MLP((8,), "tanh")
    return tfpolicies.ActorPolicy(observation, action, torso, head, **options)


def flow():
    return heads.Flow(hidden_sizes=(4,))


def snapshot(policy):
    return [each.numpy() for each in policy.trainable_variables]


class Critic(Network):
    """A linear value of any nest. A `state_spec` makes agents train on sequences."""

    def __init__(self, input_tensor_spec, state_spec=(), name="critic"):
        super().__init__(input_tensor_spec, state_spec, name)
        self._dense = tf.keras.layers.Dense(1)

    def call(self, inputs, step_type=None, network_state=(), training=False):
        pairs = zip(tf.nest.flatten(inputs), tf.nest.flatten(self.input_tensor_spec))
        parts = [tf.cast(x if spec.shape.rank else x[..., None], tf.float32) for x, spec in pairs]
        return self._dense(tf.concat(parts, -1))[..., 0], self.get_initial_state(1)


def theirs(action, kind=ActorDistributionNetwork, **options):
    specs = map(tf_agents.as_tensor_spec, (BOX, action))
    network = kind(*specs, fc_layer_params=(8, 4), **options)
    network.create_variables()
    random = np.random.default_rng(0)
    network.set_weights([random.normal(0, 0.4, each.shape) for each in network.weights])
    return network


def make(kind, policy, network=None, **options):
    network = network or tf_agents.as_actor_network(policy)
    observed = tf_agents.as_tensor_spec(policy.observation_spec)
    action = options.pop("action_spec", tf_agents.as_tensor_spec(policy.action_spec))
    specs = time_step.time_step_spec(observed), action
    adam = lambda: tf.keras.optimizers.legacy.Adam(0.03)
    options["train_step_counter"] = tf.Variable(0, dtype=tf.int64)
    if issubclass(kind, agents.PPOAgent):
        options = {"normalize_observations": False, "num_epochs": 1, **options}
        return kind(*specs, adam(), network, Critic(observed), **options)
    if kind is agents.ReinforceAgent:
        return kind(*specs, network, adam(), **options)
    critic = Critic((observed, action), options.pop("critic_state", ()))
    if kind is agents.SacAgent:
        options["alpha_optimizer"] = adam()
    optimizers = {"actor_optimizer": adam(), "critic_optimizer": adam()}
    return kind(*specs, actor_network=network, critic_network=critic, **optimizers, **options)


def collect(agent, seed=None, traced=False):
    """Whole episodes `[B, T]` of random observations and rewards, acted on step by step."""
    rng, policy, steps = np.random.default_rng(0), agent.collect_policy, []
    state = policy.get_initial_state(EPISODES)
    act = common.function(policy.action) if traced else policy.action
    types = [StepType.FIRST, *[StepType.MID] * (LENGTH - 2), StepType.LAST, StepType.FIRST]
    for now, following in zip(types, types[1:]):
        observation = rng.uniform(-1, 1, (EPISODES, 3)).astype(np.float32)
        if isinstance(policy.time_step_spec.observation, dict):
            # Once the game is over, nothing is legal.
            mask = rng.permuted(np.tile([1, 1, 0, 0], (EPISODES, 1)), axis=1) * (now != 2)
            observation = {"x": observation, "action_mask": {"gear": mask.astype(np.int32)}}
        observation = tf.nest.map_structure(tf.constant, observation)
        now, following = tf.fill([EPISODES], now), tf.fill([EPISODES], following)
        reward, discount = tf.constant(rng.normal(size=EPISODES), tf.float32), tf.ones(EPISODES)
        step = act(TimeStep(now, reward, discount, observation), state, seed)
        state = step.state
        steps.append(
            Trajectory(now, observation, step.action, step.info, following, reward, discount)
        )
    return nest_utils.stack_nested_tensors(steps, axis=1)


def rebuilt(agent, experience):
    """The behaviour distribution, as PPO rebuilds it."""
    spec = agent.actor_net.create_variables()
    return ppo_utils.distribution_from_spec(spec, experience.policy_info["dist_params"], False)


def log_probs(agent, distribution, experience):
    return common.log_probability(distribution, experience.action, agent.action_spec).numpy()


class TrainingTest(parameterized.TestCase):
    def assert_all_moved(self, policy, before):
        for variable, old in zip(policy.trainable_variables, before, strict=True):
            self.assertTrue(np.isfinite(variable.numpy()).all(), variable.path)
            self.assertFalse(np.array_equal(variable.numpy(), old), variable.path)

    @parameterized.named_parameters(
        (f"{kind.__name__}_{name}", kind, build)
        for name, (usual, build) in {
            "gaussian": (agents.ReinforceAgent, lambda: actor(heads.Gaussian(scale="global"))),
            "clipped": (agents.PPOClipAgent, lambda: actor(heads.Gaussian(squash=False))),
            "beta": (agents.PPOAgent, lambda: actor(heads.Beta())),
            "flow": (agents.PPOAgent, lambda: actor(flow())),
            "mixture": (agents.PPOClipAgent, lambda: actor(heads.Mixture(2))),
            "masked_mixed": (agents.PPOAgent, lambda: actor(None, MASKED, MIXED)),
            "recurrent": (agents.PPOClipAgent, lambda: actor(torso=networks.Recurrent(4, "lstm"))),
        }.items()
        for kind in (agents.PPOClipAgent, agents.PPOAgent, agents.ReinforceAgent)
        if kind is usual or suite.IS_LONG
    )
    def test_on_policy(self, kind, build):
        policy = build()
        agent = make(kind, policy, entropy_regularization=0.5)
        experience, before = collect(agent), snapshot(policy)
        current, _ = tf_agents.as_actor_network(policy)(
            experience.observation, experience.step_type
        )
        entropy = common.entropy(current, agent.action_spec).numpy()
        if kind is not agents.ReinforceAgent:
            old = log_probs(agent, rebuilt(agent, experience), experience)
            np.testing.assert_allclose(np.exp(log_probs(agent, current, experience) - old), 1, 1e-4)
        entropy[:, -1] = 0  # Agents give the step between episodes no weight.
        extra = agent.train(experience).extra
        self.assertGreater(abs(entropy.mean()), 0.1)
        np.testing.assert_allclose(extra.entropy_regularization_loss, -0.5 * entropy.mean(), 1e-4)
        self.assert_all_moved(policy, before)

    @parameterized.parameters(
        suite.cases(
            [
                (agents.SacAgent, lambda: actor({"a": heads.Beta()}, BOX, dict(a=ARM, b=BOX))),
                (agents.SacAgent, lambda: actor(torso=networks.Recurrent(4))),
                (agents.DdpgAgent, lambda: actor(heads.Deterministic())),
            ],
            [
                (agents.SacAgent, lambda: actor(flow())),
                (
                    agents.Td3Agent,
                    lambda: actor(heads.Deterministic(), torso=networks.Recurrent(4)),
                ),
            ],
        )
    )
    def test_off_policy(self, kind, build):
        policy = build()
        agent = make(kind, policy, critic_state=tf.TensorSpec([1]) if policy.state_spec else ())
        agent.initialize()
        experience, before = collect(agent), snapshot(policy)
        agent.train(
            tf.nest.map_structure(lambda x: x[:, : agent.train_sequence_length], experience)
        )
        self.assert_all_moved(policy, before)

    @suite.long
    def test_a_flow_keeps_its_old_log_probs_through_traced_training(self):
        policy = actor(flow())
        agent = make(agents.PPOAgent, policy, debug_summaries=True)
        experience = collect(agent, traced=True)
        behaviour = policy.log_probs(experience.observation, experience.action)
        frozen = policy.distribution(experience.observation)
        train = common.function(agent.train)
        self.assertAlmostEqual(float(train(experience).extra.kl_penalty_loss), 0, places=5)
        train(experience)
        old = rebuilt(agent, experience)
        now = policy.log_probs(experience.observation, experience.action)
        self.assertGreater(np.abs(now - behaviour).max(), 0.1)
        np.testing.assert_allclose(log_probs(agent, old, experience), behaviour, atol=1e-4)
        # The estimate from one draw a row is the KL, given enough rows.
        many = tf.tile(experience.observation, [200, 1, 1])
        trained = policy.get_weights()
        current, _ = agent.actor_net(many)
        exact = np.mean(frozen.kl_divergence(policy.distribution(experience.observation)))
        policy.set_weights(actor(flow()).get_weights())
        stored = ppo_utils.get_distribution_params(agent.actor_net(many)[0], False)
        policy.set_weights(trained)
        old = ppo_utils.distribution_from_spec(agent.actor_net.create_variables(), stored, False)
        np.testing.assert_allclose(np.mean(old.kl_divergence(current)), exact, 0.1)

    @suite.long
    def test_a_seeded_flow_is_scored_rightly_or_not_at_all(self):
        policy = actor(flow())
        agent = make(agents.PPOClipAgent, policy)
        experience = collect(agent, seed=3)
        expected = policy.log_probs(experience.observation, experience.action)
        old = log_probs(agent, rebuilt(agent, experience), experience)
        np.testing.assert_allclose(old, expected, atol=1e-4)
        agent.train(experience)
        with self.assertRaisesRegex(ValueError, "drawn with a seed"):
            agent.train(experience)

    @parameterized.parameters(suite.cases([heads.Gaussian], [flow]))
    def test_saturated_actions_have_ratio_one_and_train_finitely(self, head):
        policy = actor(head())
        policy.head.dense.bias.assign([12.0, -12.0, 0.0, 0.0])
        agent = make(agents.PPOClipAgent, policy)
        experience, before = collect(agent), snapshot(policy)
        self.assertEqual(np.abs(experience.action).max(), 2)
        new = log_probs(agent, agent.actor_net(experience.observation)[0], experience)
        old = log_probs(agent, rebuilt(agent, experience), experience)
        np.testing.assert_allclose(np.exp(new - old), 1, 1e-4)
        agent.train(experience)
        self.assert_all_moved(policy, before)

    def test_td3_has_a_real_target(self):
        policy = actor(heads.Deterministic(), normalize=True)
        agent = make(agents.Td3Agent, policy, target_update_tau=0.25)
        agent.initialize()
        before = snapshot(policy)
        agent.train(tf.nest.map_structure(lambda x: x[:, :2], collect(agent)))
        target = snapshot(agent._target_actor_network.policy)
        for old, new, between in zip(before, snapshot(policy), target, strict=True):
            np.testing.assert_allclose(between, 0.75 * old + 0.25 * new, atol=1e-6)


class Halve(keras.layers.Layer):
    def call(self, inputs):
        return inputs / 2


class AddsLoss(keras.layers.Layer):
    def call(self, inputs):
        self.add_loss(tf.reduce_sum(inputs))
        return inputs


class NetworkTest(parameterized.TestCase):
    def test_a_fresh_sample_scores_exactly_however_far_it_saturates(self):
        policy = actor(heads.Gaussian(scale="fixed"), action=spaces.Box(-1, 1, (1,)))
        policy.head.dense.kernel.assign(np.zeros((8, 1)))
        policy.head.dense.bias.assign([20.0])
        distribution, _ = tf_agents.as_actor_network(policy)(tf.zeros([4000, 3]))
        log_prob = distribution.log_prob(distribution.sample())
        expected = -stats.norm.entropy() + 2 * (20 - np.log(2))
        self.assertAlmostEqual(np.mean(log_prob), expected, delta=0.15)

    def test_the_global_seed_makes_sampling_repeatable(self):
        distribution, _ = tf_agents.as_actor_network(actor())(tf.zeros([2, 3]))
        runs = []
        self.addCleanup(tf.random.set_seed, None)
        for _ in range(2):
            tf.random.set_seed(1)
            runs.append([distribution.sample(), distribution.sample()])
        np.testing.assert_array_equal(*runs)
        self.assertFalse(np.array_equal(*runs[0]))

    def test_copy_is_equal_and_independent(self):
        torso = keras.Sequential([keras.layers.Dense(4), Halve()])
        network = tf_agents.as_actor_network(actor(flow(), torso=torso))
        copy, observation = network.copy(name="target"), tf.ones([1, 3])
        expected = network(observation)[0].mode()
        for variable in network.variables:
            variable.assign_add(tf.ones_like(variable))
        np.testing.assert_array_equal(copy(observation)[0].mode(), expected)
        self.assertFalse(np.allclose(network(observation)[0].mode(), expected))

    def test_frozen_weights_are_not_trainable(self):
        policy = actor(normalize=False)
        network = tf_agents.as_actor_network(policy)
        policy.torso.trainable = False
        self.assertLen(network.trainable_variables, 2)
        self.assertLen(network.non_trainable_variables, 2)
        self.assertLen(network.variables, 4)

    @parameterized.parameters(False, True)
    def test_regularisers_reach_losses(self, traced):
        l1, l2 = keras.regularizers.L1(2.0), keras.regularizers.L2(0.5)  # Keras 3.12 needs floats.
        dense = keras.layers.Dense(4, kernel_regularizer=l2, activity_regularizer=l1)
        network = tf_agents.as_actor_network(actor(torso=keras.Sequential([dense])))
        observation = tf.constant([[0.5, -1.0, 0.25]])

        def total():
            with tf.GradientTape() as tape:
                network(observation)
                loss = tf.add_n(network.losses)
            return loss, tape.gradient(loss, dense.kernel.value)

        run = tf.function(total) if traced else total
        run()  # Losses must not pile up from call to call.
        loss, gradient = run()
        kernel = dense.kernel.numpy()
        output = observation.numpy() @ kernel
        np.testing.assert_allclose(loss, 0.5 * np.sum(kernel**2) + 2 * np.abs(output).sum(), 1e-5)
        expected = kernel + 2 * observation.numpy().T @ np.sign(output)
        np.testing.assert_allclose(gradient, expected, atol=1e-5)

    def test_added_losses_reach_losses(self):
        network = tf_agents.as_actor_network(actor(torso=AddsLoss()))
        network(tf.constant([[0.5, -1.0, 0.25]]))
        self.assertEqual(float(tf.add_n(network.losses)), -0.25)

    def test_an_agent_is_checkpointed(self):
        policy, directory = actor({"arm": flow()}, MASKED, MIXED), self.create_tempdir().full_path
        before = snapshot(policy)
        common.Checkpointer(directory, agent=make(agents.PPOClipAgent, policy)).save(1)
        for variable in policy.trainable_variables:
            variable.assign(variable + 1)
        checkpointer = common.Checkpointer(directory, agent=make(agents.PPOClipAgent, policy))
        checkpointer.initialize_or_restore().assert_existing_objects_matched()
        np.testing.assert_equal(snapshot(policy), before)

    def test_a_checkpoint_of_another_network_is_refused(self):
        policy = actor()
        old = make(agents.SacAgent, policy, theirs(ARM))
        for before, after in (
            (old, make(agents.SacAgent, policy)),
            (old.policy, tf_agents.as_tf_policy(policy)),
            (Critic(old.time_step_spec.observation), tf_agents.as_critic_network(StateValue(BOX))),
        ):
            if isinstance(before, Network):
                before.create_variables()
            directory = self.create_tempdir().full_path
            common.Checkpointer(directory, saved=before).save(1)
            with self.assertRaisesRegex(ValueError, "another network's weights"):
                common.Checkpointer(directory, saved=after)

    def test_weights_copied_by_the_manual_s_table_give_the_same_policy(self):
        def copied(network, action, head):
            policy = actor(head, BOX, action, networks.MLP((8, 4)), normalize=False)
            policy.set_weights(network.get_weights())
            return policy

        x = tf.constant(np.random.default_rng(0).uniform(-1, 1, (50, 3)), tf.float32)
        # Under a recent NumPy, TF-Agents fails to read the number of choices from an array of one.
        with mock.patch.object(categorical_projection_network, "int", np.ndarray.item, create=True):
            discrete = theirs(spaces.Discrete(3))
        squashed = theirs(ARM, continuous_projection_net=TanhNormalProjectionNetwork)
        for network, space, head in (
            (squashed, ARM, LogScaleGaussian()),
            (discrete, spaces.Discrete(3), heads.Categorical()),
        ):
            policy, (distribution, _) = copied(network, space, head), network(x, (), ())
            action = policy.actions(x, temperature=0.3, seed=0)
            expected = distribution.log_prob(action)
            np.testing.assert_allclose(policy.log_probs(x, action), expected, atol=1e-4)
        network = theirs(ARM, ActorNetwork)
        action = copied(network, ARM, heads.Deterministic()).actions(x)
        np.testing.assert_allclose(action, network(x)[0], atol=1e-5)

    @suite.long
    def test_an_agent_s_policies_are_saved(self):
        policy = actor({"arm": flow()}, MASKED, MIXED)
        agent, directory = make(agents.PPOClipAgent, policy), self.create_tempdir().full_path
        observation = {"x": tf.ones([1, 3]), "action_mask": {"gear": tf.constant([[0, 0, 1, 0]])}}
        for name in ("policy", "collect_policy"):
            PolicySaver(getattr(agent, name)).save(f"{directory}/{name}")
        greedy = policy.actions(observation, deterministic=True)
        for name in ("collect_policy", "policy"):
            loaded = tf.saved_model.load(f"{directory}/{name}")
            action = loaded.action(time_step.restart(observation, 1)).action
            self.assertEqual(action["gear"], 1)
        np.testing.assert_allclose(action["arm"], greedy["arm"], atol=1e-6)

    def test_takes_the_containers_and_dtypes_of_the_pipeline(self):
        spec = [BoundedTensorSpec((), tf.int32, 0, 2), tensor_spec.TensorSpec((2,))]
        policy = actor(action=(spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2,))))
        parts, _ = tf_agents.as_actor_network(policy, action_spec=spec)(np.zeros((5, 3)))
        self.assertIsInstance(parts, list)
        self.assertEqual(parts[0].sample().dtype, tf.int32)


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        (agents.Td3Agent, actor, {}, r"needs head=heads.Deterministic\(\)"),
        (agents.SacAgent, lambda: actor(heads.Deterministic()), {}, "needs a density"),
        (agents.PPOClipAgent, lambda: actor(heads.Deterministic()), {}, "needs a density"),
        (agents.ReinforceAgent, lambda: actor(heads.Deterministic()), {}, "needs a density"),
        (agents.SacAgent, lambda: actor(heads.Gaussian(squash=False)), {}, "ClippedNormal"),
        (agents.SacAgent, lambda: actor(torso=networks.Recurrent(4)), {}, "recurrent critic"),
        (
            agents.PPOClipAgent,
            actor,
            {"normalize_observations": True},
            "statistics in the agent.*normalize_observations=False",
        ),
        (agents.PPOClipAgent, lambda: actor(torso=AddsLoss()), {}, "never reads"),
        (
            agents.Td3Agent,
            lambda: actor(
                heads.Deterministic(), torso=keras.layers.Dense(2, kernel_regularizer="l2")
            ),
            {},
            "never reads",
        ),
        (
            agents.SacAgent,
            actor,
            {"action_spec": BoundedTensorSpec((2,), tf.float32, -1, 1)},
            "does not fit the agent's",
        ),
    )
    def test_pairing(self, kind, build, options, reason):
        with self.assertRaisesRegex(ValueError, f"{kind.__name__} cannot train.*{reason}"):
            make(kind, build(), **options)
        if kind is agents.PPOClipAgent and "density" in reason:
            return  # It cannot even be made, so there is nothing to check afterwards.
        with mock.patch.object(agent_checks, "inspect", mock.Mock(currentframe=lambda: None)):
            agent = make(kind, build(), **options)
        with self.assertRaisesRegex(ValueError, f"{kind.__name__} cannot train.*{reason}"):
            tf_agents.check_agent(agent)

    def test_check_agent_passes_what_fits_and_needs_a_network_of_ours(self):
        recurrent = actor(torso=networks.Recurrent(4))
        tf_agents.check_agent(make(agents.SacAgent, recurrent, critic_state=tf.TensorSpec([1])))
        tf_agents.check_agent(make(agents.PPOClipAgent, actor(None, MASKED, MIXED)))
        agent = make(agents.Td3Agent, actor(heads.Deterministic()))
        tf_agents.check_agent(agent)
        with self.assertRaisesRegex(ValueError, "no network of as_actor_network"):
            tf_agents.check_agent(RandomAgent(agent.time_step_spec, agent.action_spec))
        self.assertRaisesRegex(TypeError, "expected a TF-Agents agent", tf_agents.check_agent, 1)

    def test_policies_that_no_agent_can_train(self):
        decoder = actor(observation={"observation": BOX, "latent": ARM})
        for policy, reason in (
            (tfpolicies.SmoothedPolicy(actor()), "bypass"),
            (tfpolicies.LatentPolicy(actor(), decoder), "stored latent"),
            (tfpolicies.UniformPolicy(BOX, ARM), "expected an ActorPolicy"),
            (keras.layers.Dense(1), "expected a tfpolicies.Policy"),
        ):
            with self.assertRaisesRegex(TypeError, reason):
                tf_agents.as_actor_network(policy)

    def test_what_would_be_ignored(self):
        with self.assertRaisesRegex(ValueError, "constraint"):
            tf_agents.as_actor_network(
                actor(torso=keras.layers.Dense(2, bias_constraint="non_neg"))
            )
        for layer in (keras.layers.Dropout(0.5), keras.layers.BatchNormalization()):
            policy = actor(torso=keras.Sequential([layer]))
            self.assertRaisesRegex(ValueError, "training mode", tf_agents.as_actor_network, policy)
            policy.torso.trainable = False
            tf_agents.as_actor_network(policy)
        with self.assertRaisesRegex(ValueError, "mask_key"):
            tf_agents.as_actor_network(actor())(tf.zeros([1, 3]), mask=tf.ones([1, 2]))


if __name__ == "__main__":
    absltest.main()
