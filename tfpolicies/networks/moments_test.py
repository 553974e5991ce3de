"""Running moments equal NumPy's, but for a wild value."""

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less

from tfpolicies.networks.normalizer import Moments

_UNITS = np.array([1e-6, 1, 1e8])


def _running(rows, batch):
    moments = Moments.empty(rows.shape[1])
    for start in range(0, len(rows), batch):
        moments = moments.merged(rows[start : start + batch])
    return moments


class MomentsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.random = np.random.default_rng(0)
        self.rows = self.random.normal(2, 1, (1000, 3)) * _UNITS

    @parameterized.parameters(1, 2, 7, 1000)
    def test_ordinary_rows_give_the_plain_moments(self, batch):
        skewed, flags = self.random.lognormal(size=1000), self.random.random(1000) < 0.002
        rows = np.c_[self.rows, skewed, 500 * flags, np.full(1000, 0.7), np.arange(1000)]
        found = _running(rows, batch)
        self.assertEqual(found.count, 1000)
        assert_allclose(found.mean, rows.mean(0), 1e-9)
        assert_allclose(found.variance, rows.var(0), 1e-9, 1e-25)
        assert_array_equal(found.is_constant, [0, 0, 0, 0, 0, 1, 0])

    @parameterized.product(batch=(1, 2, 64, 1000), place=(0, 1, 2, 5, 500), wild=(1e16, -1e30))
    def test_one_wild_value_leaves_the_scale(self, batch, place, wild):
        rows = self.rows.copy()
        rows[place] = wild
        found = _running(rows, batch)
        assert_allclose(np.sqrt(found.variance), _UNITS, 0.3)
        assert_allclose(found.mean, 2 * _UNITS, 0.1)

    def test_one_wild_value_among_zeros_leaves_a_later_signal_visible(self):
        rows = np.r_[np.zeros(100), 1e10, self.random.normal(size=900)][:, None]
        assert_allclose(np.sqrt(_running(rows, 1).variance), 1, 0.1)

    @parameterized.parameters(1, 64, 4000)
    def test_drift_and_large_values_that_keep_coming_are_believed(self, batch):
        rows = self.random.normal(size=(4000, 2))
        rows[1000:, 0] += 1e6
        rows[500::50, 1] = 1e4
        found = _running(rows, batch)
        assert_array_less(np.abs(np.log(found.variance / rows.var(0))), 1)
        assert_allclose(found.mean[0], rows[:, 0].mean(), 0.05)


if __name__ == "__main__":
    absltest.main()
