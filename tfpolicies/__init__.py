"""Policies for reinforcement learning on TensorFlow, Keras 3 and TensorFlow Probability.

Names load on first use, so importing this package does not import TensorFlow.
"""

from typing import TYPE_CHECKING

from tfpolicies._system import lazy as _lazy

if TYPE_CHECKING:
    from tfpolicies import (
        bijectors,
        distributions,
        heads,
        learners,
        networks,
        offline,
        optimize,
        serving,
        specs,
        testing,
        values,
    )
    from tfpolicies._core.rows import Rows
    from tfpolicies.policies.actor import ActorPolicy
    from tfpolicies.policies.chunked import ChunkedPolicy
    from tfpolicies.policies.constant import ConstantPolicy
    from tfpolicies.policies.exploring import ExploringPolicy
    from tfpolicies.policies.files.saving import load, save
    from tfpolicies.policies.history import HistoryPolicy
    from tfpolicies.policies.latent import LatentPolicy
    from tfpolicies.policies.policy import Policy
    from tfpolicies.policies.q_policy import QPolicy
    from tfpolicies.policies.smoothed import SmoothedPolicy
    from tfpolicies.policies.uniform import UniformPolicy
    from tfpolicies.policies.wrapper import PolicyWrapper
    from tfpolicies.replay.hindsight import Hindsight
    from tfpolicies.replay.pool import ReplayPool
    from tfpolicies.runtimes.compiled import CompiledPolicy
    from tfpolicies.runtimes.litert.writing import export_litert
    from tfpolicies.runtimes.onnx_file import export_onnx
    from tfpolicies.runtimes.saved_model.writing import export
    from tfpolicies.serving.remote import RemotePolicy
    from tfpolicies.step import Actor, Step
    from tfpolicies.tensordict import TensorDict

__version__ = "0.3.0"

__all__ = [
    "Actor",
    "ActorPolicy",
    "ChunkedPolicy",
    "CompiledPolicy",
    "ConstantPolicy",
    "ExploringPolicy",
    "Hindsight",
    "HistoryPolicy",
    "LatentPolicy",
    "Policy",
    "PolicyWrapper",
    "QPolicy",
    "RemotePolicy",
    "ReplayPool",
    "Rows",
    "SmoothedPolicy",
    "Step",
    "TensorDict",
    "UniformPolicy",
    "bijectors",
    "distributions",
    "export",
    "export_litert",
    "export_onnx",
    "heads",
    "learners",
    "load",
    "networks",
    "offline",
    "optimize",
    "save",
    "serving",
    "specs",
    "testing",
    "values",
]

# Every other public name is a submodule.
_HOMES = {
    "Actor": "step",
    "ActorPolicy": "policies.actor",
    "ChunkedPolicy": "policies.chunked",
    "CompiledPolicy": "runtimes.compiled",
    "ConstantPolicy": "policies.constant",
    "ExploringPolicy": "policies.exploring",
    "Hindsight": "replay.hindsight",
    "HistoryPolicy": "policies.history",
    "LatentPolicy": "policies.latent",
    "Policy": "policies.policy",
    "PolicyWrapper": "policies.wrapper",
    "QPolicy": "policies.q_policy",
    "RemotePolicy": "serving.remote",
    "ReplayPool": "replay.pool",
    "Rows": "_core.rows",
    "SmoothedPolicy": "policies.smoothed",
    "Step": "step",
    "TensorDict": "tensordict",
    "UniformPolicy": "policies.uniform",
    "export": "runtimes.saved_model.writing",
    "export_litert": "runtimes.litert.writing",
    "export_onnx": "runtimes.onnx_file",
    "load": "policies.files.saving",
    "save": "policies.files.saving",
}
__getattr__ = _lazy.loader(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
