"""The stand-in's gRPC service."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

import grpc
import tensorflow as tf
from google.protobuf.message import Message
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from tfpolicies._system import forks
from tfpolicies.specs import Array
from tfpolicies.testing.stand_in.model import Refusal, Servable, ServedModel

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),  # Else a port that is in use would be shared without a word.
]
_FIELDS = {
    "bool": "bool_val",
    "float16": "half_val",
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
}


@contextlib.contextmanager
def serving(model: ServedModel, host: str, port: int, threads: int) -> Iterator[int]:
    """Serves until the block ends, and yields the port. Calls beyond `threads` are refused."""
    forks.require_own_grpc()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        server = grpc.server(pool, options=_OPTIONS, maximum_concurrent_rpcs=threads)
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(_Service(model), server)
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise OSError(f"Cannot serve gRPC on {host}:{port}: the port is not free.") from None
        server.start()
        forks.grpc_users.add(server)
        try:
            yield port
        finally:
            server.stop(grace=1).wait()
            forks.grpc_users.discard(server)


class _Service(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def Predict(self, request: Message, context: grpc.ServicerContext) -> Message:
        reply = predict_pb2.PredictResponse()
        signature = request.model_spec.signature_name or "serving_default"
        with _aborting(context):
            servable = self._servable(request, reply)
            inputs = {name: _array(name, tensor) for name, tensor in request.inputs.items()}
            outputs = servable.predict(signature, inputs, request.output_filter)
        reply.model_spec.signature_name = signature
        for name, array in outputs.items():
            _fill(reply.outputs[name], array)
        return reply

    def GetModelMetadata(self, request: Message, context: grpc.ServicerContext) -> Message:
        reply = get_model_metadata_pb2.GetModelMetadataResponse()
        with _aborting(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise Refusal("metadata_field must be 'signature_def'")
            found = self._servable(request, reply).model.meta_graph.signature_def
        reply.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=found)
        )
        return reply

    def _servable(self, request: Message, reply: Message) -> Servable:
        if not request.HasField("model_spec"):
            raise Refusal("Missing ModelSpec")
        spec = request.model_spec
        version = spec.version.value if spec.HasField("version") else None
        servable = self._model.servable(spec.name, version, spec.version_label)
        reply.model_spec.name = spec.name
        reply.model_spec.version.value = servable.version
        return servable


@contextlib.contextmanager
def _aborting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        context.abort(refusal.code, str(refusal)[:1024])  # The server cuts it there too.


def _array(name: str, tensor: Message) -> Array:
    try:
        return tf.make_ndarray(tensor)
    except (ValueError, TypeError, OverflowError):
        raise Refusal(f"tensor parsing error: {name}") from None


def _fill(tensor: Message, array: Array) -> None:
    """As the server does by default: in the typed field, not in `tensor_content`."""
    tensor.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    tensor.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    values = array.view("uint16") if array.dtype == "float16" else array
    getattr(tensor, _FIELDS.get(array.dtype.name, "int_val")).extend(values.ravel().tolist())
