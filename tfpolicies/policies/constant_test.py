"""A constant action with values for only some of its leaves."""

import numpy as np
from absl.testing import absltest
from gymnasium import spaces

from tfpolicies import ConstantPolicy
from tools import suite

_BOX = spaces.Box(0, 4, (1,))
_ACTION = spaces.Dict(arm=spaces.Tuple([_BOX, _BOX]), tool=spaces.Discrete(3, start=1))


class ConstantPolicyTest(absltest.TestCase):
    def test_what_is_left_out_takes_its_default(self):
        for value, arm, tool in (
            ({"tool": 3}, ([2], [2]), 3),
            ({"arm": [None, [1]]}, ([2], [1]), 1),
        ):
            with suite.op_by_op():
                action = ConstantPolicy(_BOX, _ACTION, value).actions([0])
            np.testing.assert_array_equal(action["arm"], arm)
            self.assertEqual(action["tool"], tool)

    def test_a_misspelt_key_or_a_short_tuple_is_refused(self):
        with self.assertRaisesRegex(ValueError, "action/tol is unexpected"):
            ConstantPolicy(_BOX, _ACTION, {"tol": 3})
        with self.assertRaisesRegex(ValueError, "action/arm: expected a tuple of 2"):
            ConstantPolicy(_BOX, _ACTION, {"arm": [[1]]})


if __name__ == "__main__":
    absltest.main()
