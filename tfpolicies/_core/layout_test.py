import numpy as np
import tree
from absl.testing import absltest, parameterized

from tfpolicies._core import layout
from tfpolicies.specs import Spec
from tfpolicies.tensordict import TensorDict

_LAYOUT = layout.Layout({"b": (Spec((2,)), Spec((), np.int8)), "a": Spec((2, 2))}, "x")
_GOOD = _LAYOUT.zeros((3,))


class LayoutTest(parameterized.TestCase):
    def test_order_is_that_of_dm_tree(self):
        value = {"b": (1, 2), "a": 0}
        self.assertEqual(_LAYOUT.flatten(value), tree.flatten(value))
        self.assertEqual(_LAYOUT.unflatten([0, 1, 2]), value)
        self.assertEqual(_LAYOUT.names, ["x/a", "x/b/0", "x/b/1"])

    def test_takes_any_mapping_and_lists(self):
        self.assertEqual(_LAYOUT.flatten(TensorDict(a=0, b=[1, 2])), [0, 1, 2])

    @parameterized.parameters([()], [(2,)], [(0,)], [(2, 2)])
    def test_batch_shape_comes_from_the_specs(self, shape):
        self.assertEqual(_LAYOUT.arrays(_LAYOUT.zeros(shape))[1], shape)

    def test_unknown_sizes_are_filled_in_from_other_leaves(self):
        self.assertEqual(_LAYOUT.batch_shape([(None, 2, 2), (None, None), (None,)]), (None,))
        self.assertEqual(_LAYOUT.batch_shape([(None, 2, 2), (3, 2), (None,)]), (3,))
        with self.assertRaisesRegex(ValueError, "x/b/1"):
            _LAYOUT.batch_shape([(None, 2, 2), (3, 2), (4,)])

    @parameterized.parameters(
        ({"a": _GOOD["a"]}, ValueError, "x/b is missing"),
        ({**_GOOD, "c": 0}, ValueError, "x/c is unexpected"),
        ({**_GOOD, "b": _GOOD["b"][:1]}, ValueError, "x/b: expected a tuple of 2"),
        ({**_GOOD, "b": 0}, TypeError, "x/b: expected a tuple"),
        ({**_GOOD, "a": {}}, TypeError, "x/a: expected one array"),
        ({**_GOOD, "a": None}, TypeError, "x/a: .*NoneType"),
        ({**_GOOD, "a": [[1], [1, 2]]}, ValueError, "x/a: expected a rectangular"),
        ({**_GOOD, "a": np.zeros((3, 2))}, ValueError, r"x/a: expected shape \(..., 2, 2\)"),
        ({**_GOOD, "a": np.zeros((4, 2, 2))}, ValueError, "x/b/0: expected batch shape"),
        (0, TypeError, "x: expected a mapping"),
    )
    def test_errors_name_the_leaf(self, value, error, message):
        with self.assertRaisesRegex(error, message):
            _LAYOUT.arrays(value)

    @parameterized.parameters((0.5, "i4"), (256, "u1"), (-1, "u8"), (np.nan, "i8"), (2, "?"))
    def test_lossy_casts_are_refused(self, value, dtype):
        with self.assertRaisesRegex(ValueError, "can hold"):
            layout.as_array(value, Spec((), dtype), "x")

    def test_huge_numbers_stay_finite(self):
        array = layout.as_array([1e300, -np.inf, np.nan], Spec(), "x")
        self.assertEqual(array.dtype, np.float32)
        np.testing.assert_array_equal(array, [np.finfo(np.float32).max, -np.inf, np.nan])


if __name__ == "__main__":
    absltest.main()
