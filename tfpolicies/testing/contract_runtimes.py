"""The contract's checks that every runtime plays the episode as the live policy does."""

from __future__ import annotations

import functools
import json
import pathlib
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np
import tensorflow as tf

from tfpolicies._math import seeds
from tfpolicies.policies import saving
from tfpolicies.runtimes import lowering, onnx_file
from tfpolicies.runtimes.frozen import FrozenStep
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Arrays
from tfpolicies.runtimes.litert import export_litert
from tfpolicies.runtimes.saved_model import export
from tfpolicies.specs import Nest
from tfpolicies.step import Step
from tfpolicies.testing import contract_session
from tfpolicies.testing.contract_episode import (
    ROWS,
    ContractError,
    Episode,
    Moment,
    act,
    expect,
    expect_close,
    expect_same_step,
)
from tfpolicies.testing.contract_live import eagerly

# Enough steps to include a greedy one and a used state, where each step is slow.
_FEW = 4


def check_saving(episode: Episode) -> None:
    """A saved and loaded policy has the same weights, frozen alike, and takes the same steps."""
    path = episode.directory / "policy.keras"
    saving.save(episode.policy, path)
    loaded = saving.load(path, episode.custom_objects)
    before, after = ([w.trainable for w in each.weights] for each in (episode.policy, loaded))
    expect(
        sorted(before) == sorted(after),
        f"{sum(before)} of {len(before)} weights were trainable; "
        f"after loading, {sum(after)} of {len(after)} are.",
    )
    with eagerly():
        _play(episode, functools.partial(act, loaded), _FEW)


def check_eager(episode: Episode) -> None:
    """Op by op."""
    with eagerly():
        _play(episode, functools.partial(act, episode.policy), _FEW)


def check_traced(episode: Episode, jit_compile: bool = False) -> None:
    """Inside the caller's own `tf.function`."""
    function = tf.function(
        lambda moment, state: act(episode.policy, moment, state),
        autograph=False,
        jit_compile=jit_compile,
    )
    _play(
        episode,
        lambda moment, state: function(moment._replace(greedy=np.array(moment.greedy)), state),
    )


def check_xla(episode: Episode) -> None:
    """Under XLA."""
    check_traced(episode, jit_compile=True)


def check_compiled(episode: Episode) -> None:
    """In `CompiledPolicy`, which must not fall back."""
    compiled = episode.compiled
    _play(episode, functools.partial(act, compiled))
    # With no seed the noise comes from NumPy, by another path.
    observations = episode.moments[0].observation
    step = compiled.act(observations)
    with eagerly():
        scores = episode.policy.log_probs(observations, step.action, info=step.info)
    expect_close(step.log_prob, scores, 1e-4, "With no seed, log_prob")
    got, wanted = (
        episode.named(
            act(each, episode.moments[0]._replace(seed=np.random.default_rng(0)), episode.states[0])
        )
        for each in (compiled, episode.policy)
    )
    expect_same_step(got, wanted, "With a NumPy Generator as the seed")
    expect(compiled.uses_litert, "CompiledPolicy fell back to tf.function; its log line says why.")


def check_litert(episode: Episode) -> None:
    """From the file that `export_litert` writes."""
    path = episode.directory / "policy.tflite"
    export_litert(episode.policy, path, batch_size=ROWS)
    interpreter = lowering.interpreter_for(path.read_bytes())
    runners = {name: lowering.runner(interpreter, name) for name in (GREEDY, SAMPLE)}
    call = lambda signature, arrays: runners[signature](arrays)

    # Where an action is discrete, the greedy signature has a log-prob too, to mark bad rows.
    discrete = not all(spec.is_continuous for spec in episode.interface.action.specs)
    replies = contract_session.play(call, *_requests(episode))
    _compare(episode, replies, {"log_prob"} if discrete else ())


