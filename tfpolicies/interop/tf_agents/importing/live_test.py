"""Imports of live agents and networks, against TF-Agents' own actions and log-probs."""

import pathlib
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from scipy import stats
from tf_agents import agents, networks, policies, trajectories
from tf_agents.agents.ddpg import actor_network, actor_rnn_network
from tf_agents.agents.ppo.ppo_actor_network import PPOActorNetwork
from tf_agents.agents.sac import sac_agent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import categorical_projection_network
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.networks.normal_projection_network import NormalProjectionNetwork
from tf_agents.networks.q_network import QNetwork
from tf_agents.networks.q_rnn_network import QRnnNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.policies.ou_noise_policy import OUNoisePolicy
from tf_agents.policies.q_policy import QPolicy
from tf_agents.specs import BoundedTensorSpec

import tfpolicies
from tfpolicies import testing
from tfpolicies.interop import tf_agents
from tfpolicies.interop.tf_agents.importing import layers as translation
from tfpolicies.runtimes.saved_model.session import SessionModel
from tools import suite

layers = tf.keras.layers
ROWS = 24
VECTOR = BoundedTensorSpec((4,), tf.float32, -3, 3)
UNBOUNDED = tf.TensorSpec((4,))
BOARD = BoundedTensorSpec((3, 3), tf.int32, -1, 1)
PICTURE = BoundedTensorSpec((12, 12, 3), tf.uint8, [0], [255])
ARM = BoundedTensorSpec((2,), tf.float32, [-2, 0], [2, 5])
GEAR = BoundedTensorSpec((), tf.int64, 0, 2)
SMALL = {"fc_layer_params": (8, 8)}
LSTM = {"input_fc_layer_params": (8,), "lstm_size": (5, 6), "output_fc_layer_params": (7,)}


def actor(observation=VECTOR, action=ARM, **options):
    return ActorDistributionNetwork(observation, action, **SMALL, **options)


def normal(**options):
    return actor(continuous_projection_net=lambda spec: NormalProjectionNetwork(spec, **options))


def ppo(network):
    value = ValueNetwork(VECTOR, fc_layer_params=(2,))
    agent = agents.PPOClipAgent(trajectories.time_step_spec(VECTOR), ARM, None, network, value)
    agent.collect_policy.observation_normalizer.update(tf.random.normal([50, 4], 1.0, 0.5))
    return agent


def pixels(**options):
    scale = layers.Lambda(lambda x: tf.cast(x, tf.float32) / 255)
    return QNetwork(PICTURE, GEAR, scale, **SMALL, **options)


def mixed():
    picture = [layers.Rescaling(1 / 255), layers.Conv2D(3, 3, padding="same")]
    picture += [layers.BatchNormalization(), layers.MaxPool2D(), layers.ZeroPadding2D()]
    return actor(
        {"picture": PICTURE, "Room": GEAR, "vector": VECTOR},
        {"arm": ARM, "gears": BoundedTensorSpec((2,), tf.int32, 0, 3)},
        preprocessing_layers={
            "picture": tf.keras.Sequential([*picture, layers.GlobalAveragePooling2D()]),
            "Room": layers.Embedding(3, 2),
            "vector": layers.Dense(3, "gelu"),
        },
        preprocessing_combiner=layers.Concatenate(),
    )


def board():
    stack = [layers.Dense(5, "swish"), layers.Conv1D(4, 2), layers.LeakyReLU(0.1)]
    stack += [layers.Permute((2, 1)), layers.Flatten(), layers.LayerNormalization()]
    stack += [layers.Dropout(0.2), layers.Dense(4)]
    dueling = layers.Lambda(lambda x: x[:, :1] + x[:, 1:] - tf.reduce_mean(x, 1, keepdims=True))
    free = lambda cells: (cells, tf.equal(cells[:, 0], 0) | [True, False, False])
    network, time_step = networks.Sequential([*stack, dueling], BOARD), trajectories.time_step_spec
    return QPolicy(time_step(BOARD), GEAR, network, observation_and_action_constraint_splitter=free)


def distributional():
    network = CategoricalQNetwork(VECTOR, GEAR, 5, **SMALL)
    return agents.CategoricalDqnAgent(trajectories.time_step_spec(VECTOR), GEAR, network, None)


def sigmoid():
    network = networks.Sequential([layers.Dense(8, "elu"), layers.Dense(2, "sigmoid")], VECTOR)
    unit = BoundedTensorSpec((2,), tf.float32, 0, 1)
    return policies.ActorPolicy(trajectories.time_step_spec(VECTOR), unit, network)


