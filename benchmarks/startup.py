"""Times export, compilation and the whole `train` command against release 0.1.

Both versions are copied and byte-compiled, and take turns in fresh processes of this
interpreter. It needs the git history. Wall times mean something only on an idle machine.
"""

import compileall
import io
import os
import pathlib
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence

from absl import app, flags

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Measurements of each row.", lower_bound=1)
_ONLY = flags.DEFINE_list("only", [], "Run only the rows whose names hold one of these.")
_LEAVES = flags.DEFINE_integer("leaves", 200, "The observation's leaves.", lower_bound=1)
_TRAIN_FLAGS = flags.DEFINE_spaceseplist("train_flags", [], "More flags for `train`.")

_ROOT = pathlib.Path(__file__).resolve().parent.parent
_RELEASE = "7159385"
_OBSERVATIONS = ("Box", "normalised Box", "Box and Discrete")
# Prints the CPU seconds, without those of the imports and of making the policy.
_EXPORT = """
import os, sys, time
from gymnasium import spaces
import tfpolicies
from tfpolicies import ActorPolicy, CompiledPolicy, export

assert tfpolicies.__file__.startswith(os.environ["PYTHONPATH"]), tfpolicies.__file__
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


def install(folder: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    """Copies the release and the working tree, and returns what to put on each one's path."""
    release, tree = folder / "release", folder / "tree"
    archive = subprocess.check_output(["git", "archive", _RELEASE, "tfpolicies"], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(release, filter="data")
    shutil.copytree(_ROOT / "tfpolicies", tree / "tfpolicies")
    compileall.compile_dir(folder, quiet=1)
    return release, tree


def run(version: pathlib.Path, *words: str) -> str:
    """What Python prints for these arguments, in an empty directory."""
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(
            [sys.executable, *words], cwd=scratch, env={**os.environ, "PYTHONPATH": str(version)},
            capture_output=True, text=True, check=False,
        )  # fmt: skip
    if result.returncode:
        sys.exit(f"The {version.name} failed:\n{result.stderr}")
    return result.stdout


def export_seconds(version: pathlib.Path, kind: str) -> float:
    return float(run(version, "-c", _EXPORT, str(_LEAVES.value), kind))


def train_seconds(version: pathlib.Path) -> float:
    words = ["train", "--env", "Pendulum-v1", "--out", "run", *_TRAIN_FLAGS.value]
    start = time.perf_counter()
    said = run(version, "-m", "tfpolicies", *words)
    seconds = time.perf_counter() - start
    print(*re.findall("Mean return .*", said), file=sys.stderr)  # Speed must not cost the score.
    return seconds


def describe(seconds: Sequence[float]) -> str:
    spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):.1f} s{spread}"


def main(_: Sequence[str]) -> None:
    rows: dict[str, Callable[[pathlib.Path], float]] = {
        f"export and compile, {_LEAVES.value} {kind} leaves, CPU": (
            lambda version, kind=kind: export_seconds(version, kind)
        )
        for kind in _OBSERVATIONS
    }
    rows["`train` on Pendulum-v1, command to score, wall"] = train_seconds
    lines = ["| | release 0.1 | now | ratio |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder:
        versions = install(pathlib.Path(folder))
        for name, measure in rows.items():
            if _ONLY.value and not any(part in name for part in _ONLY.value):
                continue
            before, now = [], []
            for _round in range(_ROUNDS.value):
                for version, seconds in zip(versions, (before, now), strict=True):
                    seconds.append(measure(version))
                    print(f"{name}, {version.name}: {seconds[-1]:.1f} s", file=sys.stderr)
            ratio = statistics.median(before) / statistics.median(now)
            lines.append(f"| {name} | {describe(before)} | {describe(now)} | {ratio:.1f}x |")
    print("\n".join(lines))


if __name__ == "__main__":
    app.run(main)
