"""Tools for your own tests: the policy contract, toy environments and a stand-in server."""

from typing import TYPE_CHECKING

from tfpolicies._system import lazy as _lazy

if TYPE_CHECKING:
    from tfpolicies.testing.contract import ContractError, check_head, check_policy
    from tfpolicies.testing.stand_in import StandInServer
    from tfpolicies.testing.toy_tasks import (
        BitFlipEnv,
        CountingEnv,
        GoalTrackingEnv,
        HybridEnv,
        MemoryEnv,
    )

__all__ = [
    "BitFlipEnv",
    "ContractError",
    "CountingEnv",
    "GoalTrackingEnv",
    "HybridEnv",
    "MemoryEnv",
    "StandInServer",
    "check_head",
    "check_policy",
]

# Loaded on first use, so that a worker that needs an environment does not import TensorFlow.
_HOMES = {
    "BitFlipEnv": "toy_tasks",
    "ContractError": "contract",
    "CountingEnv": "toy_tasks",
    "GoalTrackingEnv": "toy_tasks",
    "HybridEnv": "toy_tasks",
    "MemoryEnv": "toy_tasks",
    "StandInServer": "stand_in",
    "check_head": "contract",
    "check_policy": "contract",
}
__getattr__ = _lazy.loader(__name__, _HOMES)


def __dir__() -> list[str]:
    return list(__all__)
