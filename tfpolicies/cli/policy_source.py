"""Finds and loads the policy that a path on the command line stands for."""

from __future__ import annotations

import contextlib
import pathlib
import shlex
import zipfile
from collections.abc import Sequence

import tfpolicies
from tfpolicies.cli import task, user_code
from tfpolicies.cli.command import UserError
from tfpolicies.cli.run_files import run_json
from tfpolicies.runs import archive
from tfpolicies.runs.directory import Run


def find(path: pathlib.Path) -> pathlib.Path:
    """The file itself; for a run's directory, its latest policy."""
    if not path.exists():
        raise UserError(f"The policy file {path} is missing.")
    return Run(path).latest_policy() if path.is_dir() else path


def load(path: pathlib.Path, imports: Sequence[str] = ()) -> tfpolicies.Policy:
    """The policy in a policy file or a checkpoint. `imports` are the modules with its layers."""
    custom_objects = user_code.import_all(imports)
    members, has_run = _members(path), Run(path.parent).config.is_file()
    try:
        if archive.INDEX not in members:
            return tfpolicies.load(path, custom_objects)
        if "policy.keras" not in members and has_run:
            # An older checkpoint holds only weights, and its run says what they belong to.
            return tfpolicies.learners.load_policy(path, _policy_of_run(path.parent))
        return tfpolicies.learners.load_policy(path, custom_objects=custom_objects)
    except ValueError as error:
        cause, hint, _ = str(error).partition("If it is yours, pass custom_objects")
        if not hint:
            raise
        # Shown and not imported: loading a policy runs no code that the user has not named.
        used = run_json.read_task(path.parent).imports if has_run else []
        example = f" Its run had {shlex.join(f'--import={name}' for name in used)}." if used else ""
        raise UserError(f"{cause}If it is yours, name its module with --import.{example}") from None


def _members(path: pathlib.Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as file:
        return file.namelist()
    return []


def _policy_of_run(directory: pathlib.Path) -> tfpolicies.Policy:
    from tfpolicies.environments.gym_api import spaces_of
    from tfpolicies.learners import factory

    config = run_json.read(directory)
    if (policy := first_policy(config, Run(directory))) is not None:
        return policy
    with contextlib.closing(task.make_env(config)) as env:
        return factory.new_policy(*spaces_of(env), config.algo, config.for_library())


def first_policy(config: run_json.RunConfig, run: Run | None) -> tfpolicies.Policy | None:
    """The policy of `--init`, if that was given: the stored run's own copy, if it has one."""
    if config.init is None:
        return None
    path = run.init if run and run.init.is_file() else find(pathlib.Path(config.init))
    return load(path, config.imports)
