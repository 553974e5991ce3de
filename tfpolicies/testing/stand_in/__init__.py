"""A test double for TF Serving."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from tfpolicies._system import checks
from tfpolicies._system.files import PathLike
from tfpolicies.runtimes.saved_model import versions
from tfpolicies.testing.stand_in import grpc_api, rest_api
from tfpolicies.testing.stand_in.model import Batcher, ServedModel

_LOOPBACK = "127.0.0.1"


class StandInServer:
    """Serves an export on loopback, for tests. It is not TF Serving, and not for production.

    It runs the export in a Session behind the official gRPC `Predict` and `GetModelMetadata`
    methods and the REST predict, metadata and status routes. It rejects the inputs that TF
    Serving rejects, though not always in the same words.

        with StandInServer(base_dir) as server:
            policy = tfpolicies.RemotePolicy(server.rest_url, "policy")

    It differs from TF Serving in these ways:

    - It looks for new versions at each request, where TF Serving polls each second.
    - It skips a version that is broken or fails its checksums. TF Serving reads no checksums, and
      a broken version holds back a later good one for five minutes.
    - It merges the requests that arrive within 5 ms, and its queue is never full.
    - It refuses inputs without a common batch axis even when it does not batch.
    - It reads float64 from JSON exactly, where TF Serving may be off in the last place.
    - It takes no gzip or chunked bodies, and lacks gRPC's `GetModelStatus`.

    Args:
        directory: A base directory, or one version.
        model_name: The name to serve it under.
        rest_port: The port for REST. Default: any free one.
        grpc_port: The port for gRPC. Default: any free one.
        all_versions: Serve every version. By default, as in TF Serving, only the newest.
        labels: The version of each label. As with `model_config`, those are then the ones served.
        batching: As `--enable_batching`: concurrent requests run as one batch, and one bad row
            fails them all.
        max_batch_size: With `batching`, the most rows in a request. The default is TF Serving's.
        grpc_threads: Further concurrent gRPC calls are refused with `RESOURCE_EXHAUSTED`.
            Default: four for each core, as in TF Serving.

    Attributes:
        rest_url: Such as `http://127.0.0.1:8501`.
        grpc_url: Such as `grpc://127.0.0.1:8500`.
    """

    def __init__(
        self,
        directory: PathLike,
        model_name: str = "policy",
        *,
        rest_port: int = 0,
        grpc_port: int = 0,
        all_versions: bool = False,
        labels: Mapping[str, int] | None = None,
        batching: bool = False,
        max_batch_size: int = 1000,
        grpc_threads: int | None = None,
    ) -> None:
        versions.require_model_name(model_name)
        rest_port = checks.integer(rest_port, "rest_port", least=0, most=65535)
        grpc_port = checks.integer(grpc_port, "grpc_port", least=0, most=65535)
        max_batch_size = checks.integer(max_batch_size, "max_batch_size")
        threads = 4 * (os.cpu_count() or 1) if grpc_threads is None else grpc_threads
        threads = checks.integer(threads, "grpc_threads")
        batcher = Batcher(max_batch_size) if batching else None
        self._served = served = ServedModel(directory, model_name, all_versions, batcher)
        self.relabel({} if labels is None else labels)
        with contextlib.ExitStack() as stack:
            rest_port = stack.enter_context(rest_api.serving(served, _LOOPBACK, rest_port))
            grpc_port = stack.enter_context(grpc_api.serving(served, _LOOPBACK, grpc_port, threads))
            self._running = stack.pop_all()
        self.rest_url = f"http://{_LOOPBACK}:{rest_port}"
        self.grpc_url = f"grpc://{_LOOPBACK}:{grpc_port}"

    def relabel(self, labels: Mapping[str, int]) -> None:
        """Replaces the version labels, as a new model config does."""
        self._served.relabel(versions.checked_labels(labels))

    def close(self) -> None:
        """Stops serving and frees the ports. Leaving a `with` block does the same."""
        self._running.close()

    def __enter__(self) -> StandInServer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
