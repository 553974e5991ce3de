"""Turns a part of a graph into a Keras model, operation by operation.

Kernels, their biases and embeddings become trainable weights. All else, such as observation
statistics, becomes constants. Every number is a float32, flags and integers too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tfpolicies.interop.tf_agents.importing.graph import Graph
from tfpolicies.specs import Array

Rows: TypeAlias = keras.KerasTensor


def _as_numbers(compare: Callable[..., Rows]) -> Callable[..., Rows]:
    return lambda *values: ops.cast(compare(*values), "float32")


def _select(condition: Rows, chosen: Rows, other: Rows) -> Rows:
    return ops.where(ops.not_equal(condition, 0.0), chosen, other)


_ELEMENTWISE: dict[str, Callable[..., Rows]] = {
    **{
        name: getattr(ops, name.lower())
        for name in (
            *("Abs", "Add", "Ceil", "Cos", "Elu", "Exp", "Floor", "Log", "Log1p"),
            *("Maximum", "Minimum", "Relu", "Relu6", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign"),
            *("Sin", "Softmax", "Softplus", "Softsign", "Sqrt", "Square", "Tanh"),
        )
    },
    "AddV2": ops.add,
    "BiasAdd": ops.add,
    "ClipByValue": lambda x, low, high: ops.maximum(ops.minimum(x, high), low),
    "DivNoNan": ops.divide_no_nan,
    "Equal": _as_numbers(ops.equal),
    "Greater": _as_numbers(ops.greater),
    "GreaterEqual": _as_numbers(ops.greater_equal),
    "Less": _as_numbers(ops.less),
    "LessEqual": _as_numbers(ops.less_equal),
    "LogSoftmax": ops.log_softmax,
    "LogicalAnd": ops.minimum,
    "LogicalNot": lambda x: 1.0 - x,
    "LogicalOr": ops.maximum,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "NotEqual": _as_numbers(ops.not_equal),
    "Pow": ops.power,
    "RealDiv": ops.divide,
    "Select": _select,
    "SelectV2": _select,
    "SquaredDifference": lambda x, y: ops.square(ops.subtract(x, y)),
    "Sub": ops.subtract,
}
_REDUCTIONS = {"Max": ops.max, "Mean": ops.mean, "Min": ops.min, "Sum": ops.sum}
_POOLS = {"AvgPool": keras.layers.AveragePooling2D, "MaxPool": keras.layers.MaxPooling2D}


def affine(graph: Graph, tensor: tf.Tensor) -> tuple[tf.Tensor, Array, Array]:
    """The input, kernel and bias of the dense layer that gave it; failing that, of an identity."""
    source, places = graph.origin(tensor)
    product, bias = _without_bias(graph, source)
    if product.op.type == "MatMul" and len(graph.row_shape(product)) == 1:
        kernel = _kernel(graph, product.op)
        bias = np.zeros(kernel.shape[1]) if bias is None else bias
        return product.op.inputs[0], kernel[:, places], bias[places]
    return tensor, np.eye(len(places)), np.zeros(len(places))


def with_weights(layer: keras.Layer, shape: tuple[Any, ...], *weights: Array) -> keras.Layer:
    """The layer, built for inputs of that shape."""
    layer.build(shape)
    layer.set_weights(weights)
    return layer


class Translator:
    """Gives the Keras tensor for any of the graph's that follows from the `given` ones."""

    def __init__(self, graph: Graph, given: Mapping[tf.Tensor, Rows]) -> None:
        self._graph, self._made = graph, dict(given)

    def __call__(self, tensor: tf.Tensor, shape: tuple[int, ...] | None = None) -> Rows:
        """With rows of that shape, or else of their own."""
        own, (source, places) = self._graph.row_shape(tensor), self._graph.origin(tensor)
        if source not in self._made:
            self._made[source] = self._compute(source)
        rows = self._made[source]
        if not np.array_equal(places, np.arange(math.prod(rows.shape[1:]))):
            rows = take(_shaped(rows, (math.prod(rows.shape[1:]),)), places)
        return _shaped(rows, own if shape is None else shape)

    def _compute(self, tensor: tf.Tensor) -> Rows:
        graph, op = self._graph, tensor.op
        if op.type == "Placeholder":
            raise ValueError("its network reads more than the observation and an LSTM's state")
        if op in graph.draws:
            raise ValueError(
                f"its network draws random numbers ({graph.draws[op]}), as for dropout"
            )
        product, bias = _without_bias(graph, tensor)
        if product.op.type in ("MatMul", "Conv2D", "BatchToSpaceND"):
            return self._linear(product, bias)
        if (entering := _gelu_input(graph, op)) is not None:
            return ops.gelu(self(entering), approximate=False)
        if op.type in _ELEMENTWISE:
            rank = len(graph.row_shape(tensor))
            return _ELEMENTWISE[op.type](*(self._operand(each, rank) for each in op.inputs))
        if op.type in ("ConcatV2", "Pack") and all(map(graph.varies, op.inputs[:-1])):
            if op.type == "Pack":
                axis = self._axis(op.get_attr("axis"), tensor)
                return ops.stack(list(map(self, op.inputs)), axis)
            axis = self._axis(graph.value(op.inputs[-1]), tensor)
            return ops.concatenate(list(map(self, op.inputs[:-1])), axis)
        if op.type == "GatherV2" and not graph.varies(op.inputs[0]):
            table = graph.value(op.inputs[0])
            table = table.reshape(len(table), -1)
            layer = with_weights(keras.layers.Embedding(*table.shape), (), table)
            return layer(self(op.inputs[1]))
        if op.inputs and not any(map(graph.varies, op.inputs[1:])):
            return self._of_one_input(tensor, *map(graph.value, op.inputs[1:]))
        raise _unknown(op)

    def _of_one_input(self, tensor: tf.Tensor, *constants: Array) -> Rows:
        op, rows = tensor.op, self(tensor.op.inputs[0])
        if op.type == "Cast":  # Those that lose nothing are no operation at all.
            if tensor.dtype.is_bool:
                return _as_numbers(ops.not_equal)(rows, 0.0)
            return ops.sign(rows) * ops.floor(ops.abs(rows))
        if op.type == "LeakyRelu":
            return keras.layers.LeakyReLU(op.get_attr("alpha"))(rows)
        if op.type == "OneHot":
            depth, on, off = constants
            choices = np.arange(int(depth), dtype=np.float32)
            return ops.where(ops.equal(ops.expand_dims(rows, -1), choices), float(on), float(off))
        if op.type == "Bucketize":
            boundaries = np.array(op.get_attr("boundaries"), np.float32)
            return ops.sum(_ELEMENTWISE["GreaterEqual"](ops.expand_dims(rows, -1), boundaries), -1)
        if op.type in _REDUCTIONS:
            axes = [self._axis(each, op.inputs[0]) for each in constants[0].ravel()]
            return _REDUCTIONS[op.type](rows, [each for each in axes if each > -len(rows.shape)])
        if op.type == "Pad":
            return ops.pad(rows, constants[0].tolist())
        if op.type in _POOLS:
            window = op.get_attr("ksize")[1:3], op.get_attr("strides")[1:3]
            return _POOLS[op.type](*window, _padding(op), "channels_last")(rows)
        if op.type.startswith("FusedBatchNorm"):
            scale, offset, mean, variance = constants
            if op.get_attr("is_training"):  # This is how Keras 2 computes a layer normalisation.
                centred = rows - ops.mean(rows, -2, keepdims=True)
                variance = ops.mean(ops.square(centred), -2, keepdims=True)
                return centred * ops.rsqrt(variance + op.get_attr("epsilon"))
            return (rows - mean) * (scale / np.sqrt(variance + op.get_attr("epsilon"))) + offset
        raise _unknown(op)

    def _linear(self, product: tf.Tensor, bias: Array | None) -> Rows:
        """A dense layer or a convolution. A dilated one lies between two rearrangements."""
        graph, op = self._graph, product.op
        is_dilated = op.type == "BatchToSpaceND"
        inner = op.inputs[0].op if is_dilated else op
        rows = self(inner.inputs[0].op.inputs[0] if is_dilated else op.inputs[0])
        weights = [_kernel(graph, inner), *([] if bias is None else [bias])]
        *window, _, units = weights[0].shape
        layer = keras.layers.Dense(units, use_bias=bias is not None)
        if inner.type == "Conv2D":
            keeps_size = is_dilated and graph.row_shape(product)[:2] == rows.shape[1:3]
            layer = keras.layers.Conv2D(
                units, window, inner.get_attr("strides")[1:3],
                "same" if keeps_size else _padding(inner), "channels_last",
                graph.value(op.inputs[1]).tolist() if is_dilated else op.get_attr("dilations")[1:3],
                use_bias=bias is not None,
            )  # fmt: skip
        return with_weights(layer, rows.shape, *weights)(rows)

    def _operand(self, tensor: tf.Tensor, rank: int) -> Rows | Array:
        """A constant that has been repeated for each row loses that axis."""
        if self._graph.varies(tensor):
            return self(tensor)
        value = self._graph.value(tensor).astype(np.float32)
        value = value[(0,) * (value.ndim - rank)]
        return value if value.ndim else float(value)

    def _axis(self, axis: Any, tensor: tf.Tensor) -> int:
        """Counted from the end, where it does not depend on how the rows are laid out."""
        rank = self._graph.value(tensor).ndim
        return int(axis) % rank - rank


