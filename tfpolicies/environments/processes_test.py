"""Environments in workers: the same results as a list's, and no way to lose or orphan them."""

import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import signal
from unittest import mock

import gymnasium
import numpy as np
from absl.testing import absltest

import tfpolicies
from tfpolicies._system import tracebacks
from tfpolicies.environments import adapters, processes
from tfpolicies.environments.processes import Processes
from tfpolicies.environments.statistics import Statistics


def pendulum():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("Pendulum-v1", max_episode_steps=5))


class Obedient(gymnasium.Env):
    """Its actions: nothing, raise, die, and hang with the GIL held after signalling the parent."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if action == 1:
            json.loads("{")  # An error in this package would count as ours.
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == 3:
            os.kill(multiprocessing.parent_process().pid, signal.SIGUSR1)
            ctypes.PyDLL(None).sleep(600)
        return np.zeros(1, np.float32), 0.0, False, False, {}


def obedient_holding(pipe):
    return Obedient()


def hang_and_be_killed(pipe):
    """SIGUSR1 kills this process. Its worker keeps `pipe` open for as long as it lives."""
    adapter = adapters.adapt(Processes(functools.partial(obedient_holding, pipe), 1))
    adapter.reset(0)
    adapter.step(np.array([3]))


def stop(worker):
    signal.raise_signal(signal.SIGTERM)
    return "still here"


class ProcessesTest(absltest.TestCase):
    def start(self, make_env, count):
        env = self.enter_context(contextlib.closing(Processes(make_env, count)))
        adapter = adapters.adapt(env)
        adapter.reset(0)
        return env, adapter

    def test_they_collect_and_resume_as_a_list_does(self):
        env, _ = self.start(pendulum, 2)
        self.assertEqual(env.spec.id, "Pendulum-v1")
        policy = tfpolicies.UniformPolicy(env.observation_space, env.action_space)
        listed, parallel = (
            tfpolicies.learners.Collector(policy, each, 0)
            for each in ([pendulum(), pendulum()], env)
        )
        np.testing.assert_equal(parallel.collect(12), listed.collect(12))
        state = parallel.get_state()
        np.testing.assert_equal(state, listed.get_state())
        parallel.collect(7)
        self.assertTrue(parallel.set_state(state))
        np.testing.assert_equal(parallel.collect(9), listed.collect(9))
        self.assertEqual(Statistics(env).wrappers, {"NormalizeReward"})

    def test_an_error_arrives_with_its_traceback_and_a_death_with_its_cause(self):
        env, adapter = self.start(Obedient, 2)
        self.assertEqual(env.call(stop), ["still here"] * 2)
        try:
            adapter.step(np.array([0, 1]))
        except json.JSONDecodeError as error:
            self.assertRegex(str(error.__cause__), "(?s)worker 1.*in step.*json.loads")
            self.assertTrue(tracebacks.in_environment(error))
        else:
            self.fail("It did not raise.")
        with self.assertRaisesRegex(ChildProcessError, "worker 1 .*killed by SIGKILL"):
            adapter.step(np.array([0, 2]))
        self.assertIsNone(adapter.history())

    def test_a_hung_worker_can_be_left_and_is_killed(self):
        self.enter_context(mock.patch.object(processes, "_SECONDS_TO_CLOSE", 0))
        others = set(multiprocessing.active_children())
        env, adapter = self.start(Obedient, 1)
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGUSR1, previous)
        self.assertRaises(KeyboardInterrupt, adapter.step, np.array([3]))
        self.assertIsNone(adapter.history())
        env.close()
        self.assertEmpty(set(multiprocessing.active_children()) - others)

    def test_a_hung_worker_ends_with_its_parent(self):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        parent = context.Process(target=hang_and_be_killed, args=(theirs,))
        with theirs:
            parent.start()
        self.addCleanup(parent.kill)
        self.assertTrue(ours.poll(120))
        self.assertRaises(EOFError, ours.recv)
        parent.join()
        self.assertEqual(parent.exitcode, -signal.SIGUSR1)


if __name__ == "__main__":
    absltest.main()
