"""The contract's checks that every runtime plays the episode as the live policy does."""

from __future__ import annotations

import functools
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np
import tensorflow as tf

from tfpolicies._core.layout import working_dtype
from tfpolicies._math import seeds
from tfpolicies.policies.files import saving
from tfpolicies.runtimes import onnx_file
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Arrays
from tfpolicies.runtimes.litert import converter
from tfpolicies.runtimes.litert.writing import export_litert
from tfpolicies.runtimes.saved_model.writing import export
from tfpolicies.specs import Nest
from tfpolicies.step import Step
from tfpolicies.testing.contract import standalone
from tfpolicies.testing.contract.episode import (
    ROWS,
    Episode,
    Moment,
    act,
    expect,
    expect_close,
    expect_same_step,
)
from tfpolicies.testing.contract.live import eagerly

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
    run = converter.runtime(converter.interpreter_for(path.read_bytes()))
    # Where an action is discrete, the greedy signature has a log-prob too, to mark bad rows.
    discrete = not all(spec.is_continuous for spec in episode.interface.action.specs)
    _compare(episode, standalone.play(run, _requests(episode)), {"log_prob"} if discrete else ())


def check_onnx(episode: Episode) -> None:
    """From the files that `export_onnx` writes, with the noise that each seed stands for."""
    policy, path, files = episode.policy, episode.directory / "policy.onnx", {}
    for signature in (GREEDY, SAMPLE) if policy.noise_size else (GREEDY,):
        onnx_file.export_onnx(policy, path, sample=signature == SAMPLE)
        files[signature] = onnx_file.runtime(path.read_bytes())
    specs = episode.interface.observation.tensor_specs | episode.interface.state.tensor_specs

    def run(signature: str, arrays: Arrays) -> Arrays:
        inputs = arrays | {name: arrays[name].astype(working_dtype(specs[name])) for name in specs}
        if policy.noise_size:
            inputs["noise"] = seeds.normal(tf.constant(arrays["seed"]), policy.noise_size).numpy()
        return files.get(signature, files[GREEDY])(signature, inputs)

    _expect_steps(episode, standalone.play(run, _requests(episode)))


def write_export(episode: Episode) -> None:
    """Exports the policy, and writes the requests for `run_exports`."""
    version = export(episode.policy, episode.directory / "export")
    (episode.directory / standalone.JOB).write_bytes(pickle.dumps((version, _requests(episode))))


def run_exports(episodes: Sequence[Episode]) -> None:
    """Plays the exports in one new process, which leaves a result beside each."""
    if not episodes:
        return
    command = [sys.executable, standalone.__file__, *(str(each.directory) for each in episodes)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    ending = f"The process ended with code {process.returncode}: {process.stderr[-2000:]}"
    for result in (episode.directory / standalone.RESULT for episode in episodes):
        if not result.exists():
            result.write_bytes(pickle.dumps(ending))


def check_export(episode: Episode) -> None:
    """From the export, in a Session, in a process that cannot import tfpolicies."""
    result = pickle.loads((episode.directory / standalone.RESULT).read_bytes())
    expect(isinstance(result, list), f"The export does not run on its own. {result}")
    _compare(episode, result)


def _play(episode: Episode, step: Callable[[Moment, Nest], Step], count: int | None = None) -> None:
    """Runs the episode on a runtime's own state, so that errors add up as they would in use."""
    steps: list[Step] = []
    for moment in episode.moments[:count]:
        steps.append(step(moment, steps[-1].state if steps else episode.states[0]))
    _expect_steps(episode, list(map(episode.named, steps)))


def _requests(episode: Episode) -> standalone.Requests:
    """Each moment's signature and named inputs; only the first has a state."""
    interface, requests = episode.interface, []
    for observation, first, seed, greedy in episode.moments:
        inputs = {**interface.observation.named(observation), "first": first, "seed": seed}
        requests.append((GREEDY if greedy else SAMPLE, inputs))
    requests[0][1].update(interface.state.named(episode.states[0]))
    return requests


def _compare(episode: Episode, replies: list[Arrays], extra: Collection[str] = ()) -> None:
    for (signature, _), reply in zip(_requests(episode), replies, strict=True):
        wanted = sorted({*episode.interface.signatures[signature].outputs, *extra})
        expect(sorted(reply) == wanted, f"{signature} returns {sorted(reply)}, expected {wanted}.")
    _expect_steps(episode, replies)


def _expect_steps(episode: Episode, replies: list[Arrays]) -> None:
    for time, reply in enumerate(replies):
        expect_same_step(reply, episode.named(episode.steps[time]), f"At step {time}")
