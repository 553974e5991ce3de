"""The environment as flags and `run.json` describe it, and how to make it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import inspect
import shlex
import warnings
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from tfpolicies.cli import literals, user_code
from tfpolicies.cli.command import UserError

if TYPE_CHECKING:
    import gymnasium

# These register their ids only when they are imported. Atari's may also lack the `ALE/`.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "popgym-": "popgym"}


def _env_id(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a Gymnasium id, such as Pendulum-v1, got {value!r}")
    return value.strip()


class Task(pydantic.BaseModel, frozen=True):
    """An environment, with all that is done to it.

    Attributes:
        env: A Gymnasium id, `module:Name-v0`, or `module:Class`. It may be a vector environment.
        env_args: Keyword arguments for it.
        wrappers: Texts for `literals.call`, innermost first.
        observation_keys: The parts of the observation to keep; empty for all.
        imports: Modules to import first.
    """

    env: Annotated[str, pydantic.BeforeValidator(_env_id)]
    env_args: Annotated[dict[str, Any], pydantic.BeforeValidator(lambda given: given or {})] = {}
    wrappers: Annotated[list[str], pydantic.BeforeValidator(literals.calls)] = []
    observation_keys: Annotated[list[str], pydantic.BeforeValidator(literals.names)] = []
    imports: Annotated[list[str], pydantic.BeforeValidator(literals.names)] = []


def add_arguments(parser: argparse.ArgumentParser, env_help: str = "") -> None:
    """The flags that `given` reads."""
    add = parser.add_argument
    env = f"A Gymnasium id, or for your own, module:Name-v0 or module:Class. {env_help}"
    add("--env", help=env)
    argument = "For the environment's constructor; may be repeated."
    add("--env-arg", dest="env_args", metavar="NAME=VALUE", action="append", help=argument)
    wrapper = (
        "module:Class, with any arguments as in 'module:Class(size=4)'; Gymnasium's own need no "
        "module. May be repeated, innermost first."
    )
    add("--wrapper", dest="wrappers", metavar="WRAPPER", action="append", help=wrapper)
    keys = "The parts of the observation to use, as in image,arm/angle. Default: all."
    add("--observation-keys", metavar="KEYS", help=keys)
    user_code.add_argument(parser)


def given(options: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `Task` that the command line gives, for it to check."""
    fields = {name: value for name in Task.model_fields if (value := getattr(options, name))}
    try:
        if options.env_args:
            fields["env_args"] = literals.keyword_arguments(options.env_args)
    except ValueError as error:
        raise UserError(f"--env-arg: {error}.") from None
    return fields


def make_env(task: Task, *, masked: bool = True, **options: Any) -> gymnasium.Env:
    """The task's environment.

    Args:
        task: What to make.
        masked: Whether to move an action mask, if it has one, into the observation.
        **options: More arguments for the environment, such as `render_mode`.
    """
    import gymnasium

    from tfpolicies import specs
    from tfpolicies.environments.gym_api import spaces_of
    from tfpolicies.environments.mask_wrapper import with_mask
    from tfpolicies.environments.selection import SelectObservation

    user_code.import_all(task.imports)
    env = _make_plain(task.env, {**task.env_args, **options})
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lambda: env.close())
        for text in task.wrappers:
            env = _wrap(env, text)
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        if task.observation_keys and is_vector:
            raise UserError(
                f"--observation-keys: it is for single environments, and {task.env} is a vector."
            )
        if task.observation_keys:
            env = SelectObservation(env, task.observation_keys, "--observation-keys")
        observed, action = spaces_of(env)
        _require_fixed_shapes(observed)
        specs.from_space(action, "action")
        env = with_mask(env) if masked else env
        on_failure.pop_all()
    return env


def make_several(
    task: Task, count: int, processes: bool, masked: bool, closing: contextlib.ExitStack
) -> Any:
    """`count` of the task's environments, here or in processes, which `closing` will close."""
    from tfpolicies.environments.processes import Processes

    make = functools.partial(make_env, task, masked=masked)
    if processes:
        return closing.enter_context(contextlib.closing(Processes(make, count)))
    return [closing.enter_context(contextlib.closing(make())) for _ in range(count)]


def _make_plain(env_id: str, arguments: dict[str, Any]) -> gymnasium.Env:
    import gymnasium

    module, _, name = env_id.rpartition(":")
    try:
        kind = getattr(user_code.import_module(module), name, None) if module else None
        if callable(kind):
            _require_arguments(kind, (), arguments, f"--env-arg: {name}")
            return kind(**arguments)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An outdated version warns, and then raises the same.
            return _make_registered(name, arguments)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        hint = ""
        if isinstance(error, gymnasium.error.UnregisteredEnv) and not module:
            package = _package_of(env_id) or "my_module"
            hint = f" If a package registers it, install that and name it: {package}:{env_id}."
        raise UserError(f"Cannot make the environment {env_id}: {error}{hint}") from None


def _make_registered(env_id: str, arguments: dict[str, Any]) -> gymnasium.Env:
    import gymnasium

    def make() -> Any:
        spec = gymnasium.registry.get(env_id)
        is_vector = (
            spec and spec.vector_entry_point and (not spec.entry_point or "num_envs" in arguments)
        )
        return (gymnasium.make_vec if is_vector else gymnasium.make)(env_id, **arguments)

    with contextlib.suppress(gymnasium.error.UnregisteredEnv):
        return make()
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(_package_of(env_id) or "ale_py")
    return make()


def _package_of(env_id: str) -> str | None:
    return next((name for start, name in _PACKAGES.items() if env_id.startswith(start)), None)


def _wrap(env: gymnasium.Env, text: str) -> gymnasium.Env:
    import gymnasium

    from tfpolicies.environments.gym_api import require_env

    call = literals.call(text)
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    module = call.module or ("gymnasium.wrappers.vector" if is_vector else "gymnasium.wrappers")
    try:
        wrapper = getattr(user_code.import_module(module), call.name, None)
        if not callable(wrapper):
            raise UserError(f"--wrapper {text}: {module} has no class {call.name}.")
        _require_arguments(wrapper, (env, *call.args), call.kwargs, f"--wrapper {text}")
        wrapped = wrapper(env, *call.args, **call.kwargs)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise UserError(f"--wrapper {text}: {error}") from None
    require_env(wrapped)
    return wrapped


def _require_arguments(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], subject: str
) -> None:
    """Tells arguments that do not fit from a `TypeError` in the user's code."""
    is_class = inspect.isclass(function)  # Its own signature may be that of `Generic.__new__`.
    signature = inspect.signature(function.__init__ if is_class else function)
    try:
        signature.bind(*([None] if is_class else []), *args, **kwargs)
    except TypeError as error:
        names = [name for name in signature.parameters if name not in ("self", "env")]
        hint = " Give them as in 'module:Class(name=4)'." if args else ""
        raise UserError(
            f"{subject}: {error}. It takes {', '.join(names) or 'none'}.{hint}"
        ) from None


def _require_fixed_shapes(space: gymnasium.Space) -> None:
    from tfpolicies import specs
    from tfpolicies.environments.selection import keys_of_fixed_shape

    try:
        specs.from_space(space, "observation")
    except TypeError as error:
        if not (kept := keys_of_fixed_shape(space)):
            raise
        flag = shlex.quote(",".join(kept))
        raise UserError(f"{error} To leave it out, pass --observation-keys {flag}") from None
