"""Tells the tests of `make test` from those that only `make test-long` adds."""

import os
import unittest

IS_LONG = bool(os.environ.get("TEST_LONG"))

# For a test or a class: learning runs, random combinations, and repeats of a check on more inputs.
long = unittest.skipUnless(IS_LONG, "make test-long runs this")

# The contract's checks that the short suite runs only on a few policies that cover all operations.
RUNTIMES = () if IS_LONG else ("xla", "compiled", "litert", "onnx", "export")
