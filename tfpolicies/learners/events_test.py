"""Whatever happens to a run, it loses no trained weights, and it can go on."""

import contextlib
import errno
import itertools
import os
import pathlib
import shutil
import signal
import sys
import tempfile
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners import checkpoint
from tfpolicies.runs import curve
from tfpolicies.runs.directory import Run
from tfpolicies.testing import CountingEnv
from tools import suite

EVENTS = ("ctrl_c", "sigterm", "dead_stderr", "nan", "error", "kill", "full_disk", "copy")
_FILE_OPERATIONS = ("fsync", "replace", "unlink", "mkdir")
_ROLLOUT = 4


class Eventful(CountingEnv):
    """Calls `event` in its step number `left`, and pays what that returns."""

    left, event = 0, None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        return observation, (self.event() or reward) if self.left == 0 else reward, *rest


class Stamping(learners.Learner):
    """Its weights are its steps, so a file shows how much training it holds."""

    def iterate(self):
        self.collect(_ROLLOUT)
        for weight in self.policy.trainable_variables:
            weight.assign(np.full(weight.shape, self.steps))
        return {"loss": 1.0}


def steps_of(path):
    policy = learners.load_policy(path) if path.suffix == ".zip" else tfpolicies.load(path)
    return int(policy.trainable_variables[0].numpy().flat[0])


class EventsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.env = Eventful()
        spaces = cls.env.observation_space, cls.env.action_space
        cls.policy = tfpolicies.ActorPolicy(*spaces, networks.MLP(()), normalize=False)
        cls.collector = learners.Collector(cls.policy, cls.env, 0)  # Compiled once for all.
        cls.evaluation = learners.Evaluation(CountingEnv(), 2 * _ROLLOUT, 1, score=cls.score)
        cls.enter_context(mock.patch.object(curve, "draw"))  # It is slow.

    @classmethod
    def score(cls, _):
        return float(cls.policy.trainable_variables[0].numpy().flat[0] * 7 % 40)

    def setUp(self):
        super().setUp()
        root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folders = (root / str(number) for number in itertools.count())
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        for number, handler in usual.items():
            self.addCleanup(signal.signal, number, signal.signal(number, handler))

    def resume(self, run):
        """As a new process would."""
        self.env.left = 0
        for weight in self.policy.trainable_variables:
            weight.assign(np.zeros(weight.shape))
        learner = Stamping(self.policy, collector=self.collector)
        return learner.restore(run.checkpoint) if run.checkpoint.exists() else learner

    def learn(self, learner, run, seconds=np.inf):
        options = {"progress": True, "checkpoint_seconds": seconds, "callbacks": [self.evaluation]}
        learner.learn(3 * _ROLLOUT, directory=run.path, **options)

    def suffer(self, event, learner, run, random):
        """Returns the run as the event leaves it, and whether it must hold every step taken."""
        self.env.left = int(random.integers(1, 3 * _ROLLOUT))
        if event in ("kill", "full_disk"):
            self.env.left = 0
            return self.suffer_on_disk(event, learner, run, int(random.integers(30))), False
        self.env.event, raised = {
            "ctrl_c": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
            "sigterm": (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
            "dead_stderr": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
            "nan": (lambda: np.nan, FloatingPointError),
            "error": (mock.Mock(side_effect=ConnectionError), ConnectionError),
            "copy": (lambda: None, None),
        }[event]
        dead = mock.Mock(encoding="utf-8", **{"write.side_effect": BrokenPipeError})
        with (
            self.assertRaises(raised) if raised else contextlib.nullcontext(),
            contextlib.redirect_stderr(dead if event == "dead_stderr" else sys.stderr),
        ):
            self.learn(learner, run)
        return self.copy(run) if event == "copy" else run, True

    def suffer_on_disk(self, event, learner, run, at):
        """From a file operation on, the disk is full; or the run is what a kill there leaves."""
        calls, left = itertools.count(), []

        def watched(name, operation):
            def call(*arguments, **options):
                if (number := next(calls)) == at and event == "kill":
                    left.append(self.copy(run))
                if number >= at and event == "full_disk" and name == "fsync":
                    raise OSError(errno.ENOSPC, "No space left on device")
                return operation(*arguments, **options)

            return call

        spies = {name: watched(name, getattr(os, name)) for name in _FILE_OPERATIONS}
        with mock.patch.multiple(os, **spies), contextlib.suppress(OSError):
            self.learn(learner, run, seconds=0)
        return left[0] if left else run

    def copy(self, run):
        """Without the files' times."""
        copy = Run(next(self.folders))
        if run.path.exists():
            shutil.copytree(run, copy, copy_function=shutil.copyfile)
        return copy

    @parameterized.parameters(range(20 if suite.IS_LONG else 1))
    def test_random_events(self, seed):
        random, run = np.random.default_rng(seed), Run(next(self.folders))
        self.learn(self.resume(run), run)
        for event in random.permutation(EVENTS):
            learner, best = self.resume(run), run.best_score("eval_score", -1)
            before = learner.steps
            run, holds_all = self.suffer(event, learner, run, random)
            kept = steps_of(run.latest_policy())
            self.assertBetween(kept, learner.steps if holds_all else before, learner.steps, event)
            self.assertEqual(checkpoint.read(run.checkpoint)["steps"], kept, event)
            self.assertGreaterEqual(run.best_score("eval_score", -1), best, event)
            self.assertEqual(run.best_score("eval_score", -1), steps_of(run.best) * 7 % 40, event)
        self.learn(last := self.resume(run), run)
        logged = [int(line.partition(",")[0]) for line in run.table.read_text().splitlines()[1:]]
        self.assertEqual(logged, sorted({row["steps"] for row in last.history}))
        self.assertEqual(logged[-1], steps_of(run.checkpoint))
        self.assertEmpty([name for name in os.listdir(run) if name.startswith(".")])


if __name__ == "__main__":
    absltest.main()
