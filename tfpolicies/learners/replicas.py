"""Data parallelism on `tf.distribute`. With no strategy, all of it is a no-op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tree

from tfpolicies.learners.compiled_update import CompiledUpdate
from tfpolicies.specs import Nest
from tfpolicies.tensordict import TensorDict

_Rows = TypeVar("_Rows", tf.Tensor, TensorDict)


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
