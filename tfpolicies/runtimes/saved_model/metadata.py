"""Carries an export's specs in its signatures, which are all that a server tells its clients.

Names, shapes and dtypes cannot express bounds, empty parts of a nest, integer keys or a dtype
that travels widened. So the manifest is also stored as the name of one axis, the batch axis of
`sample`'s `seed`. Axis names mean nothing to the runtime, and both protocols report them.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfpolicies.runtimes.interface import SAMPLE, Interface, Row, Signature

# A model's `SignatureDef` messages, by name.
SignatureDefs: TypeAlias = Mapping[str, Any]


def attach(signature_defs: SignatureDefs, interface: Interface) -> None:
    """Writes the manifest into `SignatureDef`s."""
    signature_defs[SAMPLE].inputs["seed"].tensor_shape.dim[0].name = interface.to_json()


def read(signature_defs: SignatureDefs, source: str) -> Interface:
    """The interface that `SignatureDef`s describe; `source` is what errors call the export."""
    sample = signature_defs.get(SAMPLE)
    if sample is None or "seed" not in sample.inputs:
        raise ValueError(
            f"{source} is not a tfpolicies export: it has no signature 'sample' that takes a "
            f"'seed'. Its signatures are {sorted(signatures(signature_defs))}."
        )
    axes = sample.inputs["seed"].tensor_shape.dim
    if not (axes and axes[0].name):
        raise ValueError(
            f"{source} has lost its specs, which an export stores as the name of the first axis "
            "of 'seed'. Serve the export as it was written, and let any gateway pass its metadata."
        )
    return Interface.from_json(axes[0].name, source)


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