def take(rows: Rows, places: Array) -> Rows:
    """Those columns of rows `[N, F]`."""
    first, last = int(places[0]), int(places[-1])
    if np.array_equal(places, np.arange(first, last + 1)):
        return rows if len(places) == rows.shape[1] else rows[:, first : last + 1]
    return ops.take(rows, places.astype(np.int32), axis=1)


def _shaped(rows: Rows, shape: tuple[int, ...]) -> Rows:
    return rows if tuple(rows.shape[1:]) == shape else ops.reshape(rows, (-1, *shape))


def _without_bias(graph: Graph, tensor: tf.Tensor) -> tuple[tf.Tensor, Array | None]:
    if tensor.op.type != "BiasAdd" or graph.varies(tensor.op.inputs[1]):
        return tensor, None
    (product, places), bias = graph.origin(tensor.op.inputs[0]), graph.value(tensor.op.inputs[1])
    is_whole = np.array_equal(places, np.arange(graph.value(product).size // graph.rows))
    return (product, bias) if is_whole else (tensor, None)


def _gelu_input(graph: Graph, op: tf.Operation) -> tf.Tensor | None:
    """The `x` of `0.5 * x * erfc(...)` or `0.5 * x * (1 + erf(...))`. LiteRT has only the whole."""
    if op.type != "Mul":
        return None
    half, gate = (each.op for each in op.inputs)
    has_erf = gate.type == "Erfc" or any(each.op.type == "Erf" for each in gate.inputs)
    return next(filter(graph.varies, half.inputs), None) if has_erf and half.type == "Mul" else None


def _kernel(graph: Graph, op: tf.Operation) -> Array:
    if op.type not in ("MatMul", "Conv2D") or graph.varies(op.inputs[1]):
        raise _unknown(op)
    kernel = graph.value(op.inputs[1])
    return kernel.T if op.type == "MatMul" and op.get_attr("transpose_b") else kernel


def _padding(op: tf.Operation) -> str:
    return str(op.get_attr("padding").decode().lower())


def _unknown(op: tf.Operation) -> ValueError:
    return ValueError(f"its network uses the operation {op.type} in a way that is not imported")
