"""Heads for integer and boolean actions."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core import choices
from tfpolicies._core.layers import register
from tfpolicies.heads.continuous import positive
from tfpolicies.heads.head import Head
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.specs import Spec

_MIN_TEMPERATURE = 0.01


@register
class Categorical(Head):
    """One categorical choice for each element of a Discrete, MultiDiscrete or integer Box.

    Logits are divided by the temperature first and masked second.

    Args:
        inputs: What the torso returns: `"features"` for a dense layer, or the `"logits"` or
            `"probs"` themselves, all elements' in one vector.
        learned_temperature: `None`, one `"global"` number, or one `"predicted"` for each row.
            It starts at 1 and multiplies the temperature of the call.
        **kwargs: For `Head`.
    """

    def __init__(
        self,
        *,
        inputs: Literal["features", "logits", "probs"] = "features",
        learned_temperature: Literal["global", "predicted"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if inputs not in ("features", "logits", "probs"):
            raise ValueError(f"inputs: expected 'features', 'logits' or 'probs', got {inputs!r}.")
        if learned_temperature not in (None, "global", "predicted"):
            raise ValueError(
                "learned_temperature: expected None, 'global' or 'predicted', "
                f"got {learned_temperature!r}."
            )
        self.inputs, self.learned_temperature = inputs, learned_temperature

    def set_up(self, spec: Spec, feature_size: int) -> None:
        total = int(choices.counts(spec).sum())
        if self.inputs == "features":
            self.dense = output_layer(total, feature_size, cells=self.cells)
        elif feature_size != total:
            raise ValueError(f"expected {total} {self.inputs} from the torso, got {feature_size}.")
        if self.learned_temperature == "global":
            self.raw_temperature = self.add_weight((1,), "zeros", name="raw_temperature")
        elif self.learned_temperature == "predicted":
            self.temperature_dense = output_layer(1, feature_size)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        logits = self.dense(features) if self.inputs == "features" else features
        if self.inputs != "features":
            # Impossible choices join the mask: dividing -inf would give NaN gradients.
            possible = tf.not_equal(features, 0.0 if self.inputs == "probs" else -np.inf)
            logits = tf.where(possible, features, 1.0)
            logits = tf.math.log(logits) if self.inputs == "probs" else logits
            possible = choices.pad(tf.cast(possible, tf.float32), self.spec) > 0
            mask = possible if mask is None else mask & possible
        if self.learned_temperature == "global":
            logits /= positive(self.raw_temperature, 1.0, _MIN_TEMPERATURE)
        elif self.learned_temperature == "predicted":
            logits /= positive(self.temperature_dense(features), 1.0, _MIN_TEMPERATURE)
        logits = logits if temperature is None else logits / temperature
        return distributions.Categorical(choices.pad(logits, self.spec), mask=mask, spec=self.spec)


@register
class Bernoulli(Head):
    """One independent flag for each element of a MultiBinary. Temperature divides the logits.

    Args:
        **kwargs: For `Head`.
    """

    def set_up(self, spec: Spec, feature_size: int) -> None:
        if np.any(choices.counts(spec) != 2):
            raise ValueError(f"expected two values for each element, got {spec}.")
        self.dense = output_layer(spec.size, feature_size, cells=self.cells)

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> distributions.Distribution:
        logits = self.dense(features)
        logits = logits if temperature is None else logits / temperature
        logits = tf.reshape(logits, [-1, *self.spec.shape])
        return distributions.Bernoulli(logits, mask, spec=self.spec)
