"""Data parallelism on `tf.distribute`. With no strategy, all of it is a no-op."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import graphs
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict

_Rows = TypeVar("_Rows", tf.Tensor, TensorDict)
_logger = logging.getLogger(__name__)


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

    def compile(self, function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
        """`function` as a graph that runs on every replica and returns the first's result.

        `tf.function` would spend a millisecond of each call on checking the arguments.
        """
        xla = xla and not self.distributed
        body = self._everywhere(function) if self.distributed else function
        traces: dict[Hashable, tuple[Nest, graphs.Concrete]] = {}

        def call(*arguments: Nest) -> Nest:
            leaves = [np.float32(x) if type(x) is float else x for x in tree.flatten(arguments)]
            arrays = [leaf for leaf in leaves if _is_array(leaf)]
            key = tuple([(tuple(x.shape), x.dtype) if _is_array(x) else x for x in leaves])
            if key in traces:
                structure, graph = traces[key]
                tree.assert_same_structure(structure, arguments, check_types=False)
                return graphs.run(graph, arrays)
            try:
                graph = _trace(body, arguments, leaves, xla)
                result = graphs.run(graph, arrays)
            except tf.errors.InvalidArgumentError as error:
                if not xla:
                    raise
                _logger.warning("Training without XLA: %s", error.message.splitlines()[0])
                graph = _trace(body, arguments, leaves, xla=False)
                result = graphs.run(graph, arrays)
            traces[key] = tree.map_structure(lambda _: None, arguments), graph
            return result

        return call

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        run, results = self._strategy.run, self._strategy.experimental_local_results
        return lambda *arguments: results(run(function, arguments))[0]

    def local_part(self, rows: _Rows) -> _Rows:
        """Inside `compile`: this replica's part of its worker's rows."""
        return rows if self._local == 1 else rows[_replica_id() % self._local :: self._local]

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


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, (np.ndarray, np.generic, tf.Tensor))


def _trace(
    function: Callable[..., Any], example: Nest, leaves: list[Any], xla: bool
) -> graphs.Concrete:
    """The graph for the example's structure, with arrays of these shapes; the rest is constant."""

    def flat_function(*tensors: tf.Tensor) -> Nest:
        given = iter(tensors)
        merged = [next(given) if _is_array(leaf) else leaf for leaf in leaves]
        return function(*tree.unflatten_as(example, merged))

    inputs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves if _is_array(leaf)]
    return graphs.trace(flat_function, inputs, jit_compile=xla)


def _all_gather(vector: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_gather(vector[None], axis=0)


def _replica_id() -> tf.Tensor:
    return tf.identity(tf.distribute.get_replica_context().replica_id_in_sync_group)
