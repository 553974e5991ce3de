"""What counts as a whole number."""

import numpy as np
from absl.testing import absltest, parameterized

from tfpolicies._system import checks


class IntegerTest(parameterized.TestCase):
    @parameterized.parameters(
        (1e5, 100_000), (np.float32(3), 3), (np.uint8(3), 3), (np.int64(2**62 + 1), 2**62 + 1)
    )
    def test_a_whole_number_becomes_an_int(self, value, wanted):
        got = checks.integer(value, "steps")
        self.assertEqual((type(got), got), (int, wanted))

    @parameterized.parameters(1.5, np.inf, np.nan, 0, 0.0, 1e19)
    def test_another_number_is_a_bad_value(self, value):
        with self.assertRaisesRegex(ValueError, "steps: expected a whole number"):
            checks.integer(value, "steps")

    @parameterized.parameters("3", None, True, np.True_)
    def test_anything_else_has_a_bad_type(self, value):
        with self.assertRaisesRegex(TypeError, "steps: expected a whole number"):
            checks.integer(value, "steps")


if __name__ == "__main__":
    absltest.main()
