import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies

from tfpolicies import ReplayPool
from tfpolicies.specs import Spec


class BurnInTest(absltest.TestCase):
    @hypothesis.settings(derandomize=True, deadline=None, max_examples=80, database=None)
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

    def test_the_ends_of_an_episode_are_not_neglected(self):
        pool = ReplayPool({"id": Spec((), int)}, 100)
        pool.add_path({"id": np.arange(100)})
        ids = pool.random_sequence_batch(20_000, 16, 0, burn_in=0)["id"]
        counts = np.bincount(ids.ravel()) / (ids.size / 100)
        self.assertBetween(counts.min(), 0.45, 1)
        self.assertBetween(counts.max(), 1, 1.6)


if __name__ == "__main__":
    absltest.main()
