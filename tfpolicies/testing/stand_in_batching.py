"""Merges concurrent requests into one batch, as TF Serving does with `--enable_batching`."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Hashable

import numpy as np

from tfpolicies.runtimes.interface import Arrays

# The server merges only what queues up under load. Waiting makes a small test merge too.
_WAIT_SECONDS = 0.005


class _Batch:
    def __init__(self) -> None:
        self.requests: list[Arrays] = []
        self.size = 0
        self.outputs: concurrent.futures.Future[Arrays] = concurrent.futures.Future()


class Batcher:
    """Runs the requests that arrive together as one, so that they also fail as one.

    Attributes:
        max_batch_size: The most rows in a batch, and so in a request.
    """

    def __init__(self, max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self._lock = threading.Lock()
        self._open: dict[Hashable, _Batch] = {}

    def run(
        self, queue: Hashable, inputs: Arrays, process: Callable[[list[Arrays]], Arrays]
    ) -> Arrays:
        """A request's own rows of what `process` gives for its batch, or what that raises."""
        size = len(next(iter(inputs.values())))
        with self._lock:
            batch = self._open.get(queue)
            if batch is None or batch.size + size > self.max_batch_size:
                batch = self._open[queue] = _Batch()
            start, leads = batch.size, not batch.requests
            batch.requests.append(inputs)
            batch.size += size
        if leads:
            time.sleep(_WAIT_SECONDS)
            with self._lock:
                if self._open.get(queue) is batch:
                    del self._open[queue]
            try:
                batch.outputs.set_result(process(batch.requests))
            except Exception as error:  # noqa: BLE001  Each request raises it below.
                batch.outputs.set_exception(error)
        return {name: rows[start : start + size] for name, rows in batch.outputs.result().items()}


def merge(requests: list[Arrays]) -> Arrays:
    """The requests' rows, in order. Raises `ValueError` if their shapes differ."""
    return {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
