"""Makes the dense and convolutional layers of a LiteRT file int8, and leaves the rest as it is.

The converter's own quantiser spreads a scale across neighbouring operations even where they are to
stay float. A mask's -3e38 then rounds all logits to zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfpolicies.runtimes.interface import GREEDY, Arrays
from tfpolicies.runtimes.litert import converter
from tfpolicies.runtimes.litert.flatbuffer import Graph, Operator
from tfpolicies.runtimes.step import NamedStep
from tfpolicies.specs import Nest

_DENSE = "FULLY_CONNECTED"
# The axis of each layer's kernel that counts its outputs.
_OUTPUT_AXES = {_DENSE: 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}
_LEAST_SCALE = 1e-8
_LARGEST_BIAS = 2**30  # The sums of products need the rest of int32.


class _Int8(NamedTuple):
    """A tensor whose number `q` stands for `scale * (q - zero point)`."""

    tensor: int
    scale: float


class Calibration:
    """The user's observations, as batches. With a state, each row of a batch plays a stretch."""

    def __init__(self, step: NamedStep, observations: Nest, batch_size: int) -> None:
        self.interface, self._start = step.interface, step.interface.example(batch_size)
        part = step.interface.observation
        try:
            leaves, batch = part.arrays(observations)
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize: expected a batch of observations; {error}") from None
        count = int(np.prod(batch))
        if not batch or count < batch_size:
            raise ValueError(
                f"quantize: expected a batch of at least {batch_size} observations, got the batch "
                f"shape {batch}."
            )
        rows = {
            name: leaf.reshape(count, *part.rows[name].shape)
            for name, leaf in part.by_name(leaves).items()
        }
        step.find_rules().require(rows, part)
        turns = np.arange(count - count % batch_size).reshape(batch_size, -1).T
        self._batches = [{name: leaf[turn] for name, leaf in rows.items()} for turn in turns]

    def ranges(self, model: bytes, tensors: Collection[int]) -> dict[int, tuple[float, float]]:
        """The lowest and the highest number that each tensor holds, with 0 between them."""
        interpreter = converter.interpreter_for(model, keep_tensors=True)
        found = dict.fromkeys(tensors, (0.0, 0.0))

        def look() -> None:
            for tensor, (low, high) in found.items():
                values = interpreter.get_tensor(tensor)
                if not np.isfinite(values).all():
                    raise ValueError(
                        "quantize: a layer gives NaN or infinity on these observations."
                    )
                found[tensor] = min(low, float(values.min())), max(high, float(values.max()))

        self._play(interpreter, look)
        return found

    def drift(self, exact: bytes, rounded: bytes) -> dict[str, dict[str, float]]:
        """How far each action tensor of one file is from the other's."""
        plays = [self._play(converter.interpreter_for(model)) for model in (exact, rounded)]
        found = {}
        for name, spec in self.interface.action.tensor_specs.items():
            before, after = (np.array([each[name] for each in play], float) for play in plays)
            gaps = np.abs(after - before)
            if spec.is_continuous:
                found[name] = {"mean": float(gaps.mean()), "max": float(gaps.max())}
            else:
                found[name] = {"changed": float((gaps > 0).mean())}
        return found

    def _play(
        self, interpreter: converter.Interpreter, after_each: Callable[[], None] = lambda: None
    ) -> list[Arrays]:
        """The outputs for each batch, going on from the file's own state."""
        run, memory, replies = converter.runtime(interpreter), self._start, []
        for batch in self._batches:
            replies.append(run(GREEDY, memory | batch))
            after_each()
            memory = {**replies[-1], "first": np.zeros_like(memory["first"])}
        return replies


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
        inputs = [twins[source].tensor, *_rounded_weights(graph, operator, twins[source].scale)]
        output = add_twin(result)
        if graph.kind(operator) == _DENSE:
            _add_as_convolution(graph, operator, inputs, output)
        else:
            operator.inputs, operator.outputs = inputs, [output]
            graph.operators.append(operator)
        graph.add("DEQUANTIZE", [output], result)  # Dropped if only int8 layers follow.
    return graph


def _add_as_convolution(graph: Graph, dense: Operator, inputs: list[int], output: int) -> None:
    """Writes a dense layer as a 1 x 1 convolution, which has the same arithmetic.

    Micro's dense layer has had a scale for each output only since September 2024. Before that it
    refused them, or took the first for all; its convolution has always had them.
    """
    (source, kernel, bias), options = inputs, schema.Conv2DOptionsT()
    options.strideH = options.strideW = 1
    options.fusedActivationFunction = dense.builtinOptions.fusedActivationFunction
    width, depth = graph.shape(kernel)
    graph.tensors[kernel].shape = [width, 1, 1, depth]
    count = math.prod(graph.shape(source)) // depth
    pixels = graph.tensor([count, 1, 1, width], "int8")
    graph.tensors[pixels].quantization = graph.tensors[output].quantization
    source = graph.reshaped(source, [count, 1, 1, depth])
    graph.add("CONV_2D", [source, kernel, bias], pixels, options)
    graph.reshaped(pixels, graph.shape(output), output)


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
