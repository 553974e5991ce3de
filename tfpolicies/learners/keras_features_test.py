"""Regularisers, constraints, frozen parts and training mode, in every learner."""

import pathlib
import tempfile
from unittest import mock

import gymnasium
import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks, testing, values
from tfpolicies._core import module_weights
from tfpolicies.runs import archive
from tools import suite

_OBSERVED, _ACTION = spaces.Box(0, np.inf, (1,)), spaces.Box(0, 4, (2,))
_KINDS = (learners.PPO, learners.TRPO, learners.SAC)


def _learner(kind, torso=None, critic_torso=None, offset=0.0, critic_options=None, **settings):
    env = testing.CountingEnv(action_space=_ACTION)
    env = gymnasium.wrappers.TransformObservation(env, lambda x: x + offset, _OBSERVED)
    policy = tfpolicies.ActorPolicy(
        _OBSERVED, _ACTION, torso or networks.MLP((2,), "tanh"), normalize=False
    )
    options = {
        "normalize": False,
        "torso": critic_torso or networks.MLP((2,)),
        **(critic_options or {}),
    }
    if kind is learners.SAC:
        critic = values.ActionValue(_OBSERVED, _ACTION, **options)
        settings = {**suite.PLAIN_SAC, "learning_starts": 0, **settings}
    else:
        critic = values.StateValue(_OBSERVED, **options)
        settings = {"rollout_steps": 8, "epochs": 4, **settings}
        settings |= {"target_kl": None} if kind is learners.PPO else {}
    settings |= {"batch_size": 8, "learning_rate": 0.02, "xla": False}
    return kind(policy, env, critic=critic, **settings)


def _dense(start, **options):
    return keras.layers.Dense(4, kernel_initializer=keras.initializers.Constant(start), **options)


class _Doubling(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, inputs):
        return 2 * self.gain * inputs


class _Keras2(keras.layers.Layer):
    def __init__(self, frozen=False, constraint="non_neg", **kwargs):
        super().__init__(**kwargs)
        self.frozen = frozen
        self.inner = tf_keras.layers.Dense(2, trainable=not frozen, kernel_constraint=constraint)

    def call(self, inputs):
        return self.inner(inputs)


def _wave(inputs):
    return tf.sin(inputs)


class KerasFeaturesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.product(kind=_KINDS, option=("kernel_regularizer", "activity_regularizer"))
    def test_a_strong_regulariser_shrinks_the_actor_and_the_critic(self, kind, option):
        if not suite.IS_LONG and (kind is learners.TRPO) == (option == "activity_regularizer"):
            self.skipTest("make test-long runs this")
        torsos = [_dense(2.0, **{option: keras.regularizers.L2(1000)}) for _ in range(2)]
        learner = _learner(kind, *torsos).learn(16)
        torsos += [learner.critics[1]] if kind is learners.SAC else []
        for torso in torsos:
            self.assertLess(np.max(torso.weights[0][:1]), 1.9)

    @parameterized.parameters([(kind,) for kind in _KINDS[: 3 if suite.IS_LONG else 1]])
    def test_a_constraint_is_applied_or_refused(self, kind):
        torsos = [_dense(-1.0, kernel_constraint="non_neg") for _ in range(2)]
        with self.assertRaisesRegex(ValueError, "TRPO cannot apply the constraint"):
            _learner(learners.TRPO, _dense(-1.0, kernel_constraint="non_neg")).learn(1)
        torsos = torsos[1:] if kind is learners.TRPO else torsos
        _learner(kind, *[None, *torsos][-2:]).learn(8)
        for torso in torsos:
            self.assertGreaterEqual(np.min(torso.kernel), 0)

    def test_every_copy_of_a_critic_keeps_its_frozen_encoder_and_its_own_code(self):
        encoder = keras.layers.Dense(2, trainable=False)
        encoder.build((None, 1))
        encoder.kernel.assign(np.full((1, 2), 7.0))
        parts = [_Doubling(), keras.layers.Dense(2, _wave), keras.layers.Lambda(lambda x: x * 0.5)]
        learner = _learner(
            learners.SAC, None, keras.Sequential(parts), critic_options={"preprocessors": encoder}
        ).learn(4)
        critics = [*learner.critics, *learner.target_critics]
        for critic in critics:
            np.testing.assert_array_equal(critic.non_trainable_weights[0], 7)
        self.assertLen({float(critic([1.0], [1.0, 1.0])) for critic in critics}, 4)

    @parameterized.parameters([(kind,) for kind in _KINDS[0 if suite.IS_LONG else 2 :]])
    def test_batch_statistics_are_learned_where_the_loss_allows(self, kind):
        actor, critic = (keras.layers.BatchNormalization(momentum=0.1) for _ in range(2))
        if kind is learners.SAC:
            learner = _learner(kind, actor, critic, offset=1000.0).learn(8)
            target = learner.target_critics[0].non_trainable_weights[0]
            np.testing.assert_allclose([actor.moving_mean[0], target[0]], 1001, atol=2)
        else:
            actor.trainable = False
            _learner(kind, actor, critic, offset=1000.0).learn(16)
            self.assertEqual(actor.moving_mean[0], 0)
        np.testing.assert_allclose(critic.moving_mean[0], 1001, atol=2)

    def test_dropout_drops_in_a_training_pass_alone_and_anew_each_time(self):
        critic = values.StateValue(spaces.Box(0, 1, (64,)), keras.layers.Dropout(0.5))
        row = np.ones(64, "f")

        @tf.function
        def in_training():
            with learners.training_pass(critic):
                return critic(row)

        results = [float(each) for each in (critic(row), in_training(), in_training(), critic(row))]
        self.assertEqual(results[0], results[3])
        self.assertLen(set(results), 3)

    def test_what_cannot_be_applied_is_refused(self):
        shared, batch_norm = keras.layers.Dense(2), keras.layers.BatchNormalization
        cell = networks.Recurrent(cell=keras.layers.GRUCell(2, dropout=0.5))
        for message, kind, *torsos in [
            ("the policy's BatchNormalization in training mode", learners.PPO, batch_norm()),
            ("the policy's Dropout", learners.TRPO, keras.layers.Dropout(0.5)),
            (
                "the critic's BatchNorm",
                learners.PPO,
                shared,
                keras.Sequential([shared, batch_norm()]),
            ),
            ("cells always run in inference mode.*dropout", learners.SAC, cell),
            ("belong to Keras 2", learners.SAC, _Keras2()),
        ]:
            self.assertRaisesRegex(ValueError, message, _learner(kind, *torsos).learn, 1)

    def test_a_run_that_began_before_such_a_refusal_goes_on(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        with mock.patch.object(learners.PPO, "_check_layers"):
            old = _learner(learners.PPO, keras.layers.BatchNormalization()).learn(1)
        old.save(path)
        new = _learner(learners.PPO, keras.layers.BatchNormalization()).restore(path)
        np.testing.assert_equal(*(each.learn(1).policy.get_weights() for each in (old, new)))

    def test_a_frozen_keras_2_layer_stays(self):
        encoder = _Keras2(frozen=True)
        encoder(tf.ones([1, 1]))
        encoder.inner.kernel.assign([[7.0, 7.0]])
        learner = _learner(learners.SAC, critic_options={"preprocessors": encoder})
        for critic in (*learner.learn(4).critics, *learner.target_critics):
            self.assertIn([[7, 7]], [each.tolist() for each in critic.get_weights()])

    def test_a_checkpoint_without_a_layer_s_own_variables_restores(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        with (  # As in release 0.1.
            mock.patch.object(module_weights, "unlisted_variables", lambda _: []),
            mock.patch.object(archive, "FORMAT_VERSION", 1),
        ):
            old = _learner(learners.PPO, None, _Keras2(constraint=None))
            old.save(path)
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            new = _learner(learners.PPO, None, _Keras2(constraint=None)).restore(path)
        self.assertIn("0.1 did not save", logs.output[-1])
        np.testing.assert_equal(new.policy.get_weights(), old.policy.get_weights())

    def test_adapted_preprocessors_survive_cloning_and_saving(self):
        parts = {"x": keras.layers.Normalization(), "id": keras.layers.IntegerLookup()}
        parts["x"].adapt(np.float32([[100], [104]]))
        parts["id"].adapt(np.int64([30, 30, 50]))
        observed = {"x": _OBSERVED, "id": spaces.Discrete(99)}
        critic = values.StateValue(observed, networks.MLP((4,), "tanh"), preprocessors=parts)
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "critic.keras")
        tfpolicies.save(critic, path)
        rows = {"x": [[101.0], [103.0]], "id": [30, 50]}
        for copy in (learners.clone(critic), tfpolicies.load(path)):
            np.testing.assert_array_equal(copy(rows), critic(rows))

    def test_a_rollout_that_no_length_divides_is_padded_into_sequences(self):
        env = testing.MemoryEnv(delay=2)
        policy = tfpolicies.ActorPolicy(
            env.observation_space, env.action_space, networks.Recurrent(8)
        )
        settings = dict(rollout_steps=257, batch_size=512, epochs=1, xla=False)
        learner = learners.PPO(policy, env, **settings)
        unroll = tfpolicies.Policy.unroll
        with mock.patch.object(
            tfpolicies.Policy, "unroll", autospec=True, side_effect=unroll
        ) as spy:
            self.assertLess(learner.learn(257).history[-1]["kl"], 1e-6)
        self.assertEqual(spy.call_args_list[0].args[1].shape[:2], (17, 16))


if __name__ == "__main__":
    absltest.main()
