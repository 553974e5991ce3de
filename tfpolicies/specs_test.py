import json
import pickle

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

from tfpolicies import specs
from tfpolicies.specs import Spec

_SPACES = [
    spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.inf, 0.1])),
    spaces.Box(-1.0, 1.0, (), np.float64),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 0]]),
    spaces.MultiBinary(3),
]


class SpecTest(parameterized.TestCase):
    @parameterized.parameters(*range(len(_SPACES)))
    def test_contains_agrees_with_gymnasium(self, index):
        space = _SPACES[index]
        space.seed(0)
        spec = specs.from_space(space)
        self.assertEqual((spec.shape, spec.dtype), (space.shape, space.dtype))
        for shift in (-3, -1, 0, 1, 3):
            for _ in range(10):
                value = np.asarray(np.asarray(space.sample(), float) + shift)
                if spec.dtype == np.uint8:
                    value = value % 256
                value = np.asarray(value, spec.dtype)
                self.assertEqual(spec.contains(value), space.contains(value), value)

    def test_contains_refuses_nan_fractions_and_other_shapes(self):
        self.assertFalse(Spec().contains(np.nan))
        self.assertFalse(Spec((), int, 0, 3, "discrete").contains(0.5))
        self.assertFalse(Spec((2,)).contains(0.0))
        self.assertTrue(Spec((2,)).contains(np.zeros((4, 5, 2))))

    def test_nested_spaces_become_dicts_and_tuples(self):
        space = spaces.Dict(b=spaces.Tuple([spaces.Discrete(4, start=-2)]), a=spaces.MultiBinary(2))
        self.assertEqual(
            specs.from_space(space),
            {"a": Spec((2,), np.int8, kind="binary"), "b": (Spec((), "i8", -2, 1, "discrete"),)},
        )

    def test_tensor_specs(self):
        self.assertEqual(specs.from_space(tf.TensorSpec([2], tf.float64)), Spec((2,), np.float64))
        self.assertEqual(specs.from_space(tf.TensorSpec([], tf.bool)).kind, "binary")

    @parameterized.parameters(
        lambda: spaces.Text(3),
        lambda: spaces.Sequence(spaces.Discrete(2)),
        lambda: tf.TensorSpec([None]),
        lambda: tf.TensorSpec(None),
        lambda: tf.TensorSpec([], tf.string),
        lambda: 3,
    )
    def test_unsupported_space_is_named(self, make):
        with self.assertRaisesRegex(TypeError, "action/a/0"):
            specs.from_space({"a": [make()]}, "action")

    @parameterized.parameters(
        (dict(shape=(-1,)), "fixed shape"),
        (dict(low=1, high=0), "low <= high"),
        (dict(low=np.nan), "low <= high"),
        (dict(kind="other"), "kind"),
        (dict(kind="discrete", low=0, high=1), "integer dtype"),
        (dict(shape=(2,), low=[0, 0, 0]), "low of shape"),
        (dict(dtype=np.uint8, high=300), "cannot have high 300"),
        (dict(dtype=np.int32, low=0.5), "cannot have low 0.5"),
    )
    def test_bad_spec(self, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            Spec(**arguments)

    def test_is_immutable_and_hashable(self):
        low = np.zeros(2, np.float32)
        spec = Spec((2,), low=low)
        low[0] = 5
        self.assertLen({spec, Spec((2,), low=0), pickle.loads(pickle.dumps(spec))}, 1)
        with self.assertRaises(ValueError):
            spec.low[0] = 1
        with self.assertRaises(AttributeError):
            spec.shape = ()

    def test_strict_json_round_trip(self):
        others = [Spec((0,)), Spec((), np.uint64), Spec((2,), bool), Spec((2,), np.int64)]
        nest = specs.from_space({"a": _SPACES, 3: others, "empty": {}})
        text = json.dumps(specs.to_json(nest), allow_nan=False)
        self.assertEqual(specs.from_json(json.loads(text)), nest)


if __name__ == "__main__":
    absltest.main()
