"""The greedy signature alone runs in TensorFlow Lite Micro, as floats or as int8."""

import pathlib
import tempfile

import keras
import numpy as np
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces, vector
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import ActorPolicy, heads, networks, values
from tfpolicies._core.layout import Layout
from tools import suite

try:
    from tflite_micro.python.tflite_micro import runtime
except ImportError:  # It has wheels for Linux on x86 alone.
    runtime = None

_VECTOR = spaces.Box(np.float32([-0.1, -30, 0]), np.float32([0.1, 30, 1]))
_FORCE = spaces.Box(np.float32([-1, 0]), np.float32([1, 3]))
_MASKED = spaces.Dict(
    action_mask=spaces.MultiBinary(4), room=spaces.Discrete(3, start=-1), x=_VECTOR
)
_MIXED = spaces.Dict(
    flags=spaces.MultiBinary(2), force=spaces.Box(-1, 1, (2,)), gears=spaces.MultiDiscrete([2, 3])
)
_CHOICE = spaces.Discrete(4, start=1)


def _symlog(x):
    return keras.ops.sign(x) * keras.ops.log1p(keras.ops.abs(x))


_POLICIES = {
    "continuous": lambda: (_VECTOR, _FORCE, networks.MLP((32, 32), rms_norm=True)),
    "clipped": lambda: (_VECTOR, _FORCE, networks.MLP((8,), _symlog), heads.Gaussian(squash=False)),
    "discrete": lambda: (_MASKED, _CHOICE, networks.MLP((32, 32))),
    "gru": lambda: (_VECTOR, _MIXED, networks.Recurrent(32)),
    "lstm": lambda: (_VECTOR, _FORCE, networks.Recurrent(8, "lstm"), heads.Beta()),
    "image": lambda: (spaces.Box(0, 255, (8, 8, 2), np.uint8), _CHOICE, networks.MLP(())),
}


def _made(name, rows=24):
    """A shaken policy, and valid observations for it."""
    keras.utils.set_random_seed(0)
    space, *others = _POLICIES[name]()
    policy = ActorPolicy(space, *others, normalize=name != "image")
    for weight in policy.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    batched = vector.utils.batch_space(space, rows)
    batched.seed(0)
    observations = batched.sample()
    if space is _MASKED:
        observations["action_mask"][np.arange(rows), np.arange(rows) % 4] = 1
    policy.update_normalizer(observations)
    return policy, observations


def _live_actions(policy, observations):
    rows, state, actions = tfpolicies.TensorDict(x=observations), None, []
    for index in range(len(_leaves(policy, "observation", observations)[0])):
        action, _, state, _ = policy.act(rows[index]["x"], state, deterministic=True)
        actions.append(np.concatenate([np.ravel(x) for x in _leaves(policy, "action", action)]))
    return np.array(actions)


def _leaves(policy, part, value):
    return Layout(getattr(policy, f"{part}_spec"), part).flatten(value)


def _micro_actions(path, policy, observations):
    """By position alone, as firmware would."""
    interpreter = runtime.Interpreter.from_file(str(path))
    state = [np.zeros((1, *spec.shape)) for spec in policy.state_spec]
    count, actions = len(_leaves(policy, "action", policy.action_spec)), []
    for row in zip(*_leaves(policy, "observation", observations), strict=True):
        given = [*(leaf[None] for leaf in row), *state, *([np.array([False])] if state else [])]
        for index, value in enumerate(given):
            interpreter.set_input(
                value.astype(interpreter.get_input_details(index)["dtype"]), index
            )
        interpreter.invoke()
        actions.append(np.concatenate([interpreter.get_output(i).ravel() for i in range(count)]))
        state = [interpreter.get_output(count + i) for i in range(len(state))]
    return np.array(actions)


class MicroTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "p.tflite")

    @absltest.skipIf(runtime is None, "tflite-micro is not installed")
    @parameterized.parameters(
        suite.cases(["clipped", "discrete", "gru"], ["continuous", "lstm", "image"])
    )
    def test_micro_takes_the_live_actions(self, name):
        policy, observations = _made(name)
        self.assertIsNone(
            tfpolicies.export_litert(policy, self.path, signatures=["serving_default"])
        )
        got = _micro_actions(self.path, policy, observations)
        assert_allclose(got, _live_actions(policy, observations), atol=1e-5)

    @absltest.skipIf(runtime is None, "tflite-micro is not installed")
    @parameterized.parameters(suite.cases(["continuous", "image"], ["discrete", "gru"]))
    def test_int8_runs_in_micro_and_moves_as_reported(self, name):
        policy, observations = _made(name)
        drift = tfpolicies.export_litert(policy, self.path, quantize=observations)
        tensors = Interpreter(str(self.path)).get_tensor_details()
        kernels = [
            each["shape"]
            for each in tensors
            if each["dtype"] == np.int8 and len(each["quantization_parameters"]["scales"]) > 1
        ]
        # Older versions of Micro have a scale for each output only in convolutions.
        self.assertEqual(set(map(len, kernels)), {4})
        got = _micro_actions(self.path, policy, observations)
        gaps = np.abs(got - _live_actions(policy, observations))
        if name == "continuous":
            self.assertBetween(gaps.max(), 1e-4, 0.1)
            assert_allclose(list(drift["action"].values()), [gaps.mean(), gaps.max()], rtol=0.2)
        elif name == "gru":
            self.assertSameElements(drift, ["action/flags", "action/force", "action/gears"])
            self.assertBetween(gaps[:, 2:4].max(), 1e-4, 0.1)
        else:
            self.assertAlmostEqual(drift["action"]["changed"], (gaps > 0).mean(), delta=0.05)
            self.assertLess(drift["action"]["changed"], 0.2)

    def test_int8_keeps_a_small_number_beside_a_large_one(self):
        torso = keras.Sequential([keras.layers.Dense(1), keras.layers.Dense(16, "tanh")])
        policy = ActorPolicy(_VECTOR, _FORCE, torso, heads.Deterministic())
        torso.layers[0].set_weights([np.float32([[10], [0], [0]]), np.zeros(1)])
        policy.head.dense.kernel.assign(np.sign(torso.layers[1].kernel.numpy().T) * [0.2, 0.1])
        observations = _made("continuous", rows=60)[1]
        drift = tfpolicies.export_litert(policy, self.path, batch_size=4, quantize=observations)
        self.assertLess(drift["action"]["max"], 0.03)

    def test_bad_rows_are_still_marked_and_masks_still_hold(self):
        critic = values.DiscreteActionValues(_MASKED, _CHOICE, networks.MLP((8,)))
        observations = _made("discrete", rows=3)[1]
        tfpolicies.export_litert(
            tfpolicies.QPolicy(critic), self.path, batch_size=3, quantize=observations
        )
        observations["x"][0, 0] = np.nan
        reply = Interpreter(str(self.path)).get_signature_runner("serving_default")(**{
            "observation/action_mask": np.int32([[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]]),
            "observation/room": np.int32([0, 0, 0]),
            "observation/x": observations["x"],
        })  # fmt: skip
        np.testing.assert_equal(np.isnan(reply["log_prob"]), [True, True, False])
        self.assertEqual(reply["action"][2], 3)

    @parameterized.parameters(
        ({"signatures": "sample"}, "signatures: expected a list"),
        ({"signatures": ["log_prob"]}, "signatures: expected a list"),
        ({"signatures": ["sample"], "quantize": np.zeros((2, 3))}, "with quantize"),
        ({"quantize": True}, "quantize: expected a batch"),
        ({"quantize": np.zeros(3)}, "quantize: expected a batch"),
        ({"quantize": np.zeros((2, 4))}, "observation: expected"),
        ({"quantize": np.full((2, 3), np.nan)}, "expected finite"),
        ({"quantize": np.zeros((2, 3))}, "no layer to quantise"),
    )
    def test_bad_arguments_write_nothing(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            policy = ActorPolicy(_VECTOR, _FORCE, networks.MLP(()))
            tfpolicies.export_litert(policy, self.path, **options)
        self.assertEmpty(list(self.path.parent.iterdir()))

    def test_warns_of_an_action_that_micro_cannot_hold(self):
        policy = ActorPolicy(_VECTOR, spaces.Box(0, 4, (2,), np.uint8), networks.MLP(()))
        with self.assertLogs("tfpolicies") as said:
            tfpolicies.export_litert(policy, self.path, signatures=["serving_default"])
        self.assertIn("Micro cannot run this file", said.output[0])

    def test_a_held_option_fits_int32(self):
        option, torso = spaces.Discrete(3), lambda: networks.MLP((4,))
        decoder = ActorPolicy({"observation": _VECTOR, "latent": option}, _FORCE, torso())
        policy = tfpolicies.LatentPolicy(ActorPolicy(_VECTOR, option, torso()), decoder, hold=2)
        tfpolicies.export_litert(policy, self.path, signatures=["serving_default"])
        inputs = Interpreter(str(self.path)).get_signature_runner().get_input_details()
        self.assertEqual(inputs["state/latent"]["dtype"], np.int32)

    def test_integers_beyond_int32_are_refused(self):
        policy = ActorPolicy(_VECTOR, spaces.Discrete(2, start=2**40), networks.MLP(()))
        with self.assertRaisesRegex(ValueError, "action: the greedy signature alone has int32"):
            tfpolicies.export_litert(policy, self.path, signatures=["serving_default"])


if __name__ == "__main__":
    absltest.main()
