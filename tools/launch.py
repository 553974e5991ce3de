"""Runs the test files that Bazel names in `TEST_FILES`, all in this one process.

TensorFlow takes seconds to import, which most test files would not outweigh.
"""

import gc
import importlib
import os
import unittest

from absl.testing import absltest


def load_tests(loader: unittest.TestLoader, *_: object) -> unittest.TestSuite:
    """What `unittest` calls to find this module's tests."""
    paths = os.environ["TEST_FILES"].split()
    names = [path.removesuffix(".py").replace("/", ".") for path in paths]
    gc.disable()  # Importing makes a million lasting objects, which it would walk again and again.
    modules = list(map(importlib.import_module, names))
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000)
    return unittest.TestSuite(map(loader.loadTestsFromModule, modules))


if __name__ == "__main__":
    absltest.main()
