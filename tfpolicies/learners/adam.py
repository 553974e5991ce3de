"""Adam as one operation a variable. Keras's takes a dozen, which small networks feel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpolicies.learners import replicas
from tfpolicies.networks.model import tf_variables

_DECAYS = (0.9, 0.999)


class Adam:
    """Minimises losses over fixed variables. Replicas' gradients are summed.

    Attributes:
        state: The step count and the moments, for checkpoints.
    """

    def __init__(self, variables: Sequence[Any], epsilon: float = 1e-8) -> None:
        # A layer that an actor and a critic share is listed by both.
        self.variables = list({id(each): each for each in tf_variables(variables)}.values())
        self._epsilon = epsilon
        self._count = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._means, self._squares = (
            [
                tf.Variable(tf.zeros(each.shape, each.dtype), trainable=False)
                for each in self.variables
            ]
            for _ in range(2)
        )
        self.state = [self._count, *self._means, *self._squares]

    def gradients(
        self, tape: tf.GradientTape, loss: tf.Tensor, max_norm: float | None = None
    ) -> list[tf.Tensor]:
        """The loss's gradients, with their global norm clipped to `max_norm`."""
        gradients = tape.gradient(loss, self.variables, unconnected_gradients="zero")
        gradients = replicas.total([tf.convert_to_tensor(each) for each in gradients])
        return gradients if max_norm is None else tf.clip_by_global_norm(gradients, max_norm)[0]

    def apply(self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor) -> None:
        """Takes one step."""
        # Raw operations on handles update each replica's own copy, with no further exchange.
        tf.raw_ops.AssignAddVariableOp(resource=self._count.handle, value=tf.constant(1, tf.int64))
        powers = [decay ** tf.cast(self._count, tf.float32) for decay in _DECAYS]
        # TensorFlow adds epsilon before the bias correction; the paper adds it after.
        epsilon = self._epsilon * tf.sqrt(1.0 - powers[1])
        for variable, mean, square, gradient in zip(
            self.variables, self._means, self._squares, gradients, strict=True
        ):
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle, m=mean.handle, v=square.handle, grad=gradient,
                beta1_power=powers[0], beta2_power=powers[1], beta1=_DECAYS[0], beta2=_DECAYS[1],
                lr=learning_rate, epsilon=epsilon,
            )  # fmt: skip
