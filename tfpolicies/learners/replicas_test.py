"""Two worker processes on loopback."""

import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import tempfile

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.learners import checkpoint
from tools import suite

# CartPole, whose second worker is killed once, in its third rollout.
DOOMED = """
import json, os, pathlib, signal
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Doomed(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        if self.steps == 1200 and index == 1 and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

gymnasium.register("Doomed-v0", Doomed, max_episode_steps=500)
"""


def start_workers(arguments, **options):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    workers = []
    for index in range(2):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        extra = {
            "TF_CONFIG": json.dumps(config),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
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
        ppo = build(
            learners.PPO, pendulum(), rollout_steps=16, batch_size=16, epochs=2, target_kl=1e-5
        )
        sac = build(learners.SAC, pendulum(), learning_starts=4, batch_size=8, rollout_steps=1)
    ppo.learn(32).save(f"{folder}/before-{index}")
    collect = ppo.collector.collect

    def record(steps):
        checkpoint.write(f"{folder}/rollout-{index}", {"rollout": (rollout := collect(steps))})
        return rollout

    ppo.collector.collect = record
    ppo.learn(32).save(f"{folder}/ppo-{index}")
    sac.learn(12).save(f"{folder}/sac-{index}")
    # A restore rebuilds the critics if the defaults differ, here outside the scope.
    sac._defaults["gamma"] = 0.5
    assert isinstance(
        sac.restore(f"{folder}/sac-{index}").critics[1].weights[0].value,
        tf.distribute.DistributedValues,
    )
    # Only the second worker wants to stop, at the first row.
    ppo.collector.collect = collect
    stopped = ppo.learn(9000, callbacks=[lambda *_: True] * index)
    absltest.TestCase().assertEqual(stopped.steps, 64 + 1024)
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
            learners.PPO,
            [pendulum(), pendulum()],
            rollout_steps=16,
            epochs=2,
            target_kl=1e-5,
            xla=False,
        )
        single.restore(self.folder / "before-0")
        running = [each["reward_scale"][1] for each in both("before")]  # Each worker's returns.
        single._reward_scale._returns = np.concatenate(running)
        single.collector.collect = lambda _: {**joined, "state": ()}
        single.learn(32).save(self.folder / "single")
        tf.nest.map_structure(
            lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6),
            checkpoint.read(self.folder / "single")["variables"],
            both("ppo")[0]["variables"],
        )

    @suite.long
    def test_a_killed_job_resumes_and_solves_cartpole(self):
        (self.folder / "doomed.py").write_text(DOOMED)
        run = self.folder / "run"
        train = [
            "-m",
            "tfpolicies",
            "train",
            "--env=doomed:Doomed-v0",
            "--algo=ppo",
            "--num-envs=2",
        ]
        train += ["--steps=80000", "--set=rollout_steps=512", "--set=batch_size=256"]
        train += ["--set=learning_rate=1e-3", "--set=normalize_rewards=true", "--set=decay=true"]
        train += ["--set=gamma=0.98"]  # With the default horizon, one run in three ends in a dip.
        train += ["--checkpoint-seconds=0", "--episodes=0", "--out", run, "--resume"]
        chief, other = self.start(*train, stdout=subprocess.DEVNULL, cwd=self.folder)
        self.assertEqual(other.wait(300), -signal.SIGKILL)
        self.assertNotEqual(chief.wait(300), 0)
        steps = checkpoint.read(run / "checkpoint.zip")["steps"]
        self.assertEqual(steps, 4096)

        workers = self.start(*train, stdout=subprocess.PIPE, text=True, cwd=self.folder)
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
        self.assertEqual([worker.returncode for worker in workers], [0, 0])
        self.assertIn(f"from step {steps:,}", outputs[0])
        self.assertEqual(outputs[1], "")
        self.assertEqual(os.listdir(run / "export"), ["1"])
        policy = tfpolicies.load(run / "policy.keras")
        self.assertGreater(learners.evaluate(policy, gymnasium.make("CartPole-v1"), 20).mean(), 475)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2])
    else:
        absltest.main()
