"""What the speed benchmark's processes share: each measures its own library when asked."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping

# Sets some work up, and returns a function that does it and the number of units in it.
Workload = Callable[[], tuple[Callable[[], object], int]]
_SECONDS = 0.4


def seconds_per_unit(work: Callable[[], object], units: int) -> float:
    """Repeats `work` for a short while."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        work()
        calls += 1
    return elapsed / (calls * units)


def repeated(call: Callable[[], object], count: int) -> tuple[Callable[[], object], int]:
    """Many calls as one piece of work, so that reading the clock does not count."""

    def work() -> None:
        for _ in range(count):
            call()

    return work, count


def in_new_process(*arguments: str) -> tuple[Callable[[], object], int]:
    """A whole run of Python, in an empty directory."""

    def work() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([sys.executable, *arguments], cwd=scratch, check=True)

    return work, 1


def serve(workloads: Mapping[str, Workload]) -> None:
    """Answers each workload's name on standard input with its time for one unit."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.

    @functools.cache
    def warmed_up(name: str) -> tuple[Callable[[], object], int]:
        work, units = workloads[name]()
        work()
        work()
        return work, units

    for line in sys.stdin:
        print(json.dumps(seconds_per_unit(*warmed_up(line.strip()))), file=replies)
