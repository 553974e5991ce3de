"""A released line may never leave the pin, except to gain an optional argument."""

import os
import pathlib

from absl.testing import absltest

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # The pin includes the TF-Agents adapters.

from tools import api

ROOT = pathlib.Path(__file__).absolute().parent.parent
HINT = "If the change only adds to the API, run `python -m tools.api`."


class ApiTest(absltest.TestCase):
    def test_names_signatures_settings_and_flags_are_pinned(self):
        self.assertMultiLineEqual((ROOT / api.PIN).read_text("utf-8"), api.pin(), HINT)

    def test_the_reference_is_current(self):
        self.assertMultiLineEqual((ROOT / api.REFERENCE).read_text("utf-8"), api.reference(), HINT)

    def test_everything_public_has_a_docstring(self):
        self.assertEmpty([name for name, value in api.public_objects() if not value.__doc__])


if __name__ == "__main__":
    absltest.main()
