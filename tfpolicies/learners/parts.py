"""What a learner's attributes hold for a checkpoint: variables, pools, and the parts' configs.

The configs let a checkpoint refuse another learner whose shapes happen to fit.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import module_weights
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import migrations
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.optimize.vectors import Variable
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Array

Groups = dict[str, list[Variable]]
# Each entry's place, such as "policy/torso/activation", and its value as JSON text.
Configs = dict[str, str]

_SEEDS = " seeds"
# These name things, hold code, or matter only to the first weights and to training.
_SKIPPED = frozenset(
    "name module registered_name shared_object_id build_config inbound_nodes input_layers "
    "output_layers function trainable seed init_scale rate dropout recurrent_dropout".split()
)
_SKIPPED_ENDINGS = ("_initializer", "_regularizer", "_constraint")


def variables(learner: object) -> Groups:
    """The variables under each attribute. A group's name has spaces for the underscores."""
    groups: Groups = {}
    for attribute, leaves in _leaves(learner).items():
        name = attribute.strip("_").replace("_", " ")
        for leaf in leaves:
            for group, found in zip((name, name + _SEEDS), _variables_of(leaf), strict=True):
                if found:
                    groups.setdefault(group, []).extend(found)
    return groups


def networks(learner: object) -> list[keras.Layer]:
    """The Keras layers under all attributes."""
    return [x for leaves in _leaves(learner).values() for x in leaves if isinstance(x, keras.Layer)]


def pools(learner: object) -> dict[str, ReplayPool]:
    """The replay pools beside `pool`, each named by its attribute and its position in that."""
    return {
        f"{attribute}/{index}": leaf
        for attribute, leaves in _leaves(learner).items()
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, ReplayPool) and attribute != "pool"
    }


def paired_pools(
    own: Mapping[str, ReplayPool | None], stored: Mapping[str, ReplayPool | None]
) -> list[tuple[ReplayPool, ReplayPool]]:
    """Each of a learner's pools with the checkpoint's of that name, which must be as large."""
    pairs = []
    for name, saved in stored.items():
        if (pool := own.get(name)) is not None and saved is not None:
            if pool.capacity != saved.capacity:
                raise ValueError(
                    f"{name}: expected the checkpoint's capacity, {saved.capacity:,}, got "
                    f"{pool.capacity:,}."
                )
            pairs.append((pool, saved))
    return pairs


def values(groups: Groups) -> dict[str, list[Array]]:
    """The variables' values. Weights must be finite: a diverged run keeps its last checkpoint."""
    arrays = {name: list(map(np.asarray, tf_variables(group))) for name, group in groups.items()}
    for name, group in groups.items():
        for variable, array in zip(group, arrays[name], strict=True):
            # A plain variable may well be infinite, as a best score so far is at the start.
            is_weight = isinstance(variable, keras.Variable)
            if np.isnan(array).any() or (is_weight and np.isinf(array).any()):
                raise FloatingPointError(f"Not saved: a weight of the {name} is not finite.")
    return arrays


def assign(
    groups: Groups, stored: Mapping[str, Sequence[Array]], source: str, version: int
) -> None:
    """Gives the variables the values of a checkpoint, or raises before any of them has changed."""
    groups = migrations.stored_variables(groups, stored, version, module_weights.is_module_weight)
    for name in {**groups, **stored}:
        wanted = [tuple(each.shape) for each in groups.get(name, [])]
        if wanted != (found := [each.shape for each in stored.get(name, [])]):
            raise ValueError(
                f"{source} does not fit the {name}: expected {wanted}, got {found}."
                + migrations.misfit_advice(version)
            )
    for name, group in groups.items():
        for variable, value in zip(tf_variables(group), stored[name], strict=True):
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))


def configs(learner: object) -> Configs:
    """The configs of the networks, and the classes of the optimizers, under each attribute."""
    found: Configs = {}
    for attribute, leaves in _leaves(learner).items():
        for index, leaf in enumerate(leaves):
            place = attribute.strip("_") + (f"/{index}" if len(leaves) > 1 else "")
            leaf = leaf.keras_optimizer if isinstance(leaf, Optimizer) else leaf
            if isinstance(leaf, keras.Optimizer):
                found[place] = type(leaf).__name__
            elif isinstance(leaf, keras.Layer) and (config := config_of(leaf)) is not None:
                found.update(entries(config, place))
    return found


def config_of(layer: keras.Layer) -> Any:
    """As a Keras file would hold it; `None` if it has none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's are about a file that nobody asked for.
        try:
            return json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
        except Exception:  # noqa: BLE001 - A user's get_config may raise anything.
            return None


def require_same_configs(stored: Configs, own: Configs, source: str) -> None:
    """An entry that only one has is no difference: each release of Keras adds arguments."""
    for place, value in stored.items():
        if own.get(place, value) != value:
            hint = " See the option shares_torso." if "SharedValue" in value + own[place] else ""
            raise ValueError(
                f"{source} does not fit the {place}: it was made with {value[:80]}, and this "
                f"learner has {own[place][:80]}.{hint}"
            )


def entries(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """The `Configs` of a network's config, or of a part of one."""
    if isinstance(value, dict):
        for key, part in value.items():
            if key not in _SKIPPED and not key.endswith(_SKIPPED_ENDINGS):
                yield from entries(part, place if key == "config" else f"{place}/{key}")
    elif isinstance(value, list) and _holds_dict(value):
        yield f"{place}/length", str(len(value))
        for index, part in enumerate(value):
            yield from entries(part, f"{place}/{index}")
    else:
        yield place, json.dumps(value)[:1000]  # Bounds may be as large as a picture.


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_dict, value)))


def _leaves(learner: object) -> dict[str, list[Any]]:
    """Whatever the learner holds in each attribute, and in the lists and dicts there."""
    found = {}
    for attribute, value in vars(learner).items():
        if attribute == "history" or isinstance(value, (set, frozenset)):
            continue  # The history is long, and sets have no order to store by.
        try:
            found[attribute] = tree.flatten(value)
        except TypeError:  # Keys that cannot be sorted.
            found[attribute] = _in_given_order(value)
    return found


def _in_given_order(value: Any) -> list[Any]:
    if not isinstance(value, (Mapping, list, tuple)):
        return [value]
    members = value.values() if isinstance(value, Mapping) else value
    return [leaf for member in members for leaf in _in_given_order(member)]


def _variables_of(leaf: Any) -> tuple[list[Variable], list[Variable]]:
    """The leaf's variables, and apart from them the seeds of its layers, such as dropout's."""
    if isinstance(leaf, (keras.Variable, tf.Variable)):
        return [leaf], []
    if isinstance(leaf, keras.Layer):
        weights = set(map(id, leaf.weights))
        return leaf.weights, [each for each in leaf.variables if id(each) not in weights]
    if isinstance(leaf, (Optimizer, keras.Optimizer, tf.Module)):
        return list(leaf.variables), []
    if isinstance(leaf, (tf.random.Generator, keras.random.SeedGenerator)):
        return [leaf.state], []
    return [], []
