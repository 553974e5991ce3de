"""The way from a policy file to a curl reply: `export`, `check` and `serve`."""

import contextlib
import csv
import http.client
import io
import json
import os
import pathlib
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.parse
from unittest import mock

import numpy as np
from absl.testing import absltest
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks, serving
from tfpolicies.cli import main, shell
from tools import suite

_OPEN = "--all-interfaces"


def _run(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.main(list(map(str, words)))
    return status, out.getvalue(), err.getvalue()


def _command(text, marker):
    return shlex.split(next(line for line in text.splitlines() if marker in line))


def _start(*words, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.Popen(
        [sys.executable, "-c", "from tfpolicies.cli.main import main; exit(main())", *words],
        env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _free_ports():
    """Two port numbers, and the flags of `serve` that choose them."""
    with socket.socket() as rest, socket.socket() as grpc:
        ports = [free.bind(("127.0.0.1", 0)) or free.getsockname()[1] for free in (rest, grpc)]
    return *ports, (f"--rest-port={ports[0]}", f"--grpc-port={ports[1]}")


# Says that the model is loading, then that it is available; then stops, and reports on itself.
_SLOW_SERVER = """
import http.server, json, os, pathlib, sys

flags = dict(word.split("=", 1) for word in sys.argv[2:])
states = ["LOADING", "LOADING", "AVAILABLE"]

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"model_version_status": [{"state": states.pop(0)}]}).encode())

base = flags["--model_base_path"]
seen = [base, os.listdir(base), pathlib.Path(flags["--batching_parameters_file"]).read_text()]
server = http.server.HTTPServer(("127.0.0.1", int(flags["--rest_api_port"])), Handler)
while states:
    pathlib.Path(sys.argv[1]).write_text(json.dumps([len(states), *seen]))
    server.handle_request()
server.handle_request()
"""


class CommandsTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.root = pathlib.Path(scratch.name)
        cls.base = cls.root / 'my "best", $run: it\'s'
        cls.file = cls.root / "policy.keras"
        cls.policy = tfpolicies.ActorPolicy(
            spaces.Box(-9, 9, (3,)), spaces.Box(-2, 2, (1,)), torso=networks.MLP((4,))
        )
        tfpolicies.save(cls.policy, cls.file)
        cls.exported = _run("export", cls.file, cls.base, "--version=4", "--keep=1")

    def fake_server(self, body):
        """A directory for PATH, whose `tensorflow_model_server` runs `body` in a shell."""
        directory = self.enter_context(tempfile.TemporaryDirectory())
        script = pathlib.Path(directory, "tensorflow_model_server")
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
        return os.pathsep.join([directory, os.environ["PATH"]])

    def test_export(self):
        status, out, _ = self.exported
        self.assertEqual((status, os.listdir(self.base)), (0, ["4"]))
        self.assertEqual(_command(out, " serve ")[-2:], ["serve", str(self.base)])

    def test_check(self):
        status, out, _ = _run("check", self.base)
        self.assertEqual(status, 0)
        self.assertContainsInOrder(["serving_default", "sample", "seed", "log_prob"], out)
        self.assertRegex(out, r"observation +float32 +\[batch, 3\]")
        self.assertEqual(
            _command(out, "curl")[:3],
            ["curl", "http://localhost:8501/v1/models/policy:predict", "-d"],
        )

    def test_mistakes_get_one_line(self):
        broken = shutil.copytree(self.base, self.root / "broken")
        (broken / "4/assets.extra/tf_serving_warmup_requests").write_text("not a TFRecord")
        for words, message in (
            (("export", self.root / "none.keras", self.base), "missing"),
            (("export", self.file, self.base, "--version=4"), "already exists"),
            (("export", self.file, self.file), "is a file"),
            (("check", self.root / "none"), "missing"),
            (("check", broken), "corrupt"),
            (("serve", self.file), "is a file"),
            (("serve", broken, "--stand-in", "--rest-port=0", "--grpc-port=0"), "corrupt"),
            (("serve", self.base, "--rest-port=8500"), "must differ"),
        ):
            with self.subTest(message):
                status, _, err = _run(*words)
                self.assertEqual(status, 1)
                self.assertRegex(err, rf"\Atfpolicies: .*{message}.*\n\Z")

    def test_serve_without_a_server_prints_the_docker_command(self):
        self.enter_context(mock.patch.dict(os.environ, PATH=str(self.root)))
        for source, target in (
            (self.base, "/models/policy"),
            (self.base / "4", "/models/policy/4"),
        ):
            status, out, err = _run("serve", source, "--rest-port=9001")
            self.assertEqual(status, 1)
            self.assertIn("--stand-in", err)
            words = _command(out, "docker run")
            self.assertContainsSubsequence(words, ["127.0.0.1:9001:8501", "tensorflow/serving"])
            self.assertEqual(
                next(csv.reader([words[words.index("--mount") + 1]])),
                ["type=bind", f"source={source}", f"target={target}", "readonly"],
            )

    def assert_splits_large_requests(self, text):
        self.assertEqual(
            dict(re.findall(r"(\w+) { value: (\w+) }\n", text)),
            {
                "max_batch_size": "100000",
                "enable_large_batch_splitting": "true",
                "max_execution_batch_size": "1000",
                "max_enqueued_batches": "1000",
            },
        )

    def test_the_docker_command_can_be_stopped_and_takes_large_requests(self):
        self.enter_context(mock.patch.dict(os.environ, PATH=str(self.root)))
        self.enter_context(mock.patch.object(tempfile, "tempdir", str(self.root)))
        out = _run("serve", self.base, "--batching")[1]
        words, stand_in = _command(out, "docker run"), _command(out, "--stand-in")
        self.assertEqual(stand_in[-2:], ["--batching", "--stand-in"])
        self.assertIn("batching_parameters_file", _run("serve", self.base, stand_in[-2])[1])
        self.assertContainsSubsequence(
            words, ["-it", "127.0.0.1:8501:8501", "127.0.0.1:8500:8500", "tensorflow/serving"]
        )
        _, source, target, _ = next(csv.reader([words[words.index("-e") - 1]]))
        self.assertEqual(words[-1], target.replace("target=", "--batching_parameters_file="))
        self.assert_splits_large_requests(pathlib.Path(source.removeprefix("source=")).read_text())

    def test_serve_opens_no_model_to_the_network_unasked(self):
        self.enter_context(mock.patch.dict(os.environ, PATH=self.fake_server("exit 0")))
        status, out, err = _run("serve", self.base)
        self.assertEqual(status, 1)
        self.assertNotIn("Starting", out)
        self.assertIn("127.0.0.1:8501:8501", out)
        self.assertIn(_OPEN, err)

    def test_serve_refuses_a_port_that_another_server_would_share(self):
        self.enter_context(mock.patch.dict(os.environ, PATH=self.fake_server("exit 0")))
        first = self.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        port = first.getsockname()[1]
        for flag in ("--rest-port", "--grpc-port"):
            status, out, err = _run("serve", self.base, *_free_ports()[2], _OPEN, f"{flag}={port}")
            self.assertEqual((status, out), (1, ""))
            self.assertRegex(err, f"port {port}.*{flag}")

    def test_serve_announces_a_model_once_it_answers_and_links_a_path_with_brackets(self):
        base, report = shutil.copytree(self.base, self.root / "run[1]"), self.root / "report.json"
        program = shlex.join([sys.executable, "-c", _SLOW_SERVER, str(report)])
        path = self.fake_server(f'exec {program} "$@"')
        with _start(
            "serve", str(base), "--batching", *_free_ports()[2], _OPEN, PATH=path
        ) as process:
            try:
                next(line for line in process.stdout if line.startswith("Serving"))
                states_left, given, versions, batching = json.loads(report.read_text())
            finally:
                process.terminate()
        self.assertEqual((states_left, versions), (1, ["4"]))
        self.assertNotIn("[", given)
        self.assert_splits_large_requests(batching)

    @suite.long
    def test_a_tilde_is_the_home_directory(self):
        self.enter_context(mock.patch.dict(os.environ, HOME=str(self.root), PATH=str(self.root)))
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.enter_context(tempfile.TemporaryDirectory()))
        self.assertEqual(_run("export", "~/policy.keras", "~/home", "--mark-bad-rows")[0], 0)
        self.assertEqual((os.listdir(), os.listdir(self.root / "home")), ([], ["1"]))
        self.assertRegex(_run("check", "~/home")[1], r"valid +bool +\[batch\]")
        self.assertIn(f"source={self.root}/home/1,", _run("serve", "~/home/1")[1])
        self.assertIn(f'"{self.root}/home"', serving.model_config({"p": "~/home"}))
        with serving.load_export("~/home") as exported:
            self.assertEqual(exported.directory, str(self.root / "home/1"))

    def test_one_flipped_bit_is_refused(self):
        self.enter_context(mock.patch.dict(os.environ, PATH=str(self.root)))
        for number, (name, marker) in enumerate(
            (("saved_model.pb", np.float32(2).tobytes()), ("assets.extra/tfpolicies.json", b"9"))
        ):
            base = shutil.copytree(self.base, self.root / f"flipped{number}")
            data = bytearray((base / "4" / name).read_bytes())
            data[data.index(marker)] ^= 1
            (base / "4" / name).write_bytes(data)
            message = f"corrupt: {name} does not match its checksum"
            for word in ("check", "serve"):
                self.assertIn(message, _run(word, base)[2])
            self.assertRaisesRegex(ValueError, message, serving.load_export, base)

    def test_serve_starts_the_server_and_reports_its_failure(self):
        path = self.fake_server('printf "%s\\n" "$@" >&2; exit 3')
        rest, grpc, ports = _free_ports()
        words = "serve", str(self.base), "--batching", "--model-name=p", _OPEN, *ports
        with _start(*words, PATH=path) as process:
            out, err = process.communicate()
        *flags, last = err.splitlines()
        self.assertNotIn("Serving 'p'", out)
        self.assertEqual(process.returncode, 1)
        self.assertIn("status 3", last)
        expected = [f"--port={grpc}", f"--rest_api_port={rest}", "--enable_batching=true"]
        self.assertStartsWith(flags[-2], "--batching_parameters_file=")
        expected += [flags[-2], "--grpc_channel_arguments=grpc.so_reuseport=0"]
        self.assertCountEqual(
            flags, [*expected, "--model_name=p", f"--model_base_path={self.base}"]
        )

    @suite.long
    def test_serve_pins_a_version_and_stops_the_server_when_told_to(self):
        path = self.fake_server('cat "${3#*=}" >&2; echo "pid $$"; exec sleep 600')
        with _start("serve", str(self.base / "4"), *_free_ports()[2], _OPEN, PATH=path) as process:
            pid = int(next(line for line in process.stdout if line.startswith("pid ")).split()[1])
            process.terminate()
            self.assertIn("versions: 4", process.communicate()[1])
        self.assertEqual(process.returncode, 0)
        self.assertRaises(ProcessLookupError, os.kill, pid, 0)

    @suite.long
    def test_the_stand_in_answers_the_request_that_it_prints(self):
        ports = "--rest-port=0", "--grpc-port=0"
        with _start("serve", str(self.base), "--stand-in", *ports) as process:
            try:
                out = "".join(process.stdout.readline() for _ in range(3))
                _, url, _, body = _command(out, "curl")
                url = urllib.parse.urlsplit(url)
                with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
                    connection.request("POST", url.path, body)
                    reply = json.load(connection.getresponse())
            finally:
                process.send_signal(signal.SIGTERM)
            self.assertEqual((process.communicate()[1], process.returncode), ("", 0))
        self.assertIn("not TF Serving, and not for production", out)
        observations = np.float32([row["observation"] for row in json.loads(body)["instances"]])
        expected = self.policy.actions(observations, deterministic=True)
        np.testing.assert_allclose(reply["predictions"], expected, atol=1e-6)

    def test_a_directory_that_looks_like_a_flag_stays_a_directory(self):
        self.assertEqual(shlex.split(shell.serve_command("--a b"))[-1], "./--a b")


if __name__ == "__main__":
    absltest.main()
