"""The requests that TF Serving replays before it lets a new version take traffic."""

import pathlib
from collections.abc import Iterator, Mapping

import tensorflow as tf
from google.protobuf import message
from tensorflow_serving.apis import prediction_log_pb2

from tfpolicies.runtimes import versions
from tfpolicies.runtimes.interface import Arrays

_MOST_RECORDS = 1000  # The server refuses a version that has more.


def write(path: pathlib.Path, requests: Mapping[str, Arrays]) -> None:
    """Stores one request for each signature in the version at `path`."""
    with tf.io.TFRecordWriter(str(path / versions.WARMUP)) as writer:
        for signature, inputs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, array in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
            writer.write(log.SerializeToString(deterministic=True))


def read(path: pathlib.Path) -> Iterator[tuple[str, Arrays]]:
    """The stored signatures and inputs. The file is optional."""
    file = path / versions.WARMUP
    if not file.exists():
        return
    try:
        records = list(tf.data.TFRecordDataset(str(file.absolute())).as_numpy_iterator())
        logs = [prediction_log_pb2.PredictionLog.FromString(record) for record in records]
    except (tf.errors.DataLossError, message.DecodeError):
        raise ValueError(f"The export {path} is corrupt: cannot read {versions.WARMUP}.") from None
    if len(logs) > _MOST_RECORDS:
        raise ValueError(f"{file} has {len(logs)} requests; TF Serving takes {_MOST_RECORDS}.")
    for log in logs:
        request = log.predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        yield request.model_spec.signature_name or "serving_default", inputs
