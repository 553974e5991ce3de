"""Valid inputs for an export's signatures, to warm it up, check it and show it."""

import numpy as np

from tfpolicies._core import examples
from tfpolicies.runtimes.interface import Arrays, Interface
from tfpolicies.specs import Nest


def observations(interface: Interface, batch_size: int) -> Nest:
    """Observations inside the space. The same call gives the same ones.

    Several rows vary; a lone one is all ones, which is short enough to show in a request.
    """
    random = np.random.default_rng(0) if batch_size > 1 else None
    return with_valid_bounds(
        interface, examples.example(interface.observation, [batch_size], random)
    )


def with_valid_bounds(interface: Interface, observations: Nest) -> Nest:
    """Made-up observations, changed so that each pair of bounds leaves its action some value."""
    part = interface.observation
    paths = part.by_name(part.paths)
    bounded = {paths[name]: action for name, action in interface.rules.bounds.items()}
    return examples.with_valid_bounds(part, observations, bounded)


def inputs(interface: Interface, batch_size: int) -> Arrays:
    """The inputs of `sample` at the start of an episode."""
    rows = interface.signatures["sample"].inputs
    part = interface.observation
    given = part.by_name(part.flatten(observations(interface, batch_size)))
    given["seed"] = np.arange(2 * batch_size).reshape(batch_size, 2)
    given["first"] = np.ones(batch_size, bool)
    return {
        name: np.asarray(given.get(name, np.zeros((batch_size, *row.shape))), row.dtype)
        for name, row in rows.items()
    }


def spread(interface: Interface, batch_size: int) -> Arrays:
    """The observation's tensors, with rows that are far apart. Known masks allow something."""
    part = interface.observation
    far_apart = examples.spread(part, batch_size, np.random.default_rng(0))
    leaves = part.flatten(with_valid_bounds(interface, far_apart))
    arrays = {
        name: leaf.astype(part.rows[name].dtype) for name, leaf in part.by_name(leaves).items()
    }
    for mask in interface.rules.masks:
        flat = np.concatenate([arrays[name].reshape(batch_size, -1) for name in mask.tensors], 1)
        rows, elements = np.nonzero(mask.empty(arrays))
        flat[rows, np.take(mask.starts, elements)] = 1
        for name in mask.tensors:
            own, flat = np.split(flat, [part.tensor_specs[name].size], 1)
            arrays[name] = own.reshape(arrays[name].shape).astype(arrays[name].dtype)
    return arrays


def select(arrays: Arrays, interface: Interface, signature: str) -> Arrays:
    """Those of `arrays` that a signature takes."""
    return {name: arrays[name] for name in interface.signatures[signature].inputs}
