import functools
import pathlib
import pickle
import tracemalloc

import hypothesis
import numpy as np
import tree
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from tfpolicies.replay import ReplayPool
from tfpolicies.specs import Spec
from tools import suite

_FIELDS = {
    "observation": Spec((), np.int64),
    "next_observation": Spec((), np.int64),
    "reward": Spec(),
    "terminated": Spec((), bool),
    "truncated": Spec((), bool),
}


def _rows(start, stop, terminated=(), truncated=()):
    steps = np.arange(start, stop)
    return {
        "observation": steps,
        "next_observation": steps + 1000,
        "reward": steps + 1.0,
        "terminated": np.isin(steps, terminated),
        "truncated": np.isin(steps, truncated),
    }


def _pool(capacity, *arguments, **options):
    pool = ReplayPool(_FIELDS, capacity)
    pool.add_samples(_rows(*arguments, **options))
    return pool


def _sequences(pool, length):
    batch = pool.random_sequence_batch(300, length, seed=0)
    return {tuple(steps[valid]) for steps, valid in zip(batch["observation"], batch["valid"])}


class StorageTest(parameterized.TestCase):
    def test_nested_fields_keep_their_dtypes_and_are_copied(self):
        image = spaces.Box(0, 255, (2, 2), np.uint8)
        pool = ReplayPool({"o": spaces.Dict(image=image), "a": (spaces.Discrete(3),)}, 4)
        rows = {"o": {"image": np.full((1, 2, 2), 7, np.uint8)}, "a": ([2.0],)}
        pool.add_samples(rows)
        self.assertEqual(list(rows), ["o", "a"])
        rows["o"]["image"][:] = 0
        pool.last_n_batch(1)["o"]["image"][:] = 0
        batch = pool.random_batch(3)
        assert_array_equal(batch["o"]["image"], np.full((3, 2, 2), 7, np.uint8), strict=True)
        assert_array_equal(batch["a"][0], np.full(3, 2, np.int64), strict=True)

    def test_indices_count_from_the_oldest_row(self):
        pool = _pool(5, 0, 12)
        assert_equal(pool.last_n_batch(99)["observation"], [7, 8, 9, 10, 11])
        assert_equal(pool.batch_by_indices([[0, -1]])["observation"], [[7, 11]])
        self.assertEqual(pool.batch_by_indices(1, episode_indices=True)["observation"], 8)
        self.assertEmpty(pool.last_n_batch(0, episode_indices=True)["observation"])

    def test_sampling_is_uniform_and_seeded(self):
        pool = _pool(10, 0, 4)
        assert_allclose(np.bincount(pool.random_batch(8000, 0)["observation"]), 2000, rtol=0.1)
        assert_equal(pool.random_batch(64, 7), pool.random_batch(64, np.random.default_rng(7)))
        self.assertTrue(np.any(pool.random_batch(64)["reward"] != pool.random_batch(64)["reward"]))

    @parameterized.parameters(
        (lambda p: p.add_samples({**_rows(0, 2), "truncated": [0, 2]}), "rows/truncated"),
        (lambda p: p.add_samples({**_rows(0, 2), "reward": [0]}), "rows/reward"),
        (lambda p: p.add_path({k: v[0] for k, v in _rows(0, 1).items()}), "one leading axis"),
        (lambda p: p.add_samples(_rows(0, 2), episode_ends=[True]), "episode_ends"),
        (lambda p: p.add_samples(_rows(0, 2), streams=[0, 0.5]), "streams"),
        (lambda p: p.batch_by_indices([3]), "outside"),
        (lambda p: p.batch_by_indices([0.0]), "integers"),
        (lambda p: p.random_batch(0), "batch_size"),
        (lambda p: p.random_batch(1, seed=0.5), "seed"),
        (lambda p: p.random_sequence_batch(1, 0), "length"),
        (lambda p: p.random_n_step_batch(1, 2, 1.5), "gamma"),
        (lambda p: p.random_n_step_batch(1, 2, 0.9, reward="r"), "no field 'r'"),
        (lambda _: ReplayPool(_FIELDS, 1).random_batch(1), "empty"),
        (lambda _: ReplayPool(_FIELDS, 0), "capacity"),
        (lambda _: ReplayPool(_FIELDS, 10**17), "memory"),
        (lambda _: ReplayPool({"valid": Spec()}, 1).random_sequence_batch(1, 1), "rename"),
    )
    def test_bad_input_changes_nothing(self, call, message):
        pool = _pool(3, 0, 3)
        before = pickle.dumps(pool)
        with self.assertRaisesRegex((ValueError, TypeError), message):
            call(pool)
        self.assertEqual(pickle.dumps(pool), before)

    def test_bookkeeping_is_under_a_tenth_of_small_rows(self):
        fields = {**_FIELDS, "observation": Spec((3,)), "next_observation": Spec((3,))}
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        pool = ReplayPool(fields, 10**6)
        self.assertBetween(tracemalloc.get_traced_memory()[0], pool.nbytes, 1.1 * 30 * 10**6)

    def test_pickles(self):
        copy = pickle.loads(pickle.dumps(_pool(5, 0, 2)))
        copy.add_samples(_rows(2, 3))
        self.assertIn((0, 1, 2), _sequences(copy, 3))

    def test_dataset_is_seeded_and_live(self):
        pool = _pool(1, 0, 1)
        sample = functools.partial(pool.random_sequence_batch, length=3)
        dataset = pool.as_dataset(2, sample=sample)
        self.assertEqual(dataset.element_spec["valid"].shape, (2, 3))
        pool.add_samples(_rows(5, 6))
        assert_array_equal(next(iter(dataset))["observation"], 5)
        pool = _pool(50, 0, 50)
        dataset = pool.as_dataset(8, seed=3)
        for _ in range(2):
            assert_equal(next(dataset.as_numpy_iterator()), pool.random_batch(8, seed=3))


