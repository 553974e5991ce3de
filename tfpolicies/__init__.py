"""Policies for reinforcement learning on TensorFlow, Keras 3 and TensorFlow Probability.

Names load on first use, so importing this package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfpolicies import (
        bijectors,
        distributions,
        heads,
        learners,
        networks,
        optimize,
        serving,
        specs,
        testing,
        values,
    )
    from tfpolicies.policies.actor import ActorPolicy
    from tfpolicies.policies.constant import ConstantPolicy
    from tfpolicies.policies.latent import LatentPolicy
    from tfpolicies.policies.policy import Policy
    from tfpolicies.policies.saving import load, save
    from tfpolicies.policies.smoothed import SmoothedPolicy
    from tfpolicies.policies.uniform import UniformPolicy
    from tfpolicies.replay.pool import ReplayPool
    from tfpolicies.serving.compiled import CompiledPolicy
    from tfpolicies.serving.litert import export_litert
    from tfpolicies.serving.remote import RemotePolicy
    from tfpolicies.serving.saved_model import export
    from tfpolicies.step import Step
    from tfpolicies.tensordict import TensorDict

__version__ = "0.1.0"

__all__ = [
    "ActorPolicy",
    "CompiledPolicy",
    "ConstantPolicy",
    "LatentPolicy",
    "Policy",
    "RemotePolicy",
    "ReplayPool",
    "SmoothedPolicy",
    "Step",
    "TensorDict",
    "UniformPolicy",
    "bijectors",
    "distributions",
    "export",
    "export_litert",
    "heads",
    "learners",
    "load",
    "networks",
    "optimize",
    "save",
    "serving",
    "specs",
    "testing",
    "values",
]

# Every other public name is a submodule.
_HOMES = {
    "ActorPolicy": "policies.actor",
    "CompiledPolicy": "serving.compiled",
    "ConstantPolicy": "policies.constant",
    "LatentPolicy": "policies.latent",
    "Policy": "policies.policy",
    "RemotePolicy": "serving.remote",
    "ReplayPool": "replay.pool",
    "SmoothedPolicy": "policies.smoothed",
    "Step": "step",
    "TensorDict": "tensordict",
    "UniformPolicy": "policies.uniform",
    "export": "serving.saved_model",
    "export_litert": "serving.litert",
    "load": "policies.saving",
    "save": "policies.saving",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
