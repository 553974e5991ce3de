"""TFP's bijectors whose own operations LiteRT lacks, written with ones that it has."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special

tfb = tfp.bijectors


def forward(bijector: tfp.bijectors.Bijector, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The image and the log-determinant, or `None` where TFP's own code will do.

    A policy's step only runs forward, so the inverses are always TFP's.
    """
    if type(bijector) is tfb.SinhArcsinh:
        return _sinh_arcsinh(bijector, x)
    if type(bijector) is tfb.ScaleMatvecTriL and not bijector.adjoint:
        return _lower_triangular(
            tf.convert_to_tensor(bijector.parameters["scale_tril"], x.dtype), x
        )
    return None


def _sinh_arcsinh(bijector: tfp.bijectors.SinhArcsinh, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    tailweight = tf.convert_to_tensor(bijector.tailweight)
    multiplier = 2.0 / special.sinh(tailweight * float(np.arcsinh(2.0)))
    before = special.asinh(x)
    after = (before + bijector.skewness) * tailweight
    # The slope has cosh(after) / cosh(before), and log(2 cosh(a)) = softplus(2a) - a.
    top, bottom = (special.softplus(2.0 * each) - each for each in (after, before))
    return special.sinh(after) * multiplier, top - bottom + tf.math.log(tailweight * multiplier)


def _lower_triangular(matrix: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    size = x.shape[-1]
    diagonal = tf.reduce_sum(matrix * np.eye(size), axis=-1)
    y = tf.reduce_sum(matrix * np.tri(size) * x[..., None, :], axis=-1)
    return y, tf.reduce_sum(tf.math.log(tf.abs(diagonal)), axis=-1)
