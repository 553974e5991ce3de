"""Refuses the pairs of policy and agent that would run, and learn the wrong thing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow_probability as tfp
from tf_agents import agents

from tfpolicies import specs
from tfpolicies._core import training
from tfpolicies._core.models import Model
from tfpolicies._system import compat
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest
from tfpolicies.values.critics import Critic, DiscreteActionValues

_DETERMINISTIC_AGENTS = (agents.Td3Agent, agents.DdpgAgent)
_STOCHASTIC_AGENTS = (agents.SacAgent, agents.PPOAgent, agents.ReinforceAgent)
_IGNORE_LOSSES = (agents.PPOAgent, *_DETERMINISTIC_AGENTS)


def check_policy(policy: Policy) -> None:
    """Refuses a policy that no agent can train."""
    require_policy(policy, "policy")
    kind = type(policy).__name__
    if policy.traits().has_latent:
        raise TypeError(
            f"policy: agents have no way to hand a {kind} its stored latent, so they would "
            "score actions under another one. Train as_actor_network(policy.encoder) in "
            "as_py_environment(env, latent_policy=policy), or all of it with tfpolicies.learners."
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


def refuse_constraints(model: Model, name: str) -> None:
    """The optimisers of TF-Agents know nothing of Keras 3."""
    for variable in model.trainable_variables:
        if variable.constraint is not None:
            raise ValueError(
                f"{name}: {variable.path} has a Keras 3 constraint, which the optimisers of "
                "TF-Agents would ignore."
            )


def refuse_training_mode(model: Model, run: Callable[[], object]) -> None:
    """A network always runs in inference mode, where dropout and batch statistics do nothing."""
    with training.dry_run(model) as changed:
        run()
    changing = set(map(id, changed))
    for layer in compat.all_layers(model):
        is_leaf = not compat.held_layers(layer)
        if is_leaf and layer.trainable and changing & set(map(id, layer.variables)):
            raise ValueError(
                f"Under TF-Agents {layer.name} would never run in training mode, so it would do "
                "nothing. Remove it, freeze it, or train with tfpolicies.learners."
            )


def check_actor(agent: agents.TFAgent, policy: Policy, has_losses: bool) -> None:
    """Checks a finished agent by its public properties."""
    _refuse(
        agent, "policy",
        *_policy_faults(agent, policy, agent.action_spec, agent.train_sequence_length == 2),
        *_model_faults(agent, _normalizes(agent), has_losses),
    )  # fmt: skip


def check_constructing_agent(policy: Policy, has_losses: bool) -> None:
    """As a courtesy, checks the agent whose constructor called the network, if one did.

    An agent tells its network nothing about itself, so its arguments are read from the stack.
    """
    caller = inspect.currentframe()
    for _ in range(2):  # Past this function and `create_variables`.
        caller = caller and caller.f_back
    arguments = dict(caller.f_locals) if caller and caller.f_code.co_name == "__init__" else {}
    agent, critic = arguments.get("self"), arguments.get("critic_network")
    if isinstance(agent, _DETERMINISTIC_AGENTS + _STOCHASTIC_AGENTS):
        single_steps = critic is not None and not critic.state_spec
        _refuse(
            agent, "policy",
            *_policy_faults(agent, policy, arguments.get("action_spec"), single_steps),
            *_model_faults(agent, bool(arguments.get("normalize_observations")), has_losses),
        )  # fmt: skip


def check_critic(agent: agents.TFAgent, critic: Critic, has_losses: bool) -> None:
    """Refuses an agent that would ignore a critic's mask or losses, or rescale its inputs."""
    if isinstance(critic, DiscreteActionValues) and critic.mask_paths:
        greedy = getattr(agent.policy, "wrapped_policy", agent.policy)
        if greedy.observation_and_action_constraint_splitter is None:
            _refuse(
                agent,
                "critic",
                "it would take illegal actions. Pass observation_and_action_constraint_splitter="
                "lambda observation: (observation, observation['action_mask']).",
            )
    _refuse(agent, "critic", *_model_faults(agent, _normalizes(agent), has_losses))


def _refuse(agent: agents.TFAgent, kind: str, *faults: str) -> None:
    if faults:
        raise ValueError(f"{type(agent).__name__} cannot train this {kind}: {faults[0]}")


def _normalizes(agent: agents.TFAgent) -> bool:
    return getattr(agent.collect_policy, "observation_normalizer", None) is not None


def _policy_faults(
    agent: agents.TFAgent, policy: Policy, action_spec: Nest, single_steps: bool
) -> Iterator[str]:
    """`action_spec` is the agent's, if known; `single_steps` that it trains on no sequences."""
    action = policy.caller.spaces["action"]
    for leaf, name in zip(policy.traits().example.leaves(), action.names, strict=True):
        is_smooth = leaf.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        if not leaf.spec.size:
            continue
        if isinstance(agent, _DETERMINISTIC_AGENTS) and leaf.noise_size:
            yield f"it needs head=heads.Deterministic(), but {name} is a {leaf.name}."
        if isinstance(agent, _STOCHASTIC_AGENTS) and not leaf.noise_size:
            yield f"it needs a density, but {name} has a Deterministic head; use Td3Agent."
        if isinstance(agent, agents.SacAgent) and not is_smooth:
            yield (
                f"it differentiates through samples, which is wrong for {name}, a {leaf.name}. "
                "Use a squashed Gaussian, Flow or Beta head, or a PPO agent."
            )
    allowed = action.nest if action_spec is None else specs.from_space(action_spec, "action_spec")
    for ours, theirs, name in zip(action.specs, action.flatten(allowed), action.names, strict=True):
        largest = np.finfo(np.float32).max  # TF-Agents' stand-in for infinity.
        low, high = np.maximum(ours.low, -largest), np.minimum(ours.high, largest)
        if ours.shape != theirs.shape or np.any(low < theirs.low) or np.any(high > theirs.high):
            yield f"{name} is {ours}, which does not fit the agent's {theirs}."
    if isinstance(agent, agents.SacAgent) and policy.has_memory and single_steps:
        yield (
            "with a feed-forward critic it trains on single steps, so a recurrent actor would "
            "never have a memory. Use a recurrent critic, such as CriticRnnNetwork."
        )


def _model_faults(agent: agents.TFAgent, normalizes: bool, has_losses: bool) -> Iterator[str]:
    if normalizes:
        yield (
            "normalize_observations=True keeps the statistics in the agent, so a file or an export "
            "would lack them. Pass normalize_observations=False, build the policy with "
            "normalize=True, and call its update_normalizer after each train."
        )
    if has_losses and isinstance(agent, _IGNORE_LOSSES):
        yield (
            "it never reads a network's regularisers and added losses. Remove them, or train "
            "with tfpolicies.learners."
        )
