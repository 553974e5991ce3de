"""`RemotePolicy` among threads, forks, other clients and new versions."""

import concurrent.futures
import http.server
import json
import multiprocessing
import pathlib
import shutil
import tempfile
import threading
from unittest import mock

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import tfpolicies
from tfpolicies import networks, serving, testing
from tfpolicies.runtimes.saved_model import checking, session, versions
from tfpolicies.testing.stand_in import model
from tools import suite

_PROTOCOLS = ("rest_url", "grpc_url")
_SPACE = {
    "x": spaces.Box(-9, 9, (3,)),
    "room": spaces.Discrete(4),
    "action_mask": spaces.MultiBinary(5),
}
_GOOD = {"x": [1.0, 2.0, 3.0], "room": 2, "action_mask": [1, 1, 0, 1, 1]}


def _rows(count):
    rows = {key: np.array([value] * count) for key, value in _GOOD.items()}
    return {**rows, "x": np.random.default_rng(0).normal(size=(count, 3))}


def _post(server, *rows):
    instances = [{f"observation/{key}": row[key] for key in row} for row in rows]
    body = json.dumps({"instances": instances})
    return urllib3.request("POST", f"{server.rest_url}/v1/models/policy:predict", body=body)


def _in_forks(function, count=1):
    """What `function(index)` returns or raises, in children that run at once."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(count)]

    def child(index):
        try:
            pipes[index][1].send(function(index))
        except (RuntimeError, ValueError, OSError) as error:
            pipes[index][1].send(error)

    children = [context.Process(target=child, args=(index,)) for index in range(count)]
    for each in children:
        each.start()
    try:
        return [pipe.recv() if pipe.poll(60) else TimeoutError("It hangs.") for pipe, _ in pipes]
    finally:
        for each in children:
            each.kill()
            each.join()


class _Forgiving(tfpolicies.PolicyWrapper):
    """Takes a mask that allows nothing for one that allows everything."""

    def pure_step(self, rows, noise):
        return super().pure_step(self.mended(rows), noise)

    def pure_distribution(self, rows):
        return super().pure_distribution(self.mended(rows))

    def mended(self, rows):
        mask = tf.ones_like(rows.observation["action_mask"])
        return rows._replace(observation={**rows.observation, "action_mask": mask})


class LoadTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.base = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        # Wide enough for TensorFlow to share a large batch among its threads.
        cls.policy = tfpolicies.ActorPolicy(
            _SPACE, spaces.MultiDiscrete([2, 3]), networks.MLP((256, 256))
        )
        cls.steps, random = [], np.random.default_rng(0)
        for _ in range(2):
            cls.policy.set_weights([random.normal(0, 0.1, w.shape) for w in cls.policy.weights])
            tfpolicies.export(cls.policy, cls.base)
            cls.steps.append(cls.policy.act(_GOOD, deterministic=True))

    def serve(self, directory=None, **options):
        return self.enter_context(testing.StandInServer(directory or self.base, **options))

    def connect(self, url, **options):
        return self.enter_context(tfpolicies.RemotePolicy(url, "policy", timeout=60, **options))

    def gateway(self, upstream, status_for):
        """Forwards REST requests, but for those whose path `status_for` gives a status."""

        class Handler(http.server.BaseHTTPRequestHandler):
            log_message = mock.Mock()

            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = status_for(self.path)
                self.send_response(status or 200)
                self.end_headers()
                if not status:
                    self.wfile.write(
                        urllib3.request(self.command, upstream + self.path, body=body).data
                    )

            do_POST = do_GET

        server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def test_the_stand_in_refuses_calls_when_its_threads_are_taken(self):
        address = self.serve(grpc_threads=1).grpc_url.removeprefix("grpc://")
        channel = self.enter_context(
            grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        )
        predict = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict
        request = predict_pb2.PredictRequest(model_spec={"name": "policy"})
        entered, leave = threading.Event(), threading.Event()
        self.addCleanup(leave.set)
        hold = lambda *_: entered.set() or leave.wait(60) and {}
        self.enter_context(mock.patch.object(model.Servable, "predict", hold))
        first = predict.future(request, 60)
        entered.wait(60)
        self.assertEqual(predict.future(request, 60).code(), grpc.StatusCode.RESOURCE_EXHAUSTED)
        leave.set()
        self.assertEqual(first.code(), grpc.StatusCode.OK)

    def test_more_threads_than_the_server_has_are_all_answered(self):
        remote = self.connect(self.serve(grpc_threads=4).grpc_url)
        with concurrent.futures.ThreadPoolExecutor(32) as threads:
            actions = list(threads.map(lambda i: remote.actions(_GOOD, seed=i), range(200)))
        seeds = np.stack([np.arange(200), np.zeros(200, int)], 1)
        rows = {key: [value] * 200 for key, value in _GOOD.items()}
        np.testing.assert_array_equal(actions, self.policy.actions(rows, seed=seeds))

    def test_too_many_requests_is_retried(self):
        statuses = [429, None, 429, None, 429, 429]
        url = self.gateway(self.serve().rest_url, lambda _: statuses.pop(0))
        remote = self.connect(url, retries=1)
        np.testing.assert_array_equal(
            remote.actions(_GOOD, deterministic=True), self.steps[1].action
        )
        self.assertRaisesRegex(ConnectionError, "attempts: 2.*429", remote.actions, _GOOD)

    @parameterized.parameters(
        suite.cases(
            [("rest_url", False), ("grpc_url", True)], [("rest_url", True), ("grpc_url", False)]
        )
    )
    def test_a_greedy_step_comes_from_one_version(self, protocol, all_versions):
        base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        shutil.copytree(self.base / "1", base / "1")
        remote = self.connect(getattr(self.serve(base, all_versions=all_versions), protocol))
        predict = model.Servable.predict

        def publish_meanwhile(*arguments):
            shutil.copytree(self.base / "2", base / "2", dirs_exist_ok=True)
            return predict(*arguments)

        with mock.patch.object(model.Servable, "predict", publish_meanwhile):
            step = remote.act(_GOOD, deterministic=True)
        self.assertNotEqual(*(each.action.numpy().tolist() for each in self.steps))
        for got, wanted in (
            (step, 0 if all_versions else 1),
            (remote.act(_GOOD, deterministic=True), 1),
        ):
            np.testing.assert_array_equal(got.action, self.steps[wanted].action)
            np.testing.assert_allclose(got.log_prob, self.steps[wanted].log_prob, atol=1e-5)

    def test_a_step_that_could_mix_versions_behind_a_gateway_is_refused(self):
        url = self.gateway(self.serve().rest_url, lambda path: 404 if "versions" in path else None)
        remote = self.connect(url)
        self.assertRaisesRegex(RuntimeError, "mix two", remote.act, _GOOD, deterministic=True)
        np.testing.assert_array_equal(
            remote.actions(_GOOD, deterministic=True), self.steps[1].action
        )

    @suite.long
    def test_merged_requests_fail_together_unless_rows_are_marked(self):
        marked = tfpolicies.export(
            self.policy, self.enter_context(tempfile.TemporaryDirectory()), mark_bad_rows=True
        )
        both, merge = threading.Barrier(2, timeout=60), model.Batcher.run
        together = lambda *arguments: (both.wait(), merge(*arguments))[1]
        self.enter_context(mock.patch.object(model.Batcher, "run", together))
        self.enter_context(mock.patch.object(model, "_WAIT_SECONDS", 1))
        for directory, status in ((self.base, 400), (marked, 200)):
            servers = [self.serve(directory, batching=True)] * 2
            with concurrent.futures.ThreadPoolExecutor(2) as threads:
                replies = list(threads.map(_post, servers, [_GOOD, {**_GOOD, "x": [np.nan] * 3}]))
            self.assertEqual([reply.status for reply in replies], [status] * 2)
        good, bad = (reply.json()["predictions"][0] for reply in replies)
        self.assertEqual(good, {"action": self.steps[1].action.numpy().tolist(), "valid": True})
        self.assertFalse(bad["valid"])

    @parameterized.parameters(*_PROTOCOLS)
    def test_a_bad_row_is_never_sent(self, protocol):
        remote = self.connect(getattr(self.serve(), protocol))
        predict = self.enter_context(mock.patch.object(model.Servable, "predict"))
        for key, value in (
            ("x", [0, np.nan, 0]),
            ("x", [0, 0, -np.inf]),
            ("room", 4),
            ("room", -1),
            ("action_mask", [0, 0, 1, 1, 1]),
            ("action_mask", [1, 1, 0, 0, 0]),
        ):
            with self.assertRaisesRegex(ValueError, f"observation/{key}: "):
                remote.act({**_GOOD, key: value})
            with self.assertRaisesRegex(ValueError, f"observation/{key}: "):
                remote.log_probs({**_GOOD, key: value}, [0, 1])
        predict.assert_not_called()

    def test_what_the_policy_accepts_is_sent(self):
        policy = _Forgiving(self.policy)
        version = tfpolicies.export(policy, self.enter_context(tempfile.TemporaryDirectory()))
        observation = {**_GOOD, "action_mask": [0] * 5}
        action = self.connect(self.serve(version).rest_url).actions(observation, seed=1)
        np.testing.assert_array_equal(action, policy.actions(observation, seed=1))

    def test_an_export_that_does_not_list_its_masks_passes_the_check(self):
        version = shutil.copytree(
            self.base / "2", pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "1")
        )
        manifest = json.loads((version / versions.MANIFEST).read_text())
        kept = ("format_version", "observation", "action", "state", "info")  # As in release 0.1.
        (version / versions.MANIFEST).write_text(json.dumps({key: manifest[key] for key in kept}))
        interface = versions.read_manifest(version)
        checking.check(session.SessionModel(version), interface)
        self.assertEqual(
            interface.rules,
            (["observation/action_mask", "observation/room", "observation/x"], [], {}),
        )

    @parameterized.parameters(*_PROTOCOLS)
    def test_more_rows_than_the_server_s_limit_are_answered(self, protocol):
        server = self.serve(batching=True)
        self.assertIn(
            "maximum input batch size 1000", _post(server, *[_GOOD] * 1001).json()["error"]
        )
        remote, rows = self.connect(getattr(server, protocol)), _rows(1001)
        for options in (dict(seed=0), dict(deterministic=True)):
            step, live = remote.act(rows, **options), self.policy.act(rows, **options)
            np.testing.assert_array_equal(step.action, live.action)
            np.testing.assert_allclose(step.log_prob, live.log_prob, atol=1e-5)

    def test_forks_of_a_rest_policy_get_their_own_answers(self):
        remote = self.connect(self.serve().rest_url, retries=0)
        play = lambda index: [remote.act(_GOOD, seed=40 * index + i).log_prob for i in range(40)]
        expected = [play(index) for index in range(3)]
        self.assertEqual(_in_forks(play, 3), expected)
        self.assertEqual(play(0), expected[0])

    def test_grpc_in_a_fork_says_to_use_spawn(self):
        url = self.serve().grpc_url
        remote = self.connect(url)
        calls = lambda: remote.actions(_GOOD), lambda: tfpolicies.RemotePolicy(url, "policy")
        for error in _in_forks(lambda index: calls[index](), 2):
            self.assertRegex(repr(error), "RuntimeError.*spawn")
        np.testing.assert_array_equal(
            remote.actions(_GOOD, deterministic=True), self.steps[1].action
        )

    def test_an_export_runs_in_a_fork(self):
        exported, rows = self.enter_context(serving.load_export(self.base)), _rows(2000)
        expected = exported.act(rows, seed=0).log_prob

        def play(index):
            with serving.load_export(self.base) if index else exported as policy:
                return policy.act(rows, seed=0).log_prob

        for log_probs in _in_forks(play, 2):
            np.testing.assert_allclose(log_probs, expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
