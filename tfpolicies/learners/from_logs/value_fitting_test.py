"""Fitted values against those that are known, and learning from files in blocks."""

import pathlib
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import pyarrow
import pyarrow.csv
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import tfpolicies
from tfpolicies import learners, networks, offline, values
from tfpolicies.learners import checkpoint, replicas_test
from tfpolicies.replay.logs import piles
from tools import suite

_X, _CHOICE = spaces.Box(-1, 1, (1,)), spaces.Discrete(2, start=1)
_FAST = dict(learning_rate=0.01, decay_steps=300, xla=False)


def _critic(observed=_X, kind=values.DiscreteActionValues, torso=None, **options):
    keras.utils.set_random_seed(0)
    return kind(observed, _CHOICE, torso or networks.MLP((16, 16)), **options)


def _bandit(count):
    random = np.random.default_rng(0)
    x, action = np.sort(random.uniform(-1, 1, count)), random.integers(1, 3, count)
    return {"obs": x, "action": action, "reward": random.normal(x * action, 0.1)}


def _chain(episodes, unfinished=100):
    """Three steps, in which action 2 pays 1. The unfinished episodes have two."""
    random, times = np.random.default_rng(0), np.tile(np.arange(3), episodes)
    action, ids = random.integers(1, 3, len(times)), np.repeat(np.arange(episodes), 3)
    rows = dict(obs=times, action=action, reward=action - 1.0, episode=ids, done=times == 2)
    rows["propensity"] = np.full(len(times), 0.5)
    return {name: column[(ids >= unfinished) | (times < 2)] for name, column in rows.items()}


class ValueFittingTest(parameterized.TestCase):
    @parameterized.parameters(
        suite.cases(
            [(values.DiscreteActionValues, 1e4, 1e5)],
            [(values.ActionValue, 1e-4, 0), (values.DiscreteActionValues, 1e7, 0)],
        )
    )
    def test_rewards_in_any_unit(self, kind, unit, offset):
        logs, critic = _bandit(2000), _critic(kind=kind)
        logs["reward"] = offset + unit * logs["reward"]
        learner = learners.ValueFitting(critic, logs, **_FAST).learn(300)
        assert_allclose(learner.history[-1]["held_out_loss"], (0.1 * unit) ** 2, rtol=0.4)
        found = (
            critic([0.5]) if kind is values.DiscreteActionValues else critic([[0.5]] * 2, [1, 2])
        )
        assert_allclose((found - offset) / unit, [0.5, 1], atol=0.06)

    @parameterized.parameters(suite.cases([False], [True]))
    def test_a_policys_returns_narrow_its_estimate(self, has_memory):
        policy = tfpolicies.ActorPolicy(spaces.Discrete(3), _CHOICE, networks.MLP(()))
        policy.set_weights([np.zeros((3, 2)), np.log([0.2, 0.8])])
        critic = _critic(spaces.Discrete(3), torso=networks.Recurrent(8) if has_memory else None)
        learners.ValueFitting(critic, _chain(400), policy, gamma=0.9, **_FAST).learn(300)
        later = 0.8 * np.array([0.9 + 0.81, 0.9, 0])
        assert_allclose(critic.unroll([[0, 1, 2]])[0][0], later[:, None] + [0, 1], atol=0.06)
        logs = _chain(400, unfinished=0)
        plain, robust = (
            offline.estimate(policy, logs, 0.9, critic=x, confidence=0.999) for x in (None, critic)
        )
        self.assertBetween(0.8 + later[0], robust.low, robust.high)
        self.assertLess(robust.high - robust.low, 0.2 * (plain.high - plain.low))

    def test_sorted_files_in_blocks_and_exact_resume(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context(mock.patch.object(piles, "BLOCK_BYTES", 200_000))
        pyarrow.csv.write_csv(pyarrow.table(_bandit(3000)), path := folder / "logs.csv")

        def learner():
            policy = tfpolicies.UniformPolicy(_X, _CHOICE)
            return learners.ValueFitting(_critic(), path, policy, batch_size=32, **_FAST)

        whole = learner().learn(130, directory=folder).learn(170)
        resumed = learner().restore(folder / "checkpoint.zip").learn(170)
        assert_equal(resumed.critic.get_weights(), whole.critic.get_weights())
        assert_allclose(whole.critic([[-0.5], [0.5]]), [[-0.5, -1], [0.5, 1]], atol=0.06)
        pyarrow.csv.write_csv(pyarrow.table(_bandit(2999)), path)
        with self.assertRaisesRegex(ValueError, "does not fit the logs"):
            learner().restore(folder / "checkpoint.zip")

    def test_refusals(self):
        uniform = tfpolicies.UniformPolicy(_X, _CHOICE)
        for critic, options, message in (
            (values.StateValue(_X), {}, "expected a values.ActionValue"),
            (_critic(), {"gamma": 0.9}, "there is no policy"),
            (_critic(), {"gamma": 0.9, "policy": uniform}, "each row would be an episode"),
            (_critic(spaces.Discrete(3)), {"policy": uniform}, "the policy's observation_spec"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                learners.ValueFitting(critic, _bandit(4), **options)

    @suite.long
    def test_workers_share_the_files_and_resume_exactly(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        for index, (count, action) in enumerate([(600, 1), (200, 2)]):
            rows = _bandit(count) | {
                "action": np.full(count, action),
                "reward": np.ones(count) * action,
            }
            pyarrow.csv.write_csv(pyarrow.table(rows), folder / f"{index}.csv")
        workers = replicas_test.start_workers([__file__, "work", folder])
        for worker in workers:
            self.addCleanup(worker.wait)
            self.addCleanup(worker.kill)
        self.assertEqual([worker.wait(300) for worker in workers], [0, 0])
        for name in ("Cloning", "ValueFitting"):
            assert_equal(*(checkpoint.read(folder / f"{name}-{n}")["variables"] for n in range(2)))


def _work(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def made():
        with strategy.scope():
            critic, logs = _critic(), f"{folder}/*.csv"
            policy = tfpolicies.ActorPolicy(_X, _CHOICE, networks.MLP((4,)))
            uniform, fast = (
                tfpolicies.UniformPolicy(_X, _CHOICE),
                dict(learning_rate=0.03, decay_steps=100),
            )
            return learners.Cloning(policy, logs, **fast), learners.ValueFitting(
                critic, logs, uniform, **fast
            )

    for whole, resumed in zip(cloning_and_fitting := made(), made()):
        name = f"{folder}/{type(whole).__name__}"
        whole.learn(90).save(f"{name}-{strategy.cluster_resolver.task_id}")
        whole.learn(10)  # After which the chief's file is there.
        resumed.restore(f"{name}-0").learn(10)
        assert_equal(
            *(np.asarray(x.checkpoint_variables()["optimizer"][-1]) for x in (whole, resumed))
        )
    cloning, fitting = cloning_and_fitting
    assert_allclose(cloning.policy.distribution([0.0]).prob(1), 0.75, atol=0.03)
    assert_allclose(fitting.critic([0.0]), [1, 2], atol=0.03)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        _work(sys.argv[2])
    else:
        absltest.main()
