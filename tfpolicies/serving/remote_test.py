"""Runs against the stand-in, and against `tensorflow_model_server` where that is on PATH."""

import concurrent.futures
import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from unittest import mock

import hypothesis
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies as st

import tfpolicies
from tfpolicies import networks, serving
from tfpolicies.serving import grpc_transport, rest_transport
from tfpolicies.specs import Spec
from tfpolicies.testing.stand_in import StandInServer

_PROTOCOLS = ("rest_url", "grpc_url")
_REAL_SERVER = shutil.which("tensorflow_model_server")
_scratch = _masked = None


_AWKWARD_SPEC = {
    "": Spec((), np.float16),
    "_x": Spec((2,), np.uint16),
    "a": {"b": Spec((), np.uint64), "0": Spec((1,), bool)},
    "a b/é": {-1: Spec((), np.int8, -5, 5, "discrete"), 7: Spec((2, 1), np.float64)},
    "a_b": (Spec((), np.uint8), (), {}, Spec((0, 3)), Spec((), np.int64)),
}
_AWKWARD = {
    "": np.float16(0.1),
    "_x": np.uint16([0, 65535]),
    "a": {"b": np.uint64(2**64 - 1), "0": np.array([True])},
    "a b/é": {-1: np.int8(-5), 7: np.float32([[1 / 3], [-3e38]]).astype(np.float64)},
    "a_b": (np.uint8(255), (), {}, np.zeros((0, 3), np.float32), np.int64(1 - 2**63)),
}


class _Echo(tfpolicies.Policy):
    """Returns its observation, through every awkward key, dtype and shape, with a fixed score."""

    def __init__(self, score):
        super().__init__()
        self.score = score
        state = (), {"steps": Spec((), np.int32)}
        self.set_specs(_AWKWARD_SPEC, _AWKWARD_SPEC, state, info_space={"none": ()})

    def pure_step(self, rows, noise):
        state = (), {"steps": rows.state[1]["steps"] + 1}
        scores = tf.fill([rows.size], self.score)
        return tfpolicies.Step(rows.observation, scores, state, {"none": ()})

    def pure_distribution(self, rows):
        step = self.pure_step(rows, None)
        scorer = mock.Mock(score=lambda _: step.log_prob, leaves=lambda: tree.flatten(step.action))
        return scorer, step.state


def setUpModule():
    global _scratch, _masked
    _scratch = tempfile.mkdtemp()
    _masked = tfpolicies.ActorPolicy(
        {"x": spaces.Box(-9, 9, (3,)), "action_mask": {"gear": spaces.MultiBinary(3)}},
        {"arm": spaces.Box(-1, 1, (2,)), "gear": spaces.Discrete(3)},
        torso=networks.Recurrent(4),
    )
    tfpolicies.export(_masked, _base("masked"))
    tfpolicies.export(_Echo(-1.0), _base("echo"))
    tfpolicies.export(_Echo(-2.0), _base("echo"))


def tearDownModule():
    shutil.rmtree(_scratch)


def _base(name):
    return os.path.join(_scratch, name)


def _observations(batch_size, seed=0):
    random = np.random.default_rng(seed)
    mask = 1 - np.eye(3, dtype=np.int8)[random.integers(0, 3, batch_size)]
    return {"x": random.normal(size=(batch_size, 3)), "action_mask": {"gear": mask}}


def _assert_close(actual, expected, tolerance=1e-5):
    tree.assert_same_structure(actual, expected)
    for got, wanted in zip(tree.flatten(actual), map(np.asarray, tree.flatten(expected))):
        if tolerance:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


@contextlib.contextmanager
def _real_server(directory, name):
    with socket.socket() as rest, socket.socket() as grpc:
        ports = [free.bind(("127.0.0.1", 0)) or free.getsockname()[1] for free in (rest, grpc)]
    config = f"{directory}.config"
    with open(config, "w") as file:
        file.write(serving.model_config({name: directory}, all_versions=True))
    flags = [f"--rest_api_port={ports[0]}", f"--port={ports[1]}", "--enable_batching=true"]
    with subprocess.Popen([_REAL_SERVER, *flags, f"--model_config_file={config}"]) as process:
        try:
            urls = dict(zip(_PROTOCOLS, map("{}://127.0.0.1:{}".format, ("http", "grpc"), ports)))
            # The ports open once the models have loaded, REST last.
            tfpolicies.RemotePolicy(urls["rest_url"], name, timeout=120, retries=100).close()
            yield mock.Mock(**urls)
        finally:
            process.terminate()


