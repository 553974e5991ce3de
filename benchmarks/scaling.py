"""Shows how time and memory grow with size, and that mixed batch sizes never retrace.

Each measurement has a process of its own. Memory is read from /proc, so this needs Linux.
"""

import concurrent.futures
import multiprocessing
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import speed_ours as ours
import worker

import tfpolicies


def megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """The milliseconds that `work` takes, and the most megabytes that it adds."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    work()
    peak = megabytes("VmHWM") - before
    return 1e3 * np.median([worker.seconds_per_unit(work, 1) for _ in range(3)]), peak


def batch(kind: str, size: int) -> tuple[float, float]:
    policy = ours.POLICIES[kind]()
    observations = ours.rows(policy.observation_spec, size)
    policy.actions_and_log_probs(observations[:2])
    return cost(lambda: policy.actions_and_log_probs(observations))


def sequence(kind: str, length: int) -> tuple[float, float]:
    policy, observations = ours.POLICIES[kind](), ours.rows(ours.VECTOR, 64, length)
    policy.unroll(observations[:, :2])
    return cost(lambda: policy.unroll(observations))


def pool(_: str, capacity: int) -> tuple[float, float]:
    small, arrays = ours.full_pool(1000)

    def fill() -> None:
        large = tfpolicies.ReplayPool(small.fields, capacity)
        for _ in range(capacity // 1000):
            large.add_samples(arrays)

    return cost(fill)


def pool_overhead() -> float:
    raw = 1000 * sum(array.nbytes for array in ours.full_pool(1000)[1].values()) / 1e6
    return pool("", 10**6)[1] / raw


def mixed_batches() -> str:
    class CountingMLP(tfpolicies.networks.MLP):
        runs = 0

        def call(self, inputs: Any) -> Any:
            CountingMLP.runs += 1
            return super().call(inputs)

    policy = tfpolicies.ActorPolicy(ours.VECTOR, ours.ACTION, CountingMLP())
    observations, marks = ours.rows(ours.VECTOR, 32), []
    for calls in (2000, 100_000):
        for size in np.random.default_rng(0).integers(1, 33, calls):
            policy.actions_and_log_probs(observations[:size])
        marks.append((CountingMLP.runs, megabytes("VmRSS")))
    traces, growth = np.subtract(marks[1], marks[0])
    return f"{traces:.0f} new traces and {growth:+.1f} MB"


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    print("| what grows | sizes | ms | ratio | peak MB | ratio |\n|---|---|---|---|---|---|")
    for name, function, kind, size in [
        ("batch, Gaussian", batch, "gaussian", 40_000),
        ("batch, flow", batch, "flow", 40_000),
        ("batch, image", batch, "image", 200),
        ("sequence length, GRU", sequence, "recurrent", 200),
        ("pool, filled", pool, "", 100_000),
    ]:
        (ms, mb), (ms10, mb10) = (alone(function, kind, each) for each in (size, 10 * size))
        print(
            f"| {name} | {size:,}, {10 * size:,} | {ms:.0f}, {ms10:.0f} | {ms10 / ms:.1f} "
            f"| {mb:.0f}, {mb10:.0f} | {mb10 / mb:.1f} |",
            flush=True,
        )
    print(f"\nA pool of a million rows takes {alone(pool_overhead):.3f}x its raw arrays.")
    print(f"100,000 calls at batch sizes 1 to 32, after warm-up: {alone(mixed_batches)}.")


if __name__ == "__main__":
    main()
