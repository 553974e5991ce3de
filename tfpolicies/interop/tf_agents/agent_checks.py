"""Refuses the pairs of policy and agent that would run, and learn the wrong thing."""

from __future__ import annotations

import inspect
from typing import NamedTuple

import numpy as np
import tensorflow_probability as tfp
from tf_agents import agents

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.probing import example_distribution
from tfpolicies.specs import Nest
from tfpolicies.values.critics import Critic, DiscreteActionValues

_DETERMINISTIC_AGENTS = (agents.Td3Agent, agents.DdpgAgent)
_STOCHASTIC_AGENTS = (agents.SacAgent, agents.PPOAgent, agents.ReinforceAgent)
_IGNORE_LOSSES = (agents.PPOAgent, *_DETERMINISTIC_AGENTS)
_NORMALIZER_FAULT = (
    "normalize_observations=True keeps the statistics in the agent, so a file or an export would "
    "lack them. Pass normalize_observations=False, build the policy with normalize=True, and call "
    "its update_normalizer after each train."
)


class _Setup(NamedTuple):
    """What matters about an agent, besides its class.

    Attributes:
        action_spec: The actions that it allows, if known.
        single_steps: Whether it trains on single transitions, not on sequences.
        normalizes: Whether it standardises observations itself.
    """

    action_spec: Nest
    single_steps: bool
    normalizes: bool


def check_policy(policy: Policy) -> None:
    """Refuses a policy that no agent can train."""
    require_policy(policy, "policy")
    kind = type(policy).__name__
    if "latent" in policy.info_spec:
        raise TypeError(
            f"policy: agents have no way to hand a {kind} its stored latent, so they would "
            "score actions under another one. Train it with tfpolicies.learners; as_tf_policy "
            "can still act with it."
        )
    if policy.sub_policies:
        raise TypeError(
            f"policy: agents draw actions themselves, which would bypass a {kind}'s own step. "
            "Train as_actor_network(policy.policy) with an off-policy agent, and collect with "
            "as_tf_policy(policy, emit_info=False)."
        )
    if policy.parent_paths:
        raise TypeError(
            "policy: agents draw and score each leaf of an action by itself, which would ignore "
            "depends_on. Train it with tfpolicies.learners; as_tf_policy can still act with it."
        )
    if not policy.variables:
        raise TypeError(
            f"policy: expected an ActorPolicy, or another with weights to train, got a {kind}; "
            "as_tf_policy can act with it."
        )
    refuse_constraints(policy, "policy")


def refuse_constraints(model: Policy | Critic, name: str) -> None:
    """The optimisers of TF-Agents know nothing of Keras 3."""
    for variable in model.trainable_variables:
        if variable.constraint is not None:
            raise ValueError(
                f"{name}: {variable.path} has a Keras 3 constraint, which the optimisers of "
                "TF-Agents would ignore."
            )


def check_critic(agent: agents.TFAgent, critic: Critic, has_losses: bool) -> None:
    """Refuses an agent that would ignore a critic's mask or losses, or rescale its inputs."""
    subject = f"{type(agent).__name__} cannot train this critic"
    if isinstance(critic, DiscreteActionValues) and critic.mask_paths:
        greedy = getattr(agent.policy, "wrapped_policy", agent.policy)
        if greedy.observation_and_action_constraint_splitter is None:
            raise ValueError(
                f"{subject}: it would take illegal actions. Pass observation_and_action_"
                "constraint_splitter=lambda observation: (observation, observation['action_mask'])."
            )
    if getattr(agent.collect_policy, "observation_normalizer", None) is not None:
        raise ValueError(f"{subject}: {_NORMALIZER_FAULT}")
    if reason := _losses_fault(agent, has_losses):
        raise ValueError(f"{subject}: {reason}")


def check_finished_agent(agent: agents.TFAgent, policy: Policy, has_losses: bool) -> None:
    """Checks an agent by its public properties."""
    normalizer = getattr(agent.collect_policy, "observation_normalizer", None)
    setup = _Setup(agent.action_spec, agent.train_sequence_length == 2, normalizer is not None)
    _check(agent, policy, setup, has_losses)


def check_constructing_agent(policy: Policy, has_losses: bool) -> None:
    """As a courtesy, checks the agent whose constructor called the network, if one did.

    An agent tells its network nothing about itself, so its arguments are read from the stack.
    """
    caller = inspect.currentframe()
    for _ in range(2):  # Past this function and `create_variables`.
        caller = caller and caller.f_back
    if caller is None or caller.f_code.co_name != "__init__":
        return
    arguments = dict(caller.f_locals)
    agent, critic = arguments.get("self"), arguments.get("critic_network")
    if isinstance(agent, _DETERMINISTIC_AGENTS + _STOCHASTIC_AGENTS):
        single_steps = critic is not None and not critic.state_spec
        normalizes = bool(arguments.get("normalize_observations"))
        setup = _Setup(arguments.get("action_spec"), single_steps, normalizes)
        _check(agent, policy, setup, has_losses)


def _check(agent: agents.TFAgent, policy: Policy, setup: _Setup, has_losses: bool) -> None:
    reason = (
        _head_fault(agent, policy)
        or _bounds_fault(policy, setup)
        or _memory_fault(agent, policy, setup)
        or (setup.normalizes and _NORMALIZER_FAULT)
        or _losses_fault(agent, has_losses)
    )
    if reason:
        raise ValueError(f"{type(agent).__name__} cannot train this policy: {reason}")


def _head_fault(agent: agents.TFAgent, policy: Policy) -> str | None:
    names = Layout(policy.action_spec, "action").names
    for leaf, name in zip(example_distribution(policy).leaves(), names, strict=True):
        is_point = not leaf.noise_size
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


def _bounds_fault(policy: Policy, setup: _Setup) -> str | None:
    if setup.action_spec is None:
        return None
    action = Layout(policy.action_spec, "action")
    allowed = action.flatten(specs.from_space(setup.action_spec, "action_spec"))
    for ours, theirs, name in zip(action.specs, allowed, action.names, strict=True):
        largest = np.finfo(np.float32).max  # TF-Agents' stand-in for infinity.
        low, high = np.maximum(ours.low, -largest), np.minimum(ours.high, largest)
        if ours.shape != theirs.shape or np.any(low < theirs.low) or np.any(high > theirs.high):
            return f"{name} is {ours}, which does not fit the agent's {theirs}."
    return None


def _memory_fault(agent: agents.TFAgent, policy: Policy, setup: _Setup) -> str | None:
    if isinstance(agent, agents.SacAgent) and policy.has_memory and setup.single_steps:
        return (
            "with a feed-forward critic it trains on single steps, so a recurrent actor would "
            "never have a memory. Use a recurrent critic, such as CriticRnnNetwork."
        )
    return None


def _losses_fault(agent: agents.TFAgent, has_losses: bool) -> str | None:
    if has_losses and isinstance(agent, _IGNORE_LOSSES):
        return (
            "it never reads a network's regularisers and added losses. Remove them, or train "
            "with tfpolicies.learners."
        )
    return None
