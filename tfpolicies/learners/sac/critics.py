"""Makes SAC's two critics and their targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tfpolicies import networks
from tfpolicies._core.layers import clone
from tfpolicies.learners import defaults
from tfpolicies.learners.sac.embeddings import EmbeddedValue
from tfpolicies.learners.sac.soft_values import Continuous, Discrete
from tfpolicies.specs import Nest
from tfpolicies.values.critics import Critic


def new(
    actions: Continuous | Discrete,
    observed: Nest,
    torso: keras.Layer,
    settings: Mapping[str, Any],
    reading: Mapping[str, Any] | None = None,
) -> Critic:
    """A critic on embeddings, if the settings have an `embedding_width`, or else on the torso."""
    if not (width := settings["embedding_width"]):
        return actions.default_critic(torso, reading, observed)
    if type(actions) is not Continuous or isinstance(torso, networks.Recurrent):
        raise ValueError("embedding_width: it needs continuous actions, and no memory.")
    reader = actions.default_critic(networks.MLP(()), reading, observed)
    return EmbeddedValue.on(reader, width, defaults.value_unit(settings))


def with_twin_and_targets(first: Critic) -> tuple[list[Any], list[Any]]:
    """The two critics, and a copy of each. Those on embeddings share their embedder."""
    if not isinstance(first, EmbeddedValue):
        critics = [first, clone(first, reinitialize=True)]
        return critics, list(map(clone, critics))
    second, target = first.twin(), clone(first)
    second_target = target.twin()
    second_target.set_weights(second.get_weights())
    return [first, second], [target, second_target]
