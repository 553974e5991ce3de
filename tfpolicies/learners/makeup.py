"""What a learner is made of, so that its checkpoint refuses another whose shapes happen to fit."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tfpolicies.learners.optimizer import Optimizer

# Each entry's place, such as "policy/torso/activation", and its value as JSON text.
Makeup = dict[str, str]

# These name things, hold code, or matter only to the first weights and to training.
_SKIPPED = frozenset(
    "name module registered_name shared_object_id build_config inbound_nodes input_layers "
    "output_layers function trainable seed init_scale rate dropout recurrent_dropout".split()
)
_SKIPPED_ENDINGS = ("_initializer", "_regularizer", "_constraint")


def of(parts: Mapping[str, list[Any]]) -> Makeup:
    """The configs of the networks, and the classes of the optimizers, under each attribute."""
    found: Makeup = {}
    for attribute, leaves in parts.items():
        for index, leaf in enumerate(leaves):
            place = attribute.strip("_") + (f"/{index}" if len(leaves) > 1 else "")
            leaf = leaf.keras_optimizer if isinstance(leaf, Optimizer) else leaf
            if isinstance(leaf, keras.Optimizer):
                found[place] = type(leaf).__name__
            elif isinstance(leaf, keras.Layer):
                found |= of_config(config_of(leaf), place)
    return found


def config_of(layer: keras.Layer) -> Any:
    """As a Keras file would hold it; `None` if it has none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's are about a file that nobody asked for.
        try:
            return json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
        except Exception:  # noqa: BLE001 - A user's get_config may raise anything.
            return None


def of_config(config: Any, place: str) -> Makeup:
    """The entries of one network's config, which may be `None`."""
    return {} if config is None else dict(_entries(config, place))


def require_same(stored: Makeup, own: Makeup, source: str) -> None:
    """An entry that only one has is no difference: each release of Keras adds arguments."""
    for place in (place for place in stored if own.get(place, stored[place]) != stored[place]):
        raise ValueError(
            f"{source} does not fit the {place}: it was made with {stored[place][:80]}, and this "
            f"learner has {own[place][:80]}."
        )


def _entries(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            if key not in _SKIPPED and not key.endswith(_SKIPPED_ENDINGS):
                yield from _entries(part, place if key == "config" else f"{place}/{key}")
    elif isinstance(value, list) and _holds_dict(value):
        yield f"{place}/length", str(len(value))
        for index, part in enumerate(value):
            yield from _entries(part, f"{place}/{index}")
    else:
        yield place, json.dumps(value)[:1000]  # Bounds may be as large as a picture.


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_dict, value)))