class EpisodeTest(parameterized.TestCase):
    def test_no_window_crosses_an_end_or_the_write_position(self):
        pool = _pool(5, 0, 12, terminated=[9])
        self.assertEqual(_sequences(pool, 4), {(7, 8, 9), (8, 9), (9,), (10, 11), (11,)})
        batch = pool.random_n_step_batch(100, 3, 0.9, seed=0)
        assert_equal(batch["next_observation"], np.where(batch["observation"] < 10, 1009, 1011))

    @parameterized.parameters(
        (3, {}, 5.23, 0.729, 2),
        (1, {}, 1.0, 0.9, 0),
        (1, {"terminated": [0]}, 1.0, 0.0, 0),
        (3, {"terminated": [1]}, 2.8, 0.0, 1),
        (3, {"truncated": [1]}, 2.8, 0.81, 1),
    )
    def test_n_step(self, n, ends, reward, discount, last):
        batch = _pool(9, 0, 4, **ends).random_n_step_batch(50, n, 0.9, seed=0)
        row = {name: values[batch["observation"] == 0][0] for name, values in batch.items()}
        assert_allclose([row["reward"], row["discount"]], [reward, discount], rtol=1e-6)
        self.assertEqual(row["next_observation"], 1000 + last)
        self.assertEqual([row["reward"].dtype, row["discount"].dtype], [np.float32] * 2)
        for name in ("terminated", "truncated"):
            self.assertEqual(row[name], name in ends)

    @parameterized.parameters((9, 0.0), (9, 1.0), (5, 1.0), (5, 2.5))
    def test_recency_is_a_power_of_the_position_also_once_the_ring_wraps(self, capacity, recency):
        batch = _pool(capacity, 0, 7).random_n_step_batch(40_000, 1, 0.9, 0, recency=recency)
        kept = min(capacity, 7)
        shares = np.bincount(batch["observation"].astype(int) - (7 - kept)) / 40_000
        points = (np.arange(1000 * kept) + 0.5).reshape(kept, -1) ** recency
        assert_allclose(shares, points.sum(axis=1) / points.sum(), atol=0.01)

    @parameterized.parameters(-1, np.nan, np.inf)
    def test_refuses_a_bad_recency(self, recency):
        with self.assertRaisesRegex(ValueError, "recency must be"):
            _pool(9, 0, 4).random_n_step_batch(1, 1, 0.9, recency=recency)

    def test_n_step_with_other_names_stops_at_their_flags(self):
        pool = ReplayPool({"r": Spec((1,), int), "s": {"x": Spec()}, "over": Spec((1,), bool)}, 4)
        pool.add_samples({"r": [[1], [2], [4]], "s": {"x": [1, 2, 3]}, "over": [[0], [1], [0]]})
        batch = pool.random_n_step_batch(
            50, 3, 0.5, 0, reward="r", next_observation="s", terminated="over", truncated=None
        )
        found = set(zip(batch["r"][:, 0], batch["s"]["x"], batch["discount"]))
        self.assertEqual(found, {(2, 2, 0), (4, 3, 0.5)})

    def test_links_widen_for_many_streams(self):
        pool = ReplayPool(_FIELDS, 700)
        for step in range(900):
            pool.add_samples(_rows(step, step + 1), streams=[step % 300])
        self.assertEqual({tuple(np.diff(s)) for s in _sequences(pool, 2)}, {(), (300,)})

    @parameterized.parameters(5, 5000)
    def test_episode_indices_of_short_and_long_episodes(self, length):
        pool = _pool(5000, 0, 10000, terminated=np.arange(length - 1, 10000, length))
        batch = pool.random_batch(20, seed=0, episode_indices=True)
        assert_equal(batch["episode_index_forwards"], batch["observation"] % length)
        assert_equal(batch["episode_index_backwards"], length - 1 - batch["observation"] % length)

    @hypothesis.settings(
        derandomize=True, database=None, deadline=None, max_examples=150 if suite.IS_LONG else 37
    )
    @hypothesis.given(
        st.integers(1, 12),
        st.lists(
            st.tuples(
                st.sampled_from(["add", "add", "add", "path", "end", "reload"]),
                st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), max_size=15),
            ),
            max_size=8,
        ),
    )
    def test_agrees_with_lists_of_episodes(self, capacity, script):
        path = pathlib.Path(self.create_tempdir().full_path) / "pool"
        pool, episode_of, running = ReplayPool(_FIELDS, capacity), [], {}
        for action, steps in script:
            if action == "end":
                pool.end_episodes()
                running = {}
            elif action == "reload":
                pool.save(path)
                pool = ReplayPool.load(path)
            else:
                start, episodes = len(episode_of), running if action == "add" else {}
                streams = [stream if action == "add" else 0 for stream, _ in steps]
                ends = [start + i for i, (_, die) in enumerate(steps) if die == 0]
                for step, stream in enumerate(streams, start):
                    episode_of.append(episodes.setdefault(stream, []))
                    episodes[stream].append(step)
                    if step in ends:
                        del episodes[stream]
                rows = _rows(start, len(episode_of), truncated=ends)
                pool.add_samples(rows, streams=streams) if action == "add" else pool.add_path(rows)

        kept = range(len(episode_of))[-capacity:]
        before = {i: [j for j in episode_of[i] if kept[0] <= j < i] for i in kept}
        onwards = {i: [j for j in episode_of[i] if j >= i] for i in kept}
        everything = pool.last_n_batch(capacity, episode_indices=True)
        assert_equal(everything["observation"], list(kept))
        assert_equal(everything["episode_index_forwards"], [len(before[i]) for i in kept])
        assert_equal(everything["episode_index_backwards"], [len(onwards[i]) - 1 for i in kept])
        if not kept:
            return
        batch = pool.random_sequence_batch(30, 3, seed=0)
        for steps, valid, first in zip(batch["observation"], batch["valid"], batch["first"]):
            window = onwards[steps[0]][:3]
            self.assertEqual(list(steps), (window + window[-1:] * 2)[:3])
            self.assertEqual(list(valid), [t < len(window) for t in range(3)])
            self.assertEqual(list(first), [episode_of[steps[0]][0] == steps[0], False, False])
        batch = pool.random_n_step_batch(30, 3, 0.5, seed=0)
        for row in (tree.map_structure(lambda x, i=i: x[i], batch) for i in range(30)):
            window = onwards[row["observation"]][:3]
            self.assertEqual(row["reward"], sum(0.5**t * (i + 1) for t, i in enumerate(window)))
            self.assertEqual(row["discount"], 0.5 ** len(window))
            self.assertEqual(row["next_observation"], 1000 + window[-1])


if __name__ == "__main__":
    absltest.main()
