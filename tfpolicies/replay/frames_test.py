import collections
import gc
import pathlib
import pickle
import tempfile
import tracemalloc

import numpy as np
from absl.testing import absltest, parameterized

from tfpolicies import ReplayPool
from tfpolicies.specs import Spec
from tools import suite

STACKS = {
    "first": np.stack,
    "last": lambda frames: np.stack(frames, axis=-1),
    "channels": lambda frames: np.concatenate(frames, axis=-1),
}


def rollout(steps, frame=(84, 84), stack="first", envs=2, episode=50, seed=0):
    """What a collector gives for environments that stack their last four frames."""
    random, rows = np.random.default_rng(seed), collections.defaultdict(list)
    for _ in range(envs):
        for step in range(steps):
            if step % episode == 0:
                frames = [random.integers(256, size=frame, dtype=np.uint8)] * 4
            rows["observation"].append(STACKS[stack](frames))
            frames = [*frames[1:], random.integers(256, size=frame, dtype=np.uint8)]
            rows["next_observation"].append(STACKS[stack](frames))
            rows["truncated"].append(step % episode == episode - 1)
    rows.update(action=np.arange(envs * steps), reward=np.ones(envs * steps, np.float32))
    rows["terminated"] = np.zeros(envs * steps, bool)
    return {
        name: np.reshape(each, (envs, steps, *np.shape(each[0]))).swapaxes(0, 1)
        for name, each in rows.items()
    }


def pool_for(steps, capacity):
    picture = Spec(steps["observation"].shape[2:], np.uint8)
    return ReplayPool.for_transitions(picture, Spec((), np.int64), capacity)


def as_rows(steps):
    return {name: each.reshape(-1, *each.shape[2:]) for name, each in steps.items()}


class FramesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "pool")

    def assert_holds(self, pool, rows):
        for name, found in pool.last_n_batch(len(pool)).items():
            np.testing.assert_array_equal(found, rows[name][-len(pool) :], name, strict=True)

    @suite.long
    @parameterized.parameters("first", "last")
    def test_a_stack_of_four_frames_takes_under_8_kb_a_row(self, stack):
        steps = rollout(300, stack=stack)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        pool = pool_for(steps, 250)
        empty = tracemalloc.get_traced_memory()[0]
        for time in range(0, 300, 3):
            pool.add_rollout({name: each[time : time + 3] for name, each in steps.items()})
        gc.collect()  # Python keeps freed tuples for reuse.
        used = tracemalloc.get_traced_memory()[0] - empty
        self.assertBetween(used / 250, 84 * 84, 8000)
        self.assertAlmostEqual(pool.nbytes / used, 1, delta=0.05)
        pool.save(self.path)
        self.assertLess(self.path.stat().st_size / 250, 8000)
        for each in (pool, ReplayPool.load(self.path), pickle.loads(pickle.dumps(pool))):
            self.assertLess(each.nbytes / 250, 8000)
            self.assert_holds(each, as_rows(steps))

    @parameterized.parameters(("first", (30, 20, 3)), ("channels", (30, 20, 3)), ("last", (60, 80)))
    def test_other_stacks_share_their_frames_too(self, stack, frame):
        steps = rollout(100, frame, stack)
        pool = pool_for(steps, 500)
        pool.add_rollout(steps)
        self.assertLess(pool.nbytes / 500, 1.3 * np.prod(frame))
        self.assert_holds(pool, as_rows(steps))

    @parameterized.parameters(((600,), "f4"), ((4, 300), "f8"), ((40, 40, 2), "i2"), ((3000,), "?"))
    def test_rows_that_share_nothing_come_back_bit_for_bit(self, shape, dtype):
        random = np.random.default_rng(0)
        rows = random.choice([0, 1, -0.0, np.nan] if "f" in dtype else [0, 1], (9, *shape))
        rows, pool = rows.astype(dtype), ReplayPool(Spec(shape, dtype), 4)
        for part in (rows[:1], rows[1:7], rows[7:7], rows[7:]):
            pool.add_samples(part)
        pool.save(self.path)
        for each in (pool, ReplayPool.load(self.path)):
            self.assertEqual(each.last_n_batch(4).tobytes(), rows[5:].tobytes())
            self.assertEqual(each.last_n_batch(0).shape, (0, *shape))
            self.assertEqual(each.batch_by_indices(-1).tobytes(), rows[-1].tobytes())

    def test_batches_are_copies_that_follow_their_episodes(self):
        steps = rollout(20, (32, 32), "last", episode=7)
        pool = pool_for(steps, 30)
        pool.add_rollout(steps)
        pool.random_batch(64, 0)["observation"][:] = 0
        self.assert_holds(pool, as_rows(steps))
        by_action = {name: each.swapaxes(0, 1).reshape(40, -1) for name, each in steps.items()}
        batch = pool.random_n_step_batch(64, 3, 1.0, 0)
        last = batch["action"] + batch["reward"].astype(int) - 1
        for name, index in (("observation", batch["action"]), ("next_observation", last)):
            np.testing.assert_array_equal(batch[name].reshape(64, -1), by_action[name][index])
        batch = pool.random_sequence_batch(8, 3, 0, burn_in=2)
        np.testing.assert_array_equal(
            batch["observation"].reshape(8, 5, -1), by_action["observation"][batch["action"]]
        )

    def test_a_file_goes_into_a_pool_of_another_dtype(self):
        steps = rollout(5, (32, 32))
        pool = pool_for(steps, 30)
        pool.add_rollout(steps)
        pool.save(self.path)
        wider = ReplayPool.for_transitions(Spec((4, 32, 32), np.int16), Spec((), np.int64), 30)
        wider.load_experience(self.path)
        found = wider.last_n_batch(10)["observation"]
        np.testing.assert_array_equal(found, as_rows(steps)["observation"])

    def test_a_pool_that_cannot_fit_is_refused(self):
        with self.assertRaisesRegex(ValueError, "too much memory"):
            ReplayPool.for_transitions(Spec((4, 10**4, 10**4), np.uint8), Spec(), 10**7)


if __name__ == "__main__":
    absltest.main()
