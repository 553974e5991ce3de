"""What users' Keras layers and modules bring to a policy: all of it saves, loads and acts."""

import json
import os
import pathlib
import tempfile
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import distributions, heads, learners, networks, testing
from tools import suite

_VECTOR, _ACTION = spaces.Box(-3, 5, (1,)), spaces.Box(0, 4, (2,))
_ROWS = np.float32([[0.5], [-2.0]])


@keras.saving.register_keras_serializable(package="keras_layers_test")
class Autoregressive(heads.Head):
    """Holds a Keras 2 layer and a bare variable, neither of which Keras 3 sees."""

    def set_up(self, spec, feature_size):
        self.made = tfp.bijectors.AutoregressiveNetwork(1, [2], hidden_units=[3])
        self.scale = tf.Variable([0.5, 0.7])

    def distribution(self, features, temperature, mask):
        loc = self.made(features[:, :2])[..., 0]
        return distributions.SquashedNormal(loc, self.scale, spec=self.spec)


class KerasLayersTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())
        keras.utils.set_random_seed(0)
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "p.keras")

    def assert_round_trip(self, policy):
        tfpolicies.save(policy, self.path)
        loaded = tfpolicies.load(self.path)
        np.testing.assert_allclose(*(x.actions(_ROWS, seed=0) for x in (loaded, policy)), 1e-6)
        return loaded

    def test_the_variables_of_a_tf_module_train_save_and_freeze(self):
        policy = tfpolicies.ActorPolicy(
            _VECTOR, _ACTION, networks.MLP((4,), "tanh"), Autoregressive()
        )
        held = [policy.head.scale, *policy.head.made.trainable_variables]
        before, weights = [each.numpy() for each in held], policy.trainable_variables
        with tf.GradientTape() as tape:
            scores = policy.log_probs(_ROWS, [[1, 3], [2, 1]])
        keras.optimizers.SGD(0.01).apply(tape.gradient(scores, weights), weights)
        self.assertFalse(any(map(np.array_equal, before, held)))
        self.assert_round_trip(policy)
        policy.head.trainable = False
        self.assertLen(self.assert_round_trip(policy).trainable_variables, 2)

    @suite.long
    def test_the_variables_of_a_tf_module_reach_the_collector_and_exports(self):
        env = testing.CountingEnv(action_space=_ACTION)
        policy = tfpolicies.ActorPolicy(
            _VECTOR, _ACTION, networks.MLP((4,), "tanh"), Autoregressive()
        )
        held = [policy.head.scale, *policy.head.made.trainable_variables]
        before = [each.numpy() for each in held]
        settings = dict(rollout_steps=8, batch_size=8, epochs=1, xla=False, learning_rate=0.05)
        learner = learners.PPO(policy, env, **settings).learn(24)
        self.assertLess(learner.history[-1]["kl"], 1e-6)  # The collector had the new weights.
        self.assertFalse(any(map(np.array_equal, before, held)))
        testing.check_policy(policy, only=["training", "litert", "export"])

    @parameterized.parameters(
        tf.nn.swish,
        tf.sin,
        *[tf.nn.relu, tf.nn.leaky_relu, tf.tanh, tf.nn.gelu] if suite.IS_LONG else [],
    )
    def test_a_function_of_tensorflow_s_saves_and_loads(self, activation):
        self.assert_round_trip(
            tfpolicies.ActorPolicy(_VECTOR, _ACTION, keras.layers.Dense(3, activation))
        )

    def test_a_tilde_is_the_home_directory(self):
        with mock.patch.dict(os.environ, HOME=str(self.path.parent)):
            tfpolicies.save(tfpolicies.UniformPolicy(_VECTOR, _ACTION), "~/p.keras")
            self.assertIsInstance(tfpolicies.load("~/p.keras"), tfpolicies.UniformPolicy)
        self.assertTrue(self.path.is_file())

    def test_saving_warns_of_a_function_that_loading_will_need(self):
        policy = tfpolicies.ActorPolicy(_VECTOR, _ACTION, keras.layers.Dense(3, tf.math.asinh))
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            tfpolicies.save(policy, self.path)
        self.assertIn("custom_objects={'asinh'", logs.output[0])
        tfpolicies.load(self.path, {"asinh": tf.math.asinh})

    @parameterized.parameters(
        ("float64", "float64"), ("float32", "float64"), ("float32", "mixed_float16"),
        ("float32", "mixed_bfloat16"),
    )  # fmt: skip
    def test_a_process_wide_dtype_works_or_is_named(self, floatx, name):
        self.addCleanup(keras.config.set_floatx, "float32")
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(name)
        action = spaces.Dict(a=_ACTION, b=_ACTION, c=spaces.Discrete(3))
        head = {"a": heads.Gaussian(scale="global"), "b": heads.Flow(hidden_sizes=(2,))}
        policy = tfpolicies.ActorPolicy(
            _VECTOR, action, networks.Recurrent(2), head, normalize=True
        )
        step = policy.act(_ROWS, seed=0)
        scores = policy.log_probs(_ROWS, step.action, info=step.info)
        np.testing.assert_allclose(scores, step.log_prob, atol=1e-4)
        if not suite.IS_LONG:
            return
        settings = dict(rollout_steps=4, epochs=1, xla=False)
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            learners.PPO(policy, testing.CountingEnv(action_space=action), **settings).learn(8)
        self.assertIn(f"process-wide dtype policy is {name!r}", logs.output[0])
        tfpolicies.export(policy, self.path.parent / "export")

    @parameterized.parameters(
        ("hidden_sizes", {"items": [20_000, 20_000]}, "declares . weights of"),
        ("hidden_sizes", {"items": [1] * 20_000}, "declares 200.. layers"),
        ("couplings", 20_000, "declares .* weights of"),
        ("shape", [20_000, 20_000], "declares a space of"),
    )
    def test_a_small_file_that_declares_a_huge_policy_is_refused(self, key, value, message):
        head = heads.Flow(hidden_sizes=())
        tfpolicies.save(
            tfpolicies.ActorPolicy(_VECTOR, _ACTION, networks.MLP((2, 2)), head), self.path
        )
        with zipfile.ZipFile(self.path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        edit = lambda node: (
            {**node, key: value} if node.get(key, {"items": []}) != {"items": []} else node
        )
        members["config.json"] = json.dumps(json.loads(members["config.json"], object_hook=edit))
        with zipfile.ZipFile(self.path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        self.assertRaisesRegex(ValueError, message, tfpolicies.load, self.path)


if __name__ == "__main__":
    absltest.main()
