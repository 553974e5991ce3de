"""A stored graph with its calls inlined, its weights as constants and its noise under control.

Only operations from numbers to numbers are run: none that keeps state or can be given a path.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies.specs import Array

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ALIASES = ("Identity", "IdentityN", "ReadVariableOp", "StopGradient", "CheckNumerics")
_READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims", "EnsureShape")
# These only move, repeat or drop the numbers of one input.
_MOVES = (
    *("BroadcastTo", "GatherV2", "Pack", "ReverseV2", "Slice", "Split", "SplitV", "StridedSlice"),
    *("Tile", "Transpose", "Unpack"),
)
_DRAW = re.compile("(Stateless)?Random(StandardNormal|Normal|Uniform(Int|FullInt)?)(V2)?")
_MOST_OPERATIONS = 50_000
MOST_NUMBERS = 2**28  # In one tensor.


class Graph:
    """One call of a graph, on a fixed number of rows.

    A categorical draw becomes an argmax, a uniform one never explores, and all normal noise is the
    one number that `run` is given.

    Args:
        graph_def: The graph, with its functions.
        inputs: Example rows for each of its placeholders, by tensor name.
        weights: The value of each node that stands for a variable, by node name.

    Attributes:
        rows: How many there are.
        draws: For each operation that replaces a random one, the type of that.
        kernels: The value of each float weight that has several axes.
    """

    def __init__(
        self, graph_def: Any, inputs: Mapping[str, Array], weights: Mapping[str, Array]
    ) -> None:
        self.rows = len(next(iter(inputs.values())))
        self.draws: dict[tf.Operation, str] = {}
        self.graph = tf.Graph()
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._values: dict[tf.Tensor, Array] = {}
        self._copies = 0
        self._origins: dict[tf.Tensor, tuple[tf.Tensor, Array]] = {}
        self._ancestors: dict[tf.Operation, frozenset[tf.Operation]] = {}
        with self.graph.as_default():
            self._noise = tf.compat.v1.placeholder(tf.float32, ())
            given = {
                name.removesuffix(":0"): tf.compat.v1.placeholder(x.dtype, x.shape)
                for name, x in inputs.items()
            }
            constants = {name: tf.constant(value) for name, value in weights.items()}
        self._weights = {each.op for each in constants.values()}
        self.kernels = {
            constants[k]: x for k, x in weights.items() if x.ndim > 1 and x.dtype.kind == "f"
        }
        self._examples = dict(zip(given.values(), inputs.values(), strict=True))
        self._top = _Scope(self, graph_def.node, given | constants)
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(graph=self.graph, config=config)

    def close(self) -> None:
        self._session.close()

    def tensor(self, name: str) -> tf.Tensor:
        """The copy of one of the stored graph's tensors."""
        with self.graph.as_default():
            found = self._top.tensor(name)
        if isinstance(found, str):
            raise ValueError(f"its action needs the operation {found}, which is not imported")
        return found

    def run(self, tensors: Any, inputs: Mapping[tf.Tensor, Array], noise: float = 0.0) -> Any:
        """A nest of tensors, for other values of some inputs or kernels."""
        return self._session.run(tensors, {**self._examples, **inputs, self._noise: noise})

    def value(self, tensor: tf.Tensor) -> Array:
        """The tensor for the example rows. One run gives all that it is made from, too."""
        if tensor not in self._values:
            wanted = [
                x for op in self.ancestors(tensor) for x in op.inputs if x not in self._values
            ]
            wanted.append(tensor)
            self._values.update(zip(wanted, map(np.asarray, self.run(wanted, {})), strict=True))
        return self._values[tensor]

    def ancestors(self, tensor: tf.Tensor) -> frozenset[tf.Operation]:
        """Its operation, and those whose numbers, and not merely their shapes, go into it."""
        op = tensor.op
        if op not in self._ancestors:
            is_source = op.type in _READ_ONLY_SHAPES or (op in self.draws and op.type == "Fill")
            parents = () if is_source else map(self.ancestors, op.inputs)
            self._ancestors[op] = frozenset([op]).union(*parents)
        return self._ancestors[op]

    def in_order(self, ops: Iterable[tf.Operation], *types: str) -> list[tf.Operation]:
        """Those of the given types, in the order in which the policy's code made them."""
        chosen = set(ops)
        return [op for op in self.graph.get_operations() if op in chosen and op.type in types]

    def varies(self, tensor: tf.Tensor) -> bool:
        """Whether it depends on an input or on a draw."""
        return any(op.type == "Placeholder" or op in self.draws for op in self.ancestors(tensor))

    def draws_of(self, tensor: tf.Tensor) -> list[str]:
        """The types of the random operations that it depends on."""
        return [self.draws[op] for op in self.ancestors(tensor) if op in self.draws]

    def is_learned(self, tensor: tf.Tensor) -> bool:
        return not self._weights.isdisjoint(self.ancestors(tensor))

    def row_shape(self, tensor: tf.Tensor) -> tuple[int, ...]:
        """The shape of each row's part. The rows may have been merged with their first axis."""
        shape = self.value(tensor).shape or (1,)
        while self.rows > 1 and shape[0] == 1 and len(shape) > 1:
            shape = shape[1:]
        merged, rest = divmod(shape[0], self.rows)
        if rest:
            raise _mixing(tensor.op)
        return shape[1:] if merged == 1 else (merged, *shape[1:])

    def origin(self, tensor: tf.Tensor) -> tuple[tf.Tensor, Array]:
        """The tensor that computed these numbers, and the place of each in a flat row of that."""
        if tensor not in self._origins:
            self._origins[tensor] = self._find_origin(tensor)
        return self._origins[tensor]

    def _find_origin(self, tensor: tf.Tensor) -> tuple[tf.Tensor, Array]:
        op, places = tensor.op, np.arange(self.value(tensor).size // self.rows)
        varying = [index for index, each in enumerate(op.inputs) if self.varies(each)]
        if len(varying) != 1:
            return tensor, places
        (index,) = varying
        given = op.inputs[index]
        if op.type in _MOVES and (op.type != "GatherV2" or index == 0):
            if op.type == "Pack" and len(op.inputs) > 1:
                return tensor, places
            places = self._moved(tensor, index)
        elif op.type not in _RESHAPES and not self._changes_nothing(tensor, index):
            return tensor, places
        source, earlier = self.origin(given)
        return source, earlier[places]

    def _moved(self, tensor: tf.Tensor, index: int) -> Array:
        """Finds out by running the operation on its input's places, instead of its numbers."""
        op, given = tensor.op, self.value(tensor.op.inputs[index])
        kind = op.op_def.input_arg[index].type_attr
        attributes = {
            **op.node_def.attr,
            kind: tf.compat.v1.AttrValue(type=tf.int64.as_datatype_enum),
        }
        inputs = list(op.inputs)
        with self.graph.as_default():
            inputs[index] = tf.reshape(tf.range(given.size, dtype=tf.int64), given.shape)
            moved = self.graph.create_op(op.type, inputs, attrs=attributes)
        owners, places = np.divmod(
            self.value(moved.outputs[tensor.value_index]), given.size // self.rows
        )
        if owners.size % self.rows or np.any(owners.reshape(self.rows, -1).T != range(self.rows)):
            raise _mixing(op)
        return places.reshape(self.rows, -1)[0]

    def _changes_nothing(self, tensor: tf.Tensor, index: int) -> bool:
        """TFP broadcasts by adding zeros, or by multiplying with ones."""
        op, given = tensor.op, tensor.op.inputs[index]
        if op.type == "Cast":
            return tensor.dtype.is_floating or not (given.dtype.is_floating or tensor.dtype.is_bool)
        if op.type not in ("AddV2", "Mul") or self.is_learned(other := op.inputs[1 - index]):
            return False
        is_neutral = np.all(self.value(other) == (op.type == "Mul"))
        return bool(is_neutral) and self.value(tensor).size == self.value(given).size

    def copy(self, node: Any, inputs: Sequence[tf.Tensor | str]) -> Sequence[tf.Tensor | str] | str:
        """A node's outputs. A string names the operation that stands in the way of one, or all."""
        self._copies += 1
        if self._copies > _MOST_OPERATIONS:
            raise ValueError(f"its action has more than {_MOST_OPERATIONS:,} operations")
        if node.op in _CALLS:
            function = self._functions[node.attr["f"].func.name]
            arguments = [each.name for each in function.signature.input_arg]
            scope = _Scope(self, function.node_def, dict(zip(arguments, inputs, strict=True)))
            for each in function.node_def:  # Unused ones too: a greedy policy's scale is one.
                scope.outputs(each.name)
            return [scope.tensor(function.ret[x.name]) for x in function.signature.output_arg]
        if node.op.startswith("Assign"):
            raise ValueError("it changes its variables as it acts, as an OUNoisePolicy does")
        if node.op in _ALIASES:
            return inputs
        if missing := [each for each in inputs if isinstance(each, str)]:
            return missing[0]
        if node.op == "ResourceGather":
            return [tf.gather(*inputs)]
        if node.op.endswith("Multinomial"):
            drawn = tf.argmax(inputs[0], 1, tf.as_dtype(node.attr["output_dtype"].type or tf.int64))
            self.draws[drawn.op] = node.op
            return [drawn[:, None]]
        if _DRAW.fullmatch(node.op):
            dtype = tf.as_dtype(node.attr["Tout" if "Tout" in node.attr else "dtype"].type or 1)
            filler = tf.cast(self._noise if "Normal" in node.op else 2, dtype)
            drawn = tf.raw_ops.Fill(dims=inputs[0], value=filler)
            self.draws[drawn.op] = node.op
            return [drawn]
        attributes = {key: value for key, value in node.attr.items() if not key.startswith("_")}
        if node.op == "Placeholder" or not hasattr(tf.raw_ops, node.op):
            return str(node.op)
        if not _only_computes(self.graph.op_def_for_type(node.op), inputs):
            return str(node.op)
        outputs = self.graph.create_op(node.op, list(inputs), attrs=attributes).outputs
        if any((each.shape.num_elements() or 0) > MOST_NUMBERS for each in outputs):
            raise ValueError(f"its operation {node.op} gives more than {MOST_NUMBERS:,} numbers")
        return outputs


class _Scope:
    """The nodes of a graph, or of one call of a function, each copied when it is first needed."""

    def __init__(self, graph: Graph, nodes: Iterable[Any], given: Mapping[str, Any]) -> None:
        self._graph, self._nodes = graph, {node.name: node for node in nodes}
        self._made: dict[str, Any] = {name: [tensor] for name, tensor in given.items()}

    def outputs(self, name: str) -> Any:
        if name not in self._made:
            node = self._nodes[name]
            inputs = [self.tensor(each) for each in node.input if not each.startswith("^")]
            self._made[name] = self._graph.copy(node, inputs)
        return self._made[name]

    def tensor(self, reference: str) -> Any:
        """For `node`, `node:index` or, in a function, `node:argument:index`."""
        name, *rest = reference.split(":")
        outputs, index = self.outputs(name), int(rest[-1]) if rest else 0
        if isinstance(outputs, str):
            return outputs
        if len(rest) == 2 and self._nodes[name].op not in (*_CALLS, *_ALIASES) and len(outputs) > 1:
            index += [each.name for each in outputs[0].op.op_def.output_arg].index(rest[0])
        return outputs[index]


def _only_computes(definition: Any, inputs: Sequence[Any]) -> bool:
    """Some operations without state read or write files. Those get their path as text."""
    takes_text_or_code = any(
        "func" in each.type or ("string" in each.type and not each.HasField("allowed_values"))
        for each in definition.attr
    )
    takes_numbers = all(each.dtype.is_numeric or each.dtype.is_bool for each in inputs)
    return takes_numbers and not (definition.is_stateful or takes_text_or_code)


def _mixing(op: tf.Operation) -> ValueError:
    return ValueError(f"its operation {op.type} mixes the rows of a batch")
