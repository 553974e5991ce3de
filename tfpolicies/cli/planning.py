"""Builds the learner that the flags of `train` ask for: a new one, or a stored run's."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import tfpolicies
from tfpolicies._system.validation import validate
from tfpolicies.cli import policy_source, task
from tfpolicies.cli.command import UserError
from tfpolicies.cli.run_files import run_json
from tfpolicies.cli.run_files.run_json import RunConfig
from tfpolicies.runs.directory import Run

if TYPE_CHECKING:
    from tfpolicies.learners import Evaluation, Learner

_FIXED_AT_START = (
    *("hidden_sizes", "activation", "rms_norm", "init_scale", "memory", "shares_torso"),
    *("normalize", "magnify_sparse", "encodings", "capacity", "temperature", "embedding_width"),
)
# SAC's checkpoint depends on whether these are on.
_ON_OR_OFF_FROM_START = ("weight_decay", "dynamics_cost", "normalize_rewards")


def build(
    given: dict[str, Any], run: Run, closing: contextlib.ExitStack
) -> tuple[RunConfig, Learner]:
    """The run's whole config, and its learner, whose environments `closing` will close.

    Args:
        given: The fields of a `RunConfig` that the flags give.
        run: Where a config may be stored.
        closing: Takes the environments.
    """
    is_new = not run.config.exists()
    if is_new and "env" not in given:
        raise UserError("--env is required: a Gymnasium id, such as Pendulum-v1.")
    draft = {"algo": "ppo", "head": None, "seed": 0, **given}
    config = validate(RunConfig, draft) if is_new else _resumed(given, run)

    import keras

    from tfpolicies.learners import factory

    keras.utils.set_random_seed(config.seed)  # Also for an environment that uses global generators.
    policy = policy_source.first_policy(config, None if is_new else run)
    masked = policy is None or factory.takes_mask(policy.observation_spec)
    envs = task.make_several(
        config, config.options.num_envs, config.options.processes, masked, closing
    )
    algo, options = config.algo, config.for_library()
    if is_new:  # As `learners.for_env` does.
        chosen = config.options.for_library() | ({"head": config.head} if config.head else {})
        algo, options = factory.choose(envs, algo if "algo" in given else None, policy, chosen)
    learner = factory.build(envs, algo, config.seed, policy, options)
    used = config.options.model_dump(exclude={"hindsight"})
    used |= dataclasses.asdict(learner.settings) | options
    used |= {"decay_steps": None} if used["decay"] else {}  # It follows `steps`.
    del used["head"]
    return config.model_copy(update={"algo": algo}).with_options(used), learner


def callbacks(
    config: RunConfig, policy: tfpolicies.Policy, closing: contextlib.ExitStack
) -> list[Evaluation]:
    """The evaluation, if the run has one, on an environment that `closing` will close."""
    from tfpolicies.learners import Evaluation, factory

    options = config.options
    if options.eval_every is None:
        if options.stop_at is not None:
            raise UserError("stop_at needs --eval-every. To drop it, pass --set stop_at=none.")
        return []
    (env,) = task.make_several(
        config, 1, False, factory.takes_mask(policy.observation_spec), closing
    )
    return [Evaluation(env, options.eval_every, options.eval_episodes, options.stop_at)]


def _resumed(given: dict[str, Any], run: Run) -> RunConfig:
    stored = run_json.read(run.path)
    asked = validate(RunConfig, stored.as_json() | given)
    before, changes = stored.options.given(), asked.options.given()
    # Code may have moved since, so the imports may change.
    fixed = {name: getattr(asked, name) for name in given.keys() - {"options", "imports"}}
    fixed |= {name: changes[name] for name in changes.keys() & _FIXED_AT_START}
    for name, value in fixed.items():
        if value != (old := before[name] if name in before else getattr(stored, name, None)):
            raise UserError(f"Cannot resume with {name} {value}: the run has {old}.")
    for name in changes.keys() & _ON_OR_OFF_FROM_START if stored.algo == "sac" else ():
        if bool(changes[name]) != bool(old := before.get(name)):
            raise UserError(f"Cannot turn {name} on or off when resuming: the run has {old}.")
    _check_stored_settings(stored, changes, run)
    return asked.with_options(before | _following(before, changes) | changes)


def _following(before: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The stored options that must follow the changes."""
    following: dict[str, Any] = {}
    if "decay" in changes or "decay_steps" in changes:  # Each ends the other.
        following |= {"decay": False, "decay_steps": None}
    count, old_count = changes.get("num_envs", before["num_envs"]), before["num_envs"]
    if count != old_count and "rollout_steps" in before and "rollout_steps" not in changes:
        # The environments share a rollout of the same size, and each step keeps its updates.
        rows = before["rollout_steps"] * old_count
        following["rollout_steps"] = steps = max(round(rows / count), 1)
        if "updates" in before:
            following["updates"] = max(round(before["updates"] * steps * count / rows), 1)
    return following


def _check_stored_settings(stored: RunConfig, changes: dict[str, Any], run: Run) -> None:
    """The learner would refuse a bad one too, but without saying which file it is in."""
    from tfpolicies.learners import factory, settings

    kept = {k: v for k, v in (stored.options.model_extra or {}).items() if k not in changes}
    with run_json.blamed(run.path):
        settings.read(factory.LEARNERS[stored.algo].settings_type, kept)
