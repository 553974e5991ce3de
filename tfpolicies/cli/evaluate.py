"""Plays episodes with the policy of the run in DIR, and prints the mean return.

It takes the run's newest export, which runs in TensorFlow's Session runtime as it would in
TF Serving; without one, policy.keras or the checkpoint. DIR may also be one of the run's files,
such as best.keras. A run that was made in Python needs --env.
"""

import argparse
import contextlib
import functools
import pathlib
import sys
from typing import Any

import tfpolicies
from tfpolicies._system import extras, files
from tfpolicies._system.notices import tell
from tfpolicies._system.validation import validate
from tfpolicies.cli import command, policy_source, task
from tfpolicies.cli.command import SWITCH, UserError
from tfpolicies.cli.run_files import run_json, score_json
from tfpolicies.runs.directory import Run

_MOST_FRAMES = 1000
_MOST_CUT = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", type=files.expand)
    task.add_arguments(parser, "Default, as for the next four: the run's.")
    add("--episodes", type=command.whole(1), default=100, help="How many to play. Default: 100.")
    add("--seed", type=command.whole(0), default=0, help="Episode i is reset with seed + i.")
    longest = (
        "Cuts an episode that has not ended by then. Default: the task's time limit; a task with "
        f"none is cut at 10,000, and scored only until {_MOST_CUT} episodes have been cut."
    )
    add("--max-steps", type=command.whole(1), help=longest)
    add("--sample", action=SWITCH, help="Sample actions; the default is greedy.")
    add("--video", action=SWITCH, help="Also write an episode to DIR/episode.gif.")


def run(options: argparse.Namespace) -> None:
    path = options.path
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if options.video:
        extras.require("video", "--video", "PIL")
    is_export = path.name == "export" and any(path.glob("*/saved_model.pb"))
    its_run = Run(path.parent if path.is_file() or is_export else path)
    how = {"seed": options.seed, "deterministic": not options.sample}
    with command.user_input():
        chosen = _task(task.given(options), its_run)
        has_export = path.is_dir() and its_run.export.is_dir()
        source = its_run.export if has_export else policy_source.find(path)
        if source.is_dir() and its_run.checkpoint.exists() and not its_run.is_published():
            note = f"The run has trained on since its export; see also {its_run.checkpoint}."
            tell(note, sys.stderr)
    video = its_run.path / "episode.gif" if options.video else None
    _evaluate(source, chosen, options.episodes, how, options.max_steps, video)


def score_run(its_run: Run, source: pathlib.Path, episodes: int, steps: int) -> None:
    """Scores the run's export or policy file, and stores that as the score after `steps`."""
    played = _evaluate(source, run_json.read_task(its_run.path), episodes, {})
    score_json.write(its_run, steps, played)


def is_scored(its_run: Run, steps: int) -> bool:
    """Whether the stored score is that of the policy after `steps`."""
    return (score := score_json.read(its_run)) is not None and score.steps == steps


def _evaluate(
    source: pathlib.Path,
    chosen: task.Task,
    count: int,
    how: dict[str, Any],
    max_steps: int | None = None,
    video: pathlib.Path | None = None,
) -> Any:
    """Prints the score, and returns the episodes."""
    from tfpolicies.learners import factory

    with command.user_input(), _actor(source, chosen) as policy:
        masked = factory.takes_mask(policy.observation_spec)
        make_env = functools.partial(task.make_env, chosen, masked=masked)
        # One environment at a time, which is all that some simulators allow.
        with contextlib.closing(make_env()) as env:
            if video and "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{chosen.env} does not render to rgb_array, so there is no video.")
            episodes = _play(policy, env, count, how, max_steps)
        if len(episodes["return"]) < count:
            advice = "To play every episode, run `tfpolicies evaluate` with --max-steps."
            tell(f"Stopped early, since {chosen.env} has no time limit. {advice}", sys.stderr)
        if video:
            with contextlib.closing(make_env(render_mode="rgb_array")) as env:
                _record(policy, env, video, how)
    returns, lengths, successes = map(episodes.get, ("return", "length", "is_success"))
    digits = 3 if max(abs(returns.mean()), returns.std()) < 2 else 1  # Many tasks pay from 0 to 1.
    kind = "greedy" if how.get("deterministic", True) else "sampled"
    tell(
        f"Mean return {returns.mean():.{digits}f} (standard deviation {returns.std():.{digits}f}) "
        f"over {len(returns)} {kind} episodes of {chosen.env}"
    )
    success = "" if successes is None else f", success rate {successes.mean():.0%}"
    tell(f"Mean length {lengths.mean():.1f}{success}; the policy is {source}")
    return episodes


def _task(given: dict[str, Any], its_run: Run) -> task.Task:
    """The run's own task, as the flags change it. Arguments and imports add to the run's."""
    if not its_run.config.exists():
        if "env" not in given:
            raise UserError(
                f"{its_run.path} has no {its_run.config.name}. For a run that was made in Python, "
                "pass --env."
            )
        return validate(task.Task, given)
    stored = run_json.read_task(its_run.path)
    kept = stored.env_args if given.get("env", stored.env) == stored.env else {}
    given["env_args"] = {**kept, **given.get("env_args", {})}
    given["imports"] = [*stored.imports, *given.get("imports", [])]
    return validate(task.Task, stored.model_dump() | given)


def _actor(source: pathlib.Path, chosen: task.Task) -> contextlib.AbstractContextManager[Any]:
    if source.is_dir():
        return tfpolicies.serving.load_export(source)
    return contextlib.nullcontext(policy_source.load(source, chosen.imports))


def _play(policy: Any, env: Any, count: int, how: dict[str, Any], max_steps: int | None) -> Any:
    import tqdm

    with tqdm.tqdm(total=count, unit=" episodes", leave=False, disable=None) as bar:
        return tfpolicies.learners.play_episodes(
            policy, env, count, **how, max_steps=max_steps,
            on_step=lambda episode: bar.update(episode - bar.n),
            max_cut=None if max_steps else _MOST_CUT,
        )  # fmt: skip


def _record(policy: Any, env: Any, path: pathlib.Path, how: dict[str, Any]) -> None:
    from PIL import Image

    frames = []

    def capture(_: int) -> None:
        frame = _render(env)[0] if hasattr(env, "num_envs") else _render(env)
        frames.append(Image.fromarray(frame).quantize())

    tfpolicies.learners.evaluate(policy, env, 1, **how, max_steps=_MOST_FRAMES, on_step=capture)
    milliseconds = max(1000 / env.metadata.get("render_fps", 30), 20)
    with files.atomic_path(path) as scratch:
        frames[0].save(
            scratch, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
        )
    print(f"Wrote {path}")


def _render(env: Any) -> Any:
    import gymnasium

    try:
        return env.render()
    except gymnasium.error.Error as error:
        if "pygame" in str(error):
            extras.require("video", "--video", "pygame")
        raise UserError(f"Cannot render: {error}") from None
