"""Finds and loads the policy that a path on the command line stands for."""

from __future__ import annotations

import contextlib
import pathlib
import shlex
import zipfile
from collections.abc import Sequence

import tfpolicies
from tfpolicies.cli import run_file, user_code
from tfpolicies.cli.command import UserError

CHECKPOINT, POLICY, BEST, INIT = "checkpoint.zip", "policy.keras", "best.keras", "init.keras"


def find(path: pathlib.Path) -> pathlib.Path:
    """The file itself; for a run's directory, its latest policy, or else its best."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"The policy file {path} is missing.")
    for name in (CHECKPOINT,) if has_trained_on(path) else (POLICY, CHECKPOINT, BEST):
        if (path / name).is_file():
            return path / name
    raise UserError(f"{path} holds no policy yet: expected {POLICY}, {CHECKPOINT} or {BEST}.")


def has_trained_on(directory: pathlib.Path) -> bool:
    """Whether the run was resumed after it had finished, and has not finished again."""
    final, latest = directory / POLICY, directory / CHECKPOINT
    return final.is_file() and latest.is_file() and latest.stat().st_mtime > final.stat().st_mtime


def load(path: pathlib.Path, imports: Sequence[str] = ()) -> tfpolicies.Policy:
    """The policy in a policy file or a checkpoint. `imports` are the modules with its layers."""
    custom_objects = user_code.import_all(imports)
    members, has_run = _members(path), (path.parent / run_file.FILE).is_file()
    try:
        if "checkpoint.json" not in members:
            return tfpolicies.load(path, custom_objects)
        if POLICY not in members and has_run:
            # An older checkpoint holds only weights, and its run says what they belong to.
            return tfpolicies.learners.load_policy(path, _policy_of_run(path.parent))
        return tfpolicies.learners.load_policy(path, custom_objects=custom_objects)
    except ValueError as error:
        cause, hint, _ = str(error).partition("If it is yours, pass custom_objects")
        if not hint:
            raise
        # Shown and not imported: loading a policy runs no code that the user has not named.
        used = run_file.read_task(path.parent).imports if has_run else []
        example = f" Its run had {shlex.join(f'--import={name}' for name in used)}." if used else ""
        raise UserError(f"{cause}If it is yours, name its module with --import.{example}") from None


def _members(path: pathlib.Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []


def _policy_of_run(directory: pathlib.Path) -> tfpolicies.Policy:
    from tfpolicies.cli import recipe  # It imports this module.

    plan = recipe.Recipe.read(directory)
    with contextlib.closing(recipe.make_env(plan.task)) as env:
        return plan.make_policy(env.observation_space, env.action_space, directory)
