"""Tools for your own tests: the policy contract, toy environments and a stand-in server."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfpolicies.testing.contract import ContractError, check_head, check_policy
    from tfpolicies.testing.environments import CountingEnv, GoalTrackingEnv, MemoryEnv
    from tfpolicies.testing.stand_in import StandInServer

__all__ = [
    "ContractError",
    "CountingEnv",
    "GoalTrackingEnv",
    "MemoryEnv",
    "StandInServer",
    "check_head",
    "check_policy",
]

# Loaded on first use, so that a worker that needs an environment does not import TensorFlow.
_HOMES = {
    "ContractError": "contract",
    "CountingEnv": "environments",
    "GoalTrackingEnv": "environments",
    "MemoryEnv": "environments",
    "StandInServer": "stand_in",
    "check_head": "contract",
    "check_policy": "contract",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
