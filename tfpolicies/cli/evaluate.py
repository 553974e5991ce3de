"""Plays episodes with the policy of the run in DIR, and prints the mean return.

It takes the run's newest export, which runs in TensorFlow's Session runtime as it would in
TF Serving; without one, policy.keras or the checkpoint. DIR may also be one of the run's files,
such as best.keras. A run that was made in Python needs --env.
"""

import contextlib
import dataclasses
import functools
import pathlib
import sys
from typing import Any

from absl import flags

import tfpolicies
from tfpolicies._system import extras, files
from tfpolicies.cli import command, policy_source, run_file, score_file, task
from tfpolicies.cli.command import UserError

ARGUMENTS = ("DIR",)
_MOST_FRAMES = 1000
_MOST_CUT = 3


def define_flags(options: flags.FlagValues) -> None:
    into = {"flag_values": options}
    task.define_flags(options, "Default, as for the next four: the run's.")
    flags.DEFINE_integer("episodes", 100, "How many to play.", lower_bound=1, **into)
    flags.DEFINE_integer("seed", 0, "Episode i is reset with seed + i.", lower_bound=0, **into)
    longest = (
        "Cuts an episode that has not ended by then. Without this flag, a task with no time limit "
        f"is scored only until {_MOST_CUT} episodes have been cut."
    )
    flags.DEFINE_integer("max_steps", 10_000, longest, lower_bound=1, **into)
    flags.DEFINE_boolean("sample", False, "Sample actions; the default is greedy.", **into)
    flags.DEFINE_boolean("video", False, "Also write an episode to DIR/episode.gif.", **into)


def run(options: flags.FlagValues, directory: str) -> None:
    _evaluate(options, pathlib.Path(directory))


def score_run(directory: pathlib.Path, episodes: int, steps: int) -> None:
    """The command with its default flags. Stores the score, as that of a policy of `steps`."""
    options = flags.FlagValues()
    define_flags(options)
    options(["evaluate", f"--episodes={episodes}"])
    played = _evaluate(options, directory)
    score_file.write(
        directory, steps=steps, returns=played["return"], lengths=played["length"],
        successes=played.get("is_success"),
    )  # fmt: skip


def _evaluate(options: flags.FlagValues, path: pathlib.Path) -> Any:
    """Prints the score, and returns the episodes."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if options.video:
        extras.require("video", "--video", "PIL")
    if path.name == "export" and any(path.glob("*/saved_model.pb")):
        path = path.parent
    folder = path.parent if path.is_file() else path
    chosen = _task(options, folder)
    source = path / "export" if (path / "export").is_dir() else policy_source.find(path)
    if source.is_dir() and policy_source.has_trained_on(folder):
        latest = folder / policy_source.CHECKPOINT
        print(f"The run has trained on since its export; see also {latest}.", file=sys.stderr)
    how = {"seed": options.seed, "deterministic": not options.sample}
    with command.user_input(), _actor(source, chosen) as policy:
        masked = task.takes_mask(policy.observation_spec)
        make_env = functools.partial(task.make_env, chosen, masked=masked)
        # One environment at a time, which is all that some simulators allow.
        with contextlib.closing(make_env()) as env:
            if options.video and "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{chosen.env} does not render to rgb_array, so there is no video.")
            episodes = _score(policy, env, options, how)
        if len(episodes["return"]) < options.episodes:
            print(
                f"Stopped early, since {chosen.env} has no time limit. To play every episode, run "
                "`tfpolicies evaluate` with --max-steps.",
                file=sys.stderr,
            )
        if options.video:
            with contextlib.closing(make_env(render_mode="rgb_array")) as env:
                _record(policy, env, folder / "episode.gif", how)
    returns, lengths, successes = map(episodes.get, ("return", "length", "is_success"))
    spread = max(abs(returns.mean()), returns.std())
    digits = 3 if spread < 2 else 1  # Many tasks pay between 0 and 1.
    print(
        f"Mean return {returns.mean():.{digits}f} (standard deviation {returns.std():.{digits}f}) "
        f"over {len(returns)} {'sampled' if options.sample else 'greedy'} episodes of {chosen.env}"
    )
    success = "" if successes is None else f", success rate {successes.mean():.0%}"
    print(f"Mean length {lengths.mean():.1f}{success}; the policy is {source}")
    return episodes


def _task(options: flags.FlagValues, folder: pathlib.Path) -> task.Task:
    """The run's own task, as the flags change it. Arguments and imports add to the run's."""
    given = task.given_fields(options)
    if not (folder / run_file.FILE).exists():
        if "env" not in given:
            raise UserError(
                f"{folder} has no {run_file.FILE}. For a run that was made in Python, pass --env."
            )
        return task.Task(**given)
    stored = run_file.read_task(folder)
    kept = stored.env_args if given.get("env", stored.env) == stored.env else {}
    given["env_args"] = {**kept, **given.get("env_args", {})}
    given["imports"] = [*stored.imports, *given.get("imports", [])]
    return dataclasses.replace(stored, **given)


def _actor(source: pathlib.Path, chosen: task.Task) -> contextlib.AbstractContextManager[Any]:
    if source.is_dir():
        return tfpolicies.serving.load_export(source)
    return contextlib.nullcontext(policy_source.load(source, chosen.imports))


def _score(policy: Any, env: Any, options: flags.FlagValues, how: dict[str, Any]) -> Any:
    import tqdm

    limited = options["max_steps"].present or (env.spec and env.spec.max_episode_steps)
    with tqdm.tqdm(total=options.episodes, unit=" episodes", leave=False, disable=None) as bar:
        return tfpolicies.learners.play_episodes(
            policy, env, options.episodes, **how, max_steps=options.max_steps,
            on_step=lambda episode: bar.update(episode - bar.n),
            max_cut=None if limited else _MOST_CUT,
        )  # fmt: skip


def _record(policy: Any, env: Any, path: pathlib.Path, how: dict[str, Any]) -> None:
    from PIL import Image

    frames = []

    def capture(_: int) -> None:
        frames.append(Image.fromarray(_render(env)).quantize())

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
