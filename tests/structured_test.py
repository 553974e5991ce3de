"""Policies that read branches, named parts and sets keep the contract."""

import keras
from absl.testing import absltest
from gymnasium import spaces

from tfpolicies import ActorPolicy, networks, testing

_PAIR = spaces.Box(-1, 1, (2,))
_UNITS = {"features": spaces.Box(-5, 5, (4, 3)), "valid": spaces.MultiBinary(4)}
_SPACE = {"units": _UNITS, "arm": {"angle": _PAIR, "tool": spaces.Discrete(3)}}


class Gate(keras.Layer):
    input_keys = ("arm", "units")

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(4)

    def call(self, parts):
        return self.dense(parts["arm"]) * parts["units"]


class StructuredTest(absltest.TestCase):
    def test_the_contract(self):
        keras.utils.set_random_seed(0)
        arm = {"angle": keras.Input((2,), name="angle"), "tool": keras.Input((), name="tool")}
        reader = keras.Model(arm, keras.layers.Embedding(3, 2)(arm["tool"]) + arm["angle"])
        preprocessors = {"units": networks.SetEncoder(4), "arm": reader}
        units = {"features": keras.Input((4, 3)), "valid": keras.Input((4,))}
        given = {"units": units, "arm": {"angle": keras.Input((2,)), "tool": keras.Input((3,))}}
        joined = keras.layers.Concatenate()([networks.SetEncoder(4)(units), *given["arm"].values()])
        torso = networks.Recurrent(3, before=keras.Model(given, joined))
        policies = {
            "branches": ActorPolicy(
                _SPACE, _PAIR, Gate(), preprocessors=preprocessors, normalize=True
            ),
            "named": ActorPolicy(_SPACE, spaces.Discrete(3), torso),
        }
        testing.check_policy(policies, custom_objects={"Gate": Gate})


if __name__ == "__main__":
    absltest.main()
