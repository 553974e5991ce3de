"""The manual's table of policies, learners and formats says what happens."""

from absl.testing import absltest, parameterized

from tests import kinds

_STALE = "Run `python -m tests.kinds`."


class KindsTest(parameterized.TestCase):
    @parameterized.parameters(*kinds.KINDS)
    def test_row(self, kind):
        self.assertIn(kinds.row(kind), kinds.table(), _STALE)

    def test_the_table_has_nothing_else(self):
        self.assertEqual(kinds.table()[:2], kinds.header(), _STALE)
        self.assertLen(kinds.table(), 2 + len(kinds.KINDS), _STALE)


if __name__ == "__main__":
    absltest.main()
