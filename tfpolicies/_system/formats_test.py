import errno
import json

from absl.testing import absltest, parameterized

from tfpolicies._system import formats


class FormatsTest(parameterized.TestCase):
    def test_every_version_up_to_the_newest_is_read(self):
        self.assertEqual([formats.check_version(found, 2, "x") for found in (1, 2)], [1, 2])
        with self.assertRaisesRegex(ValueError, "^x has the newer format version 3.* up to 2"):
            with formats.reading("x"):
                formats.check_version(3, 2, "x")

    @parameterized.parameters(0, -1, "1", 1.0, True, None)
    def test_any_other_version_is_damage(self, found):
        self.assertRaisesRegex(ValueError, "x is damaged", formats.check_version, found, 2, "x")

    def test_bad_bytes_are_blamed_on_the_file(self):
        for text in ("{", "[]", "{}", "[" * 100_000):
            with self.assertRaisesRegex(ValueError, "^x is damaged: ."), formats.reading("x"):
                json.loads(text)["key"]

    @parameterized.parameters(MemoryError(), OSError(errno.ENOSPC, ""), KeyboardInterrupt())
    def test_the_machine_s_failures_are_not(self, error):
        with self.assertRaises(type(error)), formats.reading("x"):
            raise error


if __name__ == "__main__":
    absltest.main()
