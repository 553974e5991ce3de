"""The base class of heads."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfpolicies.distributions import Distribution
from tfpolicies.networks.layer import Layer
from tfpolicies.specs import Spec


class Head(Layer):
    """Turns features into a distribution over one action leaf.

    A subclass implements `set_up` and `distribution`. Its constructor's arguments are
    saved with the policy. A head serves one leaf: given for several, or to a second
    policy, it is copied with fresh weights.

    Args:
        embedding: Which of the torso's named embeddings to read.
        **kwargs: For `keras.Layer`.

    Attributes:
        spec: The action leaf's spec, set before `set_up` runs.
    """

    spec: Spec

    def __init__(self, *, embedding: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.embedding = embedding

    def set_up(self, spec: Spec, feature_size: int) -> None:
        """Makes the weights, or raises `ValueError` if the head does not fit `spec`."""
        raise NotImplementedError(f"{type(self).__name__} must implement set_up.")

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> Distribution:
        """The distribution for `N` rows, made with `spec=self.spec`.

        Args:
            features: `[N, feature_size]`.
            temperature: `[N, 1]`, or `None` for 1.
            mask: For a masked discrete leaf, the legal choices, bool `[N, *spec.shape, K]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement distribution.")


def attach(head: Head, spec: Spec, feature_size: int, name: str) -> Head:
    """`head`, or a copy if it is in use, set up for the action leaf called `name`."""
    if head.built:
        head = type(head).from_config({**head.get_config(), "name": None})
    head.spec = spec
    try:
        head.set_up(spec, feature_size)
    except ValueError as error:
        raise ValueError(f"{name}: the {type(head).__name__} head does not fit: {error}") from None
    # One call builds the layers that set_up only created.
    example = head.distribution(tf.ones([1, feature_size]), None, None)
    if not isinstance(example, Distribution) or example.spec != spec:
        raise TypeError(
            f"{name}: expected {type(head).__name__}.distribution to return a "
            f"tfpolicies.distributions.Distribution made with spec=self.spec, got {example}."
        )
    head._pass_on_freezing()
    head.built = True
    return head


def require_continuous(spec: Spec) -> None:
    """Refuses integer actions."""
    if not spec.is_continuous:
        raise ValueError(f"expected a floating-point Box, got {spec}.")
