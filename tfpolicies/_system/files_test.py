import pathlib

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


if __name__ == "__main__":
    absltest.main()
