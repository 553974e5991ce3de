"""The commands on a user's own environment, wrappers, layers and policies."""

import contextlib
import csv
import io
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from unittest import mock

import gymnasium
import numpy as np
from absl import logging
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.cli import main, policy_source, task, train
from tfpolicies.cli.run_files import run_json, score_json
from tfpolicies.runs.directory import Run
from tools import suite

_MODULE = '''
import os
import gymnasium
import numpy as np
from gymnasium import spaces

class Errand(gymnasium.Env):
    """Lasts `length` steps, and pays 1 for each."""

    def __init__(self, length=2, continuous=False, side=1):
        self.length, self.side = length, side
        self.observation_space = spaces.Dict(
            orders=spaces.Dict(text=spaces.Text(9), count=spaces.Discrete(3)),
            view=spaces.Box(0, 255, (side, side, 3), np.uint8),
        )
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        info = {"is_success": True, "pid": os.getpid() % 1000}
        return self.observe(), 1.0, self.time == self.length, False, info

    def observe(self):
        view = np.zeros((self.side, self.side, 3), np.uint8)
        return {"orders": {"text": "go", "count": self.time % 3}, "view": view}

class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward
'''
_LAYERS = """
import keras

class Double(keras.Layer):
    def call(self, inputs):
        return 2 * inputs
"""
_ERRAND = ("--env=own_errand:Errand", "--observation-keys=orders/count,view")
_SMALL = ("--set=rollout_steps=8", "--set=epochs=1", "--set=xla=false", "--set=hidden_sizes=4")


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.main(list(map(str, words)))
    return status, out.getvalue() + err.getvalue()


class OwnTaskTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        home = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        (home / "own_errand.py").write_text(_MODULE)
        (home / "own_layers.py").write_text(_LAYERS)
        cls.layers = home / "own_layers.py"
        cls.enter_context(mock.patch.object(sys, "path", [*sys.path, str(home)]))

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.out = self.folder / "run"
        self.addCleanup(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.WARNING)  # As in the command; absltest turns INFO on.

    def succeed(self, *words):
        status, said = call(*words)
        self.assertEqual(status, 0, said)
        return said

    def train(self, *words):
        """Exporting is slow, and most tests do not look at it."""
        with mock.patch.object(train, "_publish"):
            return self.succeed("train", "--out", self.out, *words)

    @suite.long
    def test_a_vector_environment_trains_resumes_and_is_scored(self):
        task_flags = "--env=CartPole-v1", "--env-arg=num_envs=3", "--wrapper=ClipReward(0,0.5)"
        run = "train", "--out", self.out, "--episodes=4"
        said = self.succeed(
            *run, *task_flags, "--num-envs=2", "--steps=40", "--eval-every=40", *_SMALL
        )
        self.assertIn("for 48 steps", said)
        self.assertIn("over 4 greedy episodes", said)
        self.assertIn("for 96 steps, from step 48", self.train("--resume", "--steps=90"))
        self.assertIn(
            "over 7 greedy", self.succeed("evaluate", self.out, "--episodes=7", "--video")
        )
        for flag in ("--processes", "--observation-keys=0"):
            status, said = call("train", "--out", self.folder / "other", *task_flags, flag)
            self.assertNotEqual(status, 0)
            self.assertIn("vector", said)

    def rows(self):
        with open(self.out / "metrics.csv") as file:
            return list(csv.DictReader(file))

    @suite.long
    def test_every_flag_is_kept_and_serves_resume_and_evaluate(self):
        said = self.train(
            *_ERRAND, *_SMALL, "--env-arg=length=5", "--wrapper=own_errand:Scaled(factor=3)",
            "--wrapper=TimeLimit(4)", "--memory=lstm", "--eval-every=8", "--steps=9",
            "--set=eval_episodes=2",
        )  # fmt: skip
        self.assertRegex(said, r"PPO on own_errand:Errand for 16 steps \| .*count: one-hot.*LSTM")
        self.succeed("train", "--out", self.out, "--resume", "--steps=24", "--episodes=0")
        last = self.rows()[-1]
        self.assertEqual((last["steps"], last["return"], last["eval_return"]), ("24", "12", "12"))
        said = self.succeed("train", "--out", self.out, "--resume", "--episodes=2")
        self.assertRegex(said, r"Mean return 12\.0 .*\nMean length 4\.0, success rate 100%")
        score = score_json.read(Run(self.out))
        self.assertEqual((score.steps, score.mean_return, score.success_rate), (24, 12, 1))
        said = self.succeed(
            "evaluate", self.out / "best.keras", "--episodes=1", "--env-arg=length=1"
        )
        self.assertIn("Mean return 3.0", said)
        said = self.succeed("evaluate", self.out / "best.keras", "--episodes=1", "--env-arg=side=1")
        self.assertIn("Mean length 4.0", said)  # The run's own length is kept.
        self.assertEqual(score_json.read(Run(self.out)), score)
        self.train("--resume", "--steps=32")
        self.assertEqual(policy_source.find(self.out).name, "checkpoint.zip")
        status, said = call("train", "--out", self.out, "--resume", "--env-arg=length=6")
        self.assertEqual(status, 1)
        self.assertIn("the run has {'length': 5}", said)

    @suite.long
    def test_a_python_run_with_its_own_layer_is_scored_exported_and_trained_on(self):
        import own_layers

        chosen = task.Task(
            env="own_errand:Errand", env_args={"continuous": True}, observation_keys="orders/count"
        )
        env = task.make_env(chosen)
        policy = tfpolicies.ActorPolicy(
            env.observation_space, env.action_space, own_layers.Double()
        )
        python_run = self.folder / "python"
        learners.PPO(policy, env, rollout_steps=8, epochs=1, xla=False).learn(
            8, directory=python_run
        )
        flags = [
            "--env=own_errand:Errand",
            "--env-arg=continuous=true",
            "--observation-keys=orders/count",
        ]
        self.assertIn("pass --env", call("evaluate", python_run)[1])
        self.assertIn("name its module with --import", call("evaluate", python_run, *flags)[1])
        flags.append(f"--import={self.layers}")
        self.assertIn(
            "Mean return 2.0", self.succeed("evaluate", python_run, "--episodes=1", *flags)
        )
        self.succeed("export", python_run / "checkpoint.zip", self.folder / "export", flags[-1])

        small = ["--set=hidden_sizes=4", "--set=learning_starts=2", "--set=batch_size=2"]
        small += ["--set=rollout_steps=2", "--set=xla=false"]
        said = self.train(*flags, *small, "--init", python_run, "--steps=4")
        self.assertRegex(said, "(?s)^SAC .* 3,002 steps for the critics.*policy has not changed")
        self.assertIn("Its run had --import=", call("export", self.out, self.folder / "export")[1])
        (python_run / "checkpoint.zip").unlink()
        self.train("--resume", "--steps=8")
        warming = learners.load_policy(self.out / "checkpoint.zip", custom_objects=vars(own_layers))
        np.testing.assert_equal(warming.get_weights(), policy.get_weights())

    @suite.long
    def test_processes(self):
        self.train(*_ERRAND, *_SMALL, "--num-envs=2", "--processes", "--steps=16")
        (row,) = self.rows()
        self.assertEqual((row["return"], row["episodes"], row["success_rate"]), ("2", "8", "1"))
        self.assertNotEqual(float(row["info/pid"]), os.getpid() % 1000)

    @parameterized.parameters(
        ("sac", 32),
        ("ppo", 2048, "--memory=gru"),
        ("ppo", 256, "--env-arg=side=40", "--num-envs=4"),
    )
    def test_defaults_fit_the_task(self, algo, rollout_steps, *words):
        self.enter_context(mock.patch.object(train, "_learn"))
        self.train(*_ERRAND, "--env-arg=continuous=true", *words)
        config = run_json.read(self.out)
        self.assertEqual((config.algo, config.options.rollout_steps), (algo, rollout_steps))

    def test_sac_keeps_its_parts_and_its_updates_on_resume(self):
        words = ("--env-arg=continuous=true", "--set=hidden_sizes=4", "--set=xla=false")
        self.enter_context(mock.patch.object(train, "_learn"))
        self.train(*_ERRAND, *words, "--steps=32")
        self.assertEqual(run_json.read(self.out).options.target_entropy, -0.5)
        self.train("--resume", "--num-envs=5")
        options = run_json.read(self.out).options
        self.assertEqual((options.rollout_steps, options.updates), (6, 30))  # Still one a step.
        for change, message in {
            "weight_decay=0.01": "Cannot turn weight_decay on or off",
            "normalize_rewards=false": "Cannot turn normalize_rewards on or off",
            "rms_norm=false": "Cannot resume with rms_norm",
        }.items():
            self.assertIn(message, call("train", "--out", self.out, "--resume", "--set", change)[1])

    def test_a_first_policy_without_a_mask_gets_none_and_its_lone_copy_is_no_run(self):
        name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
        env, path = gymnasium.make(name), self.out / "init.keras"
        policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP(()))
        tfpolicies.save(policy, path)
        with mock.patch.object(train, "_learn") as learn:
            self.train(f"--env={name}", f"--init={path}")
        self.assertEqual(learn.call_args.args[0].policy.observation_spec, policy.observation_spec)

    @suite.long
    def test_sigterm_to_the_group_stops_the_processes_cleanly(self):
        words = ["train", "--out", self.out, *_ERRAND, *_SMALL, "--num-envs=2", "--processes"]
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-m", "tfpolicies", *words, "--steps=99M"],
            env={**os.environ, "PYTHONPATH": paths}, text=True, start_new_session=True,
            stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
        )  # fmt: skip
        self.addCleanup(process.kill)
        while not ((self.out / "metrics.csv").exists() and self.rows()):
            self.assertIsNone(process.poll())
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)
        said = process.communicate(timeout=300)[1]
        self.assertEqual(process.returncode, 143, said)
        self.assertNotIn("Traceback", said)
        self.assertTrue((self.out / "checkpoint.zip").exists())

    @parameterized.parameters(
        ("pass --observation-keys orders/count,view", _ERRAND[0]),
        ("'veiw' is not in the observation, whose keys are", _ERRAND[0], "--observation-keys=veiw"),
        ("one array, which has no keys", "--env=CartPole-v1", "--observation-keys=x"),
        ("--env-arg: expected NAME=VALUE", *_ERRAND, "--env-arg=length"),
        ("'lenght'. It takes length, continuous, side", *_ERRAND, "--env-arg=lenght=3"),
        ("unexpected keyword argument 'lenght'", "--env=CartPole-v1", "--env-arg=lenght=3"),
        ("missing a required argument: 'factor'", *_ERRAND, "--wrapper=own_errand:Scaled"),
        ("own_errand has no class Scale", *_ERRAND, "--wrapper=own_errand:Scale"),
        ("No module named 'nowhere'", *_ERRAND, "--wrapper=nowhere:Scaled"),
        ("Cannot import nowhere", *_ERRAND, "--import=nowhere"),
        ("nowhere.keras is missing", *_ERRAND, "--init=nowhere.keras"),
        ("NormalizeObservation", "--env=CartPole-v1", "--wrapper=NormalizeObservation"),
        ("needs --eval-every", *_ERRAND, "--set=stop_at=3"),
        ("keys 'achieved_goal'", *_ERRAND, "--set=hindsight=final"),
    )
    def test_mistakes_get_one_line_and_leave_nothing(self, message, *words):
        status, said = call("train", "--out", self.out, *words)
        self.assertEqual((status, len(said.splitlines())), (1, 1), said)
        self.assertIn(message, said)
        self.assertFalse(self.out.exists())

    def test_a_run_file_may_spell_the_new_keys_by_hand(self):
        self.out.mkdir()
        data = dict(env="x")
        data.update(wrappers="TimeLimit(4)", observation_keys="a, b", env_args=None)
        (self.out / "run.json").write_text(json.dumps(data))
        wanted = task.Task(env="x", wrappers=["TimeLimit(4)"], observation_keys=["a", "b"])
        self.assertEqual(run_json.read_task(self.out), wanted)

    def test_a_mask_and_a_tuples_indices_survive_the_choice_of_keys(self):
        from tfpolicies.environments.selection import SelectObservation

        flags, spaces = gymnasium.spaces.MultiBinary(2), gymnasium.spaces
        env = gymnasium.Env()
        env.observation_space = spaces.Dict(
            pair=spaces.Tuple([spaces.Text(3), flags]), action_mask=flags
        )
        chosen = SelectObservation(env, ["pair/1"])
        found = chosen.observation({"pair": ("go", [0, 1]), "action_mask": [1, 0]})
        self.assertEqual(found, {"pair": {1: [0, 1]}, "action_mask": [1, 0]})
        self.assertTrue(chosen.observation_space.contains(found))


if __name__ == "__main__":
    absltest.main()
