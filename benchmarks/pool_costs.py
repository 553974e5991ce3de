"""What a pool of pictures takes in memory and in checkpoints, and what priorities cost in time."""

import pathlib
import tempfile
import time
import tracemalloc

import gymnasium
import numpy as np
import worker

import tfpolicies
from tfpolicies.learners import checkpoint
from tfpolicies.specs import Spec

_ROWS, _NEW_ROWS, _EPISODE = 20_000, 500, 500
_STACK = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)


def add_episodes(pool: tfpolicies.ReplayPool, rows: int, random: np.random.Generator) -> None:
    """The frames are noise, so that only the stacking repeats anything."""
    for _ in range(rows // _EPISODE):
        frames = random.integers(256, size=(_EPISODE + 4, 84, 84), dtype=np.uint8)
        stacks = frames[np.arange(_EPISODE + 1)[:, None] + np.arange(4)]
        small = dict.fromkeys(("action", "reward", "terminated", "truncated"), [0] * _EPISODE)
        pool.add_path({"observation": stacks[:-1], "next_observation": stacks[1:], **small})


def bytes_written(path: pathlib.Path, pool: tfpolicies.ReplayPool) -> tuple[int, float]:
    """The size of the files that one incremental checkpoint makes, and its seconds."""
    old, start = set(path.parent.rglob("*.pool")), time.perf_counter()
    checkpoint.write(path, {"pool": pool}, incremental=True)
    seconds, new = time.perf_counter() - start, set(path.parent.rglob("*.pool")) - old
    return sum(file.stat().st_size for file in (path, *new)), seconds


def pictures() -> None:
    random = np.random.default_rng(0)
    tracemalloc.start()
    pool = tfpolicies.ReplayPool.for_transitions(_STACK, gymnasium.spaces.Discrete(4), _ROWS)
    add_episodes(pool, 2 * _ROWS, random)  # Twice round, to show that old frames are freed.
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(f"A row takes {held / _ROWS:,.0f} bytes; its two stacks have {2 * 4 * 84 * 84:,}.")

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "checkpoint.zip")
        for name, rows in (("The first checkpoint", 0), (f"{_NEW_ROWS} rows later", _NEW_ROWS)):
            add_episodes(pool, rows, random)
            size, seconds = bytes_written(path, pool)
            print(f"{name}: {size / 1e6:.1f} MB in {seconds:.2f} s.")

    plain = pool.last_n_batch(2000)["observation"]
    ours = worker.seconds_per_unit(lambda: pool.random_batch(32, random), 1)
    bare = worker.seconds_per_unit(lambda: plain[random.integers(2000, size=(2, 32))], 1)
    print(f"32 rows take {1e6 * ours:.0f} µs, {ours / bare:.1f}x as long as from a plain array.")


def priorities(capacity: int) -> float:
    """The seconds to draw 256 rows by priority, and to give them new ones."""
    random = np.random.default_rng(0)
    pool = tfpolicies.ReplayPool({"reward": Spec()}, capacity)
    pool.add_samples({"reward": random.random(capacity)})

    def work() -> None:
        batch = pool.random_batch(256, random, prioritized=True)
        pool.set_priorities(batch["row_id"], batch["reward"])

    work()
    return float(np.median([worker.seconds_per_unit(work, 1) for _ in range(7)]))


def main() -> None:
    pictures()
    for capacity in (10**3, 10**5, 10**7):
        print(f"256 priorities among {capacity:,} rows: {1e6 * priorities(capacity):.0f} µs.")


if __name__ == "__main__":
    main()
