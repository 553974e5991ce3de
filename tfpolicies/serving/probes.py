"""Valid inputs made from specs alone, for warming up, checking and showing an export."""

from typing import Any

import numpy as np
import numpy.typing as npt

from tfpolicies.serving.interface import Arrays, Interface
from tfpolicies.specs import Nest, Spec


def observations(interface: Interface, batch_size: int) -> Nest:
    """Varied observations inside the space. The same call gives the same ones."""
    random = np.random.default_rng(0)
    return interface.observation.map(lambda spec: _values(spec, batch_size, random))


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


def _values(spec: Spec, batch_size: int, random: np.random.Generator) -> npt.NDArray[Any]:
    # Any leaf could be a mask, which must allow something: flags are all set, and nothing
    # else is zero unless its bounds say so.
    shape = (batch_size, *spec.shape)
    values: npt.NDArray[Any]
    if np.all(spec.low == 0) and np.all(spec.high == 1):
        values = np.ones(shape)
    elif spec.is_continuous:
        values = random.integers(1, 9, shape) / 8  # Exact in every dtype, and short in JSON.
    else:
        values = random.integers(1, 4, shape)
    return np.clip(values.astype(spec.dtype), spec.low, spec.high)
