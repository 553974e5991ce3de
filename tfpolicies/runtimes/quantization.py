"""Makes the dense and convolutional layers of a LiteRT file int8, and leaves the rest as it is.

The converter's own quantiser spreads a scale across neighbouring operations even where they are to
stay float. A mask's -3e38 then rounds all logits to zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfpolicies.runtimes.calibration import Calibration
from tfpolicies.runtimes.flatbuffer import Graph, Operator

_DENSE = "FULLY_CONNECTED"
# The axis of each layer's kernel that counts its outputs.
_OUTPUT_AXES = {_DENSE: 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}
_LEAST_SCALE = 1e-8
_LARGEST_BIAS = 2**30  # The sums of products need the rest of int32.


class _Int8(NamedTuple):
    """A tensor whose number `q` stands for `scale * (q - zero point)`."""

    tensor: int
    scale: float


def to_int8(model: bytes, calibration: Calibration) -> Graph:
    """The graph, with scales that fit what the calibration's observations bring about."""
    graph = Graph(model)
    layers = _chosen_layers(graph, calibration)
    ends = {int(tensor) for each in layers for tensor in (each.inputs[0], each.outputs[0])}
    ranges = calibration.ranges(model, ends)
    twins: dict[int, _Int8] = {}

    def add_twin(tensor: int) -> int:
        low, high = ranges[tensor]
        scale = max((high - low) / 255, _LEAST_SCALE)
        twins[tensor] = _Int8(graph.tensor(graph.shape(tensor), "int8"), scale)
        graph.set_scales(twins[tensor].tensor, [scale], round(-128 - low / scale))
        return twins[tensor].tensor

    operators, graph.operators = graph.operators, []
    for operator in operators:
        if operator not in layers:
            graph.operators.append(operator)
            continue
        source, result = operator.inputs[0], operator.outputs[0]
        if source not in twins:
            graph.add("QUANTIZE", [source], add_twin(source))
        weights = _rounded_weights(graph, operator, twins[source].scale)
        operator.inputs, operator.outputs = [twins[source].tensor, *weights], [add_twin(result)]
        graph.operators.append(operator)
        graph.add("DEQUANTIZE", operator.outputs, result)  # Dropped if only int8 layers follow.
    return graph


def _chosen_layers(graph: Graph, calibration: Calibration) -> list[Operator]:
    """All but the dense layers that read the observation.

    A tensor has one scale, at which an angle beside a speed would lose most of its digits.
    """
    observed = {graph.inputs[name] for name in calibration.interface.observation.rows}
    layers = []
    for operator in graph.operators:
        kind, weights = graph.kind(operator), [each for each in operator.inputs[1:] if each >= 0]
        is_layer = kind in _OUTPUT_AXES and all(graph.value(each) is not None for each in weights)
        reads_observation = not observed.isdisjoint(operator.inputs)
        if reads_observation and not is_layer:  # Its result still counts as the observation.
            observed.update(operator.outputs)
        if is_layer and (kind != _DENSE or not reads_observation):
            layers.append(operator)
    if not layers:
        raise ValueError(
            "quantize: the policy has no layer to quantise. A dense layer that reads the "
            "observation itself stays float32."
        )
    return layers


def _rounded_weights(graph: Graph, layer: Operator, input_scale: float) -> list[int]:
    """The int8 kernel, with a scale for each output, and the int32 bias."""
    axis = _OUTPUT_AXES[graph.kind(layer)]
    kernel, *biases = (graph.value(each) for each in layer.inputs[1:] if each >= 0)
    assert kernel is not None
    kernel = np.moveaxis(kernel.astype(np.float64), axis, -1)
    bias = np.asarray(biases[0], np.float64) if biases else np.zeros(kernel.shape[-1])
    scales = np.abs(kernel).reshape(-1, len(bias)).max(axis=0) / 127
    scales = np.maximum(scales, np.abs(bias) / input_scale / _LARGEST_BIAS).clip(_LEAST_SCALE)
    rounded = np.moveaxis(np.round(kernel / scales), -1, axis).astype(np.int8)
    tensors = [
        graph.constant(rounded),
        graph.constant(np.round(bias / (scales * input_scale)).astype(np.int32)),
    ]
    graph.set_scales(tensors[0], scales.tolist(), axis=axis)
    graph.set_scales(tensors[1], (scales * input_scale).tolist())
    return tensors
