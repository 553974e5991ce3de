"""The way from a policy file to a curl reply: `export`, `check` and `serve`."""

import contextlib
import csv
import http.client
import io
import json
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.parse
from unittest import mock

import numpy as np
from absl.testing import absltest
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks
from tfpolicies.cli import main, shell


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

    def test_serve_starts_the_server_and_reports_its_failure(self):
        path = self.fake_server('printf "%s\\n" "$@" >&2; exit 3')
        with _start("serve", str(self.base), "--batching", "--model-name=p", PATH=path) as process:
            *flags, last = process.communicate()[1].splitlines()
        self.assertEqual(process.returncode, 1)
        self.assertIn("status 3", last)
        expected = ["--port=8500", "--rest_api_port=8501", "--enable_batching=true"]
        self.assertCountEqual(
            flags, [*expected, "--model_name=p", f"--model_base_path={self.base}"]
        )

    def test_serve_pins_a_version_and_stops_the_server_when_told_to(self):
        path = self.fake_server('cat "${3#*=}" >&2; echo "pid $$"; exec sleep 600')
        with _start("serve", str(self.base / "4"), PATH=path) as process:
            pid = int(next(line for line in process.stdout if line.startswith("pid ")).split()[1])
            process.terminate()
            self.assertIn("versions: 4", process.communicate()[1])
        self.assertEqual(process.returncode, 0)
        self.assertRaises(ProcessLookupError, os.kill, pid, 0)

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
