import os

import pytest
from absl import flags
from absl.testing import absltest  # noqa: F401  # Defines the flags that its test cases read.

from tools import launch

# TF-Agents needs this before TensorFlow is imported, and pytest runs all tests in one process.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
flags.FLAGS.mark_as_parsed()  # Under Bazel, absltest.main() does this.


@pytest.fixture(autouse=True)
def start_afresh():
    launch.start_afresh()
