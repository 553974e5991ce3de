"""What both of the stand-in's protocols share: its versions, and running and merging requests."""

import concurrent.futures
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import grpc
import numpy as np
import tensorflow as tf

from tfpolicies._system.files import PathLike
from tfpolicies.networks.saver_names import INITIAL_STATE
from tfpolicies.runtimes.interface import GREEDY, Arrays, Signature
from tfpolicies.runtimes.saved_model import checking, session, versions

Code = grpc.StatusCode

# The server merges only what queues up under load. Waiting makes a small test merge too.
_WAIT_SECONDS = 0.005


class Refusal(Exception):
    """A request's failure, with the status that TF Serving would give it."""

    def __init__(self, message: str, code: grpc.StatusCode = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class _Batch:
    def __init__(self) -> None:
        self.requests: list[Arrays] = []
        self.size = 0
        self.outputs: concurrent.futures.Future[Arrays] = concurrent.futures.Future()


class Batcher:
    """Runs the requests that arrive together as one, so that they also fail as one."""

    def __init__(self, max_batch_size: int) -> None:
        self._most_rows = max_batch_size
        self._lock = threading.Lock()
        self._open: dict[Hashable, _Batch] = {}

    def run(self, queue: Hashable, inputs: Arrays, process: Callable[[Arrays], Arrays]) -> Arrays:
        """A request's own rows of what `process` gives for its batch, or what that raises."""
        size = len(next(iter(inputs.values())))
        if size > self._most_rows:
            raise Refusal(
                f"Task size {size} is larger than maximum input batch size {self._most_rows}"
            )
        if not size:
            raise Refusal("The request has no rows: TF Serving would hang, and fail the next one.")
        with self._lock:
            batch = self._open.get(queue)
            if batch is None or batch.size + size > self._most_rows:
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
                batch.outputs.set_result(process(_merged(batch.requests)))
            except Exception as error:  # noqa: BLE001  Each request raises it below.
                batch.outputs.set_exception(error)
        return {name: rows[start : start + size] for name, rows in batch.outputs.result().items()}


class Servable(NamedTuple):
    """One loaded version."""

    version: int
    model: session.SessionModel
    batcher: Batcher | None

    def predict(self, name: str, inputs: Arrays, output_filter: Sequence[str] = ()) -> Arrays:
        """Checks a request as the server does, and runs it. Shapes are left to the graph."""
        name = name or GREEDY
        if name not in self.model.signatures:
            raise Refusal(f'Serving signature key "{name}" not found.', Code.FAILED_PRECONDITION)
        signature = self.model.signatures[name]
        _check_inputs(inputs, signature)
        if name == INITIAL_STATE and self.batcher is None:  # Its input is a scalar, if it has one.
            return self._run(name, inputs) if signature.outputs else {}
        _check_rows(inputs)
        if len(set(output_filter)) < len(output_filter):
            raise Refusal("duplicate output tensor alias")
        if unknown := set(output_filter) - set(signature.outputs):
            raise Refusal(f"output tensor alias not found in signature: {min(unknown)}")
        if self.batcher is None:
            outputs = self._run(name, inputs)
        else:
            outputs = self.batcher.run((self.version, name), inputs, lambda x: self._run(name, x))
        return {alias: outputs[alias] for alias in output_filter or outputs}

    def _run(self, name: str, inputs: Arrays) -> Arrays:
        try:
            outputs = self.model.run(name, inputs)
        except tf.errors.OpError as error:
            code = next(code for code in Code if code.value[0] == error.error_code)
            raise Refusal(error.message, code) from None
        sizes = {array.shape[:1] for array in (*inputs.values(), *outputs.values())}
        if len(sizes) > 1 and name != INITIAL_STATE:
            raise Refusal(
                "A batched output's 0th dimension does not match the inputs'",
                Code.FAILED_PRECONDITION,
            )
        return outputs


class ServedModel:
    """The versions of one model that are being served."""

    def __init__(
        self, directory: PathLike, model_name: str, all_versions: bool, batcher: Batcher | None
    ) -> None:
        newest = versions.find(directory)
        self._base, self._pin = versions.base_and_pin(directory)
        versions.warn_if_pattern(self._base)
        self._batcher = batcher
        self._name, self._all_versions = model_name, all_versions
        self._labels: dict[str, int] = {}
        self._lock = threading.Lock()
        self._failed: set[int] = set()
        # Loaded here, so that a broken export raises instead of being logged.
        version = max(self._wanted())
        self._loaded = {version: _load(version, newest, batcher)}

    def relabel(self, labels: dict[str, int]) -> None:
        versions.require_labelled(self._base, labels)
        for label in labels.keys() & self._labels.keys():
            if labels[label] != self._labels[label] and labels[label] not in self._refresh():
                raise ValueError(
                    f"labels: TF Serving moves {label!r} only to a version that it has loaded. "
                    f"Give version {labels[label]} a new label first."
                )
        self._labels = labels

    def available(self, name: str) -> list[int]:
        """The versions that would answer now."""
        return sorted(self._refresh()) if name == self._name else []

    def servable(self, name: str, version: int | None, label: str = "") -> Servable:
        """The version that a request asks for."""
        if not name:
            raise Refusal("ModelSpec has no name specified.")
        version = self._labels.get(label) if label else version
        if label and version is None:
            raise Refusal(f"Unrecognized servable version label: {label}")
        loaded = self._refresh() if name == self._name else {}
        chosen = max(loaded, default=-1) if version is None else version
        if chosen not in loaded:
            asked = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise Refusal(f"Servable not found for request: {asked}", Code.NOT_FOUND)
        return loaded[chosen]

    def _wanted(self) -> dict[int, pathlib.Path]:
        found = versions.under(self._base)
        if self._pin is not None or (self._labels and not self._all_versions):
            kept = {self._pin, *self._labels.values()}
            return {version: path for version, path in found.items() if version in kept}
        return found if self._all_versions else dict(list(found.items())[-1:])

    def _refresh(self) -> dict[int, Servable]:
        with self._lock:
            try:
                wanted = self._wanted()
            except OSError:  # The server, too, goes on when it cannot list its directory.
                return self._loaded
            loaded = {key: value for key, value in self._loaded.items() if key in wanted}
            for version in set(wanted) - set(loaded) - self._failed:
                try:
                    loaded[version] = _load(version, wanted[version], self._batcher)
                except (ValueError, OSError) as error:
                    self._failed.add(version)
                    logging.getLogger(__name__).warning("Version %d failed: %s", version, error)
            if loaded or not wanted:  # An old version stays until a newer one has loaded.
                self._loaded = loaded
            return self._loaded


def _load(version: int, path: pathlib.Path, batcher: Batcher | None) -> Servable:
    model = session.SessionModel(path)
    checking.check_ops(model.meta_graph.graph_def, may_draw=True)
    checking.replay_warmup(model)
    return Servable(version, model, batcher)


def _merged(requests: list[Arrays]) -> Arrays:
    try:
        return {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
    except ValueError:
        raise Refusal(
            "Tensors from different tasks have different shapes and padding is turned off.",
            Code.FAILED_PRECONDITION,
        ) from None


def _check_inputs(inputs: Arrays, signature: Signature) -> None:
    if set(inputs) != set(signature.inputs):
        extra = ",".join(sorted(set(inputs) - set(signature.inputs)))
        missing = ",".join(sorted(set(signature.inputs) - set(inputs)))
        raise Refusal(
            f"The inputs do not match the signature. Sent extra: {{{extra}}}. "
            f"Missing but required: {{{missing}}}."
        )
    for name, array in inputs.items():
        if array.dtype != signature.inputs[name].dtype:
            raise Refusal(
                f"Expects {name} to be {signature.inputs[name].dtype} but {array.dtype} is provided"
            )


def _check_rows(inputs: Arrays) -> None:
    if not inputs or not all(array.ndim for array in inputs.values()):
        raise Refusal("Batching Run() input tensors must have at least one dimension")
    if len({len(array) for array in inputs.values()}) > 1:
        raise Refusal("Batching Run() input tensors must have equal 0th-dimension size")
