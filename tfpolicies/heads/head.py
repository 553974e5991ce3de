"""The base class of heads."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import attributes, calls, choices, module_weights
from tfpolicies._core.layers import (
    Layer,
    clone,
    copy_frozen_weights,
    pass_on_freezing,
    tf_variables,
)
from tfpolicies._system import migrations
from tfpolicies.distributions import Distribution, Draw
from tfpolicies.distributions.adapter import adapt, is_tfps
from tfpolicies.distributions.bounded import Bounded
from tfpolicies.specs import Spec


class Head(attributes.FixedOnceMade, Layer):
    """Turns features into a distribution over one action leaf.

    A subclass implements `set_up` and `distribution`. Its constructor's arguments are
    saved with the policy. A head serves one leaf: given for several, or to a second
    policy, it is copied with fresh weights.

    Args:
        embedding: Which of the torso's named embeddings to read.
        **kwargs: For `keras.Layer`.

    Attributes:
        spec: The action leaf's spec, set before `set_up` runs.
        cells: If the embedding is a map `[N, *cells, C]`, their number; else 1. The features are
            then that map, flattened. It is also set before `set_up` runs.
    """

    spec: Spec
    cells = 1

    def __init__(self, *, embedding: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.embedding = embedding

    def set_up(self, spec: Spec, feature_size: int) -> None:
        """Makes the weights, or raises `ValueError` if the head does not fit `spec`."""
        raise NotImplementedError(f"{type(self).__name__} must implement set_up.")

    def distribution(
        self, features: tf.Tensor, temperature: tf.Tensor | None, mask: tf.Tensor | None
    ) -> tfp.distributions.Distribution:
        """The distribution for `N` rows: one of ours made with `spec=self.spec`, or one of TFP's.

        Args:
            features: `[N, feature_size]`.
            temperature: `[N, 1]`, or `None` for 1.
            mask: For a masked discrete leaf, the legal choices, bool `[N, *spec.shape, K]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement distribution.")


def distribute(
    head: Head,
    features: tf.Tensor,
    temperature: tf.Tensor | None = None,
    mask: tf.Tensor | None = None,
) -> Distribution:
    """The head's distribution, as a policy uses it: one of TFP's is adapted, and masked."""
    given = head.distribution(features, temperature, mask)
    return adapt(given, head.spec, type(head).__name__, mask)


def attach(head: Head, spec: Spec, feature_size: int, name: str, **sizes: int) -> Head:
    """`head`, or a copy if it is in use, set up for the action leaf called `name`.

    `sizes` are the head's attributes that say how the features are laid out.
    """
    original = head
    if head.built:
        head = clone(head, reinitialize=True)
    try:
        with attributes.assignable(head):
            head.spec = spec
            for attribute, size in sizes.items():
                setattr(head, attribute, size)
            head.set_up(spec, feature_size)
    except ValueError as error:
        raise ValueError(f"{name}: the {type(head).__name__} head does not fit: {error}") from None
    # One call builds the layers that set_up only created.
    given = head.distribution(tf.ones([1, feature_size]), None, None)
    example = adapt(given, spec, f"{name}: {type(head).__name__}")
    if not isinstance(example, Distribution) or example.spec != spec:
        raise TypeError(
            f"{name}: expected {type(head).__name__}.distribution to return a "
            f"tfpolicies.distributions.Distribution made with spec=self.spec, or one of TFP's, "
            f"got {example}."
        )
    if tf.executing_eagerly():  # In a graph, sizes may be unknown.
        _check_draw(example, name)
        _refuse_unheld_variables(head, example, name)
        if is_tfps(given) or (isinstance(example, Bounded) and example.flow is not None):
            _refuse_unreached_weights(head, feature_size, name)
        if is_tfps(given):  # Only a trace shows which of its tensors depend on the features.
            rows = tf.TensorSpec([None, feature_size])
            calls.trace(lambda features: distribute(head, features).draw(None).value, [rows])
    if head is not original:
        copy_frozen_weights(original, head)
    pass_on_freezing(head)
    head.built = True
    return head


def require_masking(head: Head, feature_size: int, name: str) -> None:
    """Refuses a head whose greedy action stays the same when the mask forbids it."""
    if not tf.executing_eagerly():  # In a graph there are no values to compare.
        return
    features, exists = tf.ones([1, feature_size]), choices.exists(head.spec)[None]
    greedy = distribute(head, features, None, tf.constant(exists)).draw(None).value
    chosen = choices.indices(greedy, head.spec).numpy()[..., None] == np.arange(exists.shape[-1])
    forbidden = chosen & (exists.sum(axis=-1, keepdims=True) > 1)
    masked = distribute(head, features, None, tf.constant(exists & ~forbidden))
    if forbidden.any() and np.array_equal(masked.draw(None).value, greedy):
        raise ValueError(
            f"{name}: the observation has a mask for it, which {type(head).__name__}.distribution "
            "ignores. Apply its `mask` argument, or give the policy no mask for this action."
        )


def bijector_variables(distribution: Distribution) -> list[tf.Variable]:
    """The variables that the networks in a user's bijector read."""
    if isinstance(distribution, Bounded) and distribution.flow is not None:
        return [variable for part in distribution.flow.parts for variable in part.variables]
    inner = [each for each in distribution.parameters.values() if isinstance(each, Distribution)]
    return [variable for each in inner for variable in bijector_variables(each)]


def _refuse_unheld_variables(head: Head, example: Distribution, name: str) -> None:
    held = [
        *tf_variables(head.variables),
        *(each for each, _ in module_weights.unlisted_variables(head)),
    ]
    for variable in bijector_variables(example):
        if not any(variable is each for each in held):
            raise ValueError(
                f"{name}: the bijector reads the variable {variable.name}, which "
                f"{type(head).__name__} does not hold, so it would be neither trained nor saved. "
                "Make each network in set_up, and keep it as an attribute of the head."
            )


def _refuse_unreached_weights(head: Head, feature_size: int, name: str) -> None:
    """TFP reads a Keras weight once, when an object is made, so one made in `set_up` is stale."""
    weights = head.trainable_weights
    with tf.GradientTape() as tape:
        distribution = distribute(head, tf.ones([1, feature_size]))
        log_prob = distribution.score(tf.stop_gradient(distribution.draw(None).value))
    for weight, gradient in zip(weights, tape.gradient(log_prob, weights) if weights else ()):
        if gradient is None:
            message = (
                f"{name}: the log-prob does not depend on {weight.path}, so it would not train. "
                "Make TFP's distributions and bijectors from Keras weights in `distribution`, "
                "not in `set_up`; or freeze the weight, if that is meant."
            )
            migrations.refuse_if_new(ValueError(message))


def _check_draw(example: Distribution, name: str) -> None:
    """Checks `draw`'s type, record and shapes; a fault would surface late or broadcast quietly."""
    subject, draw = f"{name}: expected {type(example).__name__}.draw to", example.draw(None)
    if not isinstance(draw, Draw):
        raise TypeError(f"{subject} return a distributions.Draw, got {type(draw).__name__}.")
    if len(tree.flatten(draw.record)) != len(tree.flatten(example.record_spec)):
        raise ValueError(
            f"{subject} give a record like its record_spec {example.record_spec}, got "
            f"{draw.record}. If there is nothing to record, return Draw(value, log_prob)."
        )
    got, wanted = (np.shape(draw.value), np.shape(draw.log_prob)), ((1, *example.spec.shape), (1,))
    if got != wanted:
        raise ValueError(
            f"{subject} give one row a value and a log-prob of shapes {wanted}, got {got}."
        )


def require_continuous(spec: Spec) -> None:
    """Refuses integer actions."""
    if not spec.is_continuous:
        raise ValueError(f"expected a floating-point Box, got {spec}.")
