import errno
import os
import pathlib
import stat
from unittest import mock

from absl.testing import absltest

from tfpolicies._system import files


class AtomicPathTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir().full_path)

    def test_file_appears_whole_in_a_new_directory(self):
        target = self.directory / "new" / "a.keras"
        with files.atomic_path(str(target)) as scratch:
            self.assertEqual(scratch.suffix, ".keras")
            scratch.write_text("new")
            self.assertFalse(target.exists())
        self.assertEqual(target.read_text(), "new")
        self.assertEqual(list(target.parent.iterdir()), [target])

    def test_interruption_keeps_the_old_file(self):
        target = self.directory / "a"
        target.write_text("old")
        with self.assertRaises(KeyboardInterrupt), files.atomic_path(target) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt
        self.assertEqual(target.read_text(), "old")
        self.assertEqual(list(self.directory.iterdir()), [target])

    def test_directory_is_refused(self):
        with self.assertRaises(IsADirectoryError), files.atomic_path(self.directory):
            self.fail("The block ran.")

    def test_a_link_and_its_file_s_mode_stay(self):
        real, link = self.directory / "blob", self.directory / "a.keras"
        real.write_text("old")
        link.symlink_to("blob")
        for mode in (0o600, 0o664, 0o444):
            real.chmod(mode)
            with files.atomic_path(link) as scratch:
                self.assertEqual((scratch.suffix, scratch.stat().st_mode & 0o077), (".keras", 0))
                scratch.write_text(str(mode))
            self.assertTrue(link.is_symlink())
            self.assertEqual((real.read_text(), real.stat().st_mode & 0o777), (str(mode), mode))

    def test_a_link_to_a_pipe_is_written_through(self):
        pipe, link = self.directory / "pipe", self.directory / "link"
        os.mkfifo(pipe)
        link.symlink_to(pipe)
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, reader)
        with files.atomic_path(link) as scratch:
            scratch.write_text("new")
        self.assertEqual(os.read(reader, 9), b"new")
        self.assertTrue(stat.S_ISFIFO(pipe.stat().st_mode))

    def test_a_full_disk_names_the_file(self):
        with self.assertRaises(OSError) as caught, files.atomic_path(self.directory / "a"):
            raise OSError(errno.ENOSPC, "No space")
        self.assertEqual(caught.exception.errno, errno.ENOSPC)
        self.assertEqual(caught.exception.filename, str(self.directory / "a"))

    def test_a_tilde_is_home_even_beside_a_folder_of_that_name(self):
        self.enter_context(mock.patch.dict(os.environ, HOME=str(self.directory / "home")))
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.directory)
        with files.atomic_path("~/a") as scratch:
            scratch.write_text("new")
        self.assertEqual((os.listdir(), os.listdir("home")), (["home"], ["a"]))
        with files.atomic_path(files.expand("./~/b")) as scratch:
            scratch.write_text("old")
        self.assertEqual(os.listdir("~"), ["b"])
        self.assertEqual(files.expand("~/b"), self.directory / "home" / "b")


if __name__ == "__main__":
    absltest.main()