class _ServerCases(parameterized.TestCase):
    """What must hold on any server. Subclasses say how to start one."""

    start = None

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        cls.servers = {n: stack.enter_context(cls.start(_base(n), n)) for n in ("masked", "echo")}

    def connect(self, protocol, name, **options):
        url = getattr(self.servers[name], protocol)
        return self.enter_context(tfpolicies.RemotePolicy(url, name, **options))

    @parameterized.parameters(*_PROTOCOLS)
    def test_an_episode_matches_the_live_policy(self, protocol):
        remote = self.connect(protocol, "masked")
        state, live_state = remote.initial_state(3), None
        for t in range(6):
            observations, first = _observations(3, t), np.arange(3) == t - 2
            step = remote.act(observations, state, first=first, seed=t)
            live = _masked.act(observations, live_state, first=first, seed=t)
            _assert_close(step, live)
            _assert_close(
                remote.act(observations, state, first=first, deterministic=True)[:3],
                _masked.act(observations, state, first=first, deterministic=True)[:3],
            )
            scores = remote.log_probs(observations, step.action, state=state, first=first)
            _assert_close(scores, live.log_prob, 1e-4)
            state, live_state = step.state, live.state

    @parameterized.parameters(*_PROTOCOLS)
    def test_a_row_is_the_same_alone_shuffled_and_among_others(self, protocol):
        remote = self.connect(protocol, "masked")
        observations = _observations(8)
        seeds = np.random.default_rng(0).integers(-(2**63), 2**63, (8, 2))
        together = remote.act(observations, seed=seeds)
        take = lambda nest, rows: tree.map_structure(lambda leaf: leaf[rows], nest)

        def check(rows):
            step = remote.act(take(observations, rows), seed=seeds[rows])
            _assert_close(step, take(together, rows))

        settings = hypothesis.settings(
            derandomize=True, deadline=None, database=None, max_examples=20
        )
        settings(hypothesis.given(st.lists(st.integers(0, 7), max_size=12))(check))()
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(check, range(8)))

    @parameterized.parameters(*_PROTOCOLS)
    def test_awkward_keys_and_dtypes_round_trip(self, protocol):
        remote = self.connect(protocol, "echo")
        self.assertEqual(remote.action_spec, _AWKWARD_SPEC)
        step = remote.act(_AWKWARD, remote.act(_AWKWARD).state)
        _assert_close(step.action, _AWKWARD, 0)
        self.assertEqual((step.state, step.info), (((), {"steps": 2}), {"none": ()}))

    @parameterized.parameters(*_PROTOCOLS)
    def test_version_pinning(self, protocol):
        self.assertEqual(self.connect(protocol, "echo").act(_AWKWARD).log_prob, -2)
        self.assertEqual(self.connect(protocol, "echo", version=1).act(_AWKWARD).log_prob, -1)
        with self.assertRaisesRegex(ValueError, r"Servable not found.*Specific\(echo, 0\)"):
            self.connect(protocol, "echo", version=0)

    @parameterized.parameters(*_PROTOCOLS)
    def test_errors_carry_the_server_s_message(self, protocol):
        with self.assertRaisesRegex(ValueError, r"Servable not found.*Latest\(a/b é\)"):
            tfpolicies.RemotePolicy(getattr(self.servers["echo"], protocol), "a/b é")
        remote = self.connect(protocol, "masked")
        with self.assertRaisesRegex(ValueError, "Model 'masked' at .*mask"):
            remote.act({"x": [0, 0, 0], "action_mask": {"gear": [0, 0, 0]}})
        with self.assertRaisesRegex(ValueError, "observation/x"):
            remote.act({"x": [0, np.inf, 0], "action_mask": {"gear": [1, 1, 1]}})
        remote.act(_observations(1))


class StandInTest(_ServerCases):
    start = staticmethod(lambda directory, name: StandInServer(directory, name, all_versions=True))


@unittest.skipUnless(_REAL_SERVER, "tensorflow_model_server is not on PATH")
class RealServerTest(_ServerCases):
    start = staticmethod(_real_server)


del _ServerCases


