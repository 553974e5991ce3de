"""Reads and edits the graph of a LiteRT file that has one signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from tfpolicies.runtimes.interface import Signature
from tfpolicies.specs import Array

Operator: TypeAlias = Any  # The schema's classes have no annotations.

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_ABSENT = -1  # In place of an optional input, such as a bias.


class Graph:
    """Tensors are known by their indices.

    Attributes:
        tensors: Each tensor's entry.
        operators: The operations, in order. `add` appends to them.
        inputs: The signature's inputs, by name.
        outputs: Its outputs, by name.
    """

    def __init__(self, data: bytes) -> None:
        self._model = flatbuffer_utils.read_model_from_bytearray(bytearray(data))
        (signature,) = self._model.signatureDefs
        self._graph = self._model.subgraphs[signature.subgraphIndex]
        self.tensors, self.operators = self._graph.tensors, list(self._graph.operators or ())
        self.inputs, self.outputs = (
            {each.name.decode(): each.tensorIndex for each in side}
            for side in (signature.inputs, signature.outputs)
        )

    @property
    def is_flat(self) -> bool:
        """Whether it has no loops or conditions, which are graphs of their own."""
        return len(self._model.subgraphs) == 1

    def kind(self, operator: Operator) -> str:
        """Such as `"ADD"`."""
        code = self._model.operatorCodes[operator.opcodeIndex]
        return _KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def shape(self, tensor: int) -> list[int]:
        shape = self.tensors[tensor].shape
        return [] if shape is None else list(map(int, shape))

    def dtype(self, tensor: int) -> str:
        """Such as `"float32"`."""
        return _DTYPES[self.tensors[tensor].type]

    def value(self, tensor: int) -> Array | None:
        """That of a constant."""
        data = self._model.buffers[self.tensors[tensor].buffer].data
        if data is None or not len(data):
            return None
        return np.frombuffer(bytes(data), self.dtype(tensor)).reshape(self.shape(tensor))

    def tensor(self, shape: Sequence[int], dtype: str) -> int:
        """Adds one that an operation will fill."""
        entry = schema.TensorT()
        entry.shape, entry.buffer = list(shape), 0  # Buffer 0 is always empty.
        self.tensors.append(entry)
        self.set_dtype(len(self.tensors) - 1, dtype)
        return len(self.tensors) - 1

    def constant(self, value: Array | np.generic) -> int:
        """Adds one."""
        tensor = self.tensor(value.shape, value.dtype.name)
        self.set_value(tensor, value)
        return tensor

    def set_dtype(self, tensor: int, dtype: str) -> None:
        self.tensors[tensor].type = getattr(schema.TensorType, dtype.upper())

    def set_value(self, tensor: int, value: Array | np.generic) -> None:
        buffer = schema.BufferT()  # A new one, since equal constants share theirs.
        buffer.data = np.frombuffer(value.tobytes(), np.uint8)
        self.tensors[tensor].buffer = len(self._model.buffers)
        self._model.buffers.append(buffer)

    def set_scales(self, tensor: int, scales: list[float], zero: int = 0, axis: int = 0) -> None:
        """Its integer `q` then stands for `scale * (q - zero)`; several scales go along `axis`."""
        entry = self.tensors[tensor].quantization = schema.QuantizationParametersT()
        entry.scale, entry.zeroPoint, entry.quantizedDimension = scales, [zero] * len(scales), axis

    def add(self, kind: str, inputs: Sequence[int], output: int, options: object = None) -> int:
        """Appends an operation, with one of the schema's `...OptionsT`. Returns its output."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)  # Its field is one byte.
        operator.opcodeIndex = len(self._model.operatorCodes)
        self._model.operatorCodes.append(code)
        operator.inputs, operator.outputs = list(inputs), [output]
        if options is not None:
            union_member = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, union_member)
            operator.builtinOptions = options
        self.operators.append(operator)
        return output

    def reshaped(self, tensor: int, shape: Sequence[int], output: int | None = None) -> int:
        """Appends a `RESHAPE`, by default into a new tensor. Returns its output."""
        output = self.tensor(shape, self.dtype(tensor)) if output is None else output
        self.tensors[output].quantization = self.tensors[tensor].quantization
        return self.add("RESHAPE", [tensor, self.constant(np.array(shape, np.int32))], output)

    def to_bytes(self, signature: Signature) -> bytes:
        """The file, with its inputs and outputs in the signature's order. It uses the graph up."""
        graph = self._graph
        graph.inputs = [self.inputs[name] for name in signature.inputs]
        graph.outputs = [self.outputs[name] for name in signature.outputs]
        graph.operators = self.operators
        if self.is_flat:
            self._drop_unused()
            self._list_each_kind_once()
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self._model))

    def _drop_unused(self) -> None:
        """Operations whose results nothing reads, tensors that none touches, and their data."""
        graph, (signature,) = self._graph, self._model.signatureDefs
        read = {each for operator in graph.operators for each in operator.inputs} | {*graph.outputs}
        graph.operators = [
            each
            for each in graph.operators
            if self.kind(each) != "DEQUANTIZE" or each.outputs[0] in read
        ]
        holders = [graph, *graph.operators]
        used = sorted({each for x in holders for each in (*x.inputs, *x.outputs)} - {_ABSENT})
        places = {_ABSENT: _ABSENT} | {tensor: place for place, tensor in enumerate(used)}
        for holder in holders:
            holder.inputs = [places[each] for each in holder.inputs]
            holder.outputs = [places[each] for each in holder.outputs]
        for each in (*signature.inputs, *signature.outputs):
            each.tensorIndex = places[each.tensorIndex]
        graph.tensors = [self.tensors[tensor] for tensor in used]
        kept = {each.buffer for each in (*graph.tensors, *(self._model.metadata or ()))}
        for index, buffer in enumerate(self._model.buffers):
            buffer.data = buffer.data if index in kept else None

    def _list_each_kind_once(self) -> None:
        """Firmware links the kinds of operation that a file lists."""
        operators = self._graph.operators
        kinds = list(map(self.kind, operators))
        codes = [self._model.operatorCodes[each.opcodeIndex] for each in operators]
        newest = dict(sorted(zip(kinds, codes, strict=True), key=lambda pair: pair[1].version))
        for kind, operator in zip(kinds, operators, strict=True):
            operator.opcodeIndex = list(newest).index(kind)
        self._model.operatorCodes = list(newest.values())
