"""The signatures for TF-Agents' clients. The importer's tests compare them with real ones."""

import tempfile

import grpc
import numpy as np
import tensorflow as tf
from absl.testing import absltest
from gymnasium import spaces
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import tfpolicies
from tfpolicies import networks
from tfpolicies.testing.stand_in import StandInServer


class PolicySaverTest(absltest.TestCase):
    def test_a_client_plays_an_episode(self):
        observed = {"x": spaces.Box(-9, 9, (2,)), "Room": spaces.Discrete(3)}
        policy = tfpolicies.ActorPolicy(observed, {"arm": spaces.Box(-1, 1)}, networks.Recurrent(3))
        base = self.enter_context(tempfile.TemporaryDirectory())
        tfpolicies.export(policy, base, tf_agents_signatures=True, mark_bad_rows=True)
        url = self.enter_context(StandInServer(base)).grpc_url.removeprefix("grpc://")
        channel = self.enter_context(grpc.insecure_channel(url, [("grpc.enable_http_proxy", 0)]))

        def call(signature, inputs):
            tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
            spec = {"name": "policy", "signature_name": signature}
            request = predict_pb2.PredictRequest(model_spec=spec, inputs=tensors)
            reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)
            return {name: tf.make_ndarray(each) for name, each in reply.outputs.items()}

        state, live = call("get_initial_state", {"batch_size": 2})["0"], None
        np.testing.assert_array_equal(state, np.zeros((2, 3), np.float32), strict=True)
        seen = {"x": np.float32([[1, 2], [3, -4]]), "Room": np.int64([0, 2])}
        request = {f"0/observation/{key}": rows for key, rows in seen.items()}
        request |= {"0/reward": [0.0, 1.0], "0/discount": [1.0, 1.0]}
        for step_type in np.int32([[0, 0], [1, 1], [2, 0]]):
            reply = call("action", request | {"0/step_type": step_type, "1/0": state})
            step = policy.act(seen, live, first=step_type == 0, deterministic=True)
            self.assertCountEqual(reply, ["action/arm", "state/0"])
            np.testing.assert_allclose(reply["action/arm"], step.action["arm"], atol=1e-6)
            state, live = reply["state/0"], step.state

        # These clients would not read the mark of a bad row.
        request["0/observation/x"] *= np.nan
        with self.assertRaisesRegex(grpc.RpcError, "finite"):
            call("action", request | {"0/step_type": step_type, "1/0": state})


if __name__ == "__main__":
    absltest.main()
