"""Trains a policy to take the actions in LOGS, saves it as OUT/policy.keras, and exports it.

The policy starts from --init, or is a new one for the spaces of --env, or for those that you give:

  tfpolicies clone 'logs/*.csv' --out cloned --column observation=x,y \\
      --observation-space 'Box(-1, 1, (2,))' --action-space 'Discrete(3)'
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import command, literals, policy_source, shell, task
from tfpolicies.cli.command import SWITCH, UserError
from tfpolicies.cli.logs import arguments
from tfpolicies.runs.directory import Run

_SPACES = "Box", "Discrete", "MultiBinary", "MultiDiscrete"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, call = parser.add_argument, command.flag_type(literals.call)
    arguments.add(parser)
    add("--out", required=True, type=Run, help="The run's directory.")
    init = "A policy file, a checkpoint or a run to start from, trained or not."
    add("--init", metavar="POLICY", type=files.expand, help=init)
    add("--env", help="A Gymnasium id, or module:Class, whose spaces a new policy gets.")
    for name in ("observation", "action"):
        add(f"--{name}-space", metavar="SPACE", type=call, help=f"One of {', '.join(_SPACES)}.")
    steps = "The updates in all. Default: %(default)s."
    add("--steps", type=command.whole(1), default=10_000, help=steps)
    setting = "Any of Cloning's settings, such as batch_size=64; may be repeated."
    add("--set", dest="settings", metavar="NAME=VALUE", action="append", default=[], help=setting)
    add("--resume", action=SWITCH, help="Go on from the checkpoint in OUT, if there is one.")


def run(options: argparse.Namespace) -> None:
    out, spaces = options.out, [options.observation_space, options.action_space]
    if sum(map(bool, [options.init, options.env, any(spaces)])) != 1 or any(spaces) != all(spaces):
        raise UserError("Expected --init, or --env, or --observation-space with --action-space.")
    if out.config.exists() or (out.has_begun() and not options.resume):
        advice = "Choose" if out.config.exists() else "Pass --resume, or choose"
        raise UserError(f"{out.path} holds a run. {advice} another directory.")
    with arguments.logs(options) as logs:
        settings = literals.keyword_arguments(options.settings)
        learner = tfpolicies.learners.Cloning(_policy(options), logs, options.seed, **settings)
    with command.user_input(), out.held():
        if out.checkpoint.exists():
            learner.restore(out.checkpoint)
        if learner.steps < options.steps:
            try:
                learner.learn(options.steps - learner.steps, directory=out, progress=True)
            except FloatingPointError as error:
                raise UserError(str(error)) from None
        if not (out.is_published() and any(out.export.glob("[0-9]*"))):
            tfpolicies.export(learner.policy, out.export)
            tfpolicies.save(learner.policy, out.policy)
    losses = {name: value for name, value in learner.history[-1].items() if name.endswith("loss")}
    print(f"After {learner.steps:,} updates:", ", ".join(f"{k} {x:.4g}" for k, x in losses.items()))
    print(f"Wrote {out.policy} and {out.export}\nServe it with:")
    print(f"  {shell.serve_command(out.export)}")


def _policy(options: argparse.Namespace) -> tfpolicies.Policy:
    from tfpolicies.environments.gym_api import spaces_of
    from tfpolicies.learners.learner import seeded_weights

    if options.init:
        return policy_source.load(policy_source.find(options.init), options.imports or ())
    if options.env:
        made = task.make_env(task.Task(env=options.env, imports=options.imports))
        with contextlib.closing(made) as env:
            observed, action = spaces_of(env)
    else:
        observed, action = _space(options.observation_space), _space(options.action_space)
    with seeded_weights(options.seed):
        return tfpolicies.ActorPolicy(observed, action)


def _space(call: literals.Call) -> Any:
    import gymnasium
    import numpy as np

    kind = getattr(gymnasium.spaces, literals.choice(call.name, _SPACES))
    # Gymnasium takes lists of bounds only as arrays.
    is_bound = [call.name.lower() == "box" and index < 2 for index in range(len(call.args))]
    given = [np.float32(x) if flag else x for x, flag in zip(call.args, is_bound)]
    try:
        return kind(*given, **call.kwargs)
    except AssertionError as error:
        raise ValueError(f"{call.name}: {error}") from None
