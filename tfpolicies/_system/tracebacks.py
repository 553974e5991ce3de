"""Tells an error in an environment's own code from one of ours, which may be of the same class."""

import traceback

_MAKER = "gymnasium.envs.registration"
# These only pass calls on, or check them.
_GO_BETWEENS = (
    _MAKER,
    "gymnasium.core",
    "gymnasium.spaces.",
    "gymnasium.utils.",
    "gymnasium.wrappers.",
    "importlib",
    "numpy",
    "tfpolicies._core.",
    "tfpolicies.environments.",
    "tfpolicies.specs",
)


class RemoteEnvironmentError(Exception):
    """The cause of an error that an environment raised in another process, with its traceback."""


def in_environment(error: BaseException) -> bool:
    """Whether it, or what caused it, came from making or calling an environment."""
    if isinstance(error, RemoteEnvironmentError):
        return True
    inside = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        inside = inside or module == _MAKER or _is_env(frame.f_locals.get("self"))
        if inside and not module.startswith(_GO_BETWEENS):
            return True
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return cause is not None and in_environment(cause)


def _is_env(value: object) -> bool:
    """By name, so that neither Gymnasium nor `gym` is imported."""
    return any(base.__name__ in ("Env", "VectorEnv") for base in type(value).__mro__)
