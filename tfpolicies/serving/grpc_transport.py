"""Calls TF Serving's gRPC API through its official stubs."""

import pathlib
from typing import Any

import grpc
import tensorflow as tf
from google.protobuf.message import Message
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    model_pb2,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tfpolicies._system import forks
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.saved_model.metadata import SignatureDefs
from tfpolicies.serving.transport import Busy, Endpoint, NotFound, Reply

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: ValueError,
    grpc.StatusCode.FAILED_PRECONDITION: ValueError,
    grpc.StatusCode.OUT_OF_RANGE: ValueError,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Busy,
    grpc.StatusCode.UNAUTHENTICATED: PermissionError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionError,
    grpc.StatusCode.UNAVAILABLE: ConnectionError,
    grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # Straight to the server, as over REST.
    # By default a failed channel waits from one second to two minutes before it reconnects,
    # and shares that wait with new channels, so retries would fail without reaching the server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
]


class GrpcTransport:
    """A `Transport` over one channel."""

    def __init__(self, endpoint: Endpoint) -> None:
        forks.require_own_grpc()
        url, model_name, version, label, headers, ca_file = endpoint
        self._metadata = [(name.lower(), value) for name, value in headers.items()]
        if url.scheme == "grpcs":
            roots = None if ca_file is None else pathlib.Path(ca_file).read_bytes()
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = grpc.secure_channel(url.netloc, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(url.netloc, _OPTIONS)
        forks.grpc_users.add(self)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._model = model_pb2.ModelSpec(name=model_name, version_label=label)
        if version is not None:
            self._model.version.value = version

    def signature_defs(self, timeout: float) -> SignatureDefs:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._model, metadata_field=["signature_def"]
        )
        reply = self._call(self._stub.GetModelMetadata, request, timeout)
        found = get_model_metadata_pb2.SignatureDefMap()
        reply.metadata["signature_def"].Unpack(found)
        return dict(found.signature_def)

    def version_to_pin(self, timeout: float) -> int | None:
        return None

    def predict(self, signature: str, inputs: Arrays, version: int | None, timeout: float) -> Reply:
        tensors = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
        request = predict_pb2.PredictRequest(model_spec=self._model, inputs=tensors)
        request.model_spec.signature_name = signature
        if version is not None:
            request.model_spec.version.value = version
        reply = self._call(self._stub.Predict, request, timeout)
        if reply.model_spec.HasField("version"):
            version = reply.model_spec.version.value
        return Reply({name: tf.make_ndarray(each) for name, each in reply.outputs.items()}, version)

    def after_fork(self) -> None:
        forks.require_own_grpc()

    def close(self) -> None:
        forks.grpc_users.discard(self)
        self._channel.close()

    def _call(self, method: grpc.UnaryUnaryMultiCallable, request: Message, timeout: float) -> Any:
        try:
            return method(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            kind = _ERRORS.get(error.code(), RuntimeError)
            if kind is Busy and "larger than max" in error.details():  # Waiting does not help.
                kind = RuntimeError
            raise kind(error.details()) from None
