import json
import pathlib
import tempfile
import warnings
import zipfile

import gymnasium
import keras
import numpy as np
from absl.testing import absltest

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners.checkpoint import load_policy

ENV = gymnasium.make("Pendulum-v1")
OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def setUpModule():
    keras.utils.set_random_seed(0)


class Doubling(keras.Layer):
    def call(self, inputs):
        return 2 * inputs


def actor(*layers, width=2):
    torso = keras.Sequential([networks.MLP((width,), "tanh"), *layers])
    return tfpolicies.ActorPolicy(ENV.observation_space, ENV.action_space, torso, normalize=True)


class LoadPolicyTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "checkpoint.zip"

    def save(self, policy):
        for weight in policy.trainable_weights:
            weight.assign(np.random.default_rng(1).normal(size=weight.shape))
        policy.update_normalizer(3 * OBSERVATIONS + 1)
        pool = tfpolicies.ReplayPool.for_transitions(ENV.observation_space, ENV.action_space, 4)
        learners.Learner(policy, pool=pool).save(self.path)
        return policy

    def rewrite(self, name, change):
        with zipfile.ZipFile(self.path) as archive:
            members = {each: archive.read(each) for each in archive.namelist()}
        with zipfile.ZipFile(self.path, "w") as archive:
            for each, data in members.items():
                archive.writestr(each, change(data) if each == name else data)

    def assert_same(self, *policies):
        np.testing.assert_array_equal(*(each.actions(OBSERVATIONS, seed=0) for each in policies))

    def test_rebuilds_the_policy_without_reading_the_pool(self):
        policy = self.save(actor())
        self.rewrite("pool", lambda data: b"damaged")
        self.assert_same(load_policy(self.folder), policy)
        self.assert_same(load_policy(self.path, actor()), policy)
        with self.assertRaisesRegex(ValueError, "learners.load_policy"):
            tfpolicies.load(self.path)

    def test_own_layers_must_be_named(self):
        policy = self.save(actor(Doubling()))
        with self.assertRaisesRegex(ValueError, "checkpoint.zip needs 'Doubling'"):
            load_policy(self.path)
        self.assert_same(load_policy(self.path, custom_objects={"Doubling": Doubling}), policy)

    def test_a_policy_with_code_is_checkpointed_quietly_by_its_weights(self):
        policy, alike = (actor(keras.layers.Lambda(lambda x: 2 * x)) for _ in range(2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self.save(policy)
        self.assertEmpty([each for each in caught if each.category is UserWarning])
        with self.assertRaisesRegex(ValueError, r"load_policy\(path, policy\)"):
            load_policy(self.path)
        self.assertIs(load_policy(self.path, alike), alike)
        self.assert_same(alike, policy)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_a_policy_that_does_not_fit_keeps_all_its_weights(self):
        self.save(actor())
        other = actor(width=3)
        before = other.get_weights()
        with self.assertRaisesRegex(ValueError, "does not fit the policy"):
            load_policy(self.path, other)
        np.testing.assert_equal(other.get_weights(), before)

    def test_refuses_other_files(self):
        with self.assertRaisesRegex(FileNotFoundError, "no such checkpoint"):
            load_policy(self.folder)
        tfpolicies.save(self.save(actor()), self.folder / "policy.keras")
        with self.assertRaisesRegex(ValueError, "tfpolicies.load reads"):
            load_policy(self.folder / "policy.keras")
        self.rewrite("policy.keras", lambda data: data[:-100])
        with self.assertRaisesRegex(ValueError, "The policy in .* is cut short"):
            load_policy(self.path)
        self.rewrite("checkpoint.json", lambda data: json.dumps({"format_version": 3}))
        with self.assertRaisesRegex(ValueError, "newer format"):
            load_policy(self.path)


if __name__ == "__main__":
    absltest.main()
