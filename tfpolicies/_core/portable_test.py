"""Keras's own call is the oracle. A GPU is only mocked, so graphs for one are read, not run."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from keras import layers

from tfpolicies._core import portable
from tools import suite

_FIRST = {"data_format": "channels_first", "activation": "softmax", "bias_initializer": "normal"}


def _graph(function, x):
    return tf.function(function, autograph=False).get_concrete_function(x).graph.as_graph_def()


class PortableTest(parameterized.TestCase):
    @parameterized.parameters(
        suite.cases(
            [
                (lambda: layers.Conv2D(6, (2, 3), (1, 2), "same", **_FIRST), 2),
                (lambda: layers.Conv1D(6, 2, 1, "causal", dilation_rate=2, groups=2, **_FIRST), 1),
                (lambda: layers.Conv2D(6, 2, groups=2, use_bias=False), 2),
                (lambda: layers.DepthwiseConv2D(2, depth_multiplier=2, **_FIRST), 2),
            ],
            [
                (lambda: layers.Conv1D(6, 2, padding="causal", **_FIRST), 1),
                (lambda: layers.Conv3D(6, 2, groups=2, **_FIRST), 3),
                (lambda: layers.SeparableConv1D(6, 2, **_FIRST), 1),
                (lambda: layers.Conv2DTranspose(6, 2, 2, **_FIRST), 2),
            ],
        )
    )
    def test_a_convolution_keeps_its_function_without_xla_or_nchw(self, make, rank):
        keras.utils.set_random_seed(0)
        layer, x = make(), tf.random.normal([2, 4, *[5, 4, 6][:rank]])
        x = x if layer.data_format == "channels_first" else tf.transpose(x, [0, 2, 3, 1])
        layer.build(x.shape)
        expected = tf.function(layer, jit_compile=True)(x)
        with portable.operations(layer):
            np.testing.assert_allclose(layer(x), expected, atol=1e-5)
            self.assertNotRegex(str(_graph(lambda x: layer(x), x)), "_XlaMustCompile|NCD?HW")
        self.assertNotIn("call", vars(layer))

    def test_recurrent_layers_have_second_derivatives_where_a_gpu_is_visible(self):
        model = keras.Sequential(
            [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(2)]
        )
        model(x := tf.ones([1, 2, 1]))

        def curvature(x):
            with portable.operations(model):
                (slope,) = tf.gradients(model(x), x)
            return tf.gradients(slope, x)

        devices = tf.config.list_logical_devices
        with_gpu = lambda kind=None: ["a GPU"] if kind == "GPU" else devices(kind)
        with mock.patch.object(tf.config, "list_logical_devices", with_gpu):
            self.assertNotIn("Cudnn", str(_graph(curvature, x)))
            self.assertIn("Cudnn", str(_graph(lambda x: model(x), x)))


if __name__ == "__main__":
    absltest.main()
