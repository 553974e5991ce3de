"""Takes each private or departing name of another project away."""

import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks, serving, testing
from tfpolicies._system import compat, notices

_BOX = spaces.Box(-1, 3, (2,))
_ROWS = np.float32([[0.5, -1], [2, 0]])


def _policy(torso=None, **options):
    return tfpolicies.ActorPolicy(_BOX, _BOX, torso or networks.MLP((4,)), **options)


class CompatTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        notices.warn_once.cache_clear()

    def remove(self, *names):
        """Hides attributes from us. Deleting them would break TensorFlow's own code."""
        find = compat._find
        hiding = lambda owner, name: None if name in names else find(owner, name)
        self.enter_context(mock.patch.object(compat, "_find", hiding))

    def test_without_call_flat_steps_gradients_and_errors_are_the_same(self):
        policy = _policy()

        def step_and_gradients():
            with tf.GradientTape() as tape:
                step = policy.act(_ROWS, seed=1)
            return [each.numpy() for each in (*step[:2], *tape.gradient(step[1], policy.weights))]

        before = step_and_gradients()
        self.remove("_call_flat")
        np.testing.assert_equal(step_and_gradients(), before)
        with self.assertRaisesRegex(ValueError, "expected finite"):
            policy.act([np.nan, 0])

    def test_a_layer_that_is_used_twice_is_cloned_as_one_or_not_at_all(self):
        shared = keras.layers.Dense(3)
        preprocessors = {"a": shared, "b": shared}
        policy = tfpolicies.ActorPolicy({"a": _BOX, "b": _BOX}, _BOX, preprocessors=preprocessors)
        copy = learners.clone(policy)
        np.testing.assert_equal(copy.get_weights(), policy.get_weights())
        self.assertNoCommonElements(map(id, copy.weights), map(id, policy.weights))
        self.remove("ObjectSharingScope")
        with self.assertRaisesRegex(ValueError, "Cannot copy"):
            learners.clone(policy)

    def test_without_its_trace_type_a_stated_tensordict_is_refused(self):
        self.remove("CustomNestTraceType")
        with self.assertRaisesRegex(ImportError, "to_dict"):
            tf.function(lambda batch: batch["x"])(tfpolicies.TensorDict({"x": _ROWS}, (2,)))

    def test_without_composite_tensors_a_policy_still_gives_distributions(self):
        code = """
import keras, tensorflow as tf, tensorflow_probability
tf.__internal__, kept = None, tf.__internal__
from tfpolicies._system import compat
tf.__internal__ = kept
assert compat.Composite.__bases__ == (object,)
import tfpolicies
box = tfpolicies.specs.Spec((2,), low=-1, high=1)
assert tfpolicies.ActorPolicy(box, box).distribution([0, 0]).entropy() > 0
"""
        root = pathlib.Path(tfpolicies.__file__).parents[1]
        result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True)
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])

    def test_without_the_session_s_fast_call_an_export_runs(self):
        policy = _policy()
        self.remove("_make_callable_from_options")
        with serving.load_export(tfpolicies.export(policy, self.folder)) as exported:
            got = exported.actions(_ROWS, seed=1)
        np.testing.assert_allclose(got, policy.actions(_ROWS, seed=1), atol=1e-6)

    @parameterized.parameters("__internal__", "get_enclosing_xla_context")
    def test_without_the_xla_context_bad_rows_are_still_loud(self, name):
        policy, rows = _policy(), np.float32([[np.nan, 0], [0, 0]])
        self.remove(name)
        score = lambda x: policy.distribution(x).log_prob(tf.zeros([2, 2]))
        compiled = tf.function(score, jit_compile=True, autograph=False)
        np.testing.assert_array_equal(np.isnan(compiled(rows)), [True, False])
        with self.assertRaisesRegex(ValueError, "expected finite"):
            policy.act(rows)

    def test_an_xla_function_is_found_under_any_attribute_name_or_the_check_fails(self):
        inner = tf.function(lambda: tf.constant(1.0) + 1, jit_compile=True)
        graph = tf.function(lambda: inner()).get_concrete_function().graph.as_graph_def()
        self.addCleanup(compat._xla_markers.cache_clear)
        attributes = compat._true_attributes

        def rename(change):
            compat._xla_markers.cache_clear()
            renamed = lambda graph: frozenset(filter(None, map(change, attributes(graph))))
            return mock.patch.object(compat, "_true_attributes", renamed)

        with rename(lambda name: name.replace("Xla", "Jit")):
            self.assertTrue(compat.requires_xla(graph))
        with rename(lambda name: None):
            self.assertRaisesRegex(RuntimeError, "Cannot tell XLA", compat.requires_xla, graph)

    def test_without_flatten_layers_all_are_found_and_partial_freezing_is_loud(self):
        torso = networks.Recurrent(2, before=keras.Sequential([keras.layers.Dense(2)]))
        policy = tfpolicies.SmoothedPolicy(_policy(torso, normalize=True))
        wanted = compat.all_layers(policy)
        self.remove("_flatten_layers")
        self.assertContainsSubset(map(id, wanted), map(id, compat.all_layers(policy)))
        tfpolicies.save(policy, self.folder / "whole.keras")
        torso.trainable = False
        with self.assertRaisesRegex(RuntimeError, "which parts are frozen"):
            tfpolicies.save(policy, self.folder / "frozen.keras")

    def test_without_the_list_of_trainable_variables_saving_is_loud(self):
        self.remove("_trainable_variables")
        with self.assertRaisesRegex(RuntimeError, "which parts are frozen"):
            tfpolicies.save(_policy(), self.folder / "policy.keras")
        self.assertEmpty(list(self.folder.iterdir()))

    def test_without_the_checkpoint_hook_every_weight_is_still_stored(self):
        trained = _policy()
        before = tf.train.Checkpoint(policy=trained).write(str(self.folder / "before"))
        hook = compat.CheckpointsWeights._trackable_children
        del compat.CheckpointsWeights._trackable_children
        self.addCleanup(setattr, compat.CheckpointsWeights, "_trackable_children", hook)
        first, second = _policy(), _policy()
        tf.train.Checkpoint(policy=first).read(before).expect_partial()
        after = tf.train.Checkpoint(policy=first).write(str(self.folder / "after"))
        tf.train.Checkpoint(policy=second).read(after)
        np.testing.assert_equal(second.get_weights(), trained.get_weights())

    @parameterized.parameters("lite", "TFLiteConverter", "interpreter")
    def test_without_litert_training_goes_on_after_one_warning(self, name):
        self.remove(name)
        if name == "interpreter":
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
