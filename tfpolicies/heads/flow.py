"""The normalising-flow head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from tfpolicies import bijectors, distributions
from tfpolicies._core.layers import register, saved_arguments
from tfpolicies._system import migrations
from tfpolicies.heads.continuous import ScaleSource, ShiftAndScale
from tfpolicies.networks.feedforward import MLP, output_layer
from tfpolicies.specs import Spec

_BINS = 8


@register
class Flow(ShiftAndScale):
    """A RealNVP flow conditioned on the features, then a shift, a scale and the bounds.

    It starts close to the Gaussian head. Temperature multiplies the base noise. Affine
    couplings leave a one-dimensional action Gaussian; splines can give it several modes.

    Args:
        couplings: The number of coupling layers.
        coupling: `"affine"`, or `"spline"` for rational-quadratic splines.
        hidden_sizes: The hidden layers of each coupling's conditioner.
        bins: The number of bins of a spline.
        scale: As for `Gaussian`.
        init_scale: As for `Gaussian`.
        min_scale: As for `Gaussian`.
        **kwargs: For `Head`.
    """

    def __init__(
        self,
        *,
        couplings: int = 2,
        coupling: Literal["affine", "spline"] = "affine",
        hidden_sizes: Sequence[int] = (64,),
        bins: int = _BINS,
        scale: ScaleSource = "predicted",
        init_scale: float = 1.0,
        min_scale: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, init_scale, min_scale, **kwargs)
        if coupling not in ("affine", "spline"):
            raise ValueError(f"coupling: expected 'affine' or 'spline', got {coupling!r}.")
        if couplings < 1:
            raise ValueError(f"couplings: expected at least 1, got {couplings}.")
        if coupling == "affine" and bins != _BINS:
            migrations.refuse_if_new(
                ValueError("bins: only splines have them; pass coupling='spline'.")
            )
        self._spline_bins = bins if coupling == "spline" else None
        self.conditioners: list[keras.Layer] = []

    def set_up(self, spec: Spec, feature_size: int) -> None:
        super().set_up(spec, feature_size)
        outputs = bijectors.CouplingFlow.conditioner_size(spec.size, self._spline_bins)
        hidden_sizes = saved_arguments(self)["hidden_sizes"]
        sizes = (spec.size + feature_size, *hidden_sizes)
        for _ in range(saved_arguments(self)["couplings"]):
            self.conditioners.append(
                Conditioner(MLP(hidden_sizes, dtype="float32"), sizes[0], sizes[-1], outputs)
            )

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        return distributions.Flow(
            *self._shift_and_scale(features),
            features,
            self.conditioners,
            spline_bins=self._spline_bins,
            temperature=1.0 if temperature is None else temperature[:, 0],
            spec=self.spec,
        )


class Conditioner(keras.Layer):
    """Hidden layers, then an output that starts near zero, which is the identity."""

    def __init__(self, hidden: MLP, inputs: int, width: int, outputs: int) -> None:
        super().__init__(dtype="float32")
        hidden.build((None, inputs))
        self.hidden, self.dense = hidden, output_layer(outputs, width)
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.dense(self.hidden(inputs))
