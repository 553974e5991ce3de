"""Times export, compilation and the whole `train` command, each in a fresh process.

Wall times mean something only on an idle machine.
"""

import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from absl import app, flags

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Measurements of each row.", lower_bound=1)
_ONLY = flags.DEFINE_list("only", [], "Run only the rows whose names hold one of these.")
_LEAVES = flags.DEFINE_integer("leaves", 200, "The observation's leaves.", lower_bound=1)
_TRAIN_FLAGS = flags.DEFINE_spaceseplist("train_flags", [], "More flags for `train`.")

_OBSERVATIONS = ("Box", "normalised Box", "Box and Discrete")
# Prints the CPU seconds, without those of the imports and of making the policy.
_EXPORT = """
import sys, time
from gymnasium import spaces
from tfpolicies import ActorPolicy, CompiledPolicy, export

count, kind = int(sys.argv[1]), sys.argv[2]
space = spaces.Dict({
    f"leaf{i}": spaces.Discrete(4) if "Discrete" in kind and i % 2 else spaces.Box(-1, 1, (3,))
    for i in range(count)
})
policy = ActorPolicy(space, spaces.Box(-1, 1, (2,)), normalize="normalised" in kind)
observation = space.sample()
start = time.process_time()
export(policy, "export")
compiled = CompiledPolicy(policy)
compiled.act(observation)
print(time.process_time() - start)
assert compiled.uses_litert
"""


def run(*words: str) -> str:
    """What Python prints for these arguments, in an empty directory."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *words]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def export_seconds(kind: str) -> float:
    return float(run("-c", _EXPORT, str(_LEAVES.value), kind))


def train_seconds() -> float:
    words = ["train", "--env", "Pendulum-v1", "--out", "run", *_TRAIN_FLAGS.value]
    start = time.perf_counter()
    said = run("-m", "tfpolicies", *words)
    seconds = time.perf_counter() - start
    print(*re.findall("Mean return .*", said), file=sys.stderr)  # Speed must not cost the score.
    return seconds


def describe(seconds: Sequence[float]) -> str:
    spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):.1f} s{spread}"


def main(_: Sequence[str]) -> None:
    rows: dict[str, Callable[[], float]] = {
        f"export and compile, {_LEAVES.value} {kind} leaves, CPU": (
            functools.partial(export_seconds, kind)
        )
        for kind in _OBSERVATIONS
    }
    rows["`train` on Pendulum-v1, command to score, wall"] = train_seconds
    print("| work | time |\n|---|---|")
    for name, measure in rows.items():
        if any(part in name for part in _ONLY.value or [""]):
            print(f"| {name} | {describe([measure() for _ in range(_ROUNDS.value)])} |", flush=True)


if __name__ == "__main__":
    app.run(main)
