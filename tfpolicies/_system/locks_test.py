import contextlib
import errno
import os
import pathlib
import subprocess
import sys
from unittest import mock

from absl.testing import absltest

from tfpolicies._system import locks

# The child stands for a simulator. Both say when they are ready, and end with their input.
HOLDER = """
import os, pathlib, sys
from tfpolicies._system import locks

with locks.exclusive(pathlib.Path(sys.argv[1])):
    os.fork()
    os.write(1, b"x")
    sys.stdin.read()
"""


class LocksTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir().full_path)

    def assert_held(self, directory):
        with self.assertRaisesRegex(FileExistsError, "in use"), locks.exclusive(directory):
            self.fail("The block ran.")

    def test_a_killed_holder_leaves_no_lock_though_its_child_lives(self):
        with subprocess.Popen(
            [sys.executable, "-c", HOLDER, self.folder],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder:
            self.assertEqual(holder.stdout.read(2), b"xx")
            self.assert_held(self.folder)
            holder.kill()
            holder.wait()
            with locks.exclusive(self.folder):
                self.assert_held(self.folder)
        self.assertEmpty(os.listdir(self.folder))

    def test_a_loan_is_for_one_borrower_by_any_name(self):
        (self.folder / "link").symlink_to("run")
        with locks.exclusive(self.folder / "run", lend=True):
            with locks.exclusive(self.folder / "link"):
                self.assert_held(self.folder / "run")
        self.assertEqual(os.listdir(self.folder), ["link"])

    def test_a_file_system_without_locks_gets_a_warning(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "")))
            logs = stack.enter_context(self.assertLogs("tfpolicies", "WARNING"))
            stack.enter_context(locks.exclusive(self.folder))
        self.assertIn("cannot be locked", logs.output[0])


if __name__ == "__main__":
    absltest.main()
