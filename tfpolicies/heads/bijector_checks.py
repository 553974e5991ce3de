"""Refuses a head whose bijector would go wrong later, in a graph or in a saved file."""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from tfpolicies._core import foreign, graphs
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import migrations
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions import Distribution


def check_bijectors(
    head: keras.Layer,
    example: Distribution,
    distribute: Callable[[tf.Tensor], Distribution],
    feature_size: int,
    name: str,
) -> None:
    """Checks the bijectors of `example`, which `distribute` has made from one row of features."""
    parts = [part for each in _snapshots(example) for part in each.parts if part.is_traced]
    if not parts:
        return
    held = [*tf_variables(head.variables), *(each for each, _ in foreign.unlisted_variables(head))]
    for variable in (each for part in parts for each in part.variables):
        if not any(variable is each for each in held):
            raise ValueError(
                f"{name}: the bijector reads the variable {variable.name}, which "
                f"{type(head).__name__} does not hold, so it would be neither trained nor saved. "
                "Make each network in set_up, and keep it as an attribute of the head."
            )

    def traced(features: tf.Tensor) -> None:
        distribute(features)

    try:  # Only in a graph does a closure's tensor differ from a constant.
        graphs.trace(traced, [tf.TensorSpec([None, feature_size])])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def refuse_unreached_weights(
    head: keras.Layer, distribute: Callable[[], Distribution], name: str
) -> None:
    """TFP reads a Keras weight once, when an object is made, so one made in `set_up` is stale."""
    weights = head.trainable_weights
    with tf.GradientTape() as tape:
        distribution = distribute()
        log_prob = distribution.score(tf.stop_gradient(distribution.draw(None).value))
    for weight, gradient in zip(weights, tape.gradient(log_prob, weights) if weights else ()):
        if gradient is None:
            message = (
                f"{name}: the log-prob does not depend on {weight.path}, so it would not train. "
                "Make TFP's distributions and bijectors from Keras weights in `distribution`, "
                "not in `set_up`; or freeze the weight, if that is meant."
            )
            migrations.refuse_if_new(ValueError(message))


def _snapshots(value: object) -> list[Snapshot]:
    if isinstance(value, Snapshot):
        return [value]
    inner = list(value.parameters.values()) if isinstance(value, Distribution) else []
    return [found for each in inner for found in _snapshots(each)]
