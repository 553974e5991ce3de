import concurrent.futures
import multiprocessing
import os
import pathlib
import signal
import tempfile
import threading
from unittest import mock

from absl.testing import absltest, parameterized

from tfpolicies.runtimes.saved_model import versions


def _write(path, text="whole"):
    (path / "assets.extra").mkdir()
    (path / "assets.extra/tfpolicies.json").write_text("{}")
    (path / "saved_model.pb").write_text(text)


def _write_and_die(path):
    _write(path)
    os.kill(os.getpid(), signal.SIGKILL)


class VersionsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def children(self):
        return sorted(os.listdir(self.base))

    def test_versions_count_up_by_number_not_by_text(self):
        self.assertEqual(versions.publish(_write, self.base), self.base / "1")
        versions.publish(_write, self.base, 9)
        self.assertEqual(versions.publish(_write, self.base).name, "10")
        self.assertEqual(versions.publish(_write, self.base).name, "11")
        self.assertEqual(versions.find(self.base), self.base / "11")
        self.assertEqual(versions.find(self.base / "9"), self.base / "9")

    @parameterized.parameters("7", "007")
    def test_never_overwrites_even_an_empty_version(self, name):
        (self.base / name).mkdir()
        with self.assertRaisesRegex(FileExistsError, "Version 7 already exists"):
            versions.publish(self.fail, self.base, 7)
        self.assertEqual(self.children(), [name])

    def test_a_version_taken_during_the_write_is_left_alone(self):
        def write(path):
            _write(path, "loser")
            versions.publish(_write, self.base, 3)

        with self.assertRaises(FileExistsError):
            versions.publish(write, self.base, 3)
        self.assertEqual((self.base / "3/saved_model.pb").read_text(), "whole")
        self.assertEqual(self.children(), ["3"])

    def test_losing_the_rename_takes_the_next_number(self):
        versions.publish(_write, self.base)
        listings = [{}, {}, versions.under(self.base)]  # The first two miss version 1.
        with mock.patch.object(versions, "under", side_effect=listings):
            self.assertEqual(versions.publish(_write, self.base).name, "2")

    def test_exporters_at_once_each_get_a_version(self):
        barrier = threading.Barrier(8)

        def publish(index):
            return versions.publish(lambda p: (_write(p, str(index)), barrier.wait()), self.base)

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            paths = list(threads.map(publish, range(8)))
        self.assertEqual(self.children(), list("12345678"))
        self.assertEqual([(p / "saved_model.pb").read_text() for p in paths], list("01234567"))

    @parameterized.parameters(ValueError, KeyboardInterrupt)
    def test_a_failed_write_leaves_nothing_and_prunes_nothing(self, error):
        versions.publish(_write, self.base)
        versions.publish(_write, self.base)
        with self.assertRaises(error):
            versions.publish(mock.Mock(side_effect=error), self.base, keep=1)
        self.assertEqual(self.children(), ["1", "2"])

    def test_a_kill_leaves_no_version_and_its_remains_go_once_old(self):
        process = multiprocessing.get_context("fork").Process(
            target=versions.publish, args=(_write_and_die, self.base)
        )
        process.start()
        process.join()
        (remains,) = self.base.iterdir()
        self.assertStartsWith(remains.name, ".partial")
        self.assertEqual(versions.publish(_write, self.base).name, "1")
        self.assertTrue(remains.exists())
        os.utime(remains, (0, 0))
        versions.publish(_write, self.base)
        self.assertEqual(self.children(), ["1", "2"])

    def test_pruning_spares_the_new_version_and_what_is_not_ours(self):
        (self.base / "2").mkdir()
        (self.base / "notes").mkdir()
        for _ in range(4):
            versions.publish(_write, self.base, keep=2)
        self.assertEqual(self.children(), ["2", "5", "6", "notes"])
        versions.publish(_write, self.base, 1, keep=1)
        self.assertEqual(self.children(), ["1", "2", "6", "notes"])

    @parameterized.parameters(
        (dict(version=-1), ValueError),
        (dict(version=2**63), ValueError),
        (dict(version="1"), TypeError),
        (dict(version=True), TypeError),
        (dict(keep=0), ValueError),
        (dict(keep=1.5), ValueError),
    )
    def test_bad_options_change_nothing(self, options, error):
        with self.assertRaisesRegex(error, next(iter(options))):
            versions.publish(_write, self.base / "new", **options)
        self.assertEmpty(self.children())

    def test_refuses_what_cannot_be_a_base_directory(self):
        version = versions.publish(_write, self.base)
        with self.assertRaisesRegex(ValueError, "is one version"):
            versions.publish(_write, version)
        with self.assertRaisesRegex(NotADirectoryError, "is a file"):
            versions.publish(_write, version / "saved_model.pb")
        for text in ("", "scheme://bucket/policy"):
            with self.assertRaisesRegex(ValueError, "local directory"):
                versions.publish(_write, text)

    def test_find_points_at_a_training_run_s_export(self):
        (self.base / "export").mkdir()
        with self.assertRaisesRegex(FileNotFoundError, "missing.*Did you mean .*export"):
            versions.find(self.base)


if __name__ == "__main__":
    absltest.main()
