import csv
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import zipfile

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.learners import checkpoint
from tfpolicies.testing import CountingEnv
from tools import suite

ROLLOUT = {"sac": 1, "ppo": 16, "trpo": 24}


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=7)


def build(name, weights_seed=0):
    """One learner for each kind of environment and of state."""
    keras.utils.set_random_seed(weights_seed)
    spaces = pendulum().observation_space, pendulum().action_space
    torso = networks.Recurrent(4) if name == "ppo" else networks.MLP((8,))
    policy = tfpolicies.ActorPolicy(*spaces, torso, normalize=True)
    if name == "sac":
        critic = values.ActionValue(*spaces, networks.MLP((8,)), normalize=True)
        policy = tfpolicies.SmoothedPolicy(policy)
        return learners.SAC(
            policy,
            pendulum(),
            critic=critic,
            learning_starts=0,
            batch_size=8,
            n_step=2,
            capacity=16,
            rollout_steps=1,
            xla=suite.IS_LONG,
        )
    settings = dict(rollout_steps=8, batch_size=8, epochs=1, normalize_rewards=True, xla=False)
    if name == "ppo":
        return learners.PPO(policy, [pendulum(), pendulum()], **settings, decay_steps=1000)
    return learners.TRPO(policy, gymnasium.vector.SyncVectorEnv([pendulum] * 3), **settings)


def resume_all(folder):
    for name, steps in ROLLOUT.items():
        learner = build(name, weights_seed=1).restore(f"{folder}/{name}-half")
        learner.learn(10 * steps).save(f"{folder}/{name}-resumed")


class Eventful(gymnasium.Wrapper):
    """Calls `event` in place of the reward from step `at` on."""

    def __init__(self, at, event):
        super().__init__(CountingEnv())
        self.left, self.event = at, event

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.left -= 1
        return observation, self.event() or reward if self.left == 0 else reward, *rest


def small_ppo(env, width=4, **settings):
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((width,)))
    return learners.PPO(policy, env, rollout_steps=8, epochs=1, xla=False, **settings)


class LearnerTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.checkpoint = self.folder / "checkpoint.zip"

    @suite.long
    def test_resuming_in_a_new_process_changes_nothing(self):
        for name, steps in ROLLOUT.items():
            learner = build(name).learn(10 * steps)
            learner.save(self.folder / f"{name}-half")
            learner.learn(10 * steps).save(self.folder / f"{name}-whole")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(
            [sys.executable, __file__, "resume", self.folder], env=environment, check=True
        )
        for name, steps in ROLLOUT.items():
            whole, resumed = (
                checkpoint.read(self.folder / f"{name}-{x}") for x in ("whole", "resumed")
            )
            self.assertEqual(resumed["steps"], 20 * steps)
            for key in ("variables", "random", "collector"):
                np.testing.assert_equal(resumed[key], whole[key], f"{name} {key}")
            if name == "sac":
                np.testing.assert_equal(*(x["pool"].last_n_batch(16) for x in (whole, resumed)))

    def test_recurrent_ppo_resumes_bit_for_bit(self):
        learner = build("ppo").learn(32)
        learner.save(self.checkpoint)
        whole = learner.learn(32).policy.get_weights()
        np.testing.assert_equal(
            learner.restore(self.checkpoint).learn(32).policy.get_weights(), whole
        )

    def test_ctrl_c_saves_and_writes_every_file(self):
        learner = small_ppo(Eventful(12, lambda: signal.raise_signal(signal.SIGINT)))
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        with self.assertRaises(KeyboardInterrupt):
            learner.learn(800, directory=self.folder)
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 16)

        learner.learn(8, directory=self.folder)
        with open(self.folder / "metrics.csv") as file:
            (row,) = csv.DictReader(file)
        self.assertEqual((row["steps"], row["episodes"], row["return"]), ("24", "8", "3"))
        self.assertTrue((self.folder / "curve.png").read_bytes().startswith(b"\x89PNG"))
        events = b"".join(path.read_bytes() for path in self.folder.glob("tensorboard/events*"))
        self.assertIn(b"value_loss", events)
        with self.assertRaisesRegex(FileExistsError, "holds a run"):
            small_ppo(CountingEnv()).learn(8, directory=self.folder)

    def test_ctrl_c_saves_when_it_also_ends_the_environment(self):
        def die():
            signal.raise_signal(signal.SIGINT)
            raise EOFError

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        with self.assertRaises(EOFError):
            small_ppo(Eventful(12, die)).learn(800, directory=self.folder)
        self.assertEqual(checkpoint.read(self.checkpoint)["steps"], 8)

    def test_a_diverged_update_keeps_the_last_good_checkpoint(self):
        learner, message = (
            small_ppo(Eventful(12, lambda: 1e38), normalize_rewards=False),
            "by step 16",
        )
        with self.assertRaisesRegex(FloatingPointError, message):
            learner.learn(80, directory=self.folder, checkpoint_seconds=0)
        self.assertEqual(learner.restore(self.checkpoint).steps, 8)
        self.assertEqual(learner.learn(8).steps, 16)

    def test_an_environment_that_ignores_its_seed_restarts(self):
        def noisy():
            env = CountingEnv(100)
            change = lambda _: np.random.default_rng().random(1, np.float32)
            return gymnasium.wrappers.TransformObservation(env, change, env.observation_space)

        first = small_ppo(noisy())
        first.collect(8)
        first.save(self.checkpoint)
        env = noisy()
        env.step = lambda action: self.fail("An old action was sent, though it may be illegal now.")
        with self.assertLogs("tfpolicies", "WARNING"):
            self.assertEqual(small_ppo(env).restore(self.checkpoint).steps, 8)

    @parameterized.parameters("sac", "ppo")
    def test_a_checkpoint_holds_each_variable_once(self, name):
        held = [id(each) for group in build(name).checkpoint_variables().values() for each in group]
        self.assertLen(set(held), len(held))

    def test_bad_checkpoints_change_nothing(self):
        learner = small_ppo(CountingEnv())
        before = learner.policy.get_weights()
        with self.assertRaisesRegex(FileNotFoundError, "no such checkpoint"):
            learner.restore(self.checkpoint)
        small_ppo(CountingEnv(), width=5).save(self.checkpoint)
        with self.assertRaisesRegex(ValueError, "does not fit the policy"):
            learner.restore(self.checkpoint)
        self.checkpoint.write_bytes(self.checkpoint.read_bytes()[:-50])
        with self.assertRaisesRegex(ValueError, "damaged"):
            learner.restore(self.checkpoint)
        with zipfile.ZipFile(self.checkpoint, "w") as archive:
            archive.writestr("checkpoint.json", json.dumps({"format_version": 99}))
        with self.assertRaisesRegex(ValueError, "newer format version 99"):
            learner.restore(self.checkpoint)
        np.testing.assert_equal(learner.policy.get_weights(), before)


if __name__ == "__main__":
    if sys.argv[1:2] == ["resume"]:
        resume_all(sys.argv[2])
    else:
        absltest.main()
