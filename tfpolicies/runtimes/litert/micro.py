"""Rewrites a LiteRT file into the operations and dtypes that TensorFlow Lite Micro has.

This comes after the converter, which would fuse the spelled-out operations again.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfpolicies._system.notices import warn_once
from tfpolicies.runtimes.litert.flatbuffer import Graph, Operator

_ZERO, _ONE = np.float32(0), np.float32(1)


def adapt(graph: Graph) -> Graph:
    """Changes the graph, and not its function. One with loops or conditions stays as it is."""
    if not graph.is_flat:
        warn_once(
            "A layer of this policy has a loop or a condition, as keras.layers.GRU does. So the "
            "file keeps its int64, and may not run in TensorFlow Lite Micro."
        )
        return graph
    _narrow_integers(graph)
    operators, graph.operators = graph.operators, []
    for operator in operators:
        _REWRITES.get(graph.kind(operator), _keep)(graph, operator)
    return graph


def _narrow_integers(graph: Graph) -> None:
    limits = np.iinfo(np.int32)
    for tensor in range(len(graph.tensors)):
        if graph.dtype(tensor) == "int64":
            if (value := graph.value(tensor)) is not None:
                graph.set_value(tensor, value.clip(limits.min, limits.max).astype(np.int32))
            graph.set_dtype(tensor, "int32")
    for options in (operator.builtinOptions for operator in graph.operators):
        for name in ("outputType", "outType", "inDataType", "outDataType"):
            if getattr(options, name, None) == schema.TensorType.INT64:
                setattr(options, name, schema.TensorType.INT32)


def _keep(graph: Graph, operator: Operator) -> None:
    graph.operators.append(operator)


def _as_float(graph: Graph, tensor: int) -> int:
    """Exact for flags and for the indices of choices."""
    if (value := graph.value(tensor)) is not None:
        return graph.constant(value.astype(np.float32))
    floats = graph.tensor(graph.shape(tensor), "float32")
    return graph.add("CAST", [tensor], floats)


def _from_float(graph: Graph, floats: int, output: int) -> None:
    if graph.dtype(output) == "bool":
        graph.add("NOT_EQUAL", [floats, graph.constant(_ZERO)], output)
    else:
        graph.add("CAST", [floats], output)


def _reduce(graph: Graph, operator: Operator, is_any: bool) -> None:
    """By counting the flags that are set or, for `all`, those that are not."""
    (flags, axes), (output,) = operator.inputs, operator.outputs
    values = map(graph.constant, (_ONE, _ZERO) if is_any else (_ZERO, _ONE))
    counted = graph.add("SELECT_V2", [flags, *values], graph.tensor(graph.shape(flags), "float32"))
    count = graph.tensor(graph.shape(output), "float32")
    graph.add("SUM", [counted, axes], count, operator.builtinOptions)
    graph.add("NOT_EQUAL" if is_any else "EQUAL", [count, graph.constant(_ZERO)], output)


def _select(graph: Graph, condition: int, first: int, second: int, output: int) -> None:
    """Micro selects only floats."""
    if graph.dtype(output) in ("bool", "int32"):
        values = [_as_float(graph, first), _as_float(graph, second)]
        floats = graph.tensor(graph.shape(output), "float32")
        _from_float(graph, graph.add("SELECT_V2", [condition, *values], floats), output)
    else:
        graph.add("SELECT_V2", [condition, first, second], output)


def _any_select(graph: Graph, operator: Operator) -> None:
    condition, first, second = operator.inputs
    shape, rank = graph.shape(condition), len(graph.shape(first))
    if graph.kind(operator) == "SELECT" and len(shape) < rank:  # It then chooses whole rows.
        condition = graph.reshaped(condition, shape + [1] * (rank - len(shape)))
    _select(graph, condition, first, second, operator.outputs[0])


def _one_hot(graph: Graph, operator: Operator) -> None:
    (indices, _, on, off), (output,) = operator.inputs, operator.outputs
    shape = graph.shape(output)
    if operator.builtinOptions.axis not in (-1, len(shape) - 1):
        return _keep(graph, operator)
    column = graph.reshaped(indices, [*shape[:-1], 1])
    choices = graph.constant(np.arange(shape[-1], dtype=np.int32))
    chosen = graph.add("EQUAL", [column, choices], graph.tensor(shape, "bool"))
    _select(graph, chosen, on, off, output)


def _clip_to_one(graph: Graph, operator: Operator) -> None:
    (values,), (output,) = operator.inputs, operator.outputs
    above = graph.tensor(graph.shape(output), "float32")
    graph.add("MAXIMUM", [values, graph.constant(-_ONE)], above)
    graph.add("MINIMUM", [above, graph.constant(_ONE)], output)


def _cast(graph: Graph, operator: Operator) -> None:
    """Micro casts no uint8, but it can dequantise it, here with a scale of 1."""
    (values,), (output,) = operator.inputs, operator.outputs
    if (graph.dtype(values), graph.dtype(output)) == ("uint8", "float32"):
        graph.set_scales(values, [1.0])
        graph.add("DEQUANTIZE", [values], output)
        return
    if "uint8" in (graph.dtype(values), graph.dtype(output)):
        warn_once(
            "TensorFlow Lite Micro cannot run this file: it has uint8 only for Box observations."
        )
    _keep(graph, operator)


def _sign(graph: Graph, operator: Operator) -> None:
    (values,), (output,) = operator.inputs, operator.outputs
    if graph.dtype(values) != "float32":
        return _keep(graph, operator)
    shape, zero = graph.shape(output), graph.constant(_ZERO)
    above, below = (
        graph.add(x, [values, zero], graph.tensor(shape, "bool")) for x in ("GREATER", "LESS")
    )
    rest = graph.add(
        "SELECT_V2", [below, graph.constant(-_ONE), values], graph.tensor(shape, "float32")
    )
    graph.add("SELECT_V2", [above, graph.constant(_ONE), rest], output)


_REWRITES: dict[str, Callable[[Graph, Operator], None]] = {
    "CAST": _cast,
    "ONE_HOT": _one_hot,
    "REDUCE_ALL": lambda graph, operator: _reduce(graph, operator, is_any=False),
    "REDUCE_ANY": lambda graph, operator: _reduce(graph, operator, is_any=True),
    "RELU_N1_TO_1": _clip_to_one,
    "SELECT": _any_select,
    "SELECT_V2": _any_select,
    "SIGN": _sign,
}
