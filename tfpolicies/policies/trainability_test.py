"""Training refuses the layers whose losses or training mode it would lose. Acting takes them."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import distributions, heads, learners, networks

_BOX = spaces.Box(-1, 1, (2,))
_ROWS = np.float32([[0.5, -1], [1, 0]])


class _Penalized(keras.Layer):
    def call(self, inputs):
        self.add_loss(tf.reduce_sum(inputs**2))
        return inputs


class _Decorated(_Penalized):
    @tf.function
    def call(self, inputs):
        return super().call(inputs)


class _HoldsFunction(_Penalized):
    def __init__(self):
        super().__init__()
        self.traced = tf.function(super().call)

    def call(self, inputs):
        return self.traced(inputs)


class _TracesAnew(_Penalized):
    def call(self, inputs):
        return tf.function(super().call)(inputs)


class _Through(heads.Gaussian):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def distribution(self, features, temperature, mask):
        return super().distribution(self.layer(features), temperature, mask)


class _Own(tfpolicies.Policy):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.set_specs(_BOX, _BOX)

    def forward(self, rows):
        loc = self.layer(rows.observation)
        return distributions.SquashedNormal(loc, 1.0, spec=self.action_spec), ()


def _with_head(layer):
    return tfpolicies.ActorPolicy(_BOX, _BOX, networks.MLP(()), _Through(layer), normalize=False)


def _losses(policy):
    with learners.training_pass(policy) as losses:
        policy.distribution(_ROWS)
    return losses


class TrainabilityTest(parameterized.TestCase):
    def test_a_plain_layer_s_loss_arrives_from_a_head_and_from_a_model_that_has_predicted(self):
        torso = keras.Sequential([_Penalized()])
        torso.make_predict_function()
        in_torso = tfpolicies.ActorPolicy(_BOX, _BOX, torso, normalize=False)
        for policy in (in_torso, _with_head(_Penalized())):
            self.assertEqual(_losses(policy), [2.25])

    @parameterized.parameters(_Decorated, _HoldsFunction, _TracesAnew)
    def test_a_layer_with_a_function_of_its_own_acts_but_does_not_train(self, kind):
        policy = tfpolicies.ActorPolicy(_BOX, _BOX, kind())
        self.assertEqual(policy.actions(_ROWS).shape, (2, 2))
        self.assertRaisesRegex(ValueError, "tf.function .*of its own", _losses, policy)

    def test_a_frozen_one_may_stay(self):
        torso = keras.layers.Dense(2, trainable=False)
        torso.call = tf.function(torso.call)
        self.assertEmpty(_losses(tfpolicies.ActorPolicy(_BOX, _BOX, torso)))

    @parameterized.parameters(_Penalized, lambda: keras.layers.ActivityRegularization(l2=0.1))
    def test_a_dependent_head_s_losses_are_refused(self, make):
        action, head = {"a": spaces.Discrete(2), "b": _BOX}, {"b": _Through(make())}
        policy = tfpolicies.ActorPolicy(_BOX, action, networks.MLP(()), head, depends_on={"b": "a"})
        self.assertRaisesRegex(ValueError, "action/b: .*activity regularisers", _losses, policy)

    @parameterized.product(
        make=[lambda: keras.layers.Dropout(0.5), keras.layers.BatchNormalization],
        around=[_with_head, _Own],
    )
    def test_a_layer_that_would_never_run_in_training_mode_is_refused(self, make, around):
        layer = make()
        policy = around(keras.Sequential([layer]))
        self.assertRaisesRegex(ValueError, f"calls {layer.name} in inference mode", _losses, policy)
        layer.trainable = False
        self.assertEmpty(_losses(policy))

    def test_in_a_torso_such_a_layer_trains(self):
        layer = keras.layers.BatchNormalization(momentum=0.0)
        _losses(tfpolicies.ActorPolicy(_BOX, _BOX, layer, normalize=False))
        np.testing.assert_allclose(layer.moving_mean, _ROWS.mean(axis=0))


if __name__ == "__main__":
    absltest.main()
