"""Finds which observations a policy refuses, by trying them.

The specs and `mask_paths` only suggest: a wrapper may repair an empty mask, for one.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, models, rows
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import probes
from tfpolicies.runtimes.interface import Arrays, Interface
from tfpolicies.runtimes.rules import Mask, Rules
from tfpolicies.specs import Path, Spec


def find_rules(policy: Policy, interface: Interface) -> Rules:
    """The rules that the policy holds its observations to."""
    part, bounds = interface.observation, find_bounds(policy, interface)
    interface.rules.bounds.update(bounds)  # The probes need them.
    valid = part.by_name(part.flatten(probes.observations(interface, 1)))

    def refuses_empty(mask: Mask) -> bool:
        empty = {name: np.zeros_like(valid[name]) for name in mask.tensors}
        return _refuses(policy, interface, valid | empty)

    usual = Rules.usual(part.tensor_specs).values
    values = [name for name in usual if _can_be_bad(part.tensor_specs[name])]
    masks = list(filter(refuses_empty, _possible_masks(policy, interface)))
    return Rules(values, masks, bounds)


def find_bounds(policy: Policy, interface: Interface) -> dict[str, Spec]:
    """The tensors that hold an action's bounds, and the spec of that action."""
    part, bounded = interface.observation, policy.bounds_paths
    actions = dict(zip(interface.action.paths, interface.action.specs))
    paths = part.by_name(part.paths)
    return {name: actions[bounded[path]] for name, path in paths.items() if path in bounded}


def _refuses(policy: Policy, interface: Interface, leaves: Arrays) -> bool:
    observation = interface.observation.gather(
        leaves, lambda spec, leaf: np.zeros((1, *spec.shape), spec.dtype) if leaf is None else leaf
    )
    arguments = models.arguments(policy)
    try:
        # Op by op, because TensorFlow logs each assertion that fails in a graph.
        policy.pure_step(rows.unpack(arguments, arguments.read(observation)).rows, None)
    except (ValueError, tf.errors.InvalidArgumentError):
        return True
    return False


def _can_be_bad(spec: Spec) -> bool:
    """Whether its dtype can hold a value that the spec rules out."""
    if spec.is_continuous:
        return True
    limits = np.iinfo(spec.dtype)
    return bool(spec.high.min() < limits.max or spec.low.max() > limits.min)


def _possible_masks(policy: Policy, interface: Interface) -> Iterator[Mask]:
    part = interface.observation
    actions = dict(zip(interface.action.paths, interface.action.specs))
    restricted = policy.mask_paths
    by_action: dict[Path, list[str]] = {}
    for name, path in part.by_name(part.paths).items():
        target = restricted.get(path)
        if target is not None and target in actions:
            by_action.setdefault(target, []).append(name)
        elif path in restricted:  # It masks something else, such as a latent.
            spec = part.tensor_specs[name]
            width = spec.shape[-1] if spec.shape else 1
            starts = np.arange(0, spec.size, width)
            yield Mask([name], starts.tolist(), (starts + width).tolist())
    for path, names in by_action.items():
        if actions[path].is_continuous:
            continue
        counts = choices.counts(actions[path]).reshape(-1)
        size = sum(part.tensor_specs[name].size for name in names)
        if size == counts.sum():
            starts = counts.cumsum() - counts
        elif size == counts.size * counts.max():  # Padded to a rectangle.
            starts = np.arange(counts.size) * counts.max()
        else:  # One flag for each element, which can always be left unset.
            continue
        yield Mask(names, starts.tolist(), (starts + counts).tolist())
