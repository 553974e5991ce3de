"""The rules that exist only so that what earlier releases stored opens, and acts as it did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfpolicies._system.notices import warn_once


def holds_foreign_variables(store: Mapping[str, Any]) -> bool:
    """Whether a policy file has values for a `tf.Module`'s variables. If not, this says so."""
    if not len(store.keys()):
        warn_once(
            "This file holds no values for the variables of a tf.Module or a Keras 2 layer, "
            "which release 0.1 did not save. They keep their initial values."
        )
    return bool(len(store.keys()))
