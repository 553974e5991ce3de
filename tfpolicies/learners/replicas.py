"""Data parallelism on `tf.distribute`. With no strategy, all of it is a no-op."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies import tracing
from tfpolicies.specs import Nest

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

        Its arguments must have the same shapes at every call.
        """
        graphs: list[Callable[..., Any]] = []

        def call(*arguments: Any) -> Any:
            if graphs:
                return graphs[0](*arguments)
            if xla and not self.distributed:
                try:
                    graphs.append(_at_fixed_shapes(function, arguments, xla=True))
                    return graphs[0](*arguments)
                except tf.errors.InvalidArgumentError as error:
                    graphs.clear()
                    _logger.warning("Training without XLA: %s", error.message.splitlines()[0])
            body = self._everywhere(function) if self.distributed else function
            graphs.append(_at_fixed_shapes(body, arguments, xla=False))
            return graphs[0](*arguments)

        return call

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        run, results = self._strategy.run, self._strategy.experimental_local_results
        return lambda *arguments: results(run(function, arguments))[0]

    def share(self, rows: Nest) -> Nest:
        """Inside `compile`: this replica's part of its worker's rows."""
        if self._local == 1:
            return rows
        start = _replica_id() % self._local
        return tf.nest.map_structure(lambda leaf: leaf[start :: self._local], rows)

    def gather(self, rows: Nest) -> Nest:
        """All workers' arrays, of one shape, joined on axis 0 as float64."""
        if self.workers == 1:
            return rows

        def gather(leaf: np.ndarray) -> np.ndarray:
            # Each of a worker's replicas sends the same copy.
            copies = self._all_gather(leaf.astype(np.float64).ravel()).numpy()[:: self._local]
            return copies.reshape(self.workers * len(leaf), *leaf.shape[1:])

        return tf.nest.map_structure(gather, rows)


def total(values: Nest) -> Nest:
    """Inside `Replicas.compile`: the sum over all replicas."""
    if not tf.distribute.has_strategy():
        return values
    return tf.distribute.get_replica_context().all_reduce("sum", values)


def _at_fixed_shapes(function: Callable[..., Any], example: Any, xla: bool) -> Callable[..., Any]:
    """Traces once, and then skips `tf.function`'s argument checks, which cost a millisecond."""
    specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in tf.nest.flatten(example)]
    concrete = tf.function(
        lambda *leaves: function(*tf.nest.pack_sequence_as(example, leaves)),
        autograph=False,
        jit_compile=xla,
    ).get_concrete_function(*specs)
    return lambda *arguments: tracing.run(concrete, tf.nest.flatten(arguments))


def _all_gather(vector: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_gather(vector[None], axis=0)


def _replica_id() -> tf.Tensor:
    return tf.identity(tf.distribute.get_replica_context().replica_id_in_sync_group)
