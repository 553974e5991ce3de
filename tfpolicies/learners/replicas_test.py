"""Two worker processes on loopback."""

import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.learners import checkpoint


def start_workers(arguments, **options):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    workers = []
    for index in range(2):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        extra = {"TF_CONFIG": json.dumps(config), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, *map(str, arguments)]
        workers.append(subprocess.Popen(command, env={**os.environ, **extra}, **options))
    return workers


def build(kind, env, **settings):
    spaces = pendulum().observation_space, pendulum().action_space
    policy = tfpolicies.ActorPolicy(*spaces, networks.MLP((8,)), normalize=True)
    critic = values.ActionValue(*spaces, networks.MLP((8,))) if kind is learners.SAC else None
    return kind(policy, env, critic=critic, **settings)


def pendulum():
    return gymnasium.make("Pendulum-v1")


def work(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    keras.utils.set_random_seed(index)  # The strategy must make the weights agree.
    with strategy.scope():
        ppo = build(learners.PPO, pendulum(), rollout_steps=16, batch_size=16, epochs=2)
        sac = build(learners.SAC, pendulum(), learning_starts=4, batch_size=8)
    ppo.learn(32).save(f"{folder}/before-{index}")
    collect = ppo._collector.collect

    def record(steps):
        checkpoint.write(f"{folder}/rollout-{index}", {"rollout": (rollout := collect(steps))})
        return rollout

    ppo._collector.collect = record
    ppo.learn(32).save(f"{folder}/ppo-{index}")
    sac.learn(12).save(f"{folder}/sac-{index}")
    with absltest.TestCase().assertRaisesRegex(ValueError, "workers differ"):
        ppo.learn(32 + index)


class ReplicasTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def start(self, *arguments, **options):
        workers = start_workers(arguments, **options)
        for worker in workers:
            self.addCleanup(worker.wait)
            self.addCleanup(worker.kill)
        return workers

    def test_workers_agree_with_each_other_and_with_one_process(self):
        for worker in self.start(__file__, "work", self.folder):
            self.assertEqual(worker.wait(300), 0)

        def both(name):
            return [checkpoint.read(self.folder / f"{name}-{index}") for index in range(2)]

        for name in ("ppo", "sac"):
            np.testing.assert_equal(*(each["variables"] for each in both(name)))
        rollouts = [each["rollout"] for each in both("rollout")]
        self.assertFalse(np.allclose(*(each["observation"] for each in rollouts)))

        joined = tf.nest.map_structure(lambda *leaves: np.concatenate(leaves, axis=1), *rollouts)
        single = build(
            learners.PPO, [pendulum(), pendulum()], rollout_steps=16, epochs=2, xla=False
        )
        single.restore(self.folder / "before-0")
        single._collector.collect = lambda _: {**joined, "state": ()}
        single.learn(32).save(self.folder / "single")
        tf.nest.map_structure(
            lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6),
            checkpoint.read(self.folder / "single")["variables"],
            both("ppo")[0]["variables"],
        )

    def test_a_killed_job_resumes_and_solves_cartpole(self):
        train = ["-m", "tfpolicies", "train", "--env=CartPole-v1", "--algo=ppo", "--num-envs=4"]
        train += ["--steps=50000", "--set=epochs=10", "--checkpoint-seconds=1", "--episodes=0"]
        train += ["--out", self.folder, "--resume"]
        saved = self.folder / "checkpoint.zip"
        chief, other = self.start(*train, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 300
        while not (saved.exists() and checkpoint.read(saved)["steps"] > 2000):
            self.assertIsNone(chief.poll())
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.1)
        other.kill()
        self.assertNotEqual(chief.wait(300), 0)
        steps = checkpoint.read(saved)["steps"]

        workers = self.start(*train, stdout=subprocess.PIPE, text=True)
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
        self.assertEqual([worker.returncode for worker in workers], [0, 0])
        self.assertIn(f"from step {steps:,}", outputs[0])
        self.assertEqual(outputs[1], "")
        self.assertEqual(os.listdir(self.folder / "export"), ["1"])
        policy = tfpolicies.load(self.folder / "policy.keras")
        self.assertGreater(learners.evaluate(policy, gymnasium.make("CartPole-v1"), 20).mean(), 475)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2])
    else:
        absltest.main()
