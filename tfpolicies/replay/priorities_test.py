import pathlib
import tempfile

import hypothesis
import numpy as np
import scipy.stats
from absl.testing import absltest, parameterized
from hypothesis import strategies

from tfpolicies import ReplayPool
from tfpolicies.specs import Spec
from tools import suite


def add(pool, start, stop):
    """Rows whose observation is their id, in episodes of 5."""
    ids = np.arange(start, stop)
    rows = dict.fromkeys(("observation", "action", "reward", "next_observation"), ids)
    pool.add_samples({**rows, "terminated": ids % 5 == 4, "truncated": ids < 0})


def filled(capacity, rows):
    pool = ReplayPool.for_transitions(Spec(), Spec(), capacity)
    add(pool, 0, rows)
    return pool


class PrioritiesTest(parameterized.TestCase):
    @parameterized.parameters((13, 9), (13, 30), (16, 37))
    def test_frequencies_are_proportional_and_the_weights_undo_them(self, capacity, rows):
        pool = filled(capacity, rows)
        ids = np.arange(rows - len(pool), rows)
        priorities = np.random.default_rng(0).uniform(0.1, 5, len(ids))
        pool.set_priorities(ids, priorities)
        batch = pool.random_batch(200_000, 0, prioritized=True)
        np.testing.assert_array_equal(batch["row_id"], batch["observation"])
        counts = np.bincount(batch["row_id"] - ids[0])
        expected = 200_000 * priorities / priorities.sum()
        self.assertGreater(scipy.stats.chisquare(counts, expected).pvalue, 0.001)
        self.assertAlmostEqual(np.mean(batch["weight"] * batch["reward"]), ids.mean(), delta=0.3)

    @parameterized.parameters((20, 100_000), (50_000, 500))  # Weighing every row, and rejecting.
    def test_recency_multiplies_the_priorities(self, capacity, batch_size):
        rows, random = capacity * 17 // 10, np.random.default_rng(0)
        pool, ids = filled(capacity, rows), np.arange(rows - capacity, rows)
        pool.set_priorities(ids, priorities := np.where(ids % 2, 3.0, 1.0))
        drawn = [
            pool.random_n_step_batch(batch_size, 1, 0.9, random, recency=2, prioritized=True)
            for _ in range(100_000 // batch_size)
        ]
        chances = priorities * (np.arange(capacity) + 0.5) ** 2
        groups = np.arange(capacity) * 5 // capacity * 2 + ids % 2
        counts = np.bincount(groups[np.concatenate([x["row_id"] for x in drawn]) - ids[0]])
        expected = 100_000 * np.bincount(groups, chances) / chances.sum()
        self.assertGreater(scipy.stats.chisquare(counts, expected).pvalue, 0.001)
        np.testing.assert_allclose(drawn[0]["weight"], np.where(drawn[0]["row_id"] % 2, 2 / 3, 2))

    def test_recency_finds_the_oldest_row_if_no_other_has_a_priority(self):
        pool = filled(50_000, 50_000)
        pool.set_priorities(np.arange(1, 50_000), 0)
        batch = pool.random_n_step_batch(4, 1, 0.9, 0, recency=100, prioritized=True)
        np.testing.assert_array_equal(batch["row_id"], 0)

    @hypothesis.settings(
        derandomize=True, deadline=None, max_examples=60 if suite.IS_LONG else 15, database=None
    )
    @hypothesis.given(strategies.integers(1, 12), strategies.integers(0, 2**32))
    def test_any_order_of_writes_and_updates_matches_a_plain_dict(self, capacity, seed):
        random, pool = np.random.default_rng(seed), filled(capacity, 1)
        plain, largest, written = {0: 1.0}, 1.0, 1
        for _ in range(12):
            count = int(random.integers(2 * capacity)) * (random.random() < 0.5)
            add(pool, written, written + count)
            plain |= dict.fromkeys(range(written, written + count), largest)
            written += count
            plain = {row: each for row, each in plain.items() if row >= written - capacity}
            row, priority = int(random.integers(written)), 10 ** random.uniform(-2, 2)
            pool.set_priorities([row], [priority])
            if row in plain:  # Else it was overwritten.
                plain[row], largest = priority, max(largest, priority)
            batch = pool.random_batch(20, random, prioritized=True)
            chances = np.array([plain[row] for row in batch["row_id"]]) / sum(plain.values())
            np.testing.assert_allclose(batch["weight"], 1 / (len(plain) * chances), rtol=1e-5)

    def test_a_priority_of_zero_is_never_drawn(self):
        pool = filled(7, 7)
        pool.set_priorities(np.arange(7), [0, 1e30, 0, 1e-30, 0, 0, 0])
        self.assertEqual(set(pool.random_batch(1000, 0, prioritized=True)["row_id"]), {1})
        pool.set_priorities([1, 3], 0)
        with self.assertRaisesRegex(ValueError, "priority 0"):
            pool.random_batch(1, prioritized=True)

    def test_transitions_and_sequences_carry_ids(self):
        pool = filled(12, 20)
        pool.set_priorities(np.arange(20), np.arange(20) == 12)
        batch = pool.random_n_step_batch(2, 5, 1.0, 0, prioritized=True)
        self.assertEqual((batch["row_id"].tolist(), batch["reward"][0]), ([12, 12], 12 + 13 + 14))
        batch = pool.random_sequence_batch(1, 5, 0, burn_in=0, prioritized=True)
        self.assertEqual(batch["row_id"].tolist(), [[10, 11, 12, 13, 14]])
        np.testing.assert_allclose(batch["weight"], [1 / 12])

    def test_a_saved_pool_draws_the_same_batches(self):
        pool = filled(10, 14)
        pool.set_priorities([5, 6, 7], [9.0, 0.1, 3.0])
        pool.set_priorities([5], [2.0])
        pool.save(path := pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "pool"))
        batches = []
        for each in (pool, ReplayPool.load(path)):
            add(each, 14, 15)
            batches.append(each.random_batch(50, 0, prioritized=True))
        np.testing.assert_equal(*batches)

    @parameterized.parameters(
        ([3], [1.0], "no row 3"),
        ([-1], [1.0], "no row -1"),
        ([0, 1], [1.0, np.nan], "got nan"),
        ([0, 1], [5.0, -1], "got -1"),
        ([0, 1], [1.0], "shape"),
    )
    def test_a_bad_update_changes_nothing(self, ids, priorities, message):
        pool = filled(5, 3)
        with self.assertRaisesRegex(ValueError, message):
            pool.set_priorities(ids, priorities)
        np.testing.assert_array_equal(pool.random_batch(20, 0, prioritized=True)["weight"], 1)


if __name__ == "__main__":
    absltest.main()
