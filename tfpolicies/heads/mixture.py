"""The head for actions with several modes."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies._system import checks
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import bounded, sources
from tfpolicies.heads.continuous import ScaleSource, ShiftAndScale, positive
from tfpolicies.heads.head import require_continuous
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Spec

# The standard deviation of the components' first means. Equal ones would get equal gradients.
_SPREAD = 0.5


@register
class Mixture(ShiftAndScale):
    """A mixture of diagonal Gaussians, squashed into the bounds.

    The greedy action is the centre of the heaviest component. Temperature multiplies the scales
    and divides the weights' logits. Entropy and KL are estimates from 32 fixed samples of each
    component. No gradient reaches the weights through a sample, so SAC refuses this head.

    Args:
        components: How many Gaussians to mix.
        scale: `"predicted"` from the features, learned `"global"` vectors, or `"fixed"`.
        init_scale: Each component's scale at the start, before squashing.
        min_scale: The scales' lower limit.
        **kwargs: For `Head`.
    """

    def __init__(
        self,
        components: int = 5,
        *,
        scale: ScaleSource = "predicted",
        init_scale: float = 1.0,
        min_scale: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, init_scale, min_scale, **kwargs)
        self.components = checks.integer(components, "components", 1)

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        for_each = 1 + spec.size * (2 if self.scale == "predicted" else 1)
        self.dense = output_layer(self.components * for_each, feature_size)
        if self.scale == "global":
            shape = (self.components, spec.size)
            self.raw_scale = self.add_weight(shape, "zeros", name="raw_scale")

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        count, size, outputs = self.components, self.spec.size, self.dense(features)
        outputs = tf.reshape(outputs, [-1, 1, count, outputs.shape[-1] // count])
        logits = outputs[..., 0]
        loc = outputs[..., 1 : 1 + size] + _SPREAD * stratified_noise(count, size, 0)
        if self.scale == "fixed":
            scale = tf.fill([count, size], self.init_scale)
        else:
            raw = outputs[..., 1 + size :] if self.scale == "predicted" else self.raw_scale
            scale = positive(raw, self.init_scale, self.min_scale)
        if temperature is not None:
            logits, scale = logits / temperature[..., None], scale * temperature[..., None, None]
        free = bounds_of(self.spec).free
        mixture = sources.Mixture(logits, bounded.Normal(loc, scale, free=free), free=free)
        return bounded.Bounded(mixture, self.spec, name="Mixture")
