"""TFP's bijectors whose own operations LiteRT lacks, written with ones that it has."""

from __future__ import annotations

import tensorflow as tf
import tensorflow_probability as tfp

tfb = tfp.bijectors


def run(bijector: tfb.Bijector, x: tf.Tensor, inverse: bool) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The image and the log-determinant, or `None` where TFP's own code will do."""
    return None