class FailureTest(parameterized.TestCase):
    def scripted_server(self, *replies):
        """Gives each `(status, body)` in turn; returns its URL and the replies not yet given."""
        pending = list(replies)

        class Handler(http.server.BaseHTTPRequestHandler):
            log_message = mock.Mock()

            def do_GET(self):
                status, body = pending.pop(0)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", pending

    def test_retries_are_bounded(self):
        url, pending = self.scripted_server(*[(503, json.dumps({"error": "queue is full"}))] * 5)
        with self.assertRaisesRegex(ConnectionError, r"attempts: 3\): queue is full"):
            tfpolicies.RemotePolicy(url, "p", retries=2, timeout=60)
        self.assertLen(pending, 2)

    @parameterized.parameters(
        (400, '{"error": "no good"}', ValueError, "no good"),
        (500, "<html>oops</html>", RuntimeError, "HTTP 500: <html>oops"),
        (200, "<html>hello</html>", RuntimeError, "HTTP 200"),
        (200, "[]", RuntimeError, "not TF Serving's metadata"),
        (200, '{"metadata": {"signature_def": {}}}', ValueError, "not a tfpolicies export"),
    )
    def test_other_failures_are_not_retried(self, status, body, error, message):
        url, pending = self.scripted_server((status, body), (status, body))
        self.assertRaisesRegex(error, message, tfpolicies.RemotePolicy, url, "p")
        self.assertLen(pending, 1)

    def test_a_retry_repeats_the_seeds(self):
        server = self.enter_context(StandInServer(_base("masked")))
        remote = self.enter_context(tfpolicies.RemotePolicy(server.rest_url, "policy"))
        with mock.patch.object(
            rest_transport.RestTransport, "predict", side_effect=[ConnectionError, ValueError]
        ) as predict:
            self.assertRaises(ValueError, remote.act, _observations(2))
        np.testing.assert_array_equal(*(call.args[1]["seed"] for call in predict.call_args_list))

    @parameterized.parameters("http", "grpc")
    def test_a_silent_server_times_out(self, scheme):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        with self.assertRaisesRegex(TimeoutError, "within 0.05 s"):
            url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
            tfpolicies.RemotePolicy(url, "p", timeout=0.05)

    @parameterized.parameters(*_PROTOCOLS)
    def test_outlives_a_restart(self, protocol):
        with StandInServer(_base("echo")) as server:
            url = getattr(server, protocol)
            patient = tfpolicies.RemotePolicy(url, "policy", retries=20, timeout=120)
            hasty = self.enter_context(tfpolicies.RemotePolicy(url, "policy", retries=0))
        self.assertRaisesRegex(ConnectionError, "unavailable", hasty.act, _AWKWARD)
        port, sleep, restarted = int(url.rpartition(":")[2]), time.sleep, []

        def restart_in_the_first_pause(seconds):
            if not restarted:
                restarted.append(StandInServer(_base("echo"), **{f"{protocol[:4]}_port": port}))
                self.addCleanup(restarted[0].close)
            sleep(seconds)

        with patient, mock.patch.object(time, "sleep", restart_in_the_first_pause):
            self.assertEqual(patient.act(_AWKWARD).log_prob, -2)
        self.assertRaisesRegex(ValueError, "closed", patient.act, _AWKWARD)

    def test_metadata_that_has_lost_the_specs_is_refused(self):
        signatures = {"signature_def": {"sample": {"inputs": {"seed": {"dtype": "DT_INT64"}}}}}
        url, _ = self.scripted_server(
            (200, json.dumps({"metadata": {"signature_def": signatures}}))
        )
        self.assertRaisesRegex(ValueError, "lost its specs", tfpolicies.RemotePolicy, url, "p")

    def test_a_step_of_several_requests_reports_rejected_credentials(self):
        server = self.enter_context(StandInServer(_base("echo")))
        remote = self.enter_context(tfpolicies.RemotePolicy(server.grpc_url, "policy"))
        expired = PermissionError("the token has expired")
        with mock.patch.object(grpc_transport.GrpcTransport, "predict", side_effect=expired):
            with self.assertRaisesRegex(PermissionError, "has expired"):
                remote.act(_AWKWARD, deterministic=True)

    @parameterized.parameters(
        (dict(url="127.0.0.1:8501"), ValueError),
        (dict(url="ftp://127.0.0.1"), ValueError),
        (dict(url="grpc://127.0.0.1"), ValueError),
        (dict(url="http://127.0.0.1:port"), ValueError),
        (dict(url="http://127.0.0.1/v1/models/p"), ValueError),
        (dict(url=None), TypeError),
        (dict(version=-1), ValueError),
        (dict(timeout=0), ValueError),
        (dict(timeout=None), TypeError),
        (dict(retries=-1), ValueError),
    )
    def test_bad_arguments_are_refused_before_connecting(self, arguments, error):
        url, _ = self.scripted_server()
        self.enter_context(
            mock.patch.object(tfpolicies.RemotePolicy, "_with_retries", side_effect=AssertionError)
        )
        with self.assertRaisesRegex(error, next(iter(arguments))):
            tfpolicies.RemotePolicy(**{"url": url, "model_name": "p", **arguments})


class LabelTest(parameterized.TestCase):
    @parameterized.parameters(*_PROTOCOLS)
    def test_a_client_follows_its_label(self, protocol):
        label = "a/é: b"
        with StandInServer(_base("echo"), labels={label: 1, "canary": 2}) as server:
            url = getattr(server, protocol)
            remote = self.enter_context(tfpolicies.RemotePolicy(url, "policy", label=label))
            for version in (1, 2, 1):
                server.relabel({label: version, "previous": 1, "canary": 2})
                self.assertEqual(remote.act(_AWKWARD).log_prob, -version)
                step, answered = remote.act_and_version(_AWKWARD, deterministic=True)
                self.assertEqual((step.log_prob, answered), (-version, version))
            with self.assertRaisesRegex(ValueError, "Unrecognized servable version label: stable"):
                tfpolicies.RemotePolicy(url, "policy", label="stable")
            with self.assertRaisesRegex(ValueError, "either a version or a label"):
                tfpolicies.RemotePolicy(url, "policy", version=1, label=label)
            with self.assertRaisesRegex(ValueError, "has no version 3"):
                server.relabel({label: 3})
            server.relabel({label: 1})
            with self.assertRaisesRegex(ValueError, "only to a version that it has loaded"):
                server.relabel({label: 2})
            with self.assertRaisesRegex(ValueError, "its distribution has none"):
                remote.act_and_entropy(_AWKWARD)


if __name__ == "__main__":
    absltest.main()
