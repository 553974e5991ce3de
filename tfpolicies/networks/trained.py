"""Keeps a learner's statistics from changing a model that was trained without them."""

from __future__ import annotations

import keras

from tfpolicies._core.layers import has_moved
from tfpolicies._system import compat
from tfpolicies.networks.trunk import Trunk


def is_trained(model: keras.Layer) -> bool:
    """Whether any network in a policy or critic has other kernels than it was made with.

    A copy or a file of an untrained model is untrained. One from a file of 0.1 or 0.2 is not.
    """
    return any(map(has_moved, compat.all_layers(model)))


def hold_if_trained(model: keras.Layer) -> None:
    """Turns off each normaliser that nobody has fed, and whose own network is trained.

    A learner calls this before its first update, and before it first feeds the statistics.
    """
    for network in filter(has_moved, compat.all_layers(model)):
        for part in compat.held_layers(network):
            if isinstance(part, Trunk):
                part.hold_statistics(asked_too=True)