def check_onnx(episode: Episode) -> None:
    """From the files that `export_onnx` writes, with the noise that each seed stands for."""
    policy, path, sessions = episode.policy, episode.directory / "policy.onnx", {}
    takes_noise = bool(policy.noise_size)
    for signature in (GREEDY, SAMPLE) if takes_noise else (GREEDY,):
        onnx_file.export_onnx(policy, path, sample=signature == SAMPLE)
        sessions[signature] = onnx_file.start_session(path.read_bytes())
    rows = FrozenStep(policy).interface.signatures[GREEDY].inputs
    state = episode.interface.state
    for time, (signature, request) in enumerate(zip(*_requests(episode), strict=True)):
        given = {**request, **state.by_name(state.flatten(episode.states[time]))}
        inputs = {name: np.asarray(given[name], row.dtype) for name, row in rows.items()}
        if signature == SAMPLE and takes_noise:
            inputs["noise"] = seeds.normal(tf.constant(request["seed"]), policy.noise_size).numpy()
        reply = onnx_file.call(sessions.get(signature, sessions[GREEDY]), inputs)
        reply = {name.removeprefix(onnx_file.NEXT): value for name, value in reply.items()}
        expect_same_step(reply, episode.named(episode.steps[time]), f"At step {time}")


def write_export(episode: Episode) -> None:
    """Exports the policy, and writes the requests for `run_exports`."""
    version = export(episode.policy, episode.directory / "export")
    signatures, requests = _requests(episode)
    contract_session.write_steps(episode.directory / "requests.npz", requests)
    (episode.directory / "job.json").write_text(json.dumps([version, signatures]))


def run_exports(episodes: Sequence[Episode]) -> None:
    """Plays the exports in one new process, which leaves replies or an error beside each."""
    if not episodes:
        return
    directories = [str(episode.directory) for episode in episodes]
    command = [sys.executable, contract_session.__file__, *directories]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    for directory in map(pathlib.Path, directories):
        if not any((directory / name).exists() for name in ("replies.npz", "error.txt")):
            problem = f"The process ended with code {process.returncode}: {process.stderr[-2000:]}"
            (directory / "error.txt").write_text(problem, "utf-8")


def check_export(episode: Episode) -> None:
    """From the export, in a Session, in a process that cannot import tfpolicies."""
    error = episode.directory / "error.txt"
    if error.exists():
        raise ContractError(f"The export does not run on its own. {error.read_text('utf-8')}")
    _compare(episode, contract_session.read_steps(episode.directory / "replies.npz"))


def _play(episode: Episode, step: Callable[[Moment, Nest], Step], count: int | None = None) -> None:
    """Runs the episode on a runtime's own state, so that errors add up as they would in use."""
    state = episode.states[0]
    for time, moment in enumerate(episode.moments[:count]):
        got = step(moment, state)
        expect_same_step(episode.named(got), episode.named(episode.steps[time]), f"At step {time}")
        state = got.state


def _requests(episode: Episode) -> tuple[list[str], list[Arrays]]:
    """Each moment's signature and named inputs; only the first has a state."""
    part, state = episode.interface.observation, episode.interface.state
    requests = []
    for moment in episode.moments:
        observed = part.by_name(part.flatten(moment.observation))
        requests.append({**observed, "first": moment.first, "seed": moment.seed})
    requests[0].update(state.by_name(state.flatten(state.zeros([ROWS]))))
    return [GREEDY if moment.greedy else SAMPLE for moment in episode.moments], requests


def _compare(episode: Episode, replies: list[Arrays], extra: Collection[str] = ()) -> None:
    signatures, _ = _requests(episode)
    for time, (signature, reply) in enumerate(zip(signatures, replies, strict=True)):
        wanted = sorted({*episode.interface.signatures[signature].outputs, *extra})
        expect(sorted(reply) == wanted, f"{signature} returns {sorted(reply)}, expected {wanted}.")
        expect_same_step(reply, episode.named(episode.steps[time]), f"At step {time}")
