"""Carries an export's specs in its signatures, which are all that a server tells its clients.

Names, shapes and dtypes cannot express bounds, empty parts of a nest, integer keys or a dtype
that travels widened. So the manifest is also stored as the name of one axis, the batch axis of
`sample`'s `seed`. Axis names mean nothing to the runtime, and both protocols report them.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfpolicies.runtimes.interface import PARTS, SAMPLE, Interface, Row, Signature, keys_of
from tfpolicies.specs import Nest, Spec

# A model's `SignatureDef` messages, by name.
SignatureDefs: TypeAlias = Mapping[str, Any]


def attach(signature_defs: SignatureDefs, interface: Interface) -> None:
    """Writes the manifest into `SignatureDef`s."""
    signature_defs[SAMPLE].inputs["seed"].tensor_shape.dim[0].name = interface.to_json()


def read(signature_defs: SignatureDefs, source: str) -> Interface:
    """The interface that `SignatureDef`s describe.

    Where a tool has dropped the manifest, the specs are made from the tensors, without bounds.
    """
    sample = signature_defs.get(SAMPLE)
    if sample is None or "seed" not in sample.inputs:
        raise ValueError(
            f"{source} is not a tfpolicies export: it has no signature 'sample' that takes a "
            f"'seed'. Its signatures are {sorted(signatures(signature_defs))}."
        )
    for axis in sample.inputs["seed"].tensor_shape.dim[:1]:
        if axis.name:
            return Interface.from_json(axis.name, source)
    found = signatures(signature_defs)[SAMPLE]
    leaves = {
        keys_of(name): Spec(row.shape, row.dtype)
        for name, row in {**found.inputs, **found.outputs}.items()
    }
    nests = {"observation": (), "action": (), "state": (), "info": {}, **_nest(leaves)}
    return Interface(*(nests[part] for part in PARTS))


def signatures(signature_defs: SignatureDefs) -> dict[str, Signature]:
    """The signatures that can be called, with their tensors in sorted order."""
    return {
        name: Signature(_rows(signature.inputs), _rows(signature.outputs))
        for name, signature in signature_defs.items()
        if not name.startswith("__")
    }


def _rows(infos: Mapping[str, tf.compat.v1.TensorInfo]) -> dict[str, Row]:
    return {
        name: Row(
            tuple(axis.size for axis in info.tensor_shape.dim[1:]),
            np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype),
        )
        for name, info in sorted(infos.items())
    }


def _nest(leaves: dict[tuple[str, ...], Spec]) -> Nest:
    if () in leaves:
        return leaves[()]
    parts = {
        key: _nest({path[1:]: spec for path, spec in leaves.items() if path[0] == key})
        for key in {path[0] for path in leaves}
    }
    indices = [str(index) for index in range(len(parts))]
    return tuple(parts[index] for index in indices) if set(parts) == set(indices) else parts
