"""No work is lost to a signal, a failure, a second run or a damaged file."""

import csv
import errno
import os
import pathlib
import resource
import signal
import tempfile
import time
from unittest import mock

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.learners import checkpoint
from tfpolicies.runs import curve, log, signals
from tfpolicies.testing import CountingEnv


class Eventful(CountingEnv):
    """Calls `event` in its step number `at`."""

    def __init__(self, at=0, event=None):
        super().__init__()
        self.left, self.event = at, event

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            self.event()
        return super().step(action)


class Idle(learners.Learner):
    """Collects and learns nothing, so it needs no graph."""

    def __init__(self, env=None, **settings):
        env = env or CountingEnv()
        super().__init__(_policy(env), env, **settings)

    def iterate(self):
        self.collect(4)
        return {}


class Reporting(Idle):
    """Logs a row in each iteration, with the metrics that `report(steps)` gives."""

    def iterate(self):
        self.steps += 1000
        return self.report(self.steps)


def _policy(env):
    return tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((2,)))


def _sac():
    env = gymnasium.make("Pendulum-v1")
    critic = values.ActionValue(env.observation_space, env.action_space, networks.MLP((2,)))
    return learners.SAC(_policy(env), env, critic=critic, capacity=100, rollout_steps=1)


class LoopTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.checkpoint, self.table = self.folder / "checkpoint.zip", self.folder / "metrics.csv"
        self.enter_context(mock.patch.object(curve, "draw"))  # It is slow.

    def handle(self, number, handler):
        self.addCleanup(signal.signal, number, signal.signal(number, handler))

    def rows(self):
        with open(self.table) as file:
            return list(csv.DictReader(file))

    @parameterized.parameters(signal.SIGTERM, signal.SIGHUP)
    def test_a_signal_saves_and_then_ends_the_program(self, number):
        def send_twice():
            self.assertTrue(callable(signal.getsignal(number)), "It would end this test.")
            signal.raise_signal(number)
            signal.raise_signal(number)

        self.handle(number, signal.SIG_DFL)
        with self.assertRaises(SystemExit) as caught:
            Idle(Eventful(6, send_twice)).learn(800, directory=self.folder)
        self.assertEqual(caught.exception.code, 128 + number)
        self.assertEqual(Idle().restore(self.checkpoint).steps, 8)
        self.assertIs(signal.getsignal(number), signal.SIG_DFL)

    def test_a_program_s_own_handler_stays_in_charge(self):
        self.handle(signal.SIGTERM, handler := mock.Mock())
        env = Eventful(6, lambda: signal.raise_signal(signal.SIGTERM))
        self.assertEqual(Idle(env).learn(16, directory=self.folder).steps, 16)
        handler.assert_called_once()

    @parameterized.parameters(ValueError, ConnectionError, FloatingPointError, SystemExit)
    def test_an_environment_that_raises_leaves_a_checkpoint(self, kind):
        with self.assertRaises(kind):
            Idle(Eventful(10, mock.Mock(side_effect=kind))).learn(800, directory=self.folder)
        self.assertEqual(Idle().restore(self.checkpoint).learn(4, directory=self.folder).steps, 12)

    def test_a_resume_gets_past_a_nan_that_the_seed_decides(self):
        class Glitch(CountingEnv):
            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, np.nan if self.np_random.random() < 0.1 else 1.0, *rest

        learner, failures = Idle(Glitch()), 0
        while learner.steps < 40 and failures < 40:
            try:
                learner.learn(40 - learner.steps, directory=self.folder)
            except FloatingPointError:
                failures += 1
                learner.restore(self.checkpoint)
        self.assertEqual(learner.steps, 40)
        self.assertGreater(failures, 0)

    def test_sigterm_saves_while_the_environment_hangs(self):
        def hang():
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)

        self.handle(signal.SIGTERM, signal.SIG_DFL)
        with mock.patch.object(signals, "_PATIENCE_SECONDS", 0.1), self.assertRaises(SystemExit):
            Idle(Eventful(10, hang)).learn(800, directory=self.folder)
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 8)

    def test_a_second_learner_is_refused_while_the_first_runs(self):
        def intrude():
            with self.assertRaisesRegex(FileExistsError, "in use by another run"):
                Idle().learn(4, directory=self.folder)

        env = Eventful(2, mock.Mock(side_effect=intrude))
        Idle(env).learn(8, directory=self.folder)
        env.event.assert_called_once()
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 8)

    def test_a_learner_that_was_overtaken_is_refused(self):
        slow = Idle().learn(4, directory=self.folder)
        Idle().restore(self.checkpoint).learn(40, directory=self.folder)
        with self.assertRaisesRegex(FileExistsError, "does not go on from"):
            slow.learn(4, directory=self.folder)
        self.assertEqual(slow.restore(self.checkpoint).learn(4, directory=self.folder).steps, 48)

    def test_steps_far_past_the_decay_are_refused(self):
        self.assertRaisesRegex(ValueError, "run out by step 7", Idle(decay_steps=7).learn, 12)

    def test_checkpoints_leave_the_latest_experience_to_be_saved(self):
        rebuilt = _sac().pool
        first = _sac().learn(30, directory=self.folder)
        first.pool.save_latest_experience(self.folder / "a")
        first.learn(10, directory=self.folder)
        second = _sac().restore(self.checkpoint).learn(5, directory=self.folder)
        second.pool.save_latest_experience(self.folder / "b")
        for name, rows in (("a", 30), ("b", 45)):
            rebuilt.load_experience(self.folder / name)
            self.assertLen(rebuilt, rows)
        np.testing.assert_equal(
            *(pool.last_n_batch(45, episode_indices=True) for pool in (rebuilt, second.pool))
        )

    def test_a_tilde_is_home(self):
        self.enter_context(mock.patch.dict(os.environ, HOME=str(self.folder)))
        Idle().learn(4, directory="~/run").save("~/copy")
        self.assertCountEqual(os.listdir(self.folder), ["run", "copy"])
        later = Idle().restore("~/run/checkpoint.zip")
        self.assertEqual(later.learn(4, directory=self.folder / "run").steps, 8)

    def test_any_damaged_byte_is_harmless_or_named(self):
        state = {"steps": 3, "weights": np.arange(3.0)}
        checkpoint.write(self.checkpoint, state)
        data = self.checkpoint.read_bytes()
        for index, byte in enumerate(data):
            for flip in (1, 8, 255):
                self.checkpoint.write_bytes(data[:index] + bytes([byte ^ flip]) + data[index + 1 :])
                try:
                    found = checkpoint.read(self.checkpoint)
                except ValueError as error:
                    self.assertIn(f"{self.checkpoint} is not a checkpoint, or is dam", str(error))
                else:
                    np.testing.assert_equal(found, {"format_version": 3, **state})
        checkpoint.write(self.checkpoint, state)
        with self.assertRaisesRegex(ValueError, "it lacks collector"):
            Idle().restore(self.checkpoint)

    def test_rows_are_appended_as_they_come_and_late_columns_are_added(self):
        seen = []

        def report(steps):
            if steps == 2000:
                os.link(self.table, self.folder / "same file")
            seen.append((len(self.rows()), self.table.stat().st_nlink))
            return {"loss": 1, **({"late": 2} if steps == 4000 else {})}

        learner = Reporting()
        learner.report = report
        learner.learn(5000, directory=self.folder)
        self.assertEqual(seen, [(0, 1), (1, 2), (2, 2), (3, 2), (4, 1)])
        self.assertEqual([row["late"] for row in self.rows()], ["", "", "", "2", ""])

    def test_a_resumed_table_has_nothing_from_after_the_checkpoint(self):
        learner = Reporting()
        learner.report = lambda steps: {"loss": 1}
        learner.learn(2000, directory=self.folder)
        with open(self.table, "a") as file:
            file.write("3000,0,0,,,7\n40")
        learner.restore(self.checkpoint).learn(1000, directory=self.folder)
        found = [(row["steps"], row["loss"]) for row in self.rows()]
        self.assertEqual(found, [("1000", "1"), ("2000", "1"), ("3000", "1")])

    def test_a_full_disk_is_named_and_tears_no_line(self):
        rows = [{"steps": 1000}]
        written = log.Table(self.table, rows, ["steps"])
        rows.append({"steps": 2000})
        before, limits = self.table.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
        with self.assertRaises(OSError) as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 2, limits[1]))
            try:
                written.update()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        self.assertEqual(caught.exception.errno, errno.EFBIG)
        self.assertEqual(caught.exception.filename, str(self.table))
        self.assertEqual(self.table.read_bytes(), before)

    def test_evaluation_speaks_at_the_first_cut_episode_and_can_stop(self):
        env, said = CountingEnv(100), []
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            returns = learners.evaluate(
                _policy(env), env, max_steps=1, max_cut=2,
                on_step=lambda _: said.append(len(logs.output)),
            )  # fmt: skip
        self.assertEqual((said, len(returns)), ([0, 1], 2))


if __name__ == "__main__":
    absltest.main()
