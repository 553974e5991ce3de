"""Tells the tests of `make test` from those that only `make test-long` adds."""

import os
import unittest
from collections.abc import Iterable
from typing import TypeVar

_T = TypeVar("_T")
IS_LONG = bool(os.environ.get("TEST_LONG"))

# For a test or a class: learning runs, random combinations, and repeats of a check on more inputs.
long = unittest.skipUnless(IS_LONG, "make test-long runs this")


def cases(short: Iterable[_T], long: Iterable[_T]) -> list[_T]:
    """The parameters of a test: `short`, and in the long suite `long` too."""
    return [*short, *(long if IS_LONG else ())]


# The contract's checks that the short suite runs only on a few policies that cover all operations.
RUNTIMES = () if IS_LONG else ("traced", "xla", "compiled", "litert", "onnx", "export")
