"""Turns the flags of `train` into a recipe: a new one that fits the task, or a stored one."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from absl import flags

import tfpolicies
from tfpolicies._system import files
from tfpolicies._system.notices import warn_once
from tfpolicies.cli import overrides, policy_source, presets, run_file, task
from tfpolicies.cli.command import UserError
from tfpolicies.cli.recipe import Recipe

_PROBING_STEPS = 20
_FIXED_AT_START = (*presets.NETWORK_OPTIONS, "capacity", "temperature")
# A policy that is given has these already. Its critics still take the options of the torso.
_ONLY_FOR_NEW_POLICIES = (
    *("head", "memory", "init_scale"),
    *("normalize", "magnify_sparse", "encodings"),
)


def plan(options: flags.FlagValues, directory: pathlib.Path) -> Recipe:
    """The recipe of the run in `directory`, as the flags make or change it."""
    changes = overrides.parse(options["set"].value or ())
    changes.update(
        overrides.read(n, options[n].value) for n in overrides.FLAGS if options[n].present
    )
    given = task.given_fields(options)
    given.update({n: options[n].value for n in ("algo", "head", "seed") if options[n].present})
    if options.init:
        given["init"] = str(files.expand(options.init))
    if (directory / run_file.FILE).exists():
        return _resumed(given, changes, directory)
    if "env" not in given:
        raise UserError("--env is required: a Gymnasium id, such as Pendulum-v1.")
    if "init" in given and (fixed := {*given, *changes} & {*_ONLY_FOR_NEW_POLICIES}):
        raise UserError(f"The policy of --init keeps its network, so {min(fixed)} cannot be set.")
    draft = Recipe(**{"algo": "", "head": None, "seed": 0, "options": {}, **given})
    traits = _traits(draft, changes)
    algo = draft.algo or ("sac" if "hindsight" in changes else presets.default_algorithm(traits))
    chosen = overrides.apply(presets.preset(algo, draft.env, traits), changes)
    # A tuned preset was made for its own length. The learner refuses a rollout that is no number.
    if algo == "ppo" and "decay" not in changes and isinstance(chosen["rollout_steps"], int):
        chosen["decay"] &= presets.can_afford_decay(chosen)
    return dataclasses.replace(draft, algo=algo, options=chosen)


def _traits(draft: Recipe, changes: presets.Preset) -> presets.Traits:
    init = None if draft.init is None else policy_source.find(pathlib.Path(draft.init))
    with contextlib.closing(task.make_env(draft.task)) as env:
        spaces = env.observation_space, env.action_space
        goals = draft.algo in ("", "sac") and "hindsight" not in changes and _has_goals(env)
    goals = goals or changes.get("hindsight") is not None

    import tensorflow as tf

    from tfpolicies._core.layout import Layout
    from tfpolicies.networks import encodings

    observed, actions = (Layout(space, "space").specs for space in spaces)
    has_picture = any(
        encodings.choose(spec, "auto", normalize=True) == "image" for spec in observed
    )
    suits_sac = init is None or _suits_sac(policy_source.load(init, draft.imports))
    continuous = [spec for spec in actions if spec.is_continuous]
    if len(continuous) < len(actions):  # These tasks also suit PPO, which the settings may mean.
        suits_sac = suits_sac and _are_for_sac(changes)
    return presets.Traits(
        continuous=len(continuous) == len(actions),
        mixed=0 < len(continuous) < len(actions),
        goals=goals,
        pictures=has_picture,
        pixels=has_picture and not tf.config.list_physical_devices("GPU"),
        suits_sac=suits_sac and changes.get("memory") is None,
        warm=init is not None,
        dimensions=sum(int((spec.low < spec.high).sum()) for spec in continuous),
        own_rounds=bool({"rollout_steps", "updates"} & changes.keys()),
        **{name: changes[name] for name in ("num_envs", "steps") if name in changes},
    )


def _suits_sac(policy: tfpolicies.Policy) -> bool:
    from tfpolicies.learners import compatibility

    try:
        compatibility.require_soft_actor(policy)
    except ValueError:
        return False
    return not policy.has_memory


def _are_for_sac(changes: presets.Preset) -> bool:
    known = {field.name for field in dataclasses.fields(tfpolicies.learners.SAC.settings_type)}
    return changes.keys() <= {*known, *presets.NETWORK_OPTIONS, *presets.RUN_OPTIONS}


def _has_goals(env: Any) -> bool:
    """Whether hindsight would work, as far as a few steps show. Says why if it only looks so."""
    from tfpolicies.environments.goals import goal_functions

    keys = getattr(env.observation_space, "spaces", None)
    if not isinstance(keys, Mapping) or "desired_goal" not in keys:
        return False
    if "compute_reward" not in goal_functions(env):
        return False

    from tfpolicies.learners import Collector, goals, soft_values

    policy = tfpolicies.ActorPolicy(
        env.observation_space, env.action_space, tfpolicies.networks.MLP(())
    )
    try:
        soft_values.for_policy(policy, None)  # There may be too many actions for SAC.
        hindsight = goals.make_hindsight("future", env, policy.observation_spec)
        problem = goals.disagreement(hindsight, Collector(policy, env, 0).collect(_PROBING_STEPS))
    except (ValueError, FloatingPointError) as error:
        problem = str(error)
    if problem:
        warn_once(f"Training without hindsight. {problem}")
    return not problem


def _resumed(given: dict[str, Any], changes: presets.Preset, directory: pathlib.Path) -> Recipe:
    stored = Recipe.read(directory)
    _check_stored_settings(stored, changes, directory)
    before = {**stored.options, **vars(stored)}
    imports = given.pop("imports", stored.imports)  # Code may have moved since.
    for name, value in {**given, **changes}.items():
        if name in (*given, *_FIXED_AT_START) and value != before.get(name):
            raise UserError(f"Cannot resume with {name} {value}: the run has {before.get(name)}.")
    if stored.algo == "sac":
        _require_same_parts(stored.options, changes)
        count = stored.options["num_envs"]
        keeps_rounds = changes.keys().isdisjoint(("rollout_steps", "updates"))
        if changes.get("num_envs", count) != count and keeps_rounds:
            warn_once(
                "The run keeps its rollout_steps and updates, so another --num-envs changes how "
                "many updates each step gets. Set those two to keep it."
            )
    options = overrides.apply(stored.options, changes)
    return dataclasses.replace(stored, options=options, imports=imports)


def _require_same_parts(options: presets.Preset, changes: presets.Preset) -> None:
    """SAC's checkpoint depends on whether these settings are on."""
    for name in ("weight_decay", "dynamics_cost", "normalize_rewards"):
        if name in changes and bool(changes[name]) != bool(before := options.get(name, False)):
            raise UserError(f"Cannot turn {name} on or off when resuming: the run has {before}.")


def _check_stored_settings(
    stored: Recipe, changes: presets.Preset, directory: pathlib.Path
) -> None:
    """The learner would refuse a bad one too, but without saying which file it is in."""
    from tfpolicies.learners import settings

    kept = {name: value for name, value in stored.settings().items() if name not in changes}
    with run_file.blamed(directory):
        settings.read(stored.learner_type().settings_type, kept)
