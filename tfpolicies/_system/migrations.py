"""The rules that exist only so that what earlier releases stored opens, and acts as it did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from tfpolicies._system.notices import warn_once

# The name of a normaliser that the same arguments did not make in 0.2.
AUTOMATIC_NORMALIZER = "automatic_normalizer"
# The networks in files of 0.1 and 0.2 limit their features to this, and clip unfed statistics.
EARLIER_LARGEST_FEATURE = 1e6


def holds_foreign_variables(store: Mapping[str, Any]) -> bool:
    """Whether a policy file has values for a `tf.Module`'s variables. If not, this says so."""
    if not len(store.keys()):
        warn_once(
            "This file holds no values for the variables of a tf.Module or a Keras 2 layer, "
            "which release 0.1 did not save. They keep their initial values."
        )
    return bool(len(store.keys()))


def with_earlier_defaults(stored: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A network's stored arguments, with the values that 0.1 and 0.2 took for those left out.

    Args:
        stored: The arguments in its config.
        defaults: Its constructor's defaults today.
    """
    if not isinstance(default := defaults.get("encodings"), str) or default != "default":
        return stored
    stored = {"normalize": False, "encodings": None, **stored}
    if isinstance(stored["encodings"], Mapping):  # Later ones have an entry for the whole.
        stored["encodings"] = {(): "dtype", **stored["encodings"]}
    return stored


def is_automatic(weight: Any) -> bool:
    """Whether the weight is of a normaliser that the same arguments did not make in 0.2.

    Checkpoints and lists of weights go by position, so a model lists these last.
    """
    return AUTOMATIC_NORMALIZER in weight.path


def hold_automatic(model: Any) -> None:
    """Turns those normalisers off, for a model that gets weights which were trained without."""
    from tfpolicies._system import compat  # It imports TensorFlow, which reading a run need not.

    for layer in compat.all_layers(model):
        if layer.name == AUTOMATIC_NORMALIZER:
            layer.hold()


def earlier_gain(variance: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    """What 0.2's normalisers multiplied by. A column that has this gain goes on with it."""
    return ((variance + 1e-8) ** -0.5).astype(np.float32)
