"""Each private name of another project exists and does its job, and LiteRT may be missing."""

import gc
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import distributions, learners, networks, testing
from tfpolicies._system import compat, notices
from tools import suite

_BOX = spaces.Box(-1, 3, (2,))
_ROWS = np.float32([[0.5, -1], [2, 0]])


def _policy():
    return tfpolicies.ActorPolicy(_BOX, _BOX, networks.MLP((4,)))


class CompatTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        notices.warn_once.cache_clear()

    @parameterized.parameters("fused", "unfused", "inline")
    def test_a_direct_call_reads_the_variables_and_records_gradients(self, way):
        weight = tf.Variable(3.0)
        graph = tf.function(lambda x: [weight * x, x]).get_concrete_function(tf.TensorSpec([]))
        call = compat.DirectCall(graph)
        self.assertEqual(call([tf.constant(2.0)], way), [6, 2])
        weight.assign(4.0)
        self.assertEqual(call([tf.constant(2.0)], way), [8, 2])
        with tf.GradientTape() as tape:
            result, _ = call([tf.constant(2.0)], way)
        self.assertEqual((result, tape.gradient(result, weight)), (8, 2))

    def test_equal_functions_compile_once_and_keep_their_own_variables(self):
        def made(start, factor=2.0, swapped=False):
            weight = tf.Variable(start)

            def body(index, total):
                return index + 1, (factor - total if swapped else total - factor) * weight

            def run(x):
                return [weight.assign(tf.while_loop(lambda i, _: i < 2, body, (0, x))[1])]

            traced = tf.function(run, autograph=False, jit_compile=True)
            call = compat.DirectCall(traced.get_concrete_function(tf.TensorSpec([])))
            return call._listed.name, call([tf.constant(1.0)]) + [weight.numpy()], call

        name, result, first = made(3.0)
        self.assertEqual(result, [-15, -15])
        self.assertEqual(made(2.0)[:2], (name, [-8, -8]))
        del first
        gc.collect()
        self.assertEqual(made(1.0)[:2], (name, [-3, -3]))
        # These differ only inside the loop: in a constant, and in the order of two inputs.
        self.assertEqual(made(3.0, factor=4.0)[1], [-39, -39])
        self.assertEqual(made(3.0, swapped=True)[1], [-3, -3])

    def test_a_session_is_called(self):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float32)
            double = compat.session_callable(session, [x.name], [(2 * x).name])
            np.testing.assert_array_equal(double(_ROWS), [2 * _ROWS])

    @parameterized.parameters(False, True)
    def test_xla_is_noticed_from_inside_and_from_outside(self, jit_compile):
        seen = []
        inner = tf.function(
            lambda: seen.append(compat.under_xla()), autograph=False, jit_compile=jit_compile
        )
        graph = tf.function(lambda: inner(), autograph=False).get_concrete_function().graph
        self.assertEqual(seen, [jit_compile])
        self.assertEqual(compat.requires_xla(graph.as_graph_def()), jit_compile)

    def test_layers_and_frozen_weights_are_listed(self):
        dense = keras.layers.Dense(2)
        model = keras.Sequential([keras.Sequential([dense])], trainable=False)
        model(_ROWS)
        dense.trainable = False
        self.assertEqual(compat.all_layers(model).count(dense), 1)
        self.assertEqual([x.name for x in compat.own_trainable_weights(dense)], ["kernel", "bias"])

    def test_a_layer_that_is_used_twice_is_cloned_as_one(self):
        shared = keras.layers.Dense(3)
        preprocessors = {"a": shared, "b": shared}
        policy = tfpolicies.ActorPolicy({"a": _BOX, "b": _BOX}, _BOX, preprocessors=preprocessors)
        copy = learners.clone(policy)
        np.testing.assert_equal(copy.get_weights(), policy.get_weights())
        self.assertNoCommonElements(map(id, copy.weights), map(id, policy.weights))

    def test_a_checkpoint_stores_every_weight(self):
        trained, fresh = _policy(), _policy()
        path = tf.train.Checkpoint(policy=trained).write(str(self.folder / "weights"))
        tf.train.Checkpoint(policy=fresh).read(path).assert_consumed()
        np.testing.assert_equal(fresh.get_weights(), trained.get_weights())
        self.assertLen(tf.train.TrackableView.children(trained), len(trained.weights))

    def test_each_stated_batch_shape_has_a_trace_of_its_own(self):
        rank = tf.function(lambda batch: len(batch.batch_shape), autograph=False)
        batches = [tfpolicies.TensorDict({"x": _ROWS}, shape) for shape in ((2,), (2, 2))]
        self.assertEqual(list(map(rank, batches)), [1, 2])

    def test_a_distribution_leaves_a_function_and_selects_in_a_mixture(self):
        choice = tf.function(lambda: distributions.Categorical(probs=[0.25, 0.75]))()
        normals = tfp.distributions.Normal([0.0, 4.0], 1.0)
        np.testing.assert_allclose(tfp.distributions.MixtureSameFamily(choice, normals).mean(), 3)

    def test_a_missing_converter_is_named(self):
        with mock.patch.object(tf, "lite", None):
            self.assertRaisesRegex(ImportError, "LiteRT's converter", compat.litert_converter)

    def test_without_litert_training_goes_on_after_one_warning(self):
        self.enter_context(mock.patch.dict(sys.modules, {"ai_edge_litert.interpreter": None}))
        env = testing.CountingEnv()
        policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((4,)))
        before = policy.get_weights()
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            learners.PPO(policy, env, rollout_steps=8, epochs=1, xla=False).learn(16)
            self.assertEqual(learners.evaluate(policy, env, 2).tolist(), [3, 3])
        self.assertLen(logs.output, 1)
        self.assertRegex(logs.output[0], "slower.*LiteRT")
        self.assertFalse(np.array_equal(policy.get_weights()[-1], before[-1]))
        with self.assertRaisesRegex(ImportError, "LiteRT"):
            tfpolicies.export_litert(policy, self.folder / "policy.tflite")

    @suite.long
    def test_every_public_name_imports_without_litert(self):
        code = """if True:
            import sys, tensorflow as tf
            for name in ("ai_edge_litert", "tensorflow.lite.python.convert_phase"):
                sys.modules[name] = None
            del tf.lite
            from tfpolicies import *
            from tfpolicies.testing import *
        """
        root = pathlib.Path(tfpolicies.__file__).parents[1]
        result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True)
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])


if __name__ == "__main__":
    absltest.main()
