"""Feed-forward networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfpolicies._core.attributes import FixedOnceMade
from tfpolicies._core.layers import Layer, pass_on_freezing, register, saved_arguments

Activation: TypeAlias = "str | Callable[[tf.Tensor], tf.Tensor] | None"
_RMS_EPSILON = 1e-6


@register
class MLP(FixedOnceMade, Layer):
    """Dense layers, each followed by the activation.

    Args:
        hidden_sizes: Each layer's width. Empty passes the input through.
        activation: A Keras activation, or its name.
        kernel_initializer: A Keras initializer, or its name.
        rms_norm: Whether to divide each layer's outputs by their root mean square before the
            activation (Zhang and Sennrich, 2019). That adds no weights. It lets a network
            learn at a higher rate, and keeps a critic's values bounded far from its data.
        **kwargs: For `keras.Layer`. `dtype="mixed_bfloat16"` computes this network, and
            not the distribution after it, in bfloat16.
    """

    def __init__(
        self,
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        *,
        kernel_initializer: str | keras.Initializer = "glorot_uniform",
        rms_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(hidden_sizes, int):
            raise TypeError(f"hidden_sizes: expected a sequence, such as ({hidden_sizes},).")
        self.layers = [
            keras.layers.Dense(
                size,
                None if rms_norm else activation,
                kernel_initializer=_unshared(kernel_initializer),
                dtype=self.dtype_policy,
            )
            for size in hidden_sizes
        ]
        self._after_norm = keras.activations.get(activation) if rms_norm else None
        saved_arguments(self)["activation"] = _by_name(activation)
        pass_on_freezing(self)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        _build_in_order(self.layers, input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        for layer in self.layers:
            inputs = layer(inputs)
            if self._after_norm is not None:
                normalized = keras.ops.rms_normalization(inputs, epsilon=_RMS_EPSILON)
                inputs = self._after_norm(normalized)
        return inputs


@register
class ConvNet(FixedOnceMade, Layer):
    """Convolutions and one dense layer, from images `[N, H, W, C]` to features `[N, units]`.

    Args:
        convolutions: `(filters, kernel size, stride)` for each layer. The default is the
            network of Mnih et al. (2015) where both sides are at least 36 pixels, and
            padded 3 x 3 convolutions for smaller images.
        units: The number of features.
        activation: A Keras activation, or its name.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        convolutions: Sequence[tuple[int, int, int]] | None = None,
        units: int = 256,
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        saved_arguments(self)["activation"] = _by_name(activation)
        self.layers: list[keras.Layer] = []

    def build(self, input_shape: tuple[int, ...]) -> None:
        if len(input_shape) != 4:
            raise ValueError(f"ConvNet: expected images (N, H, W, C), got shape {input_shape}.")
        side = min(input_shape[1:3])
        large = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        small = ((16, 3, 1 if side < 16 else 2), (32, 3, 2))
        shared = {"activation": saved_arguments(self)["activation"], "dtype": self.dtype_policy}
        padding = "valid" if side >= 36 else "same"
        for settings in saved_arguments(self)["convolutions"] or (large if side >= 36 else small):
            self.layers.append(
                keras.layers.Conv2D(*settings, padding, data_format="channels_last", **shared)
            )
        self.layers.append(keras.layers.Flatten("channels_last", dtype=self.dtype_policy))
        self.layers.append(keras.layers.Dense(saved_arguments(self)["units"], **shared))
        _build_in_order(self.layers, input_shape)
        pass_on_freezing(self)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        for layer in self.layers:
            images = layer(images)
        return images


def output_layer(
    units: int, features: int, gain: float = 0.01, *, cells: int = 1, blocks: int = 1
) -> keras.layers.Dense:
    """A built linear layer whose weights start with standard deviation `gain / sqrt(features)`.

    Args:
        units: The width of its output.
        features: That of its input.
        gain: See above.
        cells: Both hold this many cells side by side, which all share one small kernel.
        blocks: The output has this many blocks, such as shifts and scales, each with all the cells.
    """
    options = {
        "kernel_initializer": keras.initializers.VarianceScaling(gain**2),
        "dtype": "float32",
    }
    if units % (cells * blocks):
        raise ValueError(f"its {units // blocks} outputs do not divide among {cells} cells.")
    if cells == 1:
        layer = keras.layers.Dense(units, **options)
    else:
        layer = CellwiseDense(units // cells, cells, blocks, **options)
    layer.build((None, features))
    return layer


class CellwiseDense(keras.layers.Dense):
    """A 1 x 1 convolution, from flat rows to flat rows."""

    def __init__(self, units: int, cells: int, blocks: int, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self._cells, self._blocks = cells, blocks

    def build(self, input_shape: tuple[Any, ...]) -> None:
        super().build((None, input_shape[-1] // self._cells))
        self.input_spec = None

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = super().call(tf.reshape(inputs, [-1, self.kernel.shape[0]]))
        outputs = tf.reshape(outputs, [-1, self._cells, self._blocks, self.units // self._blocks])
        return tf.reshape(tf.transpose(outputs, [0, 2, 1, 3]), [-1, self._cells * self.units])


def _build_in_order(layers: Sequence[keras.Layer], shape: tuple[int | None, ...]) -> None:
    for layer in layers:
        layer.build(shape)
        shape = layer.compute_output_shape(shape)


def _by_name(activation: Activation) -> Activation:
    """`tf.nn.relu` and its like as Keras's names for them, which a policy file may hold."""
    built_in = getattr(activation, "__module__", "").startswith("tensorflow.")
    name = getattr(activation, "__name__", "")
    return name if built_in and hasattr(keras.activations, name) else activation


def _unshared(initializer: str | keras.Initializer) -> keras.Initializer:
    """A copy, because one Keras initializer gives the same numbers at every call."""
    return keras.initializers.get(keras.initializers.serialize(keras.initializers.get(initializer)))
