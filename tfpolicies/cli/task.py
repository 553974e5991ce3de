"""The environment as flags and `run.json` describe it, and how to make it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import multiprocessing
import shlex
import signal
import threading
import warnings
from typing import TYPE_CHECKING, Any

from absl import flags

from tfpolicies.cli import calls, user_code
from tfpolicies.cli.command import UserError

if TYPE_CHECKING:
    import gymnasium

    from tfpolicies.specs import Nest

# These register their ids only when they are imported. Atari's may also lack the `ALE/`.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "popgym-": "popgym"}
_SECONDS_TO_CLOSE = 10


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment, with all that is done to it.

    Attributes:
        env: A Gymnasium id, `module:Name-v0`, or `module:Class`.
        env_args: Keyword arguments for it.
        wrappers: Texts for `calls.parse`, innermost first.
        observation_keys: The parts of the observation to keep; empty for all.
        imports: Modules to import first.
    """

    env: str
    env_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: list[str] = dataclasses.field(default_factory=list)
    observation_keys: list[str] = dataclasses.field(default_factory=list)
    imports: list[str] = dataclasses.field(default_factory=list)


def define_flags(options: flags.FlagValues, env_help: str = "") -> None:
    """The flags that `given_fields` reads."""
    into = {"flag_values": options}
    env = "A Gymnasium id, or for your own, module:Name-v0 or module:Class."
    flags.DEFINE_string("env", None, f"{env} {env_help}".strip(), **into)
    argument = "NAME=VALUE for the environment's constructor; may be repeated."
    flags.DEFINE_multi_string("env_arg", None, argument, **into)
    wrapper = (
        "module:Class, with any arguments as in 'module:Class(size=4)'; Gymnasium's own need no "
        "module. May be repeated, innermost first."
    )
    flags.DEFINE_multi_string("wrapper", None, wrapper, **into)
    keys = "The parts of the observation to use, as in image,arm/angle. Default: all."
    flags.DEFINE_string("observation_keys", None, keys, **into)
    user_code.define_flag(options)


def given_fields(options: flags.FlagValues) -> dict[str, Any]:
    """The fields of a `Task` that the command line gives."""
    fields = {}
    for field, flag, read in (
        ("env", "env", str.strip),
        ("env_args", "env_arg", calls.keyword_arguments),
        ("wrappers", "wrapper", calls.checked),
        ("observation_keys", "observation_keys", calls.names),
        ("imports", "import", list),
    ):
        try:
            if options[flag].value:
                fields[field] = read(options[flag].value)
        except ValueError as error:
            raise UserError(f"--{flag.replace('_', '-')}: {error}.") from None
    return fields


def make_env(task: Task, *, masked: bool = True, **options: Any) -> gymnasium.Env:
    """The task's environment.

    Args:
        task: What to make.
        masked: Whether to move an action mask, if it has one, into the observation.
        **options: More arguments for the environment, such as `render_mode`.
    """
    from tfpolicies import specs
    from tfpolicies.environments.mask_wrapper import ActionMaskWrapper, offers_mask
    from tfpolicies.environments.selection import SelectObservation

    user_code.import_all(task.imports)
    env = _make_plain(task.env, {**task.env_args, **options})
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lambda: env.close())
        for text in task.wrappers:
            env = _wrap(env, text)
        if task.observation_keys:
            env = SelectObservation(env, task.observation_keys, "--observation-keys")
        _require_fixed_shapes(env.observation_space)
        specs.from_space(env.action_space, "action")
        env = ActionMaskWrapper(env) if masked and offers_mask(env) else env
        on_failure.pop_all()
    return env


def takes_mask(observation_spec: Nest) -> bool:
    """Whether a policy that observes this wants the environment's mask moved into it."""
    from tfpolicies._core.layout import MASK_KEY

    return isinstance(observation_spec, dict) and MASK_KEY in observation_spec


def make_processes(task: Task, count: int, masked: bool = True) -> gymnasium.vector.AsyncVectorEnv:
    """`count` of the task's environments, each in a process of its own."""
    from gymnasium import vector

    # TensorFlow does not survive a fork. Resetting by request keeps each last observation intact.
    return vector.AsyncVectorEnv(
        [functools.partial(_make_for_worker, task, masked)] * count,
        context="spawn",
        daemon=False,  # A simulator may start processes of its own.
        autoreset_mode=vector.AutoresetMode.DISABLED,
    )


def close_processes(envs: gymnasium.vector.AsyncVectorEnv) -> None:
    """Closes the environments, and kills any that take too long: they ignore SIGTERM."""

    def kill() -> None:
        for process in envs.processes:
            process.kill()

    timer = threading.Timer(_SECONDS_TO_CLOSE, kill)
    timer.start()
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # One has already died.
            envs.close()
    finally:
        timer.cancel()
        kill()


def _make_for_worker(task: Task, masked: bool) -> gymnasium.Env:
    if multiprocessing.parent_process() is not None:
        # A stop reaches the whole group, and the learner still needs us to end its rollout.
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
    return make_env(task, masked=masked)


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

    with contextlib.suppress(gymnasium.error.UnregisteredEnv):
        return gymnasium.make(env_id, **arguments)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(_package_of(env_id) or "ale_py")
    return gymnasium.make(env_id, **arguments)


def _package_of(env_id: str) -> str | None:
    return next((name for start, name in _PACKAGES.items() if env_id.startswith(start)), None)


def _wrap(env: gymnasium.Env, text: str) -> gymnasium.Env:
    import gymnasium

    from tfpolicies.environments.gym_api import require_env

    call = calls.parse(text)
    module = call.module or "gymnasium.wrappers"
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
