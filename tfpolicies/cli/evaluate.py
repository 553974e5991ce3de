"""Plays episodes with the newest export of the run in DIR, and prints the mean return.

The export runs in TensorFlow's Session runtime, as it would in TF Serving.
"""

import contextlib
import pathlib
import sys
from typing import Any

from absl import flags

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import command, recipe, run_file
from tfpolicies.cli.command import UserError

ARGUMENTS = ("DIR",)
_MOST_FRAMES = 1000
_MOST_CUT = 3


def define_flags(options: flags.FlagValues) -> None:
    into = {"flag_values": options}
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
    folder = pathlib.Path(directory)
    env_id = run_file.read_env(folder)
    if not (folder / "export").is_dir():
        raise UserError(f"{folder} has no export yet. Finish the run with `train --resume`.")
    how = {"seed": options.seed, "deterministic": not options.sample}
    with command.user_input(), tfpolicies.serving.load_export(folder / "export") as policy:
        # One environment at a time, which is all that some simulators allow.
        with contextlib.closing(recipe.make_env(env_id)) as env:
            if options.video and "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{env_id} does not render to rgb_array, so there is no video.")
            returns = _score(policy, env, options, how)
        if len(returns) < options.episodes:
            print(
                f"Stopped early, since {env_id} has no time limit. To play every episode, run "
                "`tfpolicies evaluate` with --max-steps.",
                file=sys.stderr,
            )
        if options.video:
            _record(policy, env_id, folder / "episode.gif", how)
    print(
        f"Mean return {returns.mean():.1f} (standard deviation {returns.std():.1f}) over "
        f"{len(returns)} {'sampled' if options.sample else 'greedy'} episodes of {env_id}"
    )


def _score(policy: Any, env: Any, options: flags.FlagValues, how: dict[str, Any]) -> Any:
    import tqdm

    limited = options["max_steps"].present or (env.spec and env.spec.max_episode_steps)
    with tqdm.tqdm(total=options.episodes, unit=" episodes", leave=False, disable=None) as bar:
        return tfpolicies.learners.evaluate(
            policy, env, options.episodes, **how, max_steps=options.max_steps,
            on_step=lambda episode: bar.update(episode - bar.n),
            max_cut=None if limited else _MOST_CUT,
        )  # fmt: skip


def _record(policy: Any, env_id: str, path: pathlib.Path, how: dict[str, Any]) -> None:
    from PIL import Image

    frames = []
    with contextlib.closing(recipe.make_env(env_id, render_mode="rgb_array")) as env:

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
        raise UserError(f"Cannot render: {error}") from None
