"""Our policies as TF-Agents policies and networks, with specs, environments and replay."""

from tfpolicies.interop.tf_agents import installation

installation.check()  # Before TF-Agents is imported, since its own errors name no cure.

from tfpolicies.interop.tf_agents.environment import as_py_environment  # noqa: E402
from tfpolicies.interop.tf_agents.network import (  # noqa: E402
    as_actor_network,
    as_critic_network,
    check_agent,
)
from tfpolicies.interop.tf_agents.policy import as_tf_policy  # noqa: E402
from tfpolicies.interop.tf_agents.replay import ReplayObserver, replay_fields  # noqa: E402
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec  # noqa: E402

__all__ = [
    "ReplayObserver",
    "as_actor_network",
    "as_critic_network",
    "as_py_environment",
    "as_tensor_spec",
    "as_tf_policy",
    "check_agent",
    "replay_fields",
]
