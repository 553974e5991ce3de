"""Imports an agent, a policy or a network of TF-Agents from this process."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from tf_agents import policies, trajectories
from tf_agents.agents import TFAgent
from tf_agents.networks import Network
from tf_agents.policies.categorical_q_policy import CategoricalQPolicy
from tf_agents.policies.q_policy import QPolicy
from tf_agents.specs import tensor_spec

from tfpolicies._system import compat, formats
from tfpolicies.interop.tf_agents.importing import building
from tfpolicies.interop.tf_agents.importing.original import LOG_PROB, Original, names
from tfpolicies.interop.tf_agents.network import ActorNetwork
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest


def from_agent(agent: TFAgent | policies.TFPolicy | Network, *, action_spec: Nest = None) -> Policy:
    """A policy of ours with a copy of an agent's actor, and of its observation statistics.

    The result is compared with the original before it is returned.

    Args:
        agent: An agent, its policy, or its actor network or Q-network. Only the first two have
            PPO's statistics, and any `observation_and_action_constraint_splitter`. An export's
            `action` is greedy, unless this is a policy that draws.
        action_spec: For a network that was not made with one, such as a `Sequential`.

    Returns:
        An `ActorPolicy`, or a `QPolicy` for a Q-network, without any epsilon-greedy exploration.

    Raises:
        ValueError: The agent has a part that cannot be matched.
    """
    policy = _acting(agent, action_spec)
    if any(isinstance(each, ActorNetwork) for each in policy.submodules):
        raise TypeError("agent: it trains a policy of tfpolicies already, which needs no import.")
    with formats.reading(f"This {type(agent).__name__}", "cannot be imported", building.reason):
        original = _traced(policy)
        original.draws = False
        if isinstance(agent, policies.TFPolicy):  # Its clients get what it gives, wrappers and all.
            original.draws = None if agent is policy else False
            original.explores = isinstance(agent, policies.EpsilonGreedyPolicy)
            original.info = names("info", agent.info_spec)
        return building.build(original)


def _acting(agent: object, action_spec: Nest) -> policies.TFPolicy:
    """The policy that draws from the network's own distribution."""
    if isinstance(agent, Network):
        action_spec = compat.action_spec_of(agent) if action_spec is None else action_spec
        if action_spec is None or agent.input_tensor_spec is None:
            raise ValueError(
                f"This {type(agent).__name__} does not know its specs. Pass its agent, or else an "
                "action_spec once create_variables has been called."
            )
        action_spec = tensor_spec.from_spec(action_spec)
        time_step = trajectories.time_step_spec(agent.input_tensor_spec)
        gives_tensor = isinstance(agent.create_variables(), tf.TensorSpec)
        if gives_tensor and tree.flatten(action_spec)[0].dtype.is_integer:
            if not hasattr(agent, "output_spec"):  # That of a network of distributions.
                return QPolicy(time_step, action_spec, agent)
        return policies.ActorPolicy(time_step, action_spec, agent)
    policy = agent.policy if isinstance(agent, TFAgent) else agent
    if not isinstance(policy, policies.TFPolicy):
        raise TypeError(
            f"agent: expected an agent, a TFPolicy or a Network of TF-Agents, got "
            f"{type(agent).__name__}. For a PolicySaver directory, call load."
        )
    if action_spec is not None:
        raise ValueError(f"action_spec: a {type(agent).__name__} has its own; drop it.")
    while isinstance(policy, (policies.GreedyPolicy, policies.EpsilonGreedyPolicy)):
        policy = policy.wrapped_policy
    return policy


def _traced(policy: policies.TFPolicy) -> Original:
    """With the inputs and outputs that `PolicySaver` would give it."""
    given = policy.time_step_spec, policy.policy_state_spec
    original = Original(given[0], policy.action_spec, given[1])
    inputs = names("0", given[0]) + names("1", given[1])

    @tf.function
    def act(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
        arguments = tf.nest.pack_sequence_as(given, leaves)
        step = policy.action(*arguments)
        parts = {"action": step.action, "state": step.state}
        with contextlib.suppress(NotImplementedError):
            distributions = policy.distribution(*arguments).action
            score = lambda action, distribution: distribution.log_prob(action)
            parts[LOG_PROB] = tf.nest.map_structure(score, step.action, distributions)
        return {
            k: x
            for root, part in parts.items()
            for k, x in zip(names(root, part), tree.flatten(part))
        }

    specs = [tf.TensorSpec([None, *each.shape], each.dtype) for each in tf.nest.flatten(given)]
    # One call of one function, as in a SavedModel.
    traced: Any = tf.function(lambda *x: act(*x), autograph=False).get_concrete_function(*specs)
    variables = {id(each.handle): each for each in traced.variables}
    original.graph_def = traced.graph.as_graph_def()
    original.weights = {
        inner.op.name: np.asarray(variables.get(id(outer), outer))
        for outer, inner in traced.graph.captures
        if outer.dtype != tf.resource or id(outer) in variables
    }
    original.inputs = dict(zip(inputs, (each.name for each in traced.inputs), strict=False))
    original.outputs = dict(
        zip(sorted(traced.structured_outputs), (x.name for x in traced.outputs))
    )
    original.has_values = isinstance(policy, (QPolicy, CategoricalQPolicy))
    return original
