"""A policy as the actor `Network` of a TF-Agents agent."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
import tree
from tf_agents.agents import TFAgent
from tf_agents.distributions import utils as distribution_utils
from tf_agents.networks import Network

from tfpolicies import distributions
from tfpolicies._core.graphs import no_autograph
from tfpolicies._core.layers import clone
from tfpolicies.distributions import Distribution
from tfpolicies.interop.tf_agents import agent_checks
from tfpolicies.interop.tf_agents.bridge import Bridge, Inputs
from tfpolicies.interop.tf_agents.critic import CriticNetwork
from tfpolicies.interop.tf_agents.shared_weights import SharedWeights, refuse_constraints
from tfpolicies.interop.tf_agents.storable import Recipe, StorableDistribution
from tfpolicies.interop.tf_agents.tensor_specs import checked_spec
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest


def as_actor_network(
    policy: Policy, *, action_spec: Nest = None, name: str | None = None
) -> Network:
    """A policy as a `Network` that shares its weights, for an agent to train.

    The network returns a distribution for each action leaf, or the actions themselves if all
    heads are `Deterministic`. Its `policy` attribute is the policy. Its `copy()` has equal
    but independent weights. Pass the agent to `check_agent` once it is made.

    Args:
        policy: The policy.
        action_spec: The environment's, if its containers or dtypes are not those of
            `as_tensor_spec(policy.action_spec)`.
        name: The network's name.
    """
    agent_checks.check_policy(policy)
    refuse_constraints(policy, "policy")
    return ActorNetwork(Bridge(policy, action_spec), name)


def check_agent(agent: TFAgent) -> None:
    """Refuses an agent that would run with our policy and learn the wrong thing.

    An agent's constructor usually makes the same checks, but only by looking at the call
    stack, which a subclass or another release of TF-Agents can defeat. This call always works.

    Args:
        agent: An agent with a network from `as_actor_network` or `as_critic_network`.

    Raises:
        ValueError: The heads, the bounds, the critic's memory or `normalize_observations` do
            not fit the agent; it would ignore a mask or a regulariser; or it has no network of
            ours.
    """
    if not isinstance(agent, TFAgent):
        raise TypeError(f"agent: expected a TF-Agents agent, got {type(agent).__name__}.")
    networks = [each for each in agent.submodules if isinstance(each, ActorNetwork)]
    critics = [each for each in agent.submodules if isinstance(each, CriticNetwork)]
    if not networks and not critics:
        raise ValueError(
            f"agent: this {type(agent).__name__} has no network of as_actor_network or "
            "as_critic_network."
        )
    if networks:
        agent_checks.check_actor(agent, networks[0].policy, networks[0].has_losses)
    if critics:
        agent_checks.check_critic(agent, critics[0].critic, critics[0].has_losses)


class ActorNetwork(SharedWeights):
    """What `as_actor_network` returns."""

    def __init__(self, bridge: Bridge, name: str | None) -> None:
        super().__init__(bridge.policy, bridge.read, _run, name or "tfpolicies_actor")
        self._bridge = bridge
        self._recipes = [
            Recipe(functools.partial(_example, bridge.policy, index), spec.dtype)
            for index, spec in enumerate(tree.flatten(bridge.action_spec))
        ]
        self._returns_actions = all(
            isinstance(recipe.template, distributions.Deterministic) for recipe in self._recipes
        )

    @property
    def policy(self) -> Policy:
        """The policy whose weights this network trains."""
        return self._bridge.policy

    def copy(self, name: str | None = None) -> Network:
        """A network around a copy of the policy."""
        bridge = Bridge(clone(self.policy), self._bridge.action_spec)
        return ActorNetwork(bridge, name or self.name)

    def create_variables(self, input_tensor_spec: Nest = None, **kwargs: Any) -> Nest:
        """The output's spec. The inherited way draws a random input, maybe an empty mask."""
        checked_spec(input_tensor_spec, self._bridge.observation)
        agent_checks.check_constructing_agent(self.policy, self.has_losses)
        if self._returns_actions:
            return self._bridge.action_spec
        leaves = list(map(_distribution_spec, self._recipes))
        return tree.unflatten_as(self._bridge.action_spec, leaves)

    @no_autograph
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        if kwargs.pop("mask", None) is not None:
            raise ValueError(
                "mask: our policies read the mask from the observation. Drop "
                "observation_and_action_constraint_splitter and give the policy a mask_key."
            )
        return super().__call__(inputs, *args, **kwargs)

    def _outputs(self, inputs: Inputs) -> tuple[Nest, Nest]:
        distribution, state = self._bridge.distribution(inputs)
        leaves = list(map(StorableDistribution, self._recipes, distribution.leaves()))
        outputs = [leaf.mode() for leaf in leaves] if self._returns_actions else leaves
        return tree.unflatten_as(self._bridge.action_spec, outputs), state


def _run(policy: Policy, inputs: Inputs) -> None:
    method = policy.unroll if inputs.sequence else policy.distribution
    method(inputs.observation, inputs.state, first=inputs.first)


def _example(policy: Policy, index: int) -> Distribution:
    """One action leaf's distribution for one valid row, under the weights as they are now."""
    return policy.pure_distribution(policy.traits().example_rows)[0].leaves()[index]


def _distribution_spec(recipe: Recipe) -> distribution_utils.DistributionSpecV2:
    example = StorableDistribution(recipe, recipe.template)
    parameters = {
        name: tf.TensorSpec(value.shape[1:], value.dtype) if tf.is_tensor(value) else value
        for name, value in example.parameters.items()
    }
    return distribution_utils.DistributionSpecV2(
        example.event_shape, example.dtype, distribution_utils.Params(type(example), parameters)
    )
