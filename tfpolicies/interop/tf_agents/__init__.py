"""Imports TF-Agents' policies, and lends it ours, with specs, environments and replay."""

from typing import TYPE_CHECKING

from tfpolicies._system import lazy
from tfpolicies.interop.tf_agents import installation

if TYPE_CHECKING:
    from tfpolicies.interop.tf_agents.environment import as_py_environment
    from tfpolicies.interop.tf_agents.importing.live import from_agent
    from tfpolicies.interop.tf_agents.importing.saved import load
    from tfpolicies.interop.tf_agents.network import (
        as_actor_network,
        as_critic_network,
        check_agent,
    )
    from tfpolicies.interop.tf_agents.policy import as_tf_policy
    from tfpolicies.interop.tf_agents.replay import ReplayObserver, replay_fields
    from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec

__all__ = [
    "ReplayObserver",
    "as_actor_network",
    "as_critic_network",
    "as_py_environment",
    "as_tensor_spec",
    "as_tf_policy",
    "check_agent",
    "from_agent",
    "load",
    "replay_fields",
]

_HOMES = {
    "ReplayObserver": "replay",
    "as_actor_network": "network",
    "as_critic_network": "network",
    "as_py_environment": "environment",
    "as_tensor_spec": "tensor_specs",
    "as_tf_policy": "policy",
    "check_agent": "network",
    "from_agent": "importing.live",
    "load": "importing.saved",
    "replay_fields": "replay",
}
_load = lazy.loader(__name__, _HOMES)


def __getattr__(name: str) -> object:
    if name in _HOMES and name != "load":
        installation.check()  # Before TF-Agents is imported, since its own errors name no cure.
    return _load(name)
