"""Refuses the pairs of policy and agent that would run, and learn the wrong thing."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_probability as tfp
from tf_agents import agents

from tfpolicies import distributions, specs
from tfpolicies.distributions import Distribution
from tfpolicies.interop.tf_agents.bridge import Bridge
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.smoothed import SmoothedPolicy

_DETERMINISTIC_AGENTS = (agents.Td3Agent, agents.DdpgAgent)
_STOCHASTIC_AGENTS = (agents.SacAgent, agents.PPOAgent, agents.ReinforceAgent)


def check_policy(policy: Policy) -> None:
    """Refuses a policy that no agent can train."""
    require_policy(policy, "policy")
    if isinstance(policy, SmoothedPolicy):
        raise TypeError(
            "policy: agents draw actions themselves, which would bypass a SmoothedPolicy's "
            "noise. Train as_actor_network(policy.policy) with an off-policy agent, and collect "
            "with as_tf_policy(policy, emit_info=False)."
        )
    if isinstance(policy, LatentPolicy):
        raise TypeError(
            "policy: agents have no way to hand a LatentPolicy its stored latent, so they would "
            "score actions under another one. Train it with tfpolicies.learners; as_tf_policy "
            "can still act with it."
        )
    if not isinstance(policy, ActorPolicy):
        raise TypeError(
            f"policy: expected an ActorPolicy to train, got a {type(policy).__name__}; "
            "as_tf_policy can act with it."
        )
    for variable in policy.trainable_variables:
        if variable.constraint is not None:
            raise ValueError(
                f"policy: {variable.path} has a Keras 3 constraint, which the optimisers of "
                "TF-Agents would ignore."
            )


def check_agent(bridge: Bridge, leaves: Sequence[Distribution]) -> None:
    """Checks the agent that is being constructed around the network, if there is one.

    An agent tells its network nothing about itself, and these faults leave no trace in the
    tensors. So its arguments are read from its constructor, which is among our callers.
    """
    caller = inspect.currentframe()
    for _ in range(2):  # Past this function and `create_variables`.
        caller = caller and caller.f_back
    if caller is None or caller.f_code.co_name != "__init__":
        return
    arguments = dict(caller.f_locals)
    agent = arguments.get("self")
    if not isinstance(agent, _DETERMINISTIC_AGENTS + _STOCHASTIC_AGENTS):
        return
    reason = (
        _head_fault(agent, bridge, leaves)
        or _bounds_fault(bridge, arguments)
        or _memory_fault(agent, bridge, arguments)
        or _normalizer_fault(bridge, arguments)
    )
    if reason:
        raise ValueError(f"{type(agent).__name__} cannot train this policy: {reason}")
    if arguments.get("normalize_observations"):
        warnings.warn(
            "With normalize_observations=True the statistics live in the agent, so the policy "
            "acts correctly only through agent.policy, and not once it is saved or exported by "
            "tfpolicies. To export it, pass normalize_observations=False.",
            stacklevel=3,
        )


def _head_fault(agent: Any, bridge: Bridge, leaves: Sequence[Distribution]) -> str | None:
    for leaf, name in zip(leaves, bridge.action.names, strict=True):
        is_point = isinstance(leaf, distributions.Deterministic)
        smooth = leaf.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        if not leaf.spec.size:
            continue
        if isinstance(agent, _DETERMINISTIC_AGENTS) and not is_point:
            return f"it needs head=heads.Deterministic(), but {name} is a {leaf.name}."
        if isinstance(agent, _STOCHASTIC_AGENTS) and is_point:
            return f"it needs a density, but {name} has a Deterministic head; use Td3Agent."
        if isinstance(agent, agents.SacAgent) and not smooth:
            return (
                f"it differentiates through samples, which is wrong for {name}, a {leaf.name}. "
                "Use a squashed Gaussian, Flow or Beta head, or a PPO agent."
            )
    return None


def _bounds_fault(bridge: Bridge, arguments: Mapping[str, Any]) -> str | None:
    if "action_spec" not in arguments:
        return None
    allowed = bridge.action.flatten(specs.from_space(arguments["action_spec"], "action_spec"))
    for ours, theirs, name in zip(bridge.action.specs, allowed, bridge.action.names, strict=True):
        largest = np.finfo(np.float32).max  # TF-Agents' stand-in for infinity.
        low, high = np.maximum(ours.low, -largest), np.minimum(ours.high, largest)
        if ours.shape != theirs.shape or np.any(low < theirs.low) or np.any(high > theirs.high):
            return f"{name} is {ours}, which does not fit the agent's {theirs}."
    return None


def _memory_fault(agent: Any, bridge: Bridge, arguments: Mapping[str, Any]) -> str | None:
    critic = arguments.get("critic_network")
    if isinstance(agent, agents.SacAgent) and bridge.stateful and critic and not critic.state_spec:
        return (
            "with a feed-forward critic it trains on single steps, so a recurrent actor would "
            "never have a memory. Use a recurrent critic, such as CriticRnnNetwork."
        )
    return None


def _normalizer_fault(bridge: Bridge, arguments: Mapping[str, Any]) -> str | None:
    if not arguments.get("normalize_observations"):
        return None
    layout = bridge.observation
    for spec, path, name in zip(layout.specs, layout.paths, layout.names, strict=True):
        if path in bridge.mask_paths or not spec.is_continuous:
            return (
                f"normalize_observations=True would standardise {name} too, which destroys "
                "masks, categories and pixels. Pass normalize_observations=False."
            )
    return None