SHORT = {
    "sac": lambda: actor(continuous_projection_net=TanhNormalProjectionNetwork),
    "ppo_with_lstm": lambda: ppo(ActorDistributionRnnNetwork(VECTOR, ARM, **LSTM)),
    "ddpg": lambda: actor_network.ActorNetwork(VECTOR, ARM, **SMALL),
    "convolutions": lambda: pixels(conv_layer_params=[(4, 4, 2), (4, 2, 1, (2, 2))]),
    "board": board,
}
LONG = {
    "ppo": lambda: ppo(actor(activation_fn=tf.nn.tanh)),
    "ppo_sequential": lambda: ppo(PPOActorNetwork().create_sequential_actor_net((8,), ARM)),
    "scalar": lambda: actor(action=BoundedTensorSpec((), tf.float32, -1, 3)),
    "softplus_scale": lambda: normal(state_dependent_std=True),
    "exp_scale": lambda: normal(state_dependent_std=True, std_transform=tf.exp),
    "early_sac": lambda: normal(
        state_dependent_std=True,
        std_transform=sac_agent.std_clip_transform,
        scale_distribution=True,
    ),
    "reinforce": lambda: actor(action=GEAR),
    "mixed": mixed,
    "ddpg_with_lstm": lambda: actor_rnn_network.ActorRnnNetwork(VECTOR, ARM, lstm_size=(5,)),
    "q_with_lstm": lambda: QRnnNetwork(VECTOR, GEAR, input_fc_layer_params=None, lstm_size=(5,)),
    "one_hot": lambda: QNetwork(GEAR, GEAR, layers.Lambda(lambda x: tf.one_hot(x, 3))),
    "distributional": distributional,
    "sigmoid": sigmoid,
}
Q_NETWORKS = ("convolutions", "q_with_lstm", "one_hot", "distributional")


def far_statistics():
    """Near zero, PPO clips all of its normalised observations to the same number."""
    steps, value = trajectories.time_step_spec(UNBOUNDED), ValueNetwork(UNBOUNDED)
    agent = agents.PPOClipAgent(steps, ARM, None, actor(UNBOUNDED), value)
    agent.collect_policy.observation_normalizer.update(tf.random.normal([50, 4], 1e3, 1.0))
    return agent


def wide_bounds():
    network = networks.Sequential([layers.Dense(8, "relu"), layers.Dense(2)], VECTOR)
    wide = BoundedTensorSpec((2,), tf.float32, -1e6, 1e6)
    return policies.ActorPolicy(trajectories.time_step_spec(VECTOR), wide, network)


def raw_pixels():
    return actor(PICTURE, GEAR, preprocessing_layers=layers.Lambda(lambda x: tf.cast(x, "float32")))


STEEPER = {"Relu": lambda x: keras.ops.relu(x) * 1.0002}
FAULTS = {
    "sac": (SHORT["sac"], STEEPER),
    "far_statistics": (far_statistics, {"Minimum": lambda x, y: keras.ops.minimum(x, 0.0)}),
    "unbounded": (lambda: actor(UNBOUNDED), {"Relu": keras.ops.relu6}),
    "wide_bounds": (wide_bounds, STEEPER),
    "raw_pixels": (raw_pixels, STEEPER),
}


def acting(source):
    """The policy that samples from the source, with shaken weights."""
    if isinstance(source, networks.Network):
        time_step = trajectories.time_step_spec(source.input_tensor_spec)
        if isinstance(source, (QNetwork, QRnnNetwork)):
            source = QPolicy(time_step, GEAR, source)
        else:
            source = policies.ActorPolicy(
                time_step, getattr(source, "output_tensor_spec", ARM), source
            )
    policy = source.policy.wrapped_policy if isinstance(source, agents.TFAgent) else source
    random = np.random.default_rng(0)
    for weight in policy.trainable_variables:
        weight.assign_add(random.normal(0, 0.15, weight.shape).astype(np.float32))
    return policy


def time_step(policy, seed):
    random = np.random.default_rng(seed)

    def rows(spec):
        values = random.uniform(spec.minimum, spec.maximum, (ROWS, *spec.shape))
        return tf.cast(values if spec.dtype.is_floating else values.round(), spec.dtype)

    observation = tf.nest.map_structure(rows, policy.time_step_spec.observation)
    step_type = tf.constant(random.integers(0, 2, ROWS), tf.int32)
    return trajectories.TimeStep(step_type, tf.zeros(ROWS), tf.ones(ROWS), observation)


class FromAgentTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        tf.keras.utils.set_random_seed(0)
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        # TF-Agents makes an int of an array of one number, which NumPy 2.4 refuses.
        patch = mock.patch.object(
            categorical_projection_network, "int", np.ndarray.item, create=True
        )
        self.enter_context(patch)

    @parameterized.parameters(suite.cases(SHORT, LONG))
    def test_the_stored_import_acts_and_scores_as_the_original(self, name):
        source = (SHORT | LONG)[name]()
        theirs = acting(source)
        tfpolicies.save(tf_agents.from_agent(source), self.folder / "policy.keras")
        ours = tfpolicies.load(self.folder / "policy.keras")
        self.assert_alike(ours, theirs)
        self.assertEqual(isinstance(ours, tfpolicies.QPolicy), name in Q_NETWORKS)

    @parameterized.parameters(list(SHORT | LONG))
    @suite.long
    def test_a_greedy_export_still_gives_the_whole_distribution(self, name):
        theirs = acting((SHORT | LONG)[name]())
        policies.PolicySaver(policies.GreedyPolicy(theirs), batch_size=1).save(str(self.folder))
        self.assert_alike(tf_agents.load(self.folder), theirs)

    def assert_alike(self, ours, theirs):
        state, their_state = None, theirs.get_initial_state(ROWS)
        for seed in (1, 2):
            given = time_step(theirs, seed)
            options = {"state": state, "first": given.is_first() if ours.has_memory else None}
            step = ours.act(given.observation, deterministic=True, **options)
            wanted, next_state, _ = theirs.distribution(given, their_state)
            for action, leaf in zip(
                tree.flatten(step.action), tf.nest.flatten(wanted), strict=True
            ):
                np.testing.assert_allclose(action, leaf.mode(), atol=1e-5)
            if ours.noise_size:
                drawn = ours.act(given.observation, seed=seed, temperature=0.2, **options).action
                pairs = zip(tree.flatten(drawn), tf.nest.flatten(wanted), strict=True)
                scores = sum(np.reshape(x.log_prob(a), (ROWS, -1)).sum(1) for a, x in pairs)
                inside = np.ones(ROWS, bool)  # Theirs are rough near a bound, and ours clip there.
                for action, spec in zip(tree.flatten(drawn), tree.flatten(ours.action_spec)):
                    if spec.is_continuous:
                        share = np.reshape((action - spec.low) / (spec.high - spec.low), (ROWS, -1))
                        inside &= (abs(share - 0.5) < 0.48).all(1)
                got = ours.log_probs(given.observation, drawn, **options).numpy()
                self.assertGreater(inside.sum(), 3)
                np.testing.assert_allclose(got[inside], scores[inside], 1e-5, 1e-5)
            state, their_state = step.state, next_state

    @parameterized.parameters("ppo_with_lstm", "mixed", "convolutions")
    @suite.long
    def test_a_request_to_the_old_export_gets_the_same_reply(self, name):
        source = (SHORT | LONG)[name]()
        greedy = policies.GreedyPolicy(acting(source))
        policies.PolicySaver(greedy).save(str(self.folder / "old"))
        policy = tf_agents.from_agent(source)
        new = tfpolicies.export(policy, self.folder / "new", tf_agents_signatures=True)
        old, new = SessionModel(self.folder / "old"), SessionModel(pathlib.Path(new))
        for signature in ("action", "get_initial_state"):
            self.assertEqual(new.signatures[signature], old.signatures[signature])
        request = tree.flatten_with_path((time_step(greedy, 0), greedy.get_initial_state(ROWS)))
        request = {"/".join(map(str, path)): leaf.numpy() for path, leaf in request}
        request |= {key: leaf + 0.5 for key, leaf in request.items() if key.startswith("1/")}
        reply = new.run("action", request)
        for key, wanted in old.run("action", request).items():
            np.testing.assert_allclose(reply[key], wanted, atol=1e-5, strict=True)

    def test_the_import_has_its_own_weights_and_all_of_them_train(self):
        network = SHORT["sac"]()
        observation = time_step(acting(network), 0).observation
        policy, before = tf_agents.from_agent(network), network.get_weights()
        with tf.GradientTape() as tape:
            loss = policy.act(observation, seed=0).log_prob
        for weight, gradient in zip(
            policy.weights, tape.gradient(loss, policy.weights), strict=True
        ):
            self.assertTrue(np.any(gradient))
            weight.assign_sub(gradient)
        self.assertCountEqual(map(np.shape, policy.get_weights()), map(np.shape, before))
        tree.map_structure(np.testing.assert_array_equal, network.get_weights(), before)

    def test_what_cannot_be_matched_is_named(self):
        def through(function):
            return QNetwork(VECTOR, GEAR, layers.Lambda(function), fc_layer_params=(2,))

        dropout = {
            "fc_layer_params": (4,),
            "dropout_layer_params": [{"rate": 0.5, "permanent": True}],
        }
        ours = tf_agents.as_actor_network(tfpolicies.ActorPolicy(VECTOR, ARM))
        noisy = OUNoisePolicy(acting(SHORT["ddpg"]()))
        for source, message in (
            (
                through(lambda x: tf.cumsum(x, 1)),
                "QNetwork cannot be imported: .* operation Cumsum",
            ),
            (through(lambda x: x - tf.reduce_mean(x, 0)), "mixes the rows"),
            (through(lambda x: x[::-1]), "mixes the rows"),
            (
                through(lambda x: tf.ensure_shape(tf.py_function(abs, [x], x.dtype), x.shape)),
                "PyFunc",
            ),
            (QNetwork(VECTOR, GEAR, **dropout), "draws random numbers"),
            (actor(action=BoundedTensorSpec((), tf.int32, 2, 5)), "counts from 0"),
            (noisy, "changes its variables"),
            (networks.Sequential([layers.Dense(3)]), "does not know its specs"),
            (policies.ActorPolicy(noisy.time_step_spec, ARM, ours), "needs no import"),
            ("saved/policy", "call load"),
        ):
            with self.subTest(message), self.assertRaisesRegex((TypeError, ValueError), message):
                tf_agents.from_agent(source)

    @parameterized.parameters(list(FAULTS) if suite.IS_LONG else ["wide_bounds", "unbounded"])
    def test_a_part_that_is_rebuilt_wrongly_is_caught(self, name):
        make, fault = FAULTS[name]
        source = make()
        acting(source)
        tf_agents.from_agent(source)
        with mock.patch.dict(translation._ELEMENTWISE, fault):
            with self.assertRaisesRegex(ValueError, "rebuilt from its graph, .* not its own"):
                tf_agents.from_agent(source)

    @parameterized.parameters(suite.cases([(2, 6)], [(-2, 2), (-9, -7), (4, 6)]))
    def test_choices_that_tf_agents_clips_to_their_spec(self, low, high):
        spec = BoundedTensorSpec((2,), tf.int64, low, high)
        network, steps = actor(action=spec), trajectories.time_step_spec(VECTOR)
        greedy = policies.GreedyPolicy(acting(policies.ActorPolicy(steps, spec, network)))
        policies.PolicySaver(greedy).save(str(self.folder))
        policy, given = tf_agents.load(self.folder), time_step(greedy, 0)
        got = policy.actions(given.observation, deterministic=True)
        np.testing.assert_array_equal(got, greedy.action(given).action)
        reached = np.clip(np.arange(high - low + 1), low, high)
        self.assertContainsSubset(np.unique(policy.actions(given.observation, seed=0)), reached)

    @suite.long
    def test_gelu_converts_to_litert(self):
        policy = tf_agents.from_agent(actor(activation_fn=tf.nn.gelu))
        tfpolicies.export_litert(policy, self.folder / "policy.tflite")  # It compares the two.
        self.assertTrue((self.folder / "policy.tflite").is_file())

    def test_the_clients_of_a_policy_that_drew_still_get_draws(self):
        theirs = acting(SHORT["sac"]())
        tfpolicies.save(tf_agents.from_agent(theirs), self.folder / "policy.keras")
        policy = tfpolicies.load(self.folder / "policy.keras")
        new = tfpolicies.export(policy, self.folder / "new", tf_agents_signatures=True)
        given = trajectories.restart(tf.ones([4000, 4]), 4000)
        request = {f"0/{name}": leaf.numpy() for name, leaf in given._asdict().items()}
        model = SessionModel(pathlib.Path(new))
        drawn, again = (model.run("action", request)["action"] for _ in range(2))
        self.assertFalse(np.allclose(drawn, again))
        distances = stats.ks_2samp(drawn, theirs.action(given).action.numpy()).statistic
        self.assertLess(distances.max(), 0.07)  # Equal distributions fail once in 1e8 runs.
        testing.StandInServer(new).close()

    @parameterized.parameters(suite.cases(["live"], ["saved"]))
    def test_replies_that_would_differ_are_refused(self, way):
        exploring = policies.EpsilonGreedyPolicy(acting(QNetwork(VECTOR, GEAR, **SMALL)), 0.1)
        for source, message in (
            (exploring, "explores with uniform actions"),
            (ppo(actor()).collect_policy, "returns info/dist_params/loc, info/dist_params/scale"),
        ):
            if way == "saved":
                policies.PolicySaver(source).save(str(self.folder / "old"))
            policy = (
                tf_agents.from_agent(source)
                if way == "live"
                else tf_agents.load(self.folder / "old")
            )
            with self.assertRaisesRegex(ValueError, message):
                tfpolicies.export(policy, self.folder / "new", tf_agents_signatures=True)
            self.assertFalse((self.folder / "new").exists())


if __name__ == "__main__":
    absltest.main()
