"""Runs the test files that Bazel names in `TEST_FILES`, all in this one process.

TensorFlow takes seconds to import, which most test files would not outweigh.
"""

import gc
import importlib
import os
import random
import unittest

from absl.testing import absltest

from tfpolicies._system import notices


def load_tests(loader: unittest.TestLoader, *_: object) -> unittest.TestSuite:
    """What `unittest` calls to find this module's tests."""
    paths = os.environ["TEST_FILES"].split()
    names = [path.removesuffix(".py").replace("/", ".") for path in paths]
    gc.disable()  # Importing makes a million lasting objects, which it would walk again and again.
    modules = list(map(importlib.import_module, names))
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000)
    suites = list(map(loader.loadTestsFromModule, modules))
    start_afresh()
    for test in (test for module in suites for case in module for test in case):
        test.addCleanup(start_afresh)
    return unittest.TestSuite(suites)


def start_afresh() -> None:
    """Keeps a test's first weights, and its warnings, from depending on the tests before it."""
    random.seed(0)  # Keras draws its initializers' seeds from this module.
    notices.warn_once.cache_clear()


def keep_own_files() -> None:
    """Leaves this shard its share of the files, in place of absltest's share of the methods."""
    count = int(os.environ.pop("TEST_TOTAL_SHARDS", "1"))
    index = int(os.environ.pop("TEST_SHARD_INDEX", "0"))
    os.environ["TEST_FILES"] = " ".join(os.environ["TEST_FILES"].split()[index::count])


if __name__ == "__main__":
    if not os.environ.get("TEST_LONG"):  # Short tests spend more on compiling than on running.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    if os.environ.get("TEST_SHARD_BY_FILE"):
        keep_own_files()
    absltest.main()
