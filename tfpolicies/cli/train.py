"""Trains a policy on a Gymnasium environment, exports it, and scores the export.

DIR receives metrics.csv, curve.png, tensorboard/, checkpoint.zip, policy.keras and
export/<version>/. Ctrl-C saves a checkpoint. With TF_CONFIG set, the workers that it
lists train one policy together, and only the first writes.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING

from absl import flags

import tfpolicies
from tfpolicies.cli import command, presets, recipe, shell
from tfpolicies.cli.command import UserError
from tfpolicies.cli.recipe import Recipe

if TYPE_CHECKING:
    import tensorflow as tf

    from tfpolicies.learners import Learner

ARGUMENTS = ()
_CHECKPOINT, _POLICY, _EXPORT = "checkpoint.zip", "policy.keras", "export"
_RUN_FILES = (recipe.FILE, _CHECKPOINT, _POLICY, _EXPORT, "metrics.csv", "curve.png")
_WORDS = {"true": True, "false": False, "none": None}
_FIXED_AT_START = (*presets.NETWORK_OPTIONS, "capacity", "temperature")


def define_flags(options: flags.FlagValues) -> None:
    into = {"flag_values": options}
    flags.DEFINE_string("env", None, "A Gymnasium id, or module:Name-v0 for your own.", **into)
    flags.DEFINE_string("out", None, "The run's directory, DIR.", **into)
    algo = "Default: sac if all actions are continuous, else ppo."
    flags.DEFINE_enum("algo", None, presets.ALGORITHMS, algo, **into)
    flags.DEFINE_enum("head", None, recipe.HEADS, "Default: what fits each action.", **into)
    steps = "Environment steps in all. Default: the task's preset, else 100,000."
    flags.DEFINE_integer("steps", None, steps, lower_bound=1, **into)
    num_envs = "Environments on each worker. Default: the task's preset, else 1."
    flags.DEFINE_integer("num_envs", None, num_envs, lower_bound=1, **into)
    seed = "Seeds everything. Default: 0."
    flags.DEFINE_integer("seed", None, seed, lower_bound=0, upper_bound=2**32 - 1, **into)
    override = (
        "NAME=VALUE; may be repeated. NAME is a setting of the learner, such as learning_rate, "
        "or hidden_sizes (as in 64,64), activation, normalize, init_scale or decay."
    )
    flags.DEFINE_multi_string("set", None, override, **into)
    flags.DEFINE_boolean("resume", False, "Go on from DIR's last checkpoint, if any.", **into)
    episodes = "Episodes that score the export; 0 skips that."
    flags.DEFINE_integer("episodes", 100, episodes, lower_bound=0, **into)
    seconds = "The time between checkpoints."
    flags.DEFINE_float("checkpoint_seconds", 60, seconds, lower_bound=0, **into)


def run(options: flags.FlagValues) -> None:
    if not options.out:
        raise UserError("--out is required: the directory for the run.")
    directory = pathlib.Path(options.out)
    _require_usable(directory, options.resume)
    with command.user_input():
        plan = _recipe(options, directory)
        strategy, chief = _strategy()
        with strategy.scope() if strategy else contextlib.nullcontext():
            learner = plan.build()
        if (directory / _CHECKPOINT).exists():
            learner.restore(directory / _CHECKPOINT)
    if chief:
        _remove_partial_files(directory)
        options_used = {**dataclasses.asdict(learner.settings), **plan.options}
        dataclasses.replace(plan, options=options_used).write(directory)
        start = f", from step {learner.steps:,}" if learner.steps else ""
        print(f"{plan.algo.upper()} on {plan.env} for {plan.options['steps']:,} steps{start}")
        sys.stdout.flush()
    _learn(learner, plan, directory, options.checkpoint_seconds)
    if chief:
        _publish(learner.policy, directory, options.episodes)


def _require_usable(directory: pathlib.Path, resume: bool) -> None:
    """Checked before the wait for TensorFlow, and without making anything."""
    if any((directory / name).exists() for name in _RUN_FILES):
        if not resume:
            raise UserError(f"{directory} holds a run. Pass --resume, or choose another --out.")
        Recipe.read(directory)
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}.") from None


def _recipe(options: flags.FlagValues, directory: pathlib.Path) -> Recipe:
    changes = dict(map(_parse_override, options["set"].value or ()))
    changes.update({n: options[n].value for n in ("steps", "num_envs") if options[n].value})
    if (directory / recipe.FILE).exists():
        stored = Recipe.read(directory)
        before = {**stored.options, **vars(stored)}
        given = {n: options[n].value for n in ("env", "algo", "head", "seed") if options[n].present}
        for name, value in {**given, **changes}.items():
            if name in (*given, *_FIXED_AT_START) and value != before.get(name):
                raise UserError(
                    f"Cannot resume with {name} {value}: the run has {before.get(name)}."
                )
        return dataclasses.replace(stored, options={**stored.options, **changes})
    if not options.env:
        raise UserError("--env is required: a Gymnasium id, such as Pendulum-v1.")
    from tfpolicies._core.layout import Layout

    with contextlib.closing(recipe.make_env(options.env)) as env:
        continuous = all(spec.is_continuous for spec in Layout(env.action_space, "action").specs)
    algo = options.algo or ("sac" if continuous else "ppo")
    chosen = {**presets.preset(algo, options.env), **changes}
    return Recipe(options.env, algo, options.head, options.seed or 0, chosen)


def _parse_override(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    name = name.replace("-", "_")
    if not equals or name in ("steps", "num_envs"):
        raise UserError(f"--set takes NAME=VALUE for a setting with no flag, got {text!r}.")
    if name == "activation":
        return name, value
    spelled = f"[{value.strip('[]()').rstrip(',')}]" if name == "hidden_sizes" else value.lower()
    try:
        parsed = _WORDS[spelled] if spelled in _WORDS else ast.literal_eval(spelled)
    except (SyntaxError, ValueError):
        raise UserError(f"--set {name}: expected a number, true or false, got {value!r}.") from None
    if name in ("normalize", "decay") and not isinstance(parsed, bool):
        raise UserError(f"--set {name}: expected true or false, got {value!r}.")
    return name, parsed


def _strategy() -> tuple[tf.distribute.Strategy | None, bool]:
    """The strategy that TF_CONFIG asks for, if any, and whether this process writes."""
    if not os.environ.get("TF_CONFIG"):
        return None, True
    import tensorflow as tf

    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, KeyError) as error:
        raise UserError(f"TF_CONFIG is not usable: {error}") from None
    return strategy, strategy.extended.should_checkpoint


def _remove_partial_files(directory: pathlib.Path) -> None:
    """What a killed run was writing."""
    for path in directory.glob(".partial-*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _learn(
    learner: Learner, plan: Recipe, directory: pathlib.Path, checkpoint_seconds: float
) -> None:
    import tensorflow as tf

    steps = max(plan.options["steps"] - learner.steps, 0)
    resume = "Pass --resume to go on from the last checkpoint."
    try:
        with command.user_input():
            learner.learn(
                steps, directory=directory, progress=True, checkpoint_seconds=checkpoint_seconds
            )
    except FloatingPointError as error:
        raise UserError(f"{error} {resume}") from None
    except KeyboardInterrupt:
        print(f"Stopped at step {learner.steps:,}. {resume}", file=sys.stderr)
        raise
    except tf.errors.OpError as error:
        if not os.environ.get("TF_CONFIG"):
            raise
        raise UserError(f"Lost a worker: {error.message.splitlines()[0]} {resume}") from None


def _publish(policy: tfpolicies.Policy, directory: pathlib.Path, episodes: int) -> None:
    with command.user_input():
        tfpolicies.save(policy, directory / _POLICY)
        # From the file: that tests it, and leaves any strategy behind.
        exported = tfpolicies.export(tfpolicies.load(directory / _POLICY), directory / _EXPORT)
    print(f"Saved {directory / _POLICY} and exported {exported}", flush=True)
    if episodes:
        words = ["evaluate", f"--episodes={episodes}", "--", str(directory)]
        environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
        program = [sys.executable, "-m", "tfpolicies", *words]
        if subprocess.run(program, stderr=sys.stderr, env=environment, check=False).returncode:
            raise UserError("The export was written, but scoring it failed.")
    print(f"Serve it with:\n  {shell.serve_command(directory / _EXPORT)}")
