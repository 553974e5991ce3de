"""Trains a policy on a Gymnasium environment, exports it, and scores the export.

DIR receives metrics.csv, curve.png, tensorboard/, checkpoint.zip, policy.keras, score.json and
export/<version>/. Ctrl-C and SIGTERM save a checkpoint. With TF_CONFIG set, the workers that it
lists train one policy together, and only the first writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING

from absl import flags

import tfpolicies
from tfpolicies._system import files, locks, origins
from tfpolicies.cli import (
    command,
    evaluate,
    metrics_file,
    planning,
    policy_source,
    presets,
    run_file,
    shell,
    task,
)
from tfpolicies.cli.command import UserError
from tfpolicies.cli.policy_source import BEST, CHECKPOINT, INIT, POLICY
from tfpolicies.cli.recipe import Recipe

if TYPE_CHECKING:
    import tensorflow as tf

    from tfpolicies.learners import Evaluation, Learner

ARGUMENTS = ()
_EXPORT = "export"
_RUN_FILES = (
    run_file.FILE,
    CHECKPOINT,
    POLICY,
    BEST,
    INIT,
    _EXPORT,
    metrics_file.FILE,
    "curve.png",
)


def define_flags(options: flags.FlagValues) -> None:
    into = {"flag_values": options}
    task.define_flags(options)
    flags.DEFINE_string("out", None, "The run's directory, DIR.", **into)
    algo = "Default: sac for continuous actions or goals, without pixels or memory; else ppo."
    flags.DEFINE_enum("algo", None, presets.ALGORITHMS, algo, **into)
    flags.DEFINE_enum("head", None, presets.HEADS, "Default: what fits each action.", **into)
    flags.DEFINE_enum("memory", None, presets.CELLS, "A recurrent cell. Default: none.", **into)
    init = "Start from this policy file, checkpoint or run. SAC's critics then warm up first."
    flags.DEFINE_string("init", None, init, **into)
    steps = "Environment steps in all. Default: the task's preset, else 100,000."
    flags.DEFINE_integer("steps", None, steps, lower_bound=1, **into)
    num_envs = "Environments on each worker. Default: the task's preset, else 1."
    flags.DEFINE_integer("num_envs", None, num_envs, lower_bound=1, **into)
    processes = "Run each environment in a process of its own, which pays for slow simulators."
    flags.DEFINE_boolean("processes", False, processes, **into)
    evaluation = "Score the greedy policy this often, in steps, and keep the best as best.keras."
    flags.DEFINE_integer("eval_every", None, evaluation, lower_bound=0, **into)
    seed = "Seeds everything. Default: 0."
    flags.DEFINE_integer(
        "seed", None, seed, lower_bound=0, upper_bound=run_file.LARGEST_SEED, **into
    )
    override = (
        "NAME=VALUE; may be repeated. NAME is a setting of the learner, such as learning_rate, "
        "or hidden_sizes (as in 64,64), activation, rms_norm, normalize, magnify_sparse, "
        "encodings, init_scale, decay, eval_episodes, or stop_at (an evaluation's score that ends "
        "the run)."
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
    directory = files.expand(options.out)
    _require_writable(directory)
    _require_nothing_to_lose(directory, options.resume)
    strategy, chief = _strategy()
    with locks.exclusive(directory, lend=True) if chief else contextlib.nullcontext():
        if chief:  # Again, since another run may have ended before we held the directory.
            _require_nothing_to_lose(directory, options.resume)
        # Closed before the scoring makes its own, which is all that some simulators allow.
        with contextlib.ExitStack() as environments:
            with command.user_input():
                plan = planning.plan(options, directory)
                with strategy.scope() if strategy else contextlib.nullcontext():
                    learner = plan.build(environments, directory)
                callbacks = plan.callbacks(environments, learner.policy)
                if chief and plan.init is not None and not (directory / INIT).exists():
                    tfpolicies.save(learner.policy, directory / INIT)
                if (directory / CHECKPOINT).exists():
                    learner.restore(directory / CHECKPOINT)
            if chief:
                _begin(learner, plan, directory)
            _learn(learner, plan, directory, callbacks, options.checkpoint_seconds)
        if chief:
            _publish(learner, plan, directory, options.episodes)


def _require_nothing_to_lose(directory: pathlib.Path, resume: bool) -> None:
    found = [name for name in _RUN_FILES if (directory / name).exists()]
    if not found:
        return
    if not resume:
        raise UserError(f"{directory} holds a run. Pass --resume, or choose another --out.")
    run_file.read_task(directory)
    # A run that was killed before its first checkpoint has neither, and starts again.
    trained = [name for name in (POLICY, _EXPORT) if name in found]
    if trained and CHECKPOINT not in found:
        raise UserError(
            f"Cannot resume: {directory} has no {CHECKPOINT}, and starting again would replace "
            f"its trained {trained[0]}. Put the checkpoint back, or choose another --out."
        )


def _require_writable(directory: pathlib.Path) -> None:
    """Checked before the wait for TensorFlow, and without making anything."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}.") from None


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


