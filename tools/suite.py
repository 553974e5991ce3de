"""Tells the tests of `make test` from those that only `make test-long` adds."""

import os
import unittest
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TypeVar
from unittest import mock

_T = TypeVar("_T")
IS_LONG = bool(os.environ.get("TEST_LONG"))

# For a test or a class: learning runs, random combinations, and repeats of a check on more inputs.
long = unittest.skipUnless(IS_LONG, "make test-long runs this")


def cases(short: Iterable[_T], long: Iterable[_T]) -> list[_T]:
    """The parameters of a test: `short`, and in the long suite `long` too."""
    return [*short, *(long if IS_LONG else ())]


# The contract's checks that the short suite runs only on a few policies that cover all operations.
RUNTIMES = () if IS_LONG else ("traced", "xla", "compiled", "litert", "onnx", "export")

# SAC as it was published, whose every number a test can work out by hand.
PLAIN_SAC = dict(
    learning_rate=3e-4, batch_size=256, learning_starts=100, rollout_steps=1, updates=1, n_step=1,
    tau=0.005, temperature=1.0, target_entropy=None, actor_delay=1, weight_decay=0.0, recency=0.0,
    normalize_rewards=False, dynamics_cost=0.0, log_barrier=0.0, critic_warmup=0, hindsight=None,
)  # fmt: skip


def op_by_op() -> AbstractContextManager[object]:
    """A context in which policies and critics trace no graph, which for one call is quicker."""
    return mock.patch("tfpolicies._core.calls._should_trace", return_value=False)
