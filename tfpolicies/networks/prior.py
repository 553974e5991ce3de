"""The learned prior of a latent policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpolicies._core.attributes import FixedOnceMade
from tfpolicies._core.layers import (
    Layer,
    pass_on_freezing,
    register,
    remember_weights,
    saved_arguments,
)
from tfpolicies._core.layout import Layout
from tfpolicies.networks.encodings import Encodings, record
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.networks.inputs import Preprocessors
from tfpolicies.networks.normalizer import Normalize, read_options
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.trunk import Trunk
from tfpolicies.specs import Key, Nest, Space


@register
class Prior(FixedOnceMade, Layer):
    """Predicts the latent's mean from part of the observation, for `LatentPolicy`.

    The encoder then predicts only a residual on that mean, and both share its scale. That
    scale must not depend on the observation, or the other keys would leak through it. The prior
    learns through the latent, from the task's loss; the KL only shrinks the residual.

    Args:
        observation_keys: The only leaves that the prior sees.
        torso: A feed-forward Keras model. Default: `MLP()`.
        preprocessors: As for `ActorPolicy`.
        normalize: As for `ActorPolicy`.
        encodings: As for `ActorPolicy`.
        **kwargs: For `keras.Layer`.
    """

    _observation: Layout
    dense: keras.layers.Dense

    def __init__(
        self,
        observation_keys: Sequence[Key],
        torso: keras.Layer | None = None,
        *,
        preprocessors: Preprocessors = None,
        normalize: Normalize = "auto",
        encodings: Encodings = "default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        record(self)
        if isinstance(torso, Recurrent):
            raise ValueError(
                "Prior: expected a feed-forward torso; put history in the observation."
            )

    def set_up(self, observation_space: Space, latent_size: int) -> None:
        """Makes the weights. `LatentPolicy` calls this, with its encoder's spaces."""
        observation = Layout(observation_space, "observation")
        if self.built:
            if (observation.nest, latent_size) != (self._observation.nest, self.dense.units):
                raise ValueError(
                    f"prior: it is in use for a latent of size {self.dense.units} and the "
                    f"observation {self._observation.nest}; make a new one."
                )
            return
        self._observation = observation
        given = saved_arguments(self)
        keys, preprocessors = given["observation_keys"], given["preprocessors"]
        normalizing = read_options(given["normalize"])
        self.trunk = Trunk(
            observation, given["torso"], keys, (), preprocessors, normalizing,
            encodings=given["encodings"],
        )  # fmt: skip
        given["torso"] = self.trunk.torso
        self.dense = output_layer(latent_size, self.trunk.embedding_size(None, "prior"))
        pass_on_freezing(self)
        remember_weights(self)
        self.built = True

    def mean(self, observation: Nest) -> tf.Tensor:
        """The latent's mean `[N, latent_size]`, for observation rows `[N, ...]`."""
        return self.dense(self.trunk.embed(observation)[0][None])