def _begin(learner: Learner, plan: Recipe, directory: pathlib.Path) -> None:
    from tfpolicies.policies import summary

    _remove_partial_files(directory)
    options_used = {**dataclasses.asdict(learner.settings), **plan.options}
    dataclasses.replace(plan, options=options_used).write(directory)
    start = f", from step {learner.steps:,}" if learner.steps else ""
    if not learner.steps and (directory / metrics_file.FILE).exists():
        start = ", from the start: there is no checkpoint to go on from"
    print(
        f"{plan.algo.upper()} on {plan.env} for {_last_step(learner, plan):,} steps{start}", end=""
    )
    warmup = getattr(learner.settings, "critic_warmup", 0)
    origin = f" | from {plan.init}" if plan.init else ""
    origin += f", with {warmup:,} steps for the critics alone" if warmup else ""
    origin += " | with hindsight" if getattr(learner.settings, "hindsight", None) else ""
    origin += " | the learning rate falls to 0" if learner.settings.decay_steps else ""
    if learner.settings.incremental_checkpoints:
        origin += f" | the pool's rows go to {CHECKPOINT}.rows"
    print(f" | {summary.one_line(learner.policy)}{origin}")
    sys.stdout.flush()


def _last_step(learner: Learner, plan: Recipe) -> int:
    """Where the run will end, since a learner takes whole rollouts."""
    rollout = getattr(learner.settings, "rollout_steps", 1) * plan.options["num_envs"]
    rollout *= _worker_count()
    return learner.steps + rollout * math.ceil(
        max(plan.options["steps"] - learner.steps, 0) / rollout
    )


def _worker_count() -> int:
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    return len([*cluster.get("chief", ()), *cluster.get("worker", ())]) or 1


def _remove_partial_files(directory: pathlib.Path) -> None:
    """What a killed run was writing."""
    for path in directory.glob(f"{files.PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _learn(
    learner: Learner,
    plan: Recipe,
    directory: pathlib.Path,
    callbacks: list[Evaluation],
    checkpoint_seconds: float,
) -> None:
    import tensorflow as tf

    steps = max(plan.options["steps"] - learner.steps, 0)
    resume = "Pass --resume to go on from the last checkpoint."
    try:
        with command.user_input():
            learner.learn(
                steps, directory=directory, progress=True, checkpoint_seconds=checkpoint_seconds,
                callbacks=callbacks,
            )  # fmt: skip
    except BaseException as error:
        if isinstance(error, (KeyboardInterrupt, SystemExit)) or origins.in_environment(error):
            print(f"Stopped at step {learner.steps:,}. {resume}", file=sys.stderr)
        elif isinstance(error, FloatingPointError):
            raise UserError(f"{error} {resume}") from None
        elif isinstance(error, tf.errors.OpError) and os.environ.get("TF_CONFIG"):
            raise UserError(f"Lost a worker: {error.message.splitlines()[0]} {resume}") from None
        raise
    if learner.steps < plan.options["steps"]:
        print(f"Reached stop_at, {plan.options['stop_at']:g}, by step {learner.steps:,}.")
    elif steps and not _has_updated_policy(learner):
        print(
            "The policy has not changed: these steps only set its statistics or warmed up the "
            "learner. Pass --resume with more --steps.",
            file=sys.stderr,
        )


def _has_updated_policy(learner: Learner) -> bool:
    """An `entropy` in the last row shows an update; during the warm-up, only of the critics."""
    is_warm = learner.steps > getattr(learner.settings, "critic_warmup", 0)
    return is_warm and "entropy" in learner.history[-1]


def _publish(learner: Learner, plan: Recipe, directory: pathlib.Path, episodes: int) -> None:
    with command.user_input(), files.named_errors(directory / _EXPORT):
        tfpolicies.save(learner.policy, directory / POLICY)
        # From the file: that tests it, and leaves any strategy behind.
        stored = policy_source.load(directory / POLICY, plan.imports)
        exported = tfpolicies.export(stored, directory / _EXPORT)
    print(f"Saved {directory / POLICY} and exported {exported}", flush=True)
    if (directory / BEST).exists():
        print(f"The policy with the best evaluation is {directory / BEST}", flush=True)
    if episodes:
        try:
            evaluate.score_run(directory, episodes, learner.steps)
        except UserError as error:
            raise UserError(f"The export was written, but scoring it failed. {error}") from None
    print(f"Serve it with:\n  {shell.serve_command(directory / _EXPORT)}")
