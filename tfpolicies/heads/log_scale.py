"""Gaussian heads with the scales of other libraries, for the weights that come from them.

Policy files name them all, so neither they nor their attributes may move.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.heads.head import Head, require_continuous
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Spec

_MIN_LOG_SCALE = -20.0
_LEAST_VARIANCE = 1e-6


@register
class LogScaleGaussian(Head):
    """A squashed Gaussian that predicts the logarithm of its scale.

    It takes the weights of SAC's actors from TF-Agents and Stable-Baselines3.

    Args:
        max_log_scale: The logarithm is limited to lie between -20 and this.
        **kwargs: For `Head`.
    """

    def __init__(self, *, max_log_scale: float = 2.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not max_log_scale > _MIN_LOG_SCALE:
            raise ValueError(f"max_log_scale: expected more than -20, got {max_log_scale}.")
        self.max_log_scale = float(max_log_scale)

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        self.dense = output_layer(2 * spec.size, feature_size)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        outputs, size = self.dense(features), self.spec.size
        scale = tf.exp(tf.clip_by_value(outputs[:, size:], _MIN_LOG_SCALE, self.max_log_scale))
        scale = scale if temperature is None else scale * temperature
        return distributions.SquashedNormal(outputs[:, :size], scale, spec=self.spec)


@register
class FeatureNoiseGaussian(Head):
    """One step's distribution under gSDE (Raffin et al., 2021): the last layer's weights are noisy.

    So the action's variance is `features**2 @ exp(2 * log_scale)`.

    Args:
        squash: As for `Gaussian`.
        clip_mean: If given, the limit of the mean before squashing.
        **kwargs: For `Head`.
    """

    def __init__(
        self, *, squash: bool = True, clip_mean: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.squash, self.clip_mean = squash, clip_mean

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        self.dense = output_layer(spec.size, feature_size)
        self.log_scale = self.add_weight((feature_size, spec.size), "zeros", name="log_scale")
        self._clips = not self.squash and bounds_of(spec).is_bounded

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        loc = self.dense(features)
        if self.clip_mean is not None:
            loc = tf.clip_by_value(loc, -self.clip_mean, self.clip_mean)
        variance = tf.matmul(tf.square(features), tf.exp(2.0 * self.log_scale))
        scale = tf.sqrt(variance + _LEAST_VARIANCE)
        kind = distributions.ClippedNormal if self._clips else distributions.SquashedNormal
        return kind(loc, scale if temperature is None else scale * temperature, spec=self.spec)
