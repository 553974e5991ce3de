"""Finds and loads the policy that a path on the command line stands for."""

from __future__ import annotations

import contextlib
import pathlib
import zipfile
from collections.abc import Sequence

import tfpolicies
from tfpolicies.cli import run_file, user_code
from tfpolicies.cli.command import UserError

CHECKPOINT, POLICY, BEST, INIT = "checkpoint.zip", "policy.keras", "best.keras", "init.keras"


def find(path: pathlib.Path) -> pathlib.Path:
    """The file itself; for a run's directory, its final policy, or else its latest or its best."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"The policy file {path} is missing.")
    for name in (POLICY, CHECKPOINT, BEST):
        if (path / name).is_file():
            return path / name
    raise UserError(f"{path} holds no policy yet: expected {POLICY}, {CHECKPOINT} or {BEST}.")


def load(path: pathlib.Path, imports: Sequence[str] = ()) -> tfpolicies.Policy:
    """The policy in a policy file or a checkpoint. `imports` are the modules with its layers."""
    custom_objects = user_code.import_all(imports)
    try:
        if not _is_checkpoint(path):
            return tfpolicies.load(path, custom_objects)
        try:
            return tfpolicies.learners.load_policy(path, custom_objects=custom_objects)
        except ValueError:
            if not (path.parent / run_file.FILE).is_file():
                raise
            # An older checkpoint holds only weights, and its run says what they belong to.
            return tfpolicies.learners.load_policy(path, _policy_of_run(path.parent))
    except ValueError as error:
        cause, hint, _ = str(error).partition("If it is yours, pass custom_objects")
        if not hint:
            raise
        raise UserError(f"{cause}If it is yours, name its module with --import.") from None


def _is_checkpoint(path: pathlib.Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "checkpoint.json" in archive.namelist()
    return False


def _policy_of_run(directory: pathlib.Path) -> tfpolicies.Policy:
    from tfpolicies.cli import recipe  # It imports this module.

    plan = recipe.Recipe.read(directory)
    with contextlib.closing(recipe.make_env(plan.task)) as env:
        return plan.make_policy(env.observation_space, env.action_space, directory)
