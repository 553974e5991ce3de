import errno
import json
import pathlib
import tempfile
import warnings
import zipfile
from unittest import mock

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners import parts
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
        self.rewrite("checkpoint.json", lambda data: json.dumps({"format_version": 4}))
        with self.assertRaisesRegex(ValueError, "newer format"):
            load_policy(self.path)

    def test_a_disk_that_fills_while_the_policy_is_written_leaves_the_last_checkpoint(self):
        policy = self.save(actor())
        with mock.patch.object(keras.saving, "save_model", side_effect=OSError(errno.ENOSPC, "")):
            self.assertRaises(OSError, self.save, actor(width=3))
        self.assert_same(load_policy(self.path), policy)


class ConfigsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(
            self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip"
        )

    def make(self, activation="tanh", optimizer=keras.optimizers.SGD, momentum=0.9):
        torso = keras.Sequential([keras.layers.Dense(2, activation)])
        learner = learners.Learner(
            tfpolicies.ActorPolicy(ENV.observation_space, ENV.action_space, torso)
        )
        options = {"momentum": momentum} if optimizer is keras.optimizers.SGD else {}
        learner.optimizer = learners.Optimizer(
            optimizer(**options), learner.policy.trainable_variables
        )
        learner.parts = {0: tf.Variable(0.0), "keys that cannot be sorted": tf.Variable(0.0)}
        return learner

    @parameterized.parameters(
        ({"activation": "sigmoid"}, 'policy/torso/layers/1/activation: .*"tanh", and .*"sigmoid"'),
        ({"optimizer": keras.optimizers.RMSprop}, "optimizer: .*SGD, and this learner has RMSprop"),
    )
    def test_other_parts_of_the_same_shapes_are_refused(self, changes, message):
        self.make().save(self.path)
        self.assertRaisesRegex(ValueError, message, self.make(**changes).restore, self.path)

    def test_every_variable_comes_back_or_none_does(self):
        first, second = self.make(), self.make(momentum=0.5)
        first.parts[0].assign(7.0)
        first.save(self.path)
        self.assertEqual(float(second.restore(self.path).parts[0]), 7)
        second.later = tf.Variable(1.0)
        self.assertRaisesRegex(ValueError, "does not fit the later", second.restore, self.path)


class NestedConfigsTest(absltest.TestCase):
    def test_the_same_lines_give_the_same_configs_however_the_parts_are_nested(self):
        def build(scale="global"):
            box = gymnasium.spaces.Box(-1, 1, (1,))
            head = {"a": tfpolicies.heads.Gaussian(scale=scale), "b": (None, None)}
            layers = {("x", 0): keras.layers.Dense(2)}
            policy = tfpolicies.ActorPolicy(
                {"x": (box, box)}, {"a": box, "b": (box, box)}, head=head, preprocessors=layers
            )
            return parts.configs(learners.Learner(policy))

        self.assertEqual(build(), build())
        self.assertRaises(ValueError, parts.require_same_configs, build(), build("predicted"), "It")


if __name__ == "__main__":
    absltest.main()
