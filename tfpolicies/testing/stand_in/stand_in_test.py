"""TF Serving's rules, on a hand-made model. They run on the real server too, if it is on PATH."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import types
import unittest

import grpc
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tfpolicies.testing.stand_in import StandInServer

_REAL_SERVER = shutil.which("tensorflow_model_server")
_MIXED = {"n": [1], "flag": [True], "pixel": [2]}


def _save(path, factor=2.0, jit_compile=False):
    module = tf.Module()
    module.factor = tf.Variable(factor)
    scale = tf.function(lambda x: {"y": module.factor * x}, jit_compile=jit_compile)
    mixed = tf.function(lambda n, flag, pixel: {"next": n + 1, "not": ~flag, "same": pixel})
    half = tf.function(lambda x: {"y": x})
    vectors = lambda *dtypes: [tf.TensorSpec([None], dtype) for dtype in dtypes]
    signatures = {
        "serving_default": scale.get_concrete_function(tf.TensorSpec([None, 2])),
        "mixed": mixed.get_concrete_function(*vectors(tf.int64, tf.bool, tf.uint8)),
        "half": half.get_concrete_function(*vectors(tf.float16)),
    }
    tf.saved_model.save(module, path, signatures)


def _request(server, route, body=None):
    address = server.rest_url.removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request("GET" if body is None else "POST", f"/v1/models/{route}", text)
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def _real_server(base):
    with socket.socket() as rest, socket.socket() as other:
        ports = [free.bind(("127.0.0.1", 0)) or free.getsockname()[1] for free in (rest, other)]
    flags = [f"--rest_api_port={ports[0]}", f"--port={ports[1]}", "--enable_batching=true"]
    flags += ["--model_name=policy", f"--model_base_path={base}"]
    server = types.SimpleNamespace(
        rest_url=f"http://127.0.0.1:{ports[0]}", grpc_url=f"grpc://127.0.0.1:{ports[1]}"
    )
    with subprocess.Popen([_REAL_SERVER, *flags]) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(ConnectionError):
                    _request(server, "policy")
                    break
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


class _Rules(parameterized.TestCase):
    start = None

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        base = stack.enter_context(tempfile.TemporaryDirectory())
        _save(os.path.join(base, "1"), 5.0)
        _save(os.path.join(base, "2"))
        cls.server = stack.enter_context(cls.start(base))

    def grpc_predict(self, signature, inputs, output_filter=()):
        request = predict_pb2.PredictRequest(
            model_spec={"name": "policy", "signature_name": signature},
            inputs={name: tf.make_tensor_proto(value) for name, value in inputs.items()},
            output_filter=output_filter,
        )
        address = self.server.grpc_url.removeprefix("grpc://")
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60)

    @parameterized.parameters(
        ({"instances": [[0.1, 2]]}, {"predictions": [[0.2, 4]]}),
        ({"instances": [{"x": [1, 2]}, {"x": [3, 4]}]}, {"predictions": [[2, 4], [6, 8]]}),
        ({"inputs": [[1, float("-inf")]]}, {"outputs": [[2, float("-inf")]]}),
        ({"inputs": {"x": [[1, 2]], "ignored": 0}}, {"outputs": [[2, 4]]}),
        (
            {"signature_name": "mixed", "instances": [{"n": 2**60, "flag": True, "pixel": 257}]},
            {"predictions": [{"next": 2**60 + 1, "not": False, "same": 1}]},
        ),
        (
            {"signature_name": "mixed", "inputs": _MIXED},
            {"outputs": {"next": [2], "not": [False], "same": [2]}},
        ),
    )
    def test_rest_accepts(self, body, reply):
        self.assertEqual(_request(self.server, "policy:predict", body), (200, reply))

    @parameterized.parameters(
        *(
            (body,)
            for body in (
                "{",
                "[]",
                {},
                {"instances": []},
                {"instances": [[1, 2]], "inputs": [[1, 2]]},
                {"instances": [[1, 2], [3]]},
                {"instances": [[1, [2]]]},
                {"instances": [["1", 2]]},
                {"instances": [[True, 2]]},
                {"instances": [[None, 2]]},
                {"instances": [{"x": [1, 2], "extra": 0}]},
                {"instances": [{"x": [1, 2]}, [1, 2]]},
                {"inputs": {"z": [[1, 2]]}},
                {"inputs": 1},
                {"signature_name": "other", "inputs": [[1, 2]]},
                {"signature_name": 1, "inputs": [[1, 2]]},
                {"signature_name": "mixed", "instances": [1]},
                {"signature_name": "mixed", "inputs": [1]},
                {"signature_name": "mixed", "inputs": {**_MIXED, "n": [1.0]}},
                {"signature_name": "mixed", "inputs": {**_MIXED, "n": [2**63]}},
                {"signature_name": "mixed", "inputs": {**_MIXED, "flag": [1]}},
                {"signature_name": "mixed", "inputs": {**_MIXED, "flag": True}},
                {"signature_name": "mixed", "inputs": {**_MIXED, "n": [1, 2]}},
            )
        )
    )
    def test_rest_rejects(self, body):
        status, reply = _request(self.server, "policy:predict", body)
        self.assertEqual((status, list(reply)), (400, ["error"]))

    def test_rest_cannot_carry_float16(self):
        body = {"signature_name": "half", "inputs": [1.0]}
        self.assertEqual(_request(self.server, "policy:predict", body)[0], 501)

    def test_routes(self):
        status, reply = _request(self.server, "policy/versions/2/metadata")
        self.assertEqual((status, reply["model_spec"]["version"]), (200, "2"))
        x = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
        self.assertEqual(x["dtype"], "DT_FLOAT")
        self.assertEqual([axis["size"] for axis in x["tensor_shape"]["dim"]], ["-1", "2"])
        (state,) = _request(self.server, "policy")[1]["model_version_status"]
        self.assertEqual((state["version"], state["state"]), ("2", "AVAILABLE"))
        for route in ("other", "other/metadata", "policy/versions/1/metadata"):
            self.assertEqual(_request(self.server, route)[0], 404)
        self.assertEqual(_request(self.server, "policy:predict")[0], 400)

    def test_grpc_accepts(self):
        reply = self.grpc_predict("", {"x": np.float32([[1, 2]])})
        self.assertEqual(list(reply.outputs["y"].float_val), [2, 4])
        self.assertEqual(reply.model_spec.version.value, 2)
        inputs = {"n": np.int64([1]), "flag": np.array([True]), "pixel": np.uint8([3])}
        self.assertEqual(list(self.grpc_predict("mixed", inputs, ["not"]).outputs), ["not"])

    @parameterized.parameters(
        ("", {}, (), "INVALID_ARGUMENT"),
        ("", {"x": np.float64([[1, 2]])}, (), "INVALID_ARGUMENT"),
        ("", {"x": np.float32([[1, 2]]), "z": np.float32([1])}, (), "INVALID_ARGUMENT"),
        ("", {"x": np.float32([[1, 2]])}, ("z",), "INVALID_ARGUMENT"),
        ("other", {"x": np.float32([[1, 2]])}, (), "FAILED_PRECONDITION"),
    )
    def test_grpc_rejects(self, signature, inputs, output_filter, code):
        with self.assertRaises(grpc.RpcError) as caught:
            self.grpc_predict(signature, inputs, output_filter)
        self.assertEqual(caught.exception.code().name, code)


class StandInRulesTest(_Rules):
    start = StandInServer


@unittest.skipUnless(_REAL_SERVER, "tensorflow_model_server is not on PATH")
class RealServerRulesTest(_Rules):
    start = staticmethod(_real_server)


del _Rules


class StandInTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.base = self.enter_context(tempfile.TemporaryDirectory())

    def test_follows_new_versions_but_not_broken_ones(self):
        _save(os.path.join(self.base, "1"))
        server = self.enter_context(StandInServer(self.base))
        pinned = self.enter_context(StandInServer(os.path.join(self.base, "1")))
        ask = lambda where: _request(where, "policy:predict", {"inputs": [[1, 1]]})[1]["outputs"]
        os.mkdir(os.path.join(self.base, "2"))
        with self.assertLogs("tfpolicies", "WARNING"):
            self.assertEqual(ask(server), [[2, 2]])
        _save(os.path.join(self.base, "3"), 3.0)
        self.assertEqual((ask(server), ask(pinned)), ([[3, 3]], [[2, 2]]))

    def test_refuses_xla(self):
        _save(os.path.join(self.base, "1"), jit_compile=True)
        self.assertRaisesRegex(ValueError, "XLA", StandInServer, self.base)

    def test_listens_on_loopback_and_reports_a_busy_port(self):
        _save(os.path.join(self.base, "1"))
        server = self.enter_context(StandInServer(self.base))
        for option, url in (("rest_port", server.rest_url), ("grpc_port", server.grpc_url)):
            self.assertRegex(url, r"://127\.0\.0\.1:")
            with self.assertRaisesRegex(OSError, "Cannot serve"):
                StandInServer(self.base, **{option: int(url.rpartition(":")[2])})


if __name__ == "__main__":
    absltest.main()
