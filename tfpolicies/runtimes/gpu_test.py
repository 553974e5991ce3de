"""Where a GPU is visible. It is only mocked, so whatever is traced for one cannot run."""

import pathlib
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from keras import layers
from tensorflow.python.eager import context

import tfpolicies
from tfpolicies import serving

_BOX = spaces.Box(-1, 1, (2,))
_PICTURE = spaces.Box(-1, 1, (36,))
_ROWS = np.random.default_rng(0).uniform(-1, 1, (3, 36))


class _Applies(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


class _OwnConvolution(layers.Conv2D):
    pass


def _policy(*middle):
    keras.utils.set_random_seed(0)
    torso = keras.Sequential([layers.Reshape((4, 3, 3)), *middle, layers.Flatten()])
    return tfpolicies.ActorPolicy(_PICTURE, _BOX, torso)


class GpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def show_a_gpu(self):
        devices, gpu = tf.config.list_logical_devices, tf.config.LogicalDevice("GPU:0", "GPU")
        with_gpu = lambda kind=None: devices(kind) + ([] if kind == "CPU" else [gpu])
        self.enter_context(mock.patch.object(tf.config, "list_logical_devices", with_gpu))
        for name, module in list(sys.modules.items()):  # Newer Keras remembers the answer.
            if name.startswith("keras.") and "_cpu_only" in vars(module):
                self.enter_context(mock.patch.object(module, "_cpu_only", lambda: False))

    def test_every_format_gets_plain_operations(self):
        lstm = layers.LSTM(3, use_cudnn="auto")
        policy = _policy(
            layers.Conv2D(4, 2, data_format="channels_first"),
            layers.Conv2D(4, 1, groups=2),
            layers.Reshape((2, 16)),
            lstm,
        )
        expected = policy.actions(_ROWS, deterministic=True)
        self.show_a_gpu()
        version = tfpolicies.export(policy, self.base)
        graph = pathlib.Path(version, "saved_model.pb").read_bytes()
        self.assertNotRegex(graph, b"Cudnn|_XlaMustCompile")
        compiled = tfpolicies.CompiledPolicy(policy, 3)
        for actor in (serving.load_export(version), compiled):
            np.testing.assert_allclose(actor.actions(_ROWS, deterministic=True), expected, 0, 1e-6)
        self.assertTrue(compiled.uses_litert)
        tfpolicies.export_litert(policy, self.base / "p.tflite", signatures=["serving_default"])
        tfpolicies.export_onnx(policy, self.base / "p.onnx")
        self.assertEqual(lstm.use_cudnn, "auto")

    def test_cudnn_that_an_export_cannot_reach_is_refused(self):
        lstm = layers.LSTM(3)
        lstm.build([None, 2, 1])
        self.show_a_gpu()
        traced = tf.function(lstm).get_concrete_function(tf.TensorSpec([None, 2, 1]))
        self.assertIn("CudnnRNNV3", str(traced.graph.as_graph_def()))
        on_gpu = lambda x: (
            tf.tile(x[:, :1], [1, 3]) if tf.executing_eagerly() else traced(x[..., None])
        )
        hidden = tfpolicies.ActorPolicy(_BOX, _BOX, _Applies(on_gpu))
        self.assertRaisesRegex(ValueError, "use_cudnn=False", tfpolicies.export, hidden, self.base)

    @parameterized.parameters(False, True)
    def test_a_convolution_that_cannot_be_rewritten_is_named(self, sees_gpu):
        policy = _policy(_OwnConvolution(4, 2, data_format="channels_first"))
        if sees_gpu:
            self.show_a_gpu()
        with self.assertRaisesRegex(ValueError, "has its channels first"):
            tfpolicies.export(policy, self.base)

    def test_the_checks_run_on_the_cpu(self):
        devices = []

        def note_device(x):
            devices.extend([context.context().device_name] if tf.executing_eagerly() else [])
            return x

        policy = tfpolicies.ActorPolicy(_BOX, _BOX, _Applies(note_device))
        spy = mock.patch.object(tf.compat.v1, "Session", wraps=tf.compat.v1.Session)
        for write in (tfpolicies.export_litert, tfpolicies.export_onnx, tfpolicies.export):
            devices.clear()
            with spy as sessions:
                write(policy, self.base / write.__name__)
            self.assertNotEmpty(devices)
            self.assertTrue(all("CPU" in each for each in devices), devices)
        self.assertEqual(sessions.call_args.kwargs["config"].device_count, {"GPU": 0})


if __name__ == "__main__":
    absltest.main()
