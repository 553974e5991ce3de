"""The manual's table of policies and learners says what happens."""

import numpy as np
from absl.testing import absltest, parameterized

from tests import kinds
from tools import suite

_STALE = "Run `python -m tests.kinds`."


class KindsTest(parameterized.TestCase):
    @parameterized.parameters(*kinds.KINDS)
    def test_row(self, kind):
        self.assertIn(kinds.row(kind), kinds.table(), _STALE)

    @suite.long
    @parameterized.parameters(*kinds.KINDS)
    def test_a_learner_that_takes_a_policy_trains_it(self, kind):
        for learner in filter(None, kinds.learners_of(kind).values()):
            weights = lambda policy=learner.policy: [w.numpy() for w in policy.trainable_weights]
            before = weights()
            learner.learn(1)
            self.assertFalse(all(map(np.array_equal, before, weights())), learner)
            self.assertTrue(all(np.isfinite(each).all() for each in weights()), learner)

    def test_the_table_has_nothing_else(self):
        self.assertEqual(kinds.table()[:2], kinds.header(), _STALE)
        self.assertLen(kinds.table(), 2 + len(kinds.KINDS), _STALE)


if __name__ == "__main__":
    absltest.main()
