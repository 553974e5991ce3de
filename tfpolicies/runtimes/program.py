"""One kind of call to a compiled policy, in LiteRT or else as a TensorFlow graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core import graphs
from tfpolicies.runtimes import lowering

Leaves = Sequence[np.ndarray]


class Program:
    """One kind of call: `function(leaves, noise, weights)` at fixed shapes. Not thread-safe."""

    def __init__(
        self, function: Callable[..., Any], leaves: Leaves, noise: np.ndarray, weights: Leaves
    ) -> None:
        self._function, self._leaves, self._noise = function, list(map(np.asarray, leaves)), noise
        self._graph: graphs.Concrete | None = None
        self._interpreter: lowering.Interpreter | None = None
        self._weights = weights

    def lower(self, constant_weights: bool) -> None:
        """Moves to LiteRT, which takes no empty tensors: those become constants."""
        count = len(self._leaves)
        arrays = [*self._leaves, self._noise, *self._weights]
        fed = range(count + 1 if constant_weights else len(arrays))
        names = {index: f"x{index}" for index in fed if arrays[index].size}
        empty: dict[int, np.ndarray] = {}

        def function(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            given = dict(zip(names, inputs, strict=True))
            every = [given.get(index, array) for index, array in enumerate(arrays)]
            outputs = self._function(every[:count], every[count], every[count + 1 :])
            for index, output in enumerate(outputs):
                if output.shape.num_elements() == 0:
                    empty[index] = np.zeros(output.shape, output.dtype.as_numpy_dtype)
            return {f"y{i:05}": output for i, output in enumerate(outputs) if i not in empty}

        specs = [lowering.spec_of(arrays[index], name) for index, name in names.items()]
        self._interpreter = lowering.interpreter_for(lowering.convert({"step": (function, specs)}))
        inputs, outputs = _slots(self._interpreter)
        slots = [inputs.get(f"x{index}") for index in range(len(arrays))]
        self._input_slots, self._weight_slots = slots[: count + 1], slots[count + 1 :]
        self._output_slots = [slot for _, slot in sorted(outputs.items())]
        self._empty = empty
        self.feed(self._weights)

    def trace(self) -> None:
        """Uses a TensorFlow graph."""
        count = len(self._leaves)
        specs = list(map(lowering.spec_of, (*self._leaves, self._noise, *self._weights)))
        self._graph = graphs.trace(
            lambda *x: self._function(x[:count], x[count], x[count + 1 :]), specs
        )

    def feed(self, weights: Leaves) -> None:
        """Acts with these weights from now on."""
        self._weights = weights
        if self._interpreter is not None:
            for slot, weight in zip(self._weight_slots, weights, strict=True):
                if slot is not None:
                    self._interpreter.set_tensor(slot, weight)

    def __call__(self, leaves: list[Any], random: np.random.Generator) -> Leaves:
        """The outputs; any noise that the function takes is drawn from `random`."""
        random.standard_normal(dtype=np.float32, out=self._noise)
        interpreter = self._interpreter
        if interpreter is None:
            tensors = graphs.run(self._graph, [*leaves, self._noise, *self._weights])
            return [each.numpy() for each in tensors]
        leaves.append(self._noise)
        for slot, array in zip(self._input_slots, leaves, strict=True):
            if slot is not None:
                interpreter.set_tensor(slot, array)
        try:
            interpreter.invoke()
        except RuntimeError as error:  # Its text repeats all earlier failures, so one line will do.
            cause = str(error).strip().splitlines()[0].partition("Node number")[0]
            raise ValueError(
                f"observation: a layer of the policy cannot take it: {cause}"
            ) from None
        outputs = list(map(interpreter.get_tensor, self._output_slots))
        for index, array in self._empty.items():
            outputs.insert(index, array)
        return outputs


def _slots(interpreter: lowering.Interpreter) -> tuple[dict[str, int], dict[str, int]]:
    """The tensor index of each named input, and of each named output."""
    runner = interpreter.get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    return {k: v["index"] for k, v in inputs.items()}, {k: v["index"] for k, v in outputs.items()}
