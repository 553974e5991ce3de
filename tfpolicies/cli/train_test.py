import contextlib
import csv
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from unittest import mock

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from PIL import Image

import tfpolicies
from tfpolicies.cli import main, train
from tfpolicies.cli.run_files import run_json
from tfpolicies.learners import checkpoint
from tfpolicies.testing import CountingEnv
from tools import suite

gymnasium.register("Words-v0", lambda: CountingEnv(action_space=gymnasium.spaces.Text(3)))

OWN_ENV = """
import gymnasium
from tfpolicies.testing import CountingEnv

from tools import suite
class Masked(CountingEnv):
    def action_masks(self):
        return [0, 1]

    def step(self, action):
        if action != 1:
            raise RuntimeError("illegal")
        return super().step(action)

gymnasium.register("Masked-v0", Masked)
"""


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.main(list(map(str, words)))
    return status, out.getvalue(), err.getvalue()


class TrainTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.run_dir = self.folder / "a run's $(name)"

    def start(self, *words):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
        process = subprocess.Popen(
            [sys.executable, "-m", "tfpolicies", "train", "--out", self.run_dir, *words],
            env=environment, cwd=self.folder, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip
        self.addCleanup(process.kill)
        return process

    @suite.long
    def test_a_killed_run_resumes_exports_and_scores(self):
        (self.folder / "own_env.py").write_text(OWN_ENV)
        settings = ["--set", "rollout_steps=100", "--set", "epochs=1", "--set=hidden_sizes=8,8"]
        first = self.start(
            "--env=own_env:Masked-v0", "--steps=99000000", "--checkpoint-seconds=0", *settings
        )
        saved, deadline = self.run_dir / "checkpoint.zip", time.monotonic() + 300
        while not (saved.exists() and checkpoint.read(saved)["steps"] > 2000):
            self.assertIsNone(first.poll())
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)
        first.kill()
        first.communicate()
        steps = checkpoint.read(saved)["steps"]

        for words, message in [([], "holds a run"), (["--resume", "--seed=3"], "the run has 0")]:
            status, _, err = call("train", "--out", self.run_dir, *words)
            self.assertEqual(status, 1)
            self.assertIn(message, err)

        second = self.start("--resume", f"--steps={steps + 1000}", "--episodes=2", "--set=gamma=.9")
        out, err = second.communicate(timeout=600)
        self.assertEqual(second.returncode, 0, err)
        self.assertIn(
            f"PPO on own_env:Masked-v0 for {steps + 1000:,} steps, from step {steps:,}", out
        )
        self.assertIn("Mean return 3.0", out)
        self.assertIn("serve", out)
        self.assertRegex(err, r"steps/s, return 3\.0")
        self.assertEqual([line for line in err.splitlines() if line and "steps/s" not in line], [])
        self.assertCountEqual(
            os.listdir(self.run_dir),
            "run.json checkpoint.zip metrics.csv curve.png tensorboard policy.keras export".split()
            + ["score.json"],
        )
        self.assertEqual(
            json.loads((self.run_dir / "score.json").read_text())["steps"], steps + 1000
        )
        with open(self.run_dir / "metrics.csv") as file:
            logged = [int(row["steps"]) for row in csv.DictReader(file)]
        self.assertEqual(logged, sorted(set(logged)))
        self.assertEqual(logged[-1], steps + 1000)
        options = run_json.read(self.run_dir).options.given()
        self.assertEqual((options["gamma"], options["epochs"], options["clip"]), (0.9, 1, 0.2))

    @suite.long
    def test_sac_with_a_chosen_head_and_a_video(self):
        status, out, err = call(
            *("train", "--env=Pendulum-v1", "--head=beta", "--steps=110", "--episodes=0"),
            *("--out", self.run_dir, "--set=hidden_sizes=8"),
        )
        self.assertEqual(status, 0, err)
        self.assertStartsWith(out, "SAC on Pendulum-v1")
        policy = tfpolicies.load(self.run_dir / "policy.keras")
        self.assertIsInstance(policy.head, tfpolicies.heads.Beta)
        status, out, err = call("evaluate", self.run_dir, "--episodes=1", "--video")
        self.assertEqual(status, 0, err)
        self.assertRegex(out, r"Mean return -\d+")
        with Image.open(self.run_dir / "episode.gif") as video:
            self.assertGreater(video.n_frames, 50)

    @parameterized.parameters(
        ("Cannot make the environment Nope-v0", "--env=Nope-v0"),
        ("No module named 'nowhere'", "--env=nowhere:Nope-v0"),
        ("Text is not supported", "--env=Words-v0"),
        ("--env is required",),
        ("algo: expected one of sac, ppo, trpo", "--env=CartPole-v1", "--algo=dqn"),
        ("Beta head does not fit", "--env=CartPole-v1", "--head=beta"),
        ("Did you mean gamma", "--env=CartPole-v1", "--set=gama=0.9"),
        ("expected a number, true or false", "--env=CartPole-v1", "--set=gamma=high"),
        ("gamma: expected a number from 0 to 1", "--env=CartPole-v1", "--set=gamma=2"),
    )
    def test_mistakes_get_one_line_and_leave_nothing(self, message, *words):
        status, _, err = call("train", "--out", self.run_dir, *words)
        self.assertEqual(status, 1)
        self.assertLen(err.splitlines(), 1)
        self.assertIn(message, err)
        self.assertFalse(self.run_dir.exists())

    def test_the_command_trains_what_for_env_builds(self):
        with mock.patch.object(train, "_publish"):
            call(
                "train",
                "--env=CartPole-v1",
                "--steps=512",
                "--set=xla=false",
                "--out",
                self.run_dir,
            )
        learner = tfpolicies.learners.for_env(gymnasium.make("CartPole-v1"), 512, xla=False).learn(
            512
        )
        stored = checkpoint.read(self.run_dir / "checkpoint.zip")["variables"]["policy"]
        np.testing.assert_equal(stored, learner.policy.get_weights())

    def test_unusable_directories(self):
        (self.folder / "file").touch()
        self.assertIn(
            "Cannot write", call("train", "--env=x", "--out", self.folder / "file/run")[2]
        )
        self.assertIn("has no run.json", call("evaluate", self.folder)[2])
        (self.folder / "run.json").write_text(json.dumps({"format_version": 99}))
        self.assertIn("newer format version", call("evaluate", self.folder)[2])
        (self.folder / "run.json").write_text("{")
        self.assertIn("damaged", call("evaluate", self.folder)[2])


if __name__ == "__main__":
    absltest.main()
