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
    return examples.example(interface.observation, [batch_size], random)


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


def select(arrays: Arrays, interface: Interface, signature: str) -> Arrays:
    """Those of `arrays` that a signature takes."""
    return {name: arrays[name] for name in interface.signatures[signature].inputs}
