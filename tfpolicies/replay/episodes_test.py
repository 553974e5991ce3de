import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies

from tfpolicies import ReplayPool
from tfpolicies.specs import Spec
from tools import suite


class BurnInTest(absltest.TestCase):
    @hypothesis.settings(
        derandomize=True, deadline=None, max_examples=80 if suite.IS_LONG else 20, database=None
    )
    @hypothesis.given(*(strategies.integers(*ends) for ends in [(1, 40), (1, 6), (0, 5), (0, 999)]))
    def test_sequences_are_as_full_as_their_episode_allows(self, capacity, length, burn_in, seed):
        random, pool = np.random.default_rng(seed), ReplayPool({"id": Spec((), int)}, capacity)
        streams, ends = random.integers(3, size=60), random.random(60) < 0.15
        pool.add_samples({"id": np.arange(60)}, ends, streams)
        episode_of, running = {}, {}
        for row, (stream, end) in enumerate(zip(streams, ends)):
            episode_of[row] = running.setdefault(stream, [])
            episode_of[row] += [row] if row >= 60 - capacity else []
            if end:
                del running[stream]
        batch = pool.random_sequence_batch(30, length, random, burn_in=burn_in)
        for ids, valid in zip(batch["id"], batch["valid"]):
            episode = episode_of[ids[burn_in]]
            start = episode.index(ids[burn_in])
            self.assertEqual(ids[valid].tolist(), episode[max(start - burn_in, 0) : start + length])
            self.assertEqual(valid[burn_in:].sum(), min(length, len(episode)))
            self.assertEqual(np.argmax(valid), max(burn_in - start, 0))

    def test_all_steps_count_alike_in_episodes_of_any_length(self):
        pool = ReplayPool({"id": Spec((), int)}, 60)
        for ids in np.split(np.arange(60), np.cumsum([1, 3, 5, 6, 9, 11])):
            pool.add_path({"id": ids})
        for length, burn_in in ((5, 2), (1, 0), (3, 9)):
            batch = pool.random_sequence_batch(200_000, length, 0, burn_in=burn_in)
            totals = np.bincount(batch["id"].ravel(), batch["share"].ravel())
            np.testing.assert_allclose(totals / (200_000 * length / 60), 1, atol=0.06)


if __name__ == "__main__":
    absltest.main()
