"""Agents of the RL Baselines3 Zoo, imported, beside the same weights in Stable-Baselines3.

Usage: imported.py FOLDER, which holds ALGORITHM-TASK.zip and any ALGORITHM-TASK.vecnormalize.pkl.
A task is played in its newest version. One agent is also written in each format, and timed.
"""

import json
import pathlib
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
import onnxruntime
from absl import app, flags
from ai_edge_litert.interpreter import Interpreter
from imported_worker import play

import tfpolicies
from tfpolicies.interop import sb3
from tfpolicies.interop.sb3 import archive

_EPISODES = flags.DEFINE_integer("episodes", 20, "Episode i is reset with the seed i.")
_SHIPPED = flags.DEFINE_string("ship", "sac-HalfCheetah-v3", "The agent to write in each format.")
_PEERS = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", "The peers' interpreter.")
_CALIBRATION_SEEDS = 1000, 1001

Act = Callable[[np.ndarray], np.ndarray]


def task_of(model: pathlib.Path) -> str:
    name = model.stem.partition("-")[2].rpartition("-v")[0]
    return f"{name}-v{gymnasium.envs.registration.find_highest_version(None, name)}"


def normalizer_of(model: pathlib.Path) -> pathlib.Path | None:
    path = model.with_suffix(".vecnormalize.pkl")
    return path if path.exists() else None


def in_peer(model: pathlib.Path) -> dict[str, np.ndarray]:
    """The returns in Stable-Baselines3, and the observations and actions of its first episode."""
    job: dict[str, Any] = {"model": str(model), "task": task_of(model), "episodes": _EPISODES.value}
    if path := normalizer_of(model):
        moments, clip, epsilon = archive.read_statistics(path)
        for _, mean, variance in moments.values():
            job["normalizer"] = [mean.tolist(), variance.tolist(), clip, epsilon]
    worker = pathlib.Path(__file__).with_name("imported_worker.py")
    said = subprocess.check_output([_PEERS.value, worker, json.dumps(job)])
    return {name: np.array(value) for name, value in json.loads(said.splitlines()[-1]).items()}


def spread(returns: Sequence[float]) -> str:
    return f"{np.mean(returns):,.1f} ± {np.std(returns, ddof=1) / len(returns) ** 0.5:.1f}"


def greedy(actor: Any) -> Act:
    return lambda observation: actor.actions(observation, deterministic=True)


def formats(
    policy: tfpolicies.Policy, task: str, folder: pathlib.Path
) -> Iterator[tuple[str, pathlib.Path, Act]]:
    version = pathlib.Path(tfpolicies.export(policy, folder / "export"))
    yield "SavedModel", version, greedy(tfpolicies.serving.load_export(version))

    tfpolicies.export_onnx(policy, path := folder / "policy.onnx")
    session = onnxruntime.InferenceSession(path)
    yield "ONNX", path, lambda x: session.run(None, {"observation": np.float32([x])})[0][0]

    seen = play(greedy(tfpolicies.CompiledPolicy(policy)), task, _CALIBRATION_SEEDS)[1]
    for name, given in (("LiteRT", None), ("LiteRT, int8", np.concatenate(seen))):
        path = folder / f"{name}.tflite"
        drift = tfpolicies.export_litert(
            policy, path, signatures=["serving_default"], quantize=given
        )
        yield name + (f" {drift}" if drift else ""), path, by_position(Interpreter(str(path)))


def by_position(interpreter: Interpreter) -> Act:
    interpreter.allocate_tensors()
    given, taken = (
        x[0]["index"] for x in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def act(observation: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(given, np.float32([observation]))
        interpreter.invoke()
        return interpreter.get_tensor(taken)[0]

    return act


def print_formats(model: pathlib.Path) -> None:
    policy, task = sb3.load(model, normalizer_of(model)), task_of(model)
    observation = gymnasium.make(task).reset(seed=0)[0]
    with tempfile.TemporaryDirectory() as folder:
        written = list(formats(policy, task, pathlib.Path(folder)))
        rounds = [
            [timeit.timeit(lambda act=act: act(observation), number=1000) for *_, act in written]
            for _ in range(7)
        ]
        print(f"\n| {model.stem} as | kB | µs an action | return |\n|---|---|---|---|")
        for (name, path, act), times in zip(written, zip(*rounds), strict=True):
            size = sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
            returns, time = play(act, task, range(_EPISODES.value))[0], statistics.median(times)
            print(f"| {name} | {size / 1000:,.0f} | {time * 1000:.1f} | {spread(returns)} |")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2:
        raise app.UsageError("Expected the folder of the agents.")
    models = sorted(pathlib.Path(arguments[1]).glob("*.zip"))
    print("| agent | Stable-Baselines3 | imported | largest gap in an action |\n|---|---|---|---|")
    for model in models:
        theirs = in_peer(model)
        act = greedy(tfpolicies.CompiledPolicy(sb3.load(model, normalizer_of(model))))
        gap = np.abs([act(each) for each in theirs["observations"]] - theirs["actions"]).max()
        ours = play(act, task_of(model), range(_EPISODES.value))[0]
        print(f"| {model.stem} | {spread(theirs['returns'])} | {spread(ours)} | {gap:.0e} |")
    for model in models:
        if model.stem == _SHIPPED.value:
            print_formats(model)


if __name__ == "__main__":
    app.run(main)
