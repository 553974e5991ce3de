"""Heads for floating-point actions."""

from __future__ import annotations

from typing import Any, Literal

import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies._math import special
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.heads.head import Head, require_continuous
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Spec

ScaleSource = Literal["predicted", "global", "fixed"]


def positive(raw: tf.Tensor, initial: float, minimum: float) -> tf.Tensor:
    """A softplus that is `initial` at 0 and tends to `minimum`; a clip would stop gradients."""
    return minimum + (initial - minimum) / special.LOG_2 * special.softplus(raw)


class ShiftAndScale(Head):
    """The part of the Gaussian and flow heads that predicts a shift and a scale."""

    def __init__(
        self, scale: ScaleSource, init_scale: float, min_scale: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if scale not in ("predicted", "global", "fixed"):
            raise ValueError(f"scale: expected 'predicted', 'global' or 'fixed', got {scale!r}.")
        if not 0 < min_scale < init_scale:
            raise ValueError(
                f"Expected 0 < min_scale < init_scale, got {min_scale} and {init_scale}."
            )
        self.scale, self.init_scale, self.min_scale = scale, float(init_scale), float(min_scale)

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        blocks = 2 if self.scale == "predicted" else 1
        self.dense = output_layer(blocks * spec.size, feature_size, cells=self.cells, blocks=blocks)
        if self.scale == "global":
            self.raw_scale = self.add_weight((spec.size,), "zeros", name="raw_scale")

    def _shift_and_scale(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The shift `[N, size]`, and the scale: `[N, size]` if predicted, else `[size]`."""
        outputs, size = self.dense(features), self.spec.size
        if self.scale == "fixed":
            return outputs, tf.fill([size], self.init_scale)
        # Slices, because tf.split is slow on a short last axis.
        shift = outputs[:, :size]
        raw = outputs[:, size:] if self.scale == "predicted" else self.raw_scale
        return shift, positive(raw, self.init_scale, self.min_scale)


@register
class Gaussian(ShiftAndScale):
    """A diagonal Gaussian, squashed into the bounds. Temperature multiplies its scale.

    Args:
        scale: `"predicted"` from the features, one learned `"global"` vector, or `"fixed"`.
        init_scale: The scale at the start, before squashing.
        min_scale: The scale's lower limit.
        squash: If false, samples are clipped to the bounds instead, and an action on a
            bound scores the mass beyond it; see `distributions.ClippedNormal`.
        **kwargs: For `Head`.
    """

    def __init__(
        self,
        *,
        scale: ScaleSource = "predicted",
        init_scale: float = 1.0,
        min_scale: float = 1e-4,
        squash: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, init_scale, min_scale, **kwargs)
        self.squash = squash

    def set_up(self, spec: Spec, feature_size: int) -> None:
        super().set_up(spec, feature_size)
        self._clips = not self.squash and bounds_of(spec).is_bounded

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        loc, scale = self._shift_and_scale(features)
        kind = distributions.ClippedNormal if self._clips else distributions.SquashedNormal
        return kind(loc, scale if temperature is None else scale * temperature, spec=self.spec)


@register
class Beta(Head):
    """A Beta distribution over finite bounds, with concentrations `1 + softplus(raw)`.

    Temperature divides the log-density, as it divides logits, so the mode stays put.

    Args:
        **kwargs: For `Head`.
    """

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        distributions.Beta(tf.ones([spec.size]), 1.0, spec=spec)  # Checks the bounds.
        self.dense = output_layer(2 * spec.size, feature_size, cells=self.cells, blocks=2)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        excess = special.softplus(self.dense(features))
        excess = excess if temperature is None else excess / temperature
        return distributions.Beta(*tf.split(1.0 + excess, 2, axis=-1), spec=self.spec)


@register
class Deterministic(Head):
    """A differentiable point mass inside the bounds. Temperature has no effect.

    Args:
        **kwargs: For `Head`.
    """

    def set_up(self, spec: Spec, feature_size: int) -> None:
        require_continuous(spec)
        self.dense = output_layer(spec.size, feature_size, cells=self.cells)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        value = bounds_of(self.spec).forward(self.dense(features))
        return distributions.Deterministic(value, spec=self.spec)
