"""The contract's checks on a policy that is shared: by threads, forks, and bad or later input."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import warnings
from multiprocessing.connection import Connection

import numpy as np
import tree

from tfpolicies.specs import Nest, Spec
from tfpolicies.testing.contract.episode import (
    ROWS,
    Episode,
    Moment,
    act,
    expect,
    expect_legal,
    expect_same_step,
    to_numpy,
)
from tfpolicies.testing.contract.live import eagerly, shaken

_THREADS, _ROUNDS = 4, 20
_SECONDS_FOR_A_CHILD = 60


def check_threads(episode: Episode) -> None:
    """Threads that share the live or the compiled policy each get their own steps."""
    steps, states, compiled = episode.steps, episode.states, episode.compiled

    def play(time: int) -> None:
        for count in range(_ROUNDS):
            for actor in (episode.policy, compiled):
                got = episode.named(act(actor, episode.moments[time], states[time]))
                expect_same_step(got, episode.named(steps[time]), "Among threads")
            if time == 0 and count > _ROUNDS // 2:
                compiled.refresh()

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(play, range(_THREADS)))


def check_forks(episode: Episode) -> None:
    """In forked children the compiled policy draws new noise, and the live one raises."""
    if "fork" not in multiprocessing.get_all_start_methods() or not episode.compiled.uses_litert:
        return
    observations = episode.observations((64 * ROWS,))

    def draw() -> list[np.ndarray]:
        step = episode.compiled.act(observations)
        return [*tree.flatten(step.action), step.log_prob]

    def report(pipe: Connection) -> None:
        try:
            episode.policy.act(observations)
        except RuntimeError as error:
            pipe.send((str(error), draw()))

    is_random = not all(map(np.array_equal, draw(), draw()))
    context = multiprocessing.get_context("fork")
    drawn: list[list[np.ndarray]] = []
    for _ in range(2):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=report, args=(theirs,), daemon=True)
        with warnings.catch_warnings(), ours:
            warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
            child.start()
            theirs.close()
            try:
                message, arrays = ours.recv() if ours.poll(_SECONDS_FOR_A_CHILD) else ("", [])
            except EOFError:
                message, arrays = "", []
            child.kill()
            child.join()
        expect("spawn" in message, "A forked child hung or failed, and was not told to use spawn.")
        drawn.append(arrays)
    expect(not (is_random and all(map(np.array_equal, *drawn))), "Two forks drew the same noise.")


def check_training(episode: Episode) -> None:
    """After the weights have changed, `refresh` brings the compiled policy level."""
    moment, state, compiled = episode.moments[1], episode.states[1], episode.compiled
    with shaken(episode.policy):
        stale = episode.named(act(compiled, moment, state))
        expect_same_step(stale, episode.named(episode.steps[1]), "Before refresh")
        compiled.refresh()
        got, wanted = (episode.named(act(x, moment, state)) for x in (compiled, episode.policy))
    compiled.refresh()
    expect_same_step(got, wanted, "After refresh")


def check_bad_rows(episode: Episode) -> None:
    """A NaN or an unknown category is refused, or marked in its own row, with a legal action."""
    layout, moment, state = episode.interface.observation, episode.moments[0], episode.states[0]
    leaves, masks = layout.flatten(moment.observation), episode.policy.mask_paths
    with shaken(episode.policy):  # Fresh weights are too near a constant to show much.
        episode.compiled.refresh()
        good = episode.named(act(episode.compiled, moment, state))
        for index, (spec, path, name) in enumerate(zip(layout.specs, layout.paths, layout.names)):
            if path not in masks and (bad := _with_bad_first_row(spec, leaves[index])) is not None:
                observation = layout.unflatten([*leaves[:index], bad, *leaves[index + 1 :]])
                changed = moment._replace(observation=observation)
                _expect_marked(episode, changed, state, good, f"With a bad row of {name}")
        layout, moment = episode.interface.state, moment._replace(first=np.zeros(ROWS, bool))
        leaves = layout.flatten(state)
        for index, (spec, name) in enumerate(zip(layout.specs, layout.names)):
            if spec.is_continuous and (bad := _with_bad_first_row(spec, leaves[index])) is not None:
                used = layout.unflatten([*leaves[:index], bad, *leaves[index + 1 :]])
                _expect_marked(episode, moment, used, good, f"With a bad row of {name}")
    episode.compiled.refresh()


def _with_bad_first_row(spec: Spec, leaf: np.ndarray) -> np.ndarray | None:
    """`None` where every value of the dtype is valid."""
    bad = leaf.copy()
    if spec.size and spec.is_continuous:
        bad[0] = np.nan
    elif spec.size and spec.kind == "discrete" and spec.dtype.kind in "iu":
        if spec.high.max() == np.iinfo(spec.dtype).max:
            return None
        bad[0] = spec.high.max() + 1
    else:
        return None
    return bad


def _expect_marked(episode: Episode, moment: Moment, state: Nest, good: Nest, subject: str) -> None:
    try:
        with eagerly():
            act(episode.policy, moment, state)
    except ValueError:
        pass
    else:
        expect(False, f"{subject}, the live policy raised no error.")
    if not episode.compiled.uses_litert:
        return  # It raises the same error.
    step = to_numpy(act(episode.compiled, moment, state))
    expect(np.isnan(step.log_prob[0]), f"{subject}, the compiled log_prob is not NaN.")
    others = [{name: x[1:] for name, x in each.items()} for each in (episode.named(step), good)]
    expect_same_step(others[0], others[1], f"{subject}, in the other rows")
    for index, spec in enumerate(episode.interface.action.specs):
        if not spec.is_continuous:
            expect_legal(episode, moment.observation, step.action, index, subject)
