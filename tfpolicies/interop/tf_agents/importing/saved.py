"""Reads a `PolicySaver` directory, with only TensorFlow."""

from __future__ import annotations

import collections
import math
import pathlib
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2, struct_pb2

from tfpolicies._system import files, formats
from tfpolicies.interop.tf_agents.importing import building
from tfpolicies.interop.tf_agents.importing.original import Original
from tfpolicies.networks.saver_names import ACTION
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array, Nest

_GRAPH, _SPECS = "saved_model.pb", "policy_specs.pbtxt"
_WEIGHTS = "variables/variables"
_MOST_BYTES = {_SPECS: 2**24, _GRAPH: 2**28, f"{_WEIGHTS}.*": 2**30}
_MOST_NUMBERS = 2**20


class ArraySpec:
    """As TF-Agents' class of this name, by which `specs.from_space` knows it."""

    def __init__(self, stored: Any) -> None:
        self.name, self.dtype = stored.name, tf.as_dtype(stored.dtype)
        self.shape = tf.TensorShape(stored.shape)
        bounds = (stored.minimum, stored.maximum) if hasattr(stored, "minimum") else ()
        for shape in (stored.shape, *(each.tensor_shape for each in bounds)):
            if math.prod(axis.size for axis in shape.dim) > _MOST_NUMBERS:
                raise ValueError(f"expected specs of at most {_MOST_NUMBERS:,} numbers each")
        if bounds:
            arrays = map(tf.make_ndarray, bounds)
            self.minimum, self.maximum = (x.reshape(()) if x.size == 1 else x for x in arrays)


def load(directory: files.PathLike) -> Policy:
    """The policy in a `PolicySaver` directory. It needs neither TF-Agents nor Keras 2.

    The result is compared with the stored graph, of which only operations that compute are run.
    Its weights may take up to 1 GiB.

    Args:
        directory: What `PolicySaver.save` wrote, under TensorFlow 2.6 or later.

    Returns:
        An `ActorPolicy`, or a `QPolicy` for a Q-network, without any epsilon-greedy exploration.

    Raises:
        FileNotFoundError: One of the directory's files is missing.
        ValueError: A file is damaged or too large, or the policy has a part that cannot be matched.
    """
    path = files.expand(directory)
    for name in (_GRAPH, _SPECS, f"{_WEIGHTS}.index"):
        if not (path / name).is_file():
            raise FileNotFoundError(
                f"{path} has no {name}; expected the directory that PolicySaver.save wrote. For "
                "a checkpoint, restore the agent and call from_agent."
            )
    for pattern, most in _MOST_BYTES.items():
        found = list(path.glob(pattern))
        if not all(x.is_file() for x in found) or sum(x.stat().st_size for x in found) > most:
            raise ValueError(
                f"{path / pattern}: expected ordinary files of at most {most >> 20} MiB."
            )
    with formats.reading(path / _SPECS):
        text = (path / _SPECS).read_text("utf-8-sig")
        stored = _decode(text_format.Parse(text, struct_pb2.StructuredValue()))
        step, state = stored["collect_data_spec"], stored["policy_state_spec"]
    with formats.reading(path / _GRAPH):
        meta_graph = saved_model_pb2.SavedModel.FromString(
            (path / _GRAPH).read_bytes()
        ).meta_graphs[0]
    with tempfile.TemporaryDirectory() as scratch:  # TensorFlow takes a [ in a path for a pattern.
        pathlib.Path(scratch, "variables").symlink_to(path.absolute() / "variables", True)
        with formats.reading(path / "variables", "is damaged", building.reason):
            weights = _weights(meta_graph, pathlib.Path(scratch))
    with formats.reading(path, "cannot be imported", building.reason):
        if ACTION not in meta_graph.signature_def:
            raise ValueError(f"it has no signature {ACTION!r}, as PolicySaver writes")
        signature = meta_graph.signature_def[ACTION]
        original = Original(step, step.action, state, by_path="0/step_type" in signature.inputs)
        if set(signature.inputs) != set(original.specs):
            raise ValueError(
                f"its action takes {sorted(signature.inputs)} and no time step, as with "
                "input_fn_and_spec. Save the policy without that, or call from_agent"
            )
        original.graph_def, original.weights = meta_graph.graph_def, weights
        original.inputs = {name: each.name for name, each in signature.inputs.items()}
        original.outputs = {name: each.name for name, each in signature.outputs.items()}
        original.info = sorted(x for x in signature.outputs if x not in original.output_names)
        original.batch_size = tf.TensorShape(signature.inputs[original.step_type].tensor_shape)[0]
        children = (x for node in meta_graph.object_graph_def.nodes for x in node.children)
        original.has_values = any(each.local_name == "_q_network" for each in children)
        return building.build(original)


def _decode(value: Any) -> Nest:
    kind = value.WhichOneof("kind")
    part = getattr(value, kind)
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        return ArraySpec(part)
    if kind == "dict_value":
        return {key: _decode(each) for key, each in part.fields.items()}
    if kind == "named_tuple_value":
        named = collections.namedtuple("Named", [each.key for each in part.values])  # type: ignore[misc]
        return named(*(_decode(each.value) for each in part.values))
    if kind in ("list_value", "tuple_value"):
        return tuple(map(_decode, part.values))
    raise ValueError(f"expected dense tensors' specs, got a {kind}")


def _weights(meta_graph: Any, path: pathlib.Path) -> dict[str, Array]:
    """Each variable's value, by its node. The function that a server restores with says which."""
    graph_def, weights = meta_graph.graph_def, {}
    (call,) = (x for x in graph_def.node if x.name == meta_graph.saver_def.restore_op_name)
    name = call.attr["f"].func.name
    (function,) = (x for x in graph_def.library.function if x.signature.name == name)
    handles = dict(zip((each.name for each in function.signature.input_arg), call.input))
    nodes = {node.name: node for node in function.node_def}
    reader = tf.train.load_checkpoint(str(path / _WEIGHTS))
    for node in function.node_def:
        if node.op == "AssignVariableOp":
            restore, _, index = nodes[node.input[1].split(":")[0]].input[0].split(":")
            keys = nodes[nodes[restore].input[1].split(":")[0]].attr["value"].tensor.string_val
            weights[handles[node.input[0]]] = np.asarray(reader.get_tensor(keys[int(index)]))
    return weights
