"""A learner's update as a graph that is cheap to call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import graphs
from tfpolicies.specs import Nest

# Up to this many numbers, copying an array costs less than making a tensor of it.
_LARGEST_JOINED = 16_384
_logger = logging.getLogger(__name__)


class CompiledUpdate:
    """Like `tf.function`, which would spend a millisecond of each call on checking arguments.

    It is traced for each set of shapes, and of values that are no arrays or floats. If XLA is
    asked for and cannot compile the function, it runs without, after a warning.
    """

    def __init__(self, function: Callable[..., Any], xla: bool) -> None:
        self._function, self._xla = function, xla
        self._traces: dict[Hashable, _Trace] = {}

    def __call__(self, *arguments: Nest) -> Nest:
        leaves = [np.float32(x) if type(x) is float else x for x in tree.flatten(arguments)]
        key = tuple([(tuple(x.shape), x.dtype) if _is_array(x) else x for x in leaves])
        if key in self._traces:
            tree.assert_same_structure(self._traces[key].structure, arguments, check_types=False)
            return self._traces[key](leaves)
        try:
            trace = _Trace(self._function, arguments, leaves, self._xla)
            result = trace(leaves)
        except tf.errors.InvalidArgumentError as error:
            if not self._xla:
                raise
            _logger.warning("Training without XLA: %s", error.message.splitlines()[0])
            trace = _Trace(self._function, arguments, leaves, xla=False)
            result = trace(leaves)
        self._traces[key] = trace
        return result


class _Trace:
    """The graph for one example's leaves. Its small float arrays travel as one vector."""

    def __init__(
        self, function: Callable[..., Any], example: Nest, leaves: list[Any], xla: bool
    ) -> None:
        self.structure = tree.map_structure(lambda _: None, example)
        arrays = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
        self._joined = [index for index in arrays if _is_small(leaves[index])]
        self._apart = sorted({*arrays} - {*self._joined})
        sizes = [leaves[index].size for index in self._joined]

        def flat_function(*inputs: tf.Tensor) -> Nest:
            given = dict(zip(self._apart, inputs))
            for index, part in zip(self._joined, tf.split(inputs[-1], sizes) if sizes else ()):
                given[index] = tf.reshape(part, leaves[index].shape)
            merged = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
            return function(*tree.unflatten_as(example, merged))

        specs = [tf.TensorSpec(each.shape, each.dtype) for each in self._inputs(leaves)]
        self._graph = graphs.trace(flat_function, specs, jit_compile=xla)

    def __call__(self, leaves: list[Any]) -> Nest:
        return graphs.run(self._graph, self._inputs(leaves))

    def _inputs(self, leaves: list[Any]) -> list[Any]:
        inputs = [leaves[index] for index in self._apart]
        if self._joined:
            inputs.append(np.concatenate([leaves[index] for index in self._joined], axis=None))
        return inputs


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, (np.ndarray, np.generic, tf.Tensor))


def _is_small(leaf: Any) -> bool:
    is_numpy = not isinstance(leaf, tf.Tensor)
    return is_numpy and leaf.dtype == np.float32 and 0 < leaf.size <= _LARGEST_JOINED
