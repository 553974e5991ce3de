"""Encoders, masks, normalisation and torsos."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from tfpolicies import ActorPolicy, UniformPolicy, heads, networks
from tools import suite

_FREE = spaces.Box(-np.inf, np.inf, (2,))
_CELLS = [("lstm", keras.layers.LSTMCell), ("gru", keras.layers.GRUCell)]


def setUpModule():
    keras.utils.set_random_seed(0)


def _policy(observation_space, **options):
    return ActorPolicy(observation_space, _FREE, networks.MLP(()), **options)


def _features(policy, observations):
    leaves, _ = policy.caller.working["observation"].arrays(observations)
    rows = policy.caller.working["observation"].unflatten(map(tf.constant, leaves))
    return policy._trunk.encoder.encode(rows)[0].numpy()


def _convolution_inputs(policy):
    nets = [each for each in policy._flatten_layers() if isinstance(each, networks.ConvNet)]
    return sorted(net.layers[0].kernel.shape[2] for net in nets)


class EncoderTest(parameterized.TestCase):
    def test_each_kind_of_leaf(self):
        space = spaces.Dict(
            a=spaces.Box(-9, 9, ()),
            b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]),
            c=spaces.Box(-9, 9, (2, 1), np.int16),
            d=spaces.MultiBinary(2),
            e=spaces.Box(0, 255, (2,), np.uint8),
        )
        row = {"a": [4], "b": ([1], [[1, 0]]), "c": [[[5], [-6]]], "d": [[0, 1]], "e": [[0, 255]]}
        wanted = [4, *(0, 0, 1), *(0, 1, 1, 0, 0), 5, -6, 0, 1, -1, 1]
        assert_allclose(_features(_policy(space), row), [wanted], 1e-6)

    def test_images_of_one_size_are_joined_on_channels(self):
        shapes = {"rgb": (8, 8, 3), "grey": (8, 8), "planes": (2, 8, 8), "frames": (4, 8, 8, 3)}
        shapes["large"] = (40, 48, 1)
        space = {key: spaces.Box(0, 255, shape, np.uint8) for key, shape in shapes.items()}
        self.assertEqual(_convolution_inputs(_policy(space)), [1, 3 + 1 + 2 + 12])

    def test_channels_first_equals_channels_last(self):
        first, last = (_policy(spaces.Box(0, 255, s, np.uint8)) for s in ((3, 8, 9), (8, 9, 3)))
        last.set_weights(first.get_weights())
        images = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 9))
        assert_allclose(_features(first, images), _features(last, images.transpose(0, 2, 3, 1)))

    def test_keys_and_preprocessors(self):
        image, table = spaces.Box(0, 255, (1, 2, 1), np.uint8), keras.layers.Embedding(10**5, 2)
        space = {
            "arm": {"angle": _FREE, "secret": _FREE},
            "eye": image,
            "id": spaces.Discrete(10**5, start=1),
        }
        preprocessors = {"eye": keras.layers.Flatten(), "id": table}
        policy = _policy(
            space, observation_keys=["arm/angle", "eye", ("id",)], preprocessors=preprocessors
        )
        row = {"arm": {"angle": [[1, 2]], "secret": [[3, 4]]}, "eye": [[[[0], [255]]]], "id": [8]}
        assert_allclose(_features(policy, row), [[1, 2, -1, 1, *table.embeddings[7]]], 1e-6)
        self.assertLen(policy.trainable_variables, 3)

    @parameterized.parameters(
        ({"observation_keys": ["y"]}, ValueError, r"observation_keys: 'y' .* \['x'\]"),
        ({"preprocessors": {"y": keras.layers.Flatten()}}, ValueError, "preprocessors: 'y'"),
        ({"preprocessors": {"x": np.sin}}, TypeError, "preprocessors: expected a Keras"),
        ({"mask_key": "legal"}, ValueError, "mask_key: 'legal'"),
    )
    def test_bad_options(self, options, kind, message):
        with self.assertRaisesRegex(kind, message):
            _policy({"x": _FREE}, **options)


class MaskTest(parameterized.TestCase):
    @parameterized.parameters(
        (spaces.MultiBinary([2, 3]), [[0, 1, 1], [1, 0, 1]]),
        (spaces.Box(0, 1, (5,), bool), [False, True, True, False, True]),
        (spaces.Box(0, 1, (5,)), [0, 1, 1, 0, 1]),
        (spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]), ([0, 1], [1, 0, 1])),
    )
    def test_forms_of_a_multi_discrete_mask(self, space, mask):
        policy = UniformPolicy(
            {"a": {"legal": space}}, spaces.MultiDiscrete([2, 3]), mask_key="a/legal"
        )
        found = policy.distribution({"a": {"legal": mask}}).probs_parameter()
        assert_allclose(found, [[0, 1, 0], [0.5, 0, 0.5]], 1e-6)

    def test_a_mask_of_flags_says_which_may_be_set(self):
        policy = ActorPolicy({"action_mask": spaces.MultiBinary(2)}, spaces.MultiBinary(2))
        actions = policy.actions({"action_mask": np.tile([0, 1], (100, 1))}, seed=0)
        assert_array_equal(np.max(actions, axis=0), [0, 1])

    @parameterized.parameters(
        (spaces.Discrete(4), r"action_mask: expected a mask of shape \(4,\).* got \(3,\)"),
        (_FREE, "action_mask masks no discrete action"),
    )
    def test_a_mask_that_does_not_fit(self, action_space, message):
        with self.assertRaisesRegex(ValueError, message):
            ActorPolicy({"action_mask": spaces.MultiBinary(3)}, action_space)


class TorsoTest(parameterized.TestCase):
    def test_mlp_against_numpy(self):
        mlp = networks.MLP((3, 3, 3), "tanh", kernel_initializer=keras.initializers.HeNormal())
        value = inputs = np.float32([[1, -2, 3]])
        outputs, weights = mlp(inputs), mlp.get_weights()
        for kernel, bias in zip(weights[::2], weights[1::2]):
            value = np.tanh(value @ kernel + bias)
        assert_allclose(outputs, value, atol=1e-6)
        self.assertFalse(np.array_equal(weights[0], weights[2]))

    def test_rms_norm_against_numpy_and_from_a_config(self):
        mlp = networks.MLP((3, 4), tf.nn.elu, rms_norm=True)
        value = inputs = np.float32([[1, -2, 3], [1e6, 0, 5]])
        mlp(inputs)
        weights = [each + 0.3 for each in mlp.get_weights()]
        for kernel, bias in zip(weights[::2], weights[1::2]):
            value = value @ kernel + bias
            value = value / np.linalg.norm(value, axis=1, keepdims=True) * len(bias) ** 0.5
            value = np.where(value > 0, value, np.expm1(value))
        copy = networks.MLP.from_config(mlp.get_config())
        copy(inputs)
        copy.set_weights(weights)
        assert_allclose(copy(inputs), value, atol=1e-5)

    @parameterized.parameters(
        lambda: {"torso": networks.MLP((4,), trainable=False)},
        lambda: {"torso": networks.Recurrent(4, trainable=False)},
        lambda: {"torso": networks.MLP(()), "preprocessors": networks.ConvNet(trainable=False)},
    )
    def test_made_frozen(self, options):
        policy = ActorPolicy(spaces.Box(0, 1, (4, 4, 1)), _FREE, **options())
        self.assertLen(policy.trainable_variables, 2)

    @parameterized.parameters(_CELLS if suite.IS_LONG else _CELLS[:1])
    def test_stacked_cells_against_keras(self, name, cell):
        rnn = keras.layers.RNN([cell(3), cell(4)], return_sequences=True)
        sequences = np.random.default_rng(0).normal(size=(2, 5, 2)).astype(np.float32)
        features = rnn(sequences).numpy()
        stack = keras.layers.StackedRNNCells([cell(3), cell(4)])
        for torso in (networks.Recurrent((3, 4), name), networks.Recurrent(cell=stack)):
            policy = ActorPolicy(_FREE, _FREE, torso, heads.Deterministic())
            torso.set_weights(rnn.get_weights())
            distribution, _ = policy.unroll(sequences)
            assert_allclose(distribution.mode(), policy.head.dense(features), atol=1e-7)

    def test_settings_cannot_be_assigned(self):
        for torso, name in ((networks.MLP(), "activation"), (networks.Recurrent(2), "before")):
            with self.assertRaisesRegex(AttributeError, f"{name} is fixed"):
                setattr(torso, name, None)

    def test_mixed_precision_stays_inside_the_torso(self):
        policy = ActorPolicy(_FREE, _FREE, networks.MLP((4,), dtype="mixed_bfloat16"))
        self.assertEqual(policy.act([0, 1]).log_prob.dtype, tf.float32)

    def test_each_head_reads_its_own_embedding(self):
        inputs = keras.Input((2,))
        torso = keras.Model(inputs, {"left": inputs[:, :1], "right": inputs[:, 1:]})
        named = [heads.Deterministic(embedding=name) for name in ("left", "right")]
        policy = ActorPolicy(_FREE, (_FREE, _FREE), torso, named)
        left, right = policy.actions([1, 0])
        self.assertTrue(np.all(left) and not np.any(right))
        with self.assertRaisesRegex(ValueError, r"action: .*'up'.*\['left', 'right'\]"):
            ActorPolicy(_FREE, _FREE, torso, heads.Gaussian(embedding="up"))

    @parameterized.parameters(
        (lambda: np.tanh, TypeError, "torso: expected a Keras 3"),
        (lambda: networks.ConvNet(), ValueError, r"(?s)torso: .*\(N, 2\).*preprocessors"),
        (lambda: keras.layers.RepeatVector(3), ValueError, "action: expected an embedding"),
        (lambda: networks.MLP(64), TypeError, r"\(64,\)"),
        (lambda: networks.Recurrent(4, "rnn"), ValueError, "'gru' or 'lstm'"),
        (lambda: networks.Recurrent(cell=keras.layers.Dense(2)), TypeError, "state_size"),
        (lambda: networks.Recurrent(4, before=np.tanh), TypeError, "before: expected a Keras"),
    )
    def test_bad_torsos(self, make, kind, message):
        with self.assertRaisesRegex(kind, message):
            ActorPolicy(_FREE, _FREE, make())


if __name__ == "__main__":
    absltest.main()
