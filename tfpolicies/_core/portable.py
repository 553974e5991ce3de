"""Makes Keras's layers trace the same operations on every machine.

Keras chooses by the devices that it sees. With a GPU, an LSTM or a GRU becomes cuDNN's operation,
which has no CPU kernel, no converter and no second derivative; and a convolution keeps its channels
first, which a CPU cannot run. Without one, that convolution goes through XLA, which TF Serving has
switched off, and a grouped one always does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf
from keras import layers

from tfpolicies._system import compat

# These classes exactly, since a subclass's own code may rely on where the channels are.
_CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)


@contextlib.contextmanager
def operations(model: keras.Layer) -> Iterator[None]:
    """A context in which the model's layers compute the same function with plain operations."""
    with contextlib.ExitStack() as undo:
        for layer in compat.all_layers(model):
            own = vars(layer)
            if own.get("use_cudnn"):
                undo.callback(own.update, use_cudnn=own["use_cudnn"])
                own["use_cudnn"] = False
            elif type(layer) in _CONVOLUTIONS and "call" not in own:
                if layer.data_format == "channels_first" or own.get("groups", 1) > 1:
                    undo.callback(own.pop, "call", None)
                    own["call"] = functools.partial(_convolve, layer)
        yield


def _convolve(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """The layer's `call`, with the channels last and one group at a time."""
    last = len(inputs.shape) - 1
    if layer.data_format == "channels_first":
        inputs = tf.transpose(inputs, [0, *range(2, last + 1), 1])
    if getattr(layer, "groups", 1) > 1:
        outputs = _convolve_groups(layer, inputs)
    else:
        twin = object.__new__(type(layer))  # Other threads may be calling the layer itself.
        vars(twin).update(vars(layer), data_format="channels_last", activation=None)
        outputs = type(layer).call(twin, inputs)
    if layer.data_format == "channels_first":
        outputs = tf.transpose(outputs, [0, last, *range(1, last)])
    return outputs if layer.activation is None else layer.activation(outputs)


def _convolve_groups(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    padding = layer.padding
    if padding == "causal":
        reach = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        inputs, padding = tf.pad(inputs, [[0, 0], [reach, 0], [0, 0]]), "valid"
    groups = zip(tf.split(inputs, layer.groups, -1), tf.split(layer.kernel, layer.groups, -1))
    options = layer.strides, padding, "channels_last", layer.dilation_rate
    outputs = tf.concat([keras.ops.conv(part, kernel, *options) for part, kernel in groups], -1)
    return outputs + layer.bias if layer.use_bias else outputs
