"""The commands on what people bring: their spellings, edits, simulators and schedulers."""

import contextlib
import errno
import io
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import traceback
from unittest import mock

import gymnasium
import numpy as np
import tensorflow as tf
from absl import logging
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies.cli import main, task, train
from tfpolicies.cli.run_files import run_json, score_json
from tfpolicies.learners import checkpoint
from tfpolicies.runs import curve
from tfpolicies.runs.directory import Run
from tfpolicies.testing import CountingEnv
from tools import suite

SMALL = ("--set=rollout_steps=8", "--set=epochs=1", "--set=xla=false", "--episodes=0")


class Simulator(CountingEnv):
    """Allows one instance, and calls `event` with the name of whatever it does."""

    metadata = {"render_modes": ["rgb_array"]}
    instances, event = 0, None

    def __init__(self, render_mode=None):
        super().__init__()
        Simulator.event("make")
        if Simulator.instances:
            raise RuntimeError("The licence allows one instance.")
        Simulator.instances, self.render_mode = 1, render_mode

    def reset(self, *, seed=None, options=None):
        Simulator.event("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        Simulator.event("step")
        return super().step(action)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        Simulator.instances = 0


gymnasium.register("Simulator-v0", Simulator)


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.main(list(map(str, words)))
    return status, out.getvalue(), err.getvalue()


def at_step(count, action):
    """An `event` that runs `action` in that step."""
    steps = iter(range(1, 10**9))
    return lambda name: action() if name == "step" and next(steps) == count else None


class RunsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.out = self.folder / "run"
        self.file, self.checkpoint = self.out / "run.json", self.out / "checkpoint.zip"
        Simulator.instances, Simulator.event = 0, lambda name: None
        self.enter_context(mock.patch.object(curve, "draw"))  # It is slow.

    def train(self, *words, status=0, publish=False):
        """Exporting is slow, and most tests do not look at it."""
        with contextlib.nullcontext() if publish else mock.patch.object(train, "_publish"):
            found, out, err = call("train", "--env=Simulator-v0", "--out", self.out, *SMALL, *words)
        self.assertEqual(found, status, err)
        return out + err

    def store(self, **changes):
        """A run.json as release 0.1 wrote it. `...` takes a key out."""
        options = dict(steps=8, num_envs=1, decay=True, decay_steps=8, normalize=False, gamma=0.9)
        options.update(hidden_sizes=[4], activation="tanh", init_scale=0.6)
        data = dict(format_version=1, env="Simulator-v0", algo="ppo", head=None, seed=0)
        data["options"] = options
        for key, value in changes.items():
            (options if key in options else data)[key] = value
        for part in (data, options):
            for key in [key for key in part if part[key] is ...]:
                del part[key]
        self.out.mkdir(exist_ok=True)
        self.file.write_text(json.dumps(data))

    def weights(self):
        return np.concatenate(checkpoint.read(self.checkpoint)["variables"]["policy"], axis=None)

    def test_a_run_learns_once_its_decay_is_switched_off(self):
        self.store()
        self.train("--resume")
        before = self.weights()
        self.train("--resume", "--steps=16", "--set=decay=false")
        self.assertFalse(np.array_equal(self.weights(), before))

    @parameterized.parameters(
        (32, "--steps=32"),
        (None, "--set=decay=false"),
        (500, "--set=decay_steps=500"),
    )
    def test_the_decay_is_the_one_last_asked_for(self, expected, *words):
        self.store()
        with mock.patch.object(train, "_learn") as learn:
            self.train("--resume", *words)
            self.train("--resume")
        found = [each.args[0].settings.decay_steps for each in learn.call_args_list]
        self.assertEqual(found, [expected] * 2)

    def test_a_job_that_always_resumes_starts_also_without_a_checkpoint(self):
        self.store()
        (self.out / "metrics.csv").write_text("steps\n4\n")
        self.assertIn("from the start", self.train("--resume", "--steps=8"))
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 8)
        self.assertEqual((self.out / "metrics.1.csv").read_text(), "steps\n4\n")

        self.file.write_text(self.file.read_text().replace('"tanh"', '"sigmoid"'))
        self.assertIn("does not fit the policy/torso/activation", self.train("--resume", status=1))

    @parameterized.parameters("policy.keras", "best.keras", "export")
    def test_resuming_without_a_checkpoint_spares_what_was_trained(self, name):
        self.store()
        (self.out / name).write_text("trained")
        self.assertIn("has no checkpoint.zip", self.train("--resume", status=1))
        self.assertCountEqual(os.listdir(self.out), ["run.json", name])

    def test_a_second_command_is_refused_and_sigterm_saves_the_first(self):
        def intrude_and_stop():
            before = self.file.read_bytes()
            second = subprocess.run(
                [sys.executable, "-m", "tfpolicies", "train", "--resume", "--out", self.out],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True, text=True, check=False,
            )  # fmt: skip
            self.assertEqual((second.returncode, self.file.read_bytes()), (1, before))
            self.assertIn("in use by another run", second.stderr)
            signal.raise_signal(signal.SIGTERM)

        self.addCleanup(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL)
        )
        Simulator.event = at_step(3, intrude_and_stop)
        self.assertIn("Stopped at step 8", self.train("--steps=80", status=143))
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 8)

    @parameterized.parameters(
        ("step", ValueError), ("step", BrokenPipeError), ("reset", TypeError), ("make", ValueError)
    )
    def test_an_environment_s_error_keeps_its_traceback(self, where, kind):
        def their_code(name):
            if name == where:
                raise kind("theirs")

        Simulator.event = their_code
        try:
            self.train()
        except kind:
            self.assertIn("in their_code", traceback.format_exc())
        else:
            self.fail("Nothing was raised.")
        self.assertEqual(Simulator.instances, 0)

    @suite.long
    def test_one_instance_is_enough_to_train_score_and_film(self):
        said = self.train("--steps=8", "--episodes=1", publish=True)
        self.assertRegex(said, "Mean return .*\n.*the policy is .*export")
        self.assertEqual(score_json.read(Run(self.out)).steps, 8)
        self.assertEqual(call("evaluate", self.out, "--episodes=1", "--video")[0], 0)
        self.assertTrue((self.out / "episode.gif").exists())
        self.assertEqual(call("evaluate", self.out / "export", "--episodes=1")[0], 0)
        self.assertIn("no new version", self.train("--resume", publish=True))
        self.assertEqual(os.listdir(self.out / "export"), ["1"])

    def test_a_video_without_its_extra_gets_the_line_that_installs_it(self):
        self.store()
        with mock.patch.dict(sys.modules, {"PIL": None}):
            status, _, err = call("evaluate", self.out, "--video")
        self.assertEqual(status, 1)
        self.assertEndsWith(err, "pip install '.[video]'\n")

    def test_scoring_a_task_with_no_time_limit_stays_short(self):
        self.store(env="CliffWalking-v1")
        (self.out / "export").mkdir()
        walks_into_a_wall = mock.MagicMock(state_spec=(), action_spec=gymnasium.spaces.Discrete(4))
        walks_into_a_wall.__enter__.return_value = walks_into_a_wall
        walks_into_a_wall.actions = lambda *_, **__: np.array(3)
        with mock.patch.object(tfpolicies.serving, "load_export", return_value=walks_into_a_wall):
            _, out, err = call("evaluate", self.out)
            self.assertRegex(out, "Mean return -10000.0 .* over 3 greedy")
            self.assertIn("--max-steps", err)
            self.assertIn("over 100 greedy", call("evaluate", self.out, "--max-steps=5")[1])

    def test_the_first_line_names_the_device_whose_memory_grows_on_demand(self):
        self.enter_context(mock.patch.object(train, "_learn"))
        self.enter_context(mock.patch.dict(os.environ))
        os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH", None)
        visible = self.enter_context(mock.patch.object(tf.config, "get_visible_devices"))
        details = {"device_name": "A100"}
        self.enter_context(
            mock.patch.object(tf.config.experimental, "get_device_details", return_value=details)
        )
        for visible.return_value, device in (([], "the CPU"), (["a GPU"], "the GPU (A100)")):
            self.assertIn(f" | on {device} | ", self.train("--resume").splitlines()[0])
        self.assertEqual(os.environ["TF_FORCE_GPU_ALLOW_GROWTH"], "true")

    def test_spellings_and_a_tilde(self):
        self.enter_context(mock.patch.dict(os.environ, HOME=str(self.folder)))
        self.enter_context(mock.patch.object(train, "_learn"))
        words = ["--out=~/run", "--algo", "PPO", "--steps", "1.5M", "--head=Categorical"]
        words += ["--set=activation=LeakyReLU", "--set=hidden_sizes=4 4", "--set=normalize=Yes"]
        self.train(*words, "--set=Decay-Steps=100k")
        self.train(*words, "--resume")
        config = run_json.read(self.out)
        self.assertEqual((config.algo, config.head), ("ppo", "categorical"))
        expected = dict(steps=1_500_000, activation="leaky_relu", hidden_sizes=[4, 4])
        expected.update(normalize=True, decay_steps=100_000)
        self.assertEqual({name: config.options.given()[name] for name in expected}, expected)

    @parameterized.parameters("gamma=0,99", "hidden_sizes=1,024", "gamma=nan")
    def test_an_unclear_value_is_refused_by_name(self, text):
        self.assertIn(f"--set {text.partition('=')[0]}: ", self.train("--set", text, status=1))

    def test_atari_ids_import_their_package_or_show_how(self):
        self.enter_context(mock.patch.dict(gymnasium.registry))
        self.enter_context(mock.patch.dict(sys.modules, ale_py=None))
        self.assertIn("ale_py:ALE/Toy-v5", self.train("--env=ALE/Toy-v5", status=1))
        del sys.modules["ale_py"]
        (self.folder / "ale_py.py").write_text(
            "import gymnasium\ngymnasium.register('ALE/Toy-v5', 'tfpolicies.testing:CountingEnv')"
        )
        self.enter_context(mock.patch.object(sys, "path", [str(self.folder), *sys.path]))
        self.enter_context(mock.patch.object(train, "_learn"))
        self.assertIn("PPO on ALE/Toy-v5", self.train("--env=ALE/Toy-v5"))

    def test_a_run_file_may_be_spelled_by_hand(self):
        self.store()
        plain = run_json.read(self.out)
        self.store(
            format_version="1", algo="PPO", head="None", seed="0", steps=8.0, gamma="0.9",
            decay="True", hidden_sizes=["4"], activation="Tanh",
        )  # fmt: skip
        self.assertEqual(run_json.read(self.out), plain)

    @parameterized.parameters(
        ({"seed": ...}, "seed is missing"),
        ({"activation": ...}, "activation is missing"),
        ({"algo": "dqn"}, "algo: expected one of"),
        ({"env": 3}, "env: expected a Gymnasium id"),
        ({"options": []}, "options: expected names and values"),
        ({"num_envs": 0}, "num_envs: expected a whole number from 1"),
        ({"gamma": 2}, "gamma: expected a number from 0 to 1"),
        ({"epochs": 2}, "epochs is not one of its keys"),
    )
    def test_a_mistake_in_the_run_file_is_one_line_with_the_file_and_key(self, changes, message):
        self.store(**changes)
        (said,) = self.train("--resume", status=1).splitlines()
        self.assertIn(f"{self.file}: {message}", said)

    def test_a_full_disk_is_one_line_with_the_file(self):
        self.addCleanup(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.WARNING)  # As in the command; absltest turns INFO on.
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")):
            said = self.train(status=1)
        self.assertEqual(said, f"tfpolicies: {self.file}: No space left on device.\n")
        self.assertEmpty(os.listdir(self.out))

    def test_new_runs_take_float_pixels_for_images_and_old_runs_keep_their_network(self):
        def make(*_, **__):
            space = gymnasium.spaces.Box(0, 255, (8, 8, 3))
            return gymnasium.wrappers.TransformObservation(
                CountingEnv(), lambda _: space.low, space
            )

        self.enter_context(mock.patch.object(task, "make_env", make))
        learn = self.enter_context(mock.patch.object(train, "_learn"))
        for is_new in (True, False):
            self.train("--resume")
            for model in (learn.call_args.args[0].policy, learn.call_args.args[0].critic):
                self.assertEqual(any(len(w.shape) == 4 for w in model.weights), is_new)
            self.store()


if __name__ == "__main__":
    absltest.main()
