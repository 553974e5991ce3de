"""An attribute that traces and saved files could not follow cannot be assigned."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tfpolicies
from tfpolicies import heads, networks, values
from tfpolicies.specs import Spec

_BOX, _CHOICE = Spec((2,), low=-1, high=1), Spec((), np.int64, 0, 2, "discrete")


def _actor(observation=_BOX, head=None):
    return tfpolicies.ActorPolicy(observation, _BOX, networks.MLP(()), head)


class _Scaled(tfpolicies.PolicyWrapper):
    def __init__(self, policy, factor=None, shift=0.0, **kwargs):
        super().__init__(policy, **kwargs)
        self.factor = factor
        if factor is None:
            self.factor = 0.5
        self._shift, self.note = tf.Variable(shift, trainable=False), ""

    shift = property(lambda self: self._shift, lambda self, value: self._shift.assign(value))


class _Sized(heads.Gaussian):
    def __init__(self, width=None, **kwargs):
        super().__init__(**kwargs)
        self.width = width

    def set_up(self, spec, feature_size):
        super().set_up(spec, feature_size)
        self.width = self.width or spec.size


class AttributesTest(absltest.TestCase):
    def test_arguments_parts_and_pure_methods_are_fixed(self):
        actor = _actor()
        critic = values.DiscreteActionValues(_BOX, _CHOICE, networks.MLP(()))
        latent = tfpolicies.LatentPolicy(actor, _actor({"observation": _BOX, "latent": _BOX}))
        for owner, names in (
            (actor, "mask_key normalize depends_on forward pure_step"),
            (actor.head, "scale init_scale min_scale squash embedding spec dense distribution"),
            (latent, "hold mode prior encoder decoder"),
            (tfpolicies.SmoothedPolicy(actor), "coefficient policy pure_distribution"),
            (tfpolicies.ExploringPolicy(actor), "epsilon temperature noise_scale"),
            (tfpolicies.ConstantPolicy(_BOX, _BOX), "value"),
            (tfpolicies.QPolicy(critic), "temperature critic"),
            (critic, "dueling"),
            (heads.Categorical(), "inputs learned_temperature"),
            (heads.Flow(), "couplings bins"),
            (heads.Mixture(), "components"),
            (heads.Pointer(), "entities hidden_size"),
            (_Scaled(actor), "factor"),
            (_Sized(), "width squash"),
        ):
            for name in names.split():
                before = getattr(owner, name, None)
                with self.assertRaisesRegex(AttributeError, f"{name} is fixed.*make a new"):
                    setattr(owner, name, 10)
                self.assertEqual(getattr(owner, name, None), before)

    def test_construction_properties_and_other_attributes_stay_free(self):
        policy = _Scaled(_actor(head=_Sized()))
        policy.shift, policy.note, policy.trainable = 2.0, "frozen", False
        policy.policy.head.activity_regularizer = keras.regularizers.L2()
        self.assertEqual((policy.factor, policy.policy.head.width, policy.shift), (0.5, 2, 2))
        self.assertEmpty(policy.trainable_variables)


if __name__ == "__main__":
    absltest.main()
