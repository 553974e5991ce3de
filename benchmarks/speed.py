"""Measures us and the peers in one run, interleaved, and prints medians, spread and ratios.

Each library has a process of its own, and only one works at a time.
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
from collections.abc import Sequence

from absl import app, flags

_ROUNDS = flags.DEFINE_integer("rounds", 7, "Measurements of each workload.", lower_bound=1)
_ONLY = flags.DEFINE_list("only", [], "Run only the rows whose names hold one of these.")
_PEERS = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", "The peers' interpreter.")

# Each row: our workload, then the libraries and workloads that it is compared with.
ROWS = {
    "one action, CompiledPolicy": ["ours/compiled gaussian", "SB3/act", "SBX/act"],
    "one action, plain policy": ["ours/act", "TF-Agents/act", "SB3/act"],
    "batch of 4,096": ["ours/batch", "ours/bare network"],
    "PPO step on CartPole-v1": ["ours/ppo", "SB3/ppo", "SBX/ppo"],
    "PPO step on 256 CartPoles": ["ours/many", "SB3/many", "SBX/many"],
    "PPO step on pictures": ["ours/pictures", "SB3/pictures"],
    "the same, in bfloat16": ["ours/pictures in bfloat16", "SB3/pictures"],
    "PPO step with an LSTM": ["ours/recurrent ppo", "SB3/recurrent ppo"],
    "TRPO step on CartPole-v1": ["ours/trpo", "SB3/trpo"],
    "SAC step on HalfCheetah-v5": ["ours/sac", "SB3/sac", "SBX/sac"],
    "SAC step on Pendulum-v1": ["ours/small sac", "RLtools/small sac"],
    "the same, in rounds of 16": ["ours/small sac in rounds", "RLtools/small sac"],
    "SAC step with a GRU": ["ours/recurrent sac", "ours/default SAC"],
    "SAC step with a flow": ["ours/flow sac", "ours/default SAC"],
    "SAC step with priorities": ["ours/priorities", "ours/default SAC"],
    "SAC step with hindsight": ["ours/hindsight", "ours/no hindsight"],
    "cloning, an update": ["ours/cloning", "ours/Keras's fit"],
    "estimate, a row": ["ours/estimate", "ours/bare log_probs"],
    "writing a SavedModel": ["ours/export", "ours/Keras's export"],
    "writing LiteRT": ["ours/litert", "ours/Keras's export"],
    "writing ONNX": ["ours/onnx", "ours/Keras's export"],
    "importing an SB3 agent": ["ours/import", "ours/loading it as ours"],
    "a new process, to its first update": ["ours/first rollout", "SB3/first rollout"],
    "`train`, 20,480 steps of CartPole": ["ours/command", "SB3/command"],
    "one action, loaded export": ["ours/export of 1", "SB3/act"],
    "one action, REST": ["ours/REST 1", "ours/export of 1"],
    "one action, gRPC": ["ours/gRPC 1", "ours/export of 1"],
    "batch of 4,096, loaded export": ["ours/export of 4096", "ours/bare network"],
    "batch of 4,096, REST": ["ours/REST 4096", "ours/export of 4096"],
    "batch of 4,096, gRPC": ["ours/gRPC 4096", "ours/export of 4096"],
    "one action, compiled set of 32": ["ours/compiled set", "ours/plain policy"],
    "256 rows from a million": ["ours/pool", "ours/bare indexing"],
    "one action, compiled flow": ["ours/compiled flow"],
    "one action, compiled GRU of 256": ["ours/compiled recurrent"],
    "one action, compiled 84x84x4 image": ["ours/compiled image"],
}


def start(library: str) -> subprocess.Popen[str]:
    python, script, *arguments = {
        "ours": [sys.executable, "speed_ours.py"],
        "TF-Agents": [sys.executable, "speed_tf_agents.py"],
        "SB3": [_PEERS.value, "speed_peers.py", "stable_baselines3"],
        "SBX": [_PEERS.value, "speed_peers.py", "sbx"],
        "RLtools": [_PEERS.value, "speed_rltools.py"],
    }[library]
    extra = {"TF_USE_LEGACY_KERAS": "1"} if library == "TF-Agents" else {}
    return subprocess.Popen(
        [python, str(pathlib.Path(__file__).with_name(script)), *arguments],
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **extra},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure(processes: dict[str, subprocess.Popen[str]], entry: str) -> float:
    library, workload = entry.split("/")
    if library not in processes:
        processes[library] = start(library)
    print(workload, file=processes[library].stdin, flush=True)
    reply = processes[library].stdout.readline()
    if not reply:
        raise SystemExit(f"{library} failed at {workload!r}; its error is above.")
    return json.loads(reply)


def describe(seconds: Sequence[float]) -> str:
    summary = (statistics.median(seconds), min(seconds), max(seconds))
    digits = 1 if summary[0] < 1e-4 else 0
    return "{} ({} to {})".format(*(f"{1e6 * each:,.{digits}f}" for each in summary))


def main(_: Sequence[str]) -> None:
    processes: dict[str, subprocess.Popen[str]] = {}
    print("| work | ours, µs | peer | theirs, µs | their time / ours |\n|---|---|---|---|---|")
    for name, entries in ROWS.items():
        if not any(part in name for part in _ONLY.value or [""]):
            continue
        rounds = [[measure(processes, each) for each in entries] for _ in range(_ROUNDS.value)]
        ours, *others = zip(*rounds)
        lines = []
        for entry, theirs in zip(entries[1:], others):
            library, workload = entry.split("/")
            ratio = statistics.median(theirs) / statistics.median(ours)
            peer = workload if library == "ours" else library
            lines.append(f"{peer} | {describe(theirs)} | {ratio:.2f} |")
        first, *rest = lines or ["| | |"]
        table = [f"| {name} | {describe(ours)} | {first}", *(f"| | | {line}" for line in rest)]
        print(*table, sep="\n", flush=True)
    for process in processes.values():
        process.communicate()


if __name__ == "__main__":
    app.run(main)
