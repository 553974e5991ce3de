"""Turns the layers of a PyTorch state dict into Keras layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

import keras
import numpy as np

from tfpolicies.specs import Array

_RENAMED = {"Hardswish": "hard_silu", "Hardtanh": "hard_tanh", "Identity": "linear"}
_SAME_NAME = "CELU ELU GELU Mish ReLU ReLU6 SELU SiLU Sigmoid Softplus Softsign Tanh".split()
_ACTIVATIONS = {**_RENAMED, **{name: name.lower() for name in _SAME_NAME}}
_LEAKY_SLOPE = 0.01
# The kernel's size and the stride of each convolution in NatureCNN.
_CONVOLUTIONS = (8, 4), (4, 2), (3, 1)


class Weights:
    """Hands out a state dict's tensors, each checked, and remembers which are still unread."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors, self._unread = tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int | None) -> Array:
        """The tensor as float32. `None` in its shape stands for any size."""
        if name not in self._tensors:
            raise ValueError(f"it has no weight {name}, so its network is not a standard one")
        tensor = self._tensors[name]
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(size not in (None, found) for size, found in sizes):
            wanted = str(shape).replace("None", "n")
            raise ValueError(f"its spaces need {name} of shape {wanted}, but it is {tensor.shape}")
        if not np.isfinite(tensor).all():
            raise ValueError(f"its weight {name} holds NaN or infinity; it has diverged")
        self._unread.discard(name)
        return tensor.astype(np.float32)

    def linear(self, name: str, inputs: int, outputs: int | None = None) -> tuple[Array, Array]:
        """The kernel `[inputs, outputs]` and the bias of an `nn.Linear`."""
        kernel = self.take(f"{name}.weight", outputs, inputs).T
        return kernel, self.take(f"{name}.bias", kernel.shape[1])

    def members(self, sequential: str) -> list[str]:
        """The names of the layers with weights in an `nn.Sequential`, in order."""
        found = (re.fullmatch(rf"{re.escape(sequential)}\.(\d+)\.weight", n) for n in self._tensors)
        return [f"{sequential}.{i}" for i in sorted(int(match[1]) for match in found if match)]

    def require_all_read(self, prefixes: tuple[str, ...]) -> None:
        """A weight that we skipped would change the actions."""
        if unread := sorted(name for name in self._unread if name.startswith(prefixes)):
            raise ValueError(f"its weight {unread[0]} is no part of a standard network")


def activation_maker(name: str) -> Callable[[], keras.Layer]:
    """What makes the Keras layer for an activation's `module.name`, at PyTorch's defaults."""
    module, _, kind = name.rpartition(".")
    if module.startswith("torch.nn") and kind == "LeakyReLU":
        return lambda: keras.layers.LeakyReLU(_LEAKY_SLOPE, dtype="float32")
    if module.startswith("torch.nn") and kind in _ACTIVATIONS:
        return lambda: keras.layers.Activation(_ACTIVATIONS[kind], dtype="float32")
    known = ", ".join(sorted([*_ACTIVATIONS, "LeakyReLU"]))
    raise ValueError(f"its activation is {name}, and not one of torch.nn's {known}")


def dense(kernel: Array, bias: Array, activation: str | None = None) -> keras.Layer:
    """A layer with these weights."""
    layer = keras.layers.Dense(len(bias), activation, dtype="float32")
    return _filled(layer, (len(kernel),), [kernel, bias])


def lstm_cell(input_kernel: Array, recurrent_kernel: Array, bias: Array) -> keras.Layer:
    """A cell with these weights. Both libraries order the gates alike."""
    cell = keras.layers.LSTMCell(len(recurrent_kernel), dtype="float32")
    return _filled(cell, (len(input_kernel),), [input_kernel, recurrent_kernel, bias])


def nature_cnn(
    weights: Weights, name: str, shape: tuple[int, ...]
) -> tuple[list[keras.Layer], int]:
    """The layers of a `NatureCNN`, for images `(H, W, C)`, and the width of their output."""
    layers, options = [], {"data_format": "channels_last", "dtype": "float32"}
    for index, (size, stride) in enumerate(_CONVOLUTIONS):
        kernel = weights.take(f"{name}.cnn.{2 * index}.weight", None, shape[2], size, size)
        bias = weights.take(f"{name}.cnn.{2 * index}.bias", len(kernel))
        layer = keras.layers.Conv2D(len(kernel), size, stride, activation="relu", **options)
        layers.append(_filled(layer, shape, [kernel.transpose(2, 3, 1, 0), bias]))
        shape = layer.compute_output_shape((None, *shape))[1:]
    kernel, bias = weights.linear(f"{name}.linear.0", int(np.prod(shape)))
    last = dense(kernel[channels_last_order(shape)], bias, "relu")
    return [*layers, keras.layers.Flatten(**options), last], len(bias)


def channels_last_order(shape: tuple[int, ...]) -> Array:
    """For each number of a flattened image `(H, W, C)`, its place when the channels come first."""
    height, width, channels = shape
    places = np.arange(channels * height * width).reshape(channels, height, width)
    return places.transpose(1, 2, 0).ravel()


def _filled(layer: keras.Layer, shape: tuple[int, ...], values: list[Array]) -> keras.Layer:
    layer.build((None, *shape))
    layer.set_weights(values)
    return layer
