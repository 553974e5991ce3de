"""Runs an update as a graph, on every replica of a `tf.distribute` strategy if there is one."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import calls
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict

# Up to this many numbers, copying an array costs less than making a tensor of it.
_LARGEST_JOINED = 16_384
_logger = logging.getLogger(__name__)
_Rows = TypeVar("_Rows", tf.Tensor, TensorDict)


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
        self._graph = calls.Graph(flat_function, specs, jit_compile=xla)

    def __call__(self, leaves: list[Any]) -> Nest:
        return self._graph(self._inputs(leaves))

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


class Replicas:
    """The strategy in whose scope this was made.

    Attributes:
        distributed: Whether there is a strategy.
        workers: The number of processes.
        worker: This one's number; 0 is the chief.
    """

    def __init__(self) -> None:
        self._strategy = strategy = tf.distribute.get_strategy()
        self.distributed = tf.distribute.has_strategy()
        self.workers, self.worker, self._local = 1, 0, 1
        if self.distributed:
            self._local = len(strategy.extended.worker_devices)
            self.workers = strategy.num_replicas_in_sync // self._local
            self.worker = int(self.compile(_replica_id, xla=False)()) // self._local
            # Traced once: `strategy.gather` would trace anew at every call.
            vector = [tf.TensorSpec([None], tf.float64)]
            self._all_gather = tf.function(self._everywhere(_all_gather), vector, autograph=False)

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """A context for making variables, also after the user has left the strategy's own."""
        return self._strategy.scope() if self.distributed else contextlib.nullcontext()

    def compile(self, function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
        """`function` as a graph that runs on every replica and returns the first's result."""
        if self.distributed:
            return CompiledUpdate(self._everywhere(function), xla=False)
        return CompiledUpdate(function, xla)

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        run, results = self._strategy.run, self._strategy.experimental_local_results
        return lambda *arguments: results(run(function, arguments))[0]

    def local_part(self, rows: _Rows) -> _Rows:
        """Inside `compile`: this replica's part of its worker's rows."""
        return rows if self._local == 1 else rows[_replica_id() % self._local :: self._local]

    def join_parts(self, part: tf.Tensor, size: int) -> tf.Tensor:
        """Inside `compile`: this worker's `size` rows, from what each `local_part` became."""
        if self._local == 1:
            return part
        places = self.local_part(tf.range(size)) + self.worker * size
        everyone = total(tf.math.unsorted_segment_sum(part, places, size * self.workers))
        return everyone[self.worker * size : (self.worker + 1) * size]

    def gather(self, rows: Nest) -> Nest:
        """All workers' arrays, of one shape, joined on axis 0 as float64."""
        if self.workers == 1:
            return rows

        def gather(leaf: np.ndarray) -> np.ndarray:
            # Each of a worker's replicas sends the same copy.
            copies = self._all_gather(leaf.astype(np.float64).ravel()).numpy()[:: self._local]
            return copies.reshape(self.workers * len(leaf), *leaf.shape[1:])

        return tree.map_structure(gather, rows)


def count() -> int:
    """Inside `Replicas.compile`: the number of replicas on all workers."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def part_of(losses: list[tf.Tensor]) -> tf.Tensor | float:
    """This replica's part of the layers' own losses, which every replica computes."""
    return sum(tf.cast(each, tf.float32) for each in losses) / count()


def total(values: Nest) -> Nest:
    """Inside `Replicas.compile`: the sum over all replicas."""
    if not tf.distribute.has_strategy():
        return values
    return tf.distribute.get_replica_context().all_reduce("sum", values)


def _all_gather(vector: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_gather(vector[None], axis=0)


def _replica_id() -> tf.Tensor:
    return tf.identity(tf.distribute.get_replica_context().replica_id_in_sync_group)
