"""Trains a policy on a Gymnasium environment, exports it, and scores the export.

DIR receives metrics.csv, curve.png, tensorboard/, checkpoint.zip, policy.keras, score.json and
export/<version>/. Ctrl-C and SIGTERM save a checkpoint. With TF_CONFIG set, the workers that it
lists train one policy together, and only the first writes.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
from typing import TYPE_CHECKING, Any

import tfpolicies
from tfpolicies._system import files, tracebacks
from tfpolicies._system.notices import tell
from tfpolicies.cli import command, evaluate, literals, planning, policy_source, shell, task
from tfpolicies.cli.command import SWITCH, UserError
from tfpolicies.cli.run_files import run_json
from tfpolicies.cli.run_files.run_json import RunConfig
from tfpolicies.runs.directory import Run

if TYPE_CHECKING:
    import tensorflow as tf

    from tfpolicies.learners import Evaluation, Learner

_SET = """NAME=VALUE; may be repeated. NAME is a setting of the learner, such as learning_rate, or
hidden_sizes (as in 64,64), activation, rms_norm, normalize, magnify_sparse, encodings, init_scale,
shares_torso, decay, eval_episodes, or stop_at (an evaluation's score that ends the run)."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `run.json` keeps stay text here, for `RunConfig` to check."""
    task.add_arguments(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", type=files.expand, required=True, help="The run's directory.")
    add("--algo", help="sac, ppo or trpo. Default: sac for continuous actions or goals, else ppo.")
    add("--head", help=f"One of {', '.join(run_json.HEADS)}. Default: what fits each action.")
    add("--memory", help="A recurrent cell, gru or lstm. Default: none.")
    add("--init", metavar="POLICY", help="Start from this policy file, checkpoint or run.")
    add("--steps", help="Environment steps in all. Default: the task's preset, else 100,000.")
    add("--num-envs", help="Environments on each worker. Default: 1.")
    add("--processes", action=SWITCH, help="Give each a process, which pays for slow simulators.")
    add("--eval-every", help="Score the policy this often, in steps; the best is best.keras.")
    add("--seed", help="Seeds everything. Default: 0.")
    add("--set", action="append", default=[], help=_SET)
    add("--resume", action=SWITCH, help="Go on from DIR's last checkpoint, if any.")
    add("--episodes", type=command.whole(0), default=100, help="To score the export. Default: 100.")
    seconds = command.flag_type(literals.seconds)
    add("--checkpoint-seconds", type=seconds, default=60.0, help="Default: 60.")


def run(options: argparse.Namespace) -> None:
    this_run = Run(options.out)
    _require_usable(this_run, options.resume)
    strategy, is_chief = _strategy()
    # The environments close before the scoring makes its own, which is all that some allow.
    with contextlib.ExitStack() as holding, contextlib.ExitStack() as environments:
        if is_chief and this_run.path.exists():  # A new one is made only once all is well.
            holding.enter_context(this_run.held())
        with command.user_input():
            with strategy.scope() if strategy else contextlib.nullcontext():
                config, learner = planning.build(_given(options), this_run, environments)
            callbacks = planning.callbacks(config, learner.policy, environments)
            if is_chief:
                holding.enter_context(this_run.held())
                _require_usable(this_run, options.resume)  # Another may have ended meanwhile.
            if this_run.checkpoint.exists():
                learner.restore(this_run.checkpoint)
            elif is_chief and config.init is not None:
                tfpolicies.save(learner.policy, this_run.init)
        if is_chief:
            config.write(this_run.path)
            tell(_announcement(learner, config, this_run))
        _learn(learner, config, this_run, callbacks, options.checkpoint_seconds)
        environments.close()
        if is_chief:
            _publish(learner, config, this_run, options.episodes)


def _given(options: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `RunConfig` that the command line gives."""
    present = {name: value for name, value in vars(options).items() if value is not None}
    given = {name: present[name] for name in present.keys() & {"algo", "head", "seed"}}
    given |= {"init": str(files.expand(options.init))} if options.init else {}
    flagged = {name: present[name] for name in run_json.FLAGS if name in present}
    return (
        given | task.given(options) | {"options": run_json.read_assignments(options.set) | flagged}
    )


def _require_usable(this_run: Run, resume: bool) -> None:
    """Checked before the wait for TensorFlow, and without making anything."""
    path = this_run.path
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}.") from None
    if this_run.has_begun():
        if not resume:
            raise UserError(f"{path} holds a run. Pass --resume, or choose another --out.")
        run_json.read_task(path)
        this_run.require_nothing_to_lose()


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


def _announcement(learner: Learner, config: RunConfig, this_run: Run) -> str:
    from tfpolicies.policies import summary

    settings, cluster = vars(learner.settings), json.loads(os.environ.get("TF_CONFIG") or "{}")
    workers = sum(len(cluster.get("cluster", {}).get(each, ())) for each in ("chief", "worker"))
    rows = learner.collector.num_envs if learner.collector else 1
    rollout = settings["rollout_steps"] * rows * max(workers, 1)
    last = learner.steps + rollout * math.ceil(
        max(config.options.steps - learner.steps, 0) / rollout
    )
    start = f", from step {learner.steps:,}" if learner.steps else ""
    if this_run.table.exists() and not this_run.checkpoint.exists():
        start = ", from the start: there is no checkpoint to go on from"
    warmup, is_incremental = settings.get("critic_warmup", 0), settings["incremental_checkpoints"]
    parts = {
        f"{config.algo.upper()} on {config.env} for {last:,} steps{start}": True,
        f"on {_device()}": True,
        summary.one_line(learner.policy): True,
        f"from {config.init}": config.init,
        f"with {warmup:,} steps for the critics alone": warmup,
        "with hindsight": settings.get("hindsight"),
        "the learning rate decays": settings["decay_steps"],
        f"the pool's rows go to {this_run.checkpoint.name}.rows": is_incremental,
    }
    return " | ".join(text for text, applies in parts.items() if applies)


def _device() -> str:
    """Without CUDA's libraries TensorFlow falls back to the CPU, and says so only in its logs."""
    import tensorflow as tf

    from tfpolicies.learners import defaults

    if not (gpus := defaults.gpus()):
        return "the CPU"
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name")
    return f"the GPU ({name})" if name else "the GPU"


def _learn(
    learner: Learner, config: RunConfig, this_run: Run, callbacks: list[Evaluation], seconds: float
) -> None:
    import tensorflow as tf

    steps = max(config.options.steps - learner.steps, 0)
    resume = "Pass --resume to go on from the last checkpoint."
    try:
        with command.user_input():
            learner.learn(
                steps, directory=this_run, progress=True, checkpoint_seconds=seconds,
                callbacks=callbacks,
            )  # fmt: skip
    except BaseException as error:
        if isinstance(error, (KeyboardInterrupt, SystemExit)) or tracebacks.in_environment(error):
            tell(f"Stopped at step {learner.steps:,}. {resume}", sys.stderr)
        elif isinstance(error, (FloatingPointError, ChildProcessError)):
            raise UserError(f"{error} {resume}") from None
        elif isinstance(error, tf.errors.OpError) and os.environ.get("TF_CONFIG"):
            raise UserError(f"Lost a worker: {error.message.splitlines()[0]} {resume}") from None
        raise
    settings = vars(learner.settings)
    if learner.steps < config.options.steps:
        tell(f"Reached stop_at, {config.options.stop_at:g}, by step {learner.steps:,}.")
    elif learner.steps <= max(settings.get("learning_starts", 0), settings.get("critic_warmup", 0)):
        advice = "these steps only warmed up the learner. Pass --resume with more --steps."
        tell(f"The policy has not changed: {advice}", sys.stderr)


def _publish(learner: Learner, config: RunConfig, this_run: Run, episodes: int) -> None:
    if this_run.is_published() and any(this_run.export.glob("*/saved_model.pb")):
        # A new version would replace whichever the user has exported since, such as the best.
        tell(f"Nothing was trained, so {this_run.export} gets no new version.")
        episodes = 0 if evaluate.is_scored(this_run, learner.steps) else episodes
        scored = this_run.policy
    else:
        with command.user_input(), files.named_errors(this_run.export):
            # From the file: that tests it, and leaves any strategy behind.
            stored = policy_source.load(this_run.checkpoint, config.imports)
            exported, scored = tfpolicies.export(stored, this_run.export), this_run.export
            tfpolicies.save(learner.policy, this_run.policy)  # Last, so it shows that all was done.
        tell(f"Saved {this_run.policy} and exported {exported}")
    if this_run.best.exists():
        tell(f"The policy with the best evaluation is {this_run.best}")
    try:
        if episodes:
            evaluate.score_run(this_run, scored, episodes, learner.steps)
    except UserError as error:
        raise UserError(f"The export was written, but scoring it failed. {error}") from None
    tell(f"Serve it with:\n  {shell.serve_command(this_run.export)}")
