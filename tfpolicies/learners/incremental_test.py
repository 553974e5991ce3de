import itertools
import os
import pathlib
import shutil
import tempfile
from unittest import mock

import numpy as np
from absl.testing import absltest

from tfpolicies import ReplayPool
from tfpolicies.learners import checkpoint
from tfpolicies.replay import ring, storage
from tfpolicies.specs import Spec


def add(pool, count):
    start = pool.last_n_batch(1)["id"].sum() + 1
    ids = np.arange(start, start + count)
    pictures = np.broadcast_to(ids[:, None, None] + np.arange(4)[:, None], (count, 4, 100))
    pool.add_samples({"id": ids, "picture": pictures}, ids % 7 == 0, ids % 2)


def contents(pool):
    drawn = pool.random_sequence_batch(20, 3, 0, prioritized=True)
    return pool.last_n_batch(len(pool), episode_indices=True), pool.episode_indices(), drawn


class IncrementalTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path, self.rows = self.folder / "run/it.zip", self.folder / "run/it.zip.rows"
        self.pool = ReplayPool({"id": Spec((), int), "picture": Spec((4, 100), int)}, 64)

    def write(self, pool=None, incremental=True):
        checkpoint.write(
            self.path, {"pool": self.pool if pool is None else pool}, None, incremental
        )

    def read(self):
        return checkpoint.read(self.path)["pool"]

    def files(self):
        return {path.name: path.stat().st_size for path in self.rows.glob("*")}

    def test_only_new_rows_are_written_and_overwritten_ones_go(self):
        self.write()
        self.assertEmpty(self.read())
        for count in (30, 1, 0, 50, 3, 200, 9):
            before = self.files()
            add(self.pool, count)
            self.pool.set_priorities([0], [count])
            self.write()
            new = sum(size for name, size in self.files().items() if name not in before)
            self.assertLessEqual(new, min(count, 64) * 4500)
            self.assertLessEqual(len(self.files()), 20)
            self.assertLess(self.path.stat().st_size, 3000)
            expected, self.pool = contents(self.pool), self.read()
            np.testing.assert_equal(contents(self.pool), expected)

    def test_a_kill_before_any_change_to_the_disk_leaves_a_whole_checkpoint(self):
        add(self.pool, 60)
        self.write()
        old = contents(self.pool)
        add(self.pool, 10)
        new, copies = contents(self.pool), (self.folder / str(n) for n in itertools.count())

        def after_a_copy(change):
            return lambda *given, **options: (
                shutil.copytree(self.path.parent, next(copies)), change(*given, **options)
            )  # fmt: skip

        with (
            mock.patch.object(os, "replace", after_a_copy(os.replace)),
            mock.patch.object(pathlib.Path, "unlink", after_a_copy(pathlib.Path.unlink)),
        ):
            self.write()
        newest = []
        for copy in self.folder.glob("[0-9]*"):
            pool = checkpoint.read(copy / "it.zip")["pool"]
            newest.append(int(pool.last_n_batch(1)["id"][0]))
            np.testing.assert_equal(contents(pool), old if newest[-1] == 60 else new)
            checkpoint.write(copy / "it.zip", {"pool": pool}, None, incremental=True)
            self.assertEmpty(list((copy / "it.zip.rows").glob(".*")))
        self.assertEqual(set(newest), {60, 70})

    def test_a_pool_whose_files_another_has_replaced_writes_them_again(self):
        add(self.pool, 20)
        self.write()
        other = ReplayPool(self.pool.fields, 64)
        add(other, 5)
        self.write(other)
        self.write()
        np.testing.assert_equal(contents(self.read()), contents(self.pool))

    def test_an_ordinary_checkpoint_needs_no_folder_and_spares_a_user_s_files(self):
        add(self.pool, 20)
        self.write()
        (self.rows / "notes.txt").write_text("mine")
        self.write(incremental=False)
        self.assertEqual(list(self.files()), ["notes.txt"])
        np.testing.assert_equal(contents(self.read()), contents(self.pool))

    def test_damaged_rows_are_named(self):
        add(self.pool, 3)
        self.write()
        (segment,) = self.rows.iterdir()
        segment.write_bytes(segment.read_bytes()[:-1])
        with self.assertRaisesRegex(ValueError, f"{segment.name} is truncated"):
            self.read()

    def test_a_copy_under_another_name_finds_its_rows(self):
        add(self.pool, 20)
        self.write()
        self.path = shutil.copy(self.path, self.path.with_name("backup.zip"))
        with self.assertNoLogs("tfpolicies"):
            np.testing.assert_equal(contents(self.read()), contents(self.pool))

    def test_it_goes_on_with_the_rows_that_remain(self):
        added = []
        for _ in range(3):  # Each is one segment.
            before = self.files()
            add(self.pool, 4)
            self.write()
            added += self.files().keys() - before
        (self.rows / added[1]).unlink()
        with self.assertLogs("tfpolicies") as logs:
            pool = self.read()
        self.assertIn("8 of its 12 rows", logs.output[0])
        add(pool, 1)
        order, lengths, _ = pool.episode_indices()
        episodes = np.split(pool.batch_by_indices(order)["id"], lengths.cumsum()[:-1])
        self.assertEqual(list(map(list, episodes)), [[1, 3], [2, 4], [9, 11, 13], [10, 12]])
        self.write(pool)
        np.testing.assert_equal(contents(self.read()), contents(pool))
        shutil.rmtree(self.rows)
        self.assertEmpty(self.read())

    def test_too_little_memory_is_not_damage(self):
        with open(self.folder / "pool", "wb") as file:
            notes = storage.write_copy(self.pool, file, None)
        with mock.patch.object(ring, "Ring", side_effect=MemoryError):
            with self.assertRaisesRegex(MemoryError, "capacity 64"):
                storage.read_copy(self.folder / "pool", notes, self.rows)

    def test_damaged_rows_are_written_again_and_stay_private(self):
        add(self.pool, 3)
        self.write()
        self.path.chmod(0o600)
        (segment,) = self.rows.iterdir()
        segment.write_bytes(segment.read_bytes()[:-1])
        self.write()
        np.testing.assert_equal(contents(self.read()), contents(self.pool))
        self.assertEqual(self.rows.stat().st_mode & 0o777, 0o700)


if __name__ == "__main__":
    absltest.main()
