"""Converts the operations that tf2onnx lacks, or gets wrong for a policy."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

# tf2onnx's classes, which have no annotations.
Graph: TypeAlias = Any
Node: TypeAlias = Any


def handlers() -> dict[str, Any]:
    """tf2onnx's `custom_op_handlers`."""
    found = {"BroadcastArgs": _broadcast_shapes, "SelectV2": _select}
    found |= {"Erfc": _erfc, "Expm1": _expm1, "Log1p": _log1p}
    return {name: (handler, []) for name, handler in found.items()}


def _select(graph: Graph, node: Node, *_: object) -> None:
    """tf2onnx multiplies both sides by flags, so that an infinity on the other side gives NaN."""
    import onnx

    if graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
        node.type = "Where"
        return
    condition, first, second = node.input  # onnxruntime's Where takes no booleans.
    otherwise = _add(graph, "And", _add(graph, "Not", condition), second)
    _become(graph, node, "Or", _add(graph, "And", condition, first), otherwise)


def _broadcast_shapes(graph: Graph, node: Node, *_: object) -> None:
    """As the shape of a tensor of the first shape, expanded to the second."""
    import onnx

    wide, own = {"to": onnx.TensorProto.INT64}, graph.get_dtype(node.output[0])
    first, second = (graph.make_node("Cast", [each], wide).output[0] for each in node.input)
    expanded = _add(graph, "Expand", _add(graph, "ConstantOfShape", first), second)
    _become(graph, node, "Cast", _add(graph, "Shape", expanded))
    node.set_attr("to", own)


def _log1p(graph: Graph, node: Node, *_: object) -> None:
    """`log(u) * x / (u - 1)` for `u = 1 + x`, in which the rounding of `u` cancels."""
    (x,), one = node.input, _constant(graph, node, 1)
    u = _add(graph, "Add", one, x)
    ratio = _add(graph, "Div", x, _add(graph, "Sub", u, one))
    exact = _add(graph, "Mul", _add(graph, "Log", u), ratio)
    _become(graph, node, "Where", _add(graph, "Equal", u, one), x, exact)


def _expm1(graph: Graph, node: Node, *_: object) -> None:
    """`tanh(x / 2) * (exp(x) + 1)`, in which nothing cancels."""
    (x,), one = node.input, _constant(graph, node, 1)
    tanh = _add(graph, "Tanh", _add(graph, "Mul", x, _constant(graph, node, 0.5)))
    _become(graph, node, "Mul", tanh, _add(graph, "Add", _add(graph, "Exp", x), one))


def _erfc(graph: Graph, node: Node, *_: object) -> None:
    """For GELU."""
    _become(graph, node, "Sub", _constant(graph, node, 1), _add(graph, "Erf", *node.input))


def _add(graph: Graph, kind: str, *inputs: str) -> str:
    return graph.make_node(kind, list(inputs)).output[0]


def _become(graph: Graph, node: Node, kind: str, *inputs: str) -> None:
    node.type = kind
    graph.replace_inputs(node, list(inputs))


def _constant(graph: Graph, like: Node, value: float) -> str:
    from tf2onnx import utils

    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(like.output[0]))
    return graph.make_const(utils.make_name("constant"), np.array(value, dtype)).output[0]
