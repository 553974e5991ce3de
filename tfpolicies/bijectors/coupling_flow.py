"""A conditional RealNVP flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core.rows import shape_of
from tfpolicies.bijectors import couplings

Conditioner = Callable[[tf.Tensor], tf.Tensor]


class CouplingFlow(tfp.bijectors.Bijector):
    """A stack of coupling layers on vectors, conditioned on a context.

    Each layer holds about half of the dimensions still and transforms the rest as a
    function of them and of the context. A single dimension is transformed by every
    layer, as a function of the context alone.

    Args:
        conditioners: One Keras model or function for each layer. It maps `[N, size + C]`,
            the held dimensions (the others are zero) and the context, to
            `[N, CouplingFlow.conditioner_size(size, spline_bins)]`. Zeros give the identity.
        size: The number of dimensions.
        context: Optional `[..., C]`, broadcast against the input's batch axes.
        spline_bins: `None` for affine couplings, else the bins of a rational-quadratic spline.
        free: Optional booleans `[size]`; the flow leaves the false dimensions alone.
        name: The bijector's name.
    """

    def __init__(
        self,
        conditioners: Sequence[Conditioner],
        size: int,
        context: Any = None,
        spline_bins: int | None = None,
        free: npt.ArrayLike | None = None,
        name: str = "coupling_flow",
    ) -> None:
        parameters = {
            "conditioners": tuple(conditioners),
            "size": size,
            "context": context,
            "spline_bins": spline_bins,
            "free": free,
            "name": name,
        }
        self._width = self.conditioner_size(size, spline_bins)
        self._size = size
        self._couple = couplings.affine if spline_bins is None else couplings.spline
        context = context.value if isinstance(context, keras.Variable) else context
        if context is not None and not tf.is_tensor(context):
            context = tf.convert_to_tensor(context)
        if context is not None and not context.shape.rank:
            raise ValueError(f"context: expected shape (..., C), got {context.shape}.")
        self.context = context
        self._free = np.ones(size, bool) if free is None else np.asarray(free, bool)
        if self._free.shape != (size,):
            raise ValueError(f"free: expected shape ({size},), got {self._free.shape}.")
        models = [each for each in conditioners if isinstance(each, keras.Layer)]
        for model in models:
            if not model.built:
                model(tf.zeros([1, size + (0 if context is None else self.context.shape[-1])]))
        # tf.Module does not see Keras 3 variables, only the TensorFlow ones inside them.
        self._weights = [weight.value for model in models for weight in model.weights]
        super().__init__(forward_min_event_ndims=1, parameters=parameters, name=name)

    @staticmethod
    def conditioner_size(size: int, spline_bins: int | None = None) -> int:
        """How many numbers each conditioner must return for one row."""
        if size < 1:
            raise ValueError(f"size: expected at least 1, got {size}.")
        if spline_bins is not None and spline_bins < 2:
            raise ValueError(f"spline_bins: expected at least 2, or None, got {spline_bins}.")
        return size * (2 if spline_bins is None else 3 * spline_bins - 1)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType) -> dict[str, Any]:
        return {"context": tfp.util.ParameterProperties(event_ndims=1)}

    def forward_and_log_det(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The image of `x` `[..., size]` and the log-determinant `[...]`, in one pass."""
        return self._run(x, inverse=False)

    def inverse_and_log_det(self, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The preimage of `y` and the inverse's log-determinant, in one pass."""
        return self._run(y, inverse=True)

    # TFP remembers results by tensor, and would repeat them after the weights have changed.
    # An identity is a tensor that it has not seen.
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        """The image of `x` under the current weights."""
        return super().forward(tf.identity(x), *args, **kwargs)

    def inverse(self, y: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        """The preimage of `y` under the current weights."""
        return super().inverse(tf.identity(y), *args, **kwargs)

    def forward_log_det_jacobian(self, x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        """The log-determinant at `x` under the current weights."""
        return super().forward_log_det_jacobian(tf.identity(x), *args, **kwargs)

    def inverse_log_det_jacobian(self, y: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        """The inverse's log-determinant at `y` under the current weights."""
        return super().inverse_log_det_jacobian(tf.identity(y), *args, **kwargs)

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        return self.forward_and_log_det(x)[0]

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        return self.inverse_and_log_det(y)[0]

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return self.forward_and_log_det(x)[1]

    def _inverse_log_det_jacobian(self, y: tf.Tensor) -> tf.Tensor:
        return self.inverse_and_log_det(y)[1]

    def _run(self, x: tf.Tensor, inverse: bool) -> tuple[tf.Tensor, tf.Tensor]:
        x = tf.convert_to_tensor(x)
        if not x.shape.rank or x.shape[-1] != self._size:
            raise ValueError(f"{self.name}: expected shape (..., {self._size}), got {x.shape}.")
        context = []
        if self.context is not None:
            rows = tf.cast(tf.convert_to_tensor(self.context), x.dtype)
            x = x + tf.zeros_like(rows[..., :1])
            rows = rows + tf.zeros_like(x[..., :1])
            context = [tf.reshape(rows, [-1, rows.shape[-1]])]
        shape = shape_of(x)
        x = tf.reshape(x, [-1, self._size])
        log_det = tf.zeros_like(x[:, 0])
        layers = list(enumerate(self.parameters["conditioners"]))
        for index, conditioner in reversed(layers) if inverse else layers:
            moving = self._moving(index)
            output = conditioner(tf.concat([x * (self._free & ~moving).astype("f"), *context], -1))
            if output.shape[-1] != self._width:
                raise ValueError(
                    f"Conditioner {index}: expected {self._width} outputs, got {output.shape[-1]}."
                )
            settings = tf.reshape(output, [-1, self._size, self._width // self._size])
            moved, log_slopes = self._couple(x, tf.cast(settings, x.dtype), inverse)
            x = tf.where(moving, moved, x)
            log_det += tf.reduce_sum(log_slopes * moving.astype("f"), axis=-1)
        return tf.reshape(x, shape), tf.reshape(log_det, shape[:-1])

    def _moving(self, layer: int) -> npt.NDArray[np.bool_]:
        """Each pair of layers splits by another bit of the index, so all dimensions meet."""
        count = int(self._free.sum())
        if count < 2:
            return self._free
        bit = (layer // 2) % (count - 1).bit_length()
        position = np.cumsum(self._free) - 1
        return self._free & ((position >> bit) % 2 == layer % 2)
