"""A policy as the actor `Network` of a TF-Agents agent."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tf_agents.distributions import utils as distribution_utils
from tf_agents.networks import Network

from tfpolicies import distributions, tensors
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.distribution import no_autograph
from tfpolicies.interop.tf_agents import pairing
from tfpolicies.interop.tf_agents.bridge import Bridge, Inputs, leaf_distributions
from tfpolicies.interop.tf_agents.storable import Recipe, StorableDistribution
from tfpolicies.interop.tf_agents.tensor_specs import checked_spec, conform
from tfpolicies.networks.model import tf_variables
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.specs import Nest


def as_actor_network(
    policy: ActorPolicy, *, action_spec: Nest = None, name: str | None = None
) -> Network:
    """An `ActorPolicy` as a `Network` that shares its weights, for an agent to train.

    The network returns a distribution for each action leaf, or the actions themselves if all
    heads are `Deterministic`. Its `policy` attribute is the policy. Its `copy()` has equal
    but independent weights. An agent that cannot train it correctly raises `ValueError`
    when it is constructed.

    Args:
        policy: The policy.
        action_spec: The environment's, if its containers or dtypes are not those of
            `as_tensor_spec(policy.action_spec)`.
        name: The network's name.
    """
    pairing.check_policy(policy)
    return _ActorNetwork(Bridge(policy, action_spec), name)


class _ActorNetwork(Network):
    def __init__(self, bridge: Bridge, name: str | None) -> None:
        observation_spec = checked_spec(None, bridge.observation)
        super().__init__(observation_spec, bridge.state_spec, name or "tfpolicies_actor")
        self._bridge = bridge
        self._weights = tf_variables(bridge.policy.variables)  # Tracked for checkpoints.
        self._recipes = [
            Recipe(functools.partial(_example, bridge, index), spec.dtype)
            for index, spec in enumerate(tf.nest.flatten(bridge.action_spec))
        ]
        self._returns_actions = all(
            isinstance(recipe.template, distributions.Deterministic) for recipe in self._recipes
        )
        for variable in bridge.policy.variables:
            if variable.regularizer is not None:
                self.add_loss(functools.partial(_weight_loss, variable))
        self._activity = _ActivityLoss(bridge)
        self.built = True

    @property
    def policy(self) -> ActorPolicy:
        """The policy whose weights this network trains."""
        return self._bridge.policy  # type: ignore[return-value]

    # Keras 3 knows what is frozen; the variables inside it do not.
    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return tf_variables(self.policy.trainable_variables) if self.trainable else []

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        trainable = set(map(id, self.trainable_weights))
        return [each for each in self._weights if id(each) not in trainable]

    @property
    def weights(self) -> list[tf.Variable]:
        return list(self._weights)

    def copy(self, name: str | None = None) -> Network:
        """A network around a copy of the policy."""
        bridge = Bridge(_clone(self.policy), self._bridge.action_spec)
        return _ActorNetwork(bridge, name or self.name)

    def create_variables(self, input_tensor_spec: Nest = None, **kwargs: Any) -> Nest:
        """The output's spec. The inherited way draws a random input, maybe an empty mask."""
        checked_spec(input_tensor_spec, self._bridge.observation)
        pairing.check_agent(self._bridge, [recipe.template for recipe in self._recipes])
        if self._returns_actions:
            return self._bridge.action_spec
        leaves = list(map(_distribution_spec, self._recipes))
        return tf.nest.pack_sequence_as(self._bridge.action_spec, leaves)

    @no_autograph
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        if kwargs.pop("mask", None) is not None:
            raise ValueError(
                "mask: our policies read the mask from the observation. Drop "
                "observation_and_action_constraint_splitter and give the policy a mask_key."
            )
        # Our reader takes any containers and dtypes, and its errors name the leaf.
        leaves, _ = tensors.read(self._bridge.observation, inputs)
        return super().__call__(conform(self.input_tensor_spec, leaves), *args, **kwargs)

    def call(
        self, inputs: Nest, step_type: Any = None, network_state: Nest = (), training: bool = False
    ) -> tuple[Nest, Nest]:
        return self._forward(inputs, step_type, network_state)

    @no_autograph
    def _forward(self, observation: Nest, step_type: Any, state: Nest) -> tuple[Nest, Nest]:
        inputs = self._bridge.read(observation, step_type, state)
        distribution, state = self._bridge.distribution(inputs)
        if self._activity.is_needed:
            self.add_loss(self._activity.compute(inputs))
        leaves = list(map(StorableDistribution, self._recipes, leaf_distributions(distribution)))
        outputs = [leaf.mode() for leaf in leaves] if self._returns_actions else leaves
        return (
            tf.nest.pack_sequence_as(self._bridge.action_spec, outputs),
            conform(self._bridge.state_spec, state),
        )


class _ActivityLoss:
    """The sum of the activity regularisers, from a pass of its own if there are any."""

    def __init__(self, bridge: Bridge) -> None:
        def total(inputs: Inputs) -> tf.Tensor:
            with keras.StatelessScope(collect_losses=True) as scope:
                if inputs.sequence:
                    bridge.policy.unroll(inputs.observation, inputs.state, first=inputs.first)
                else:
                    bridge.policy.distribution(inputs.observation, inputs.state, first=inputs.first)
            return sum(scope.losses, tf.constant(0.0))

        layers = bridge.policy._flatten_layers()
        self.is_needed = any(layer.activity_regularizer is not None for layer in layers)
        # Called eagerly, the policy would replay a graph, which reports no losses.
        self.compute = tf.function(total, autograph=False, reduce_retracing=True)


def _weight_loss(variable: keras.Variable) -> tf.Tensor | None:
    return variable.regularizer(variable.value) if variable.trainable else None


def _example(bridge: Bridge, index: int) -> Distribution:
    """One leaf's distribution for one row that is in range and, as a mask, allows everything."""
    row = bridge.observation.map(lambda s: np.clip(1, s.low, s.high)[None].astype(s.dtype))
    return leaf_distributions(bridge.policy.distribution(row))[index]


def _distribution_spec(recipe: Recipe) -> distribution_utils.DistributionSpecV2:
    example = StorableDistribution(recipe, recipe.template)
    parameters = {
        name: tf.TensorSpec(value.shape[1:], value.dtype) if tf.is_tensor(value) else value
        for name, value in example.parameters.items()
    }
    return distribution_utils.DistributionSpecV2(
        example.event_shape, example.dtype, distribution_utils.Params(type(example), parameters)
    )


def _clone(policy: ActorPolicy) -> ActorPolicy:
    classes = {type(layer).__name__: type(layer) for layer in policy._flatten_layers()}
    try:
        with keras.saving.custom_object_scope(classes):
            clone = type(policy).from_config(policy.get_config())
        clone.set_weights(policy.get_weights())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "copy: the policy cannot be rebuilt from its Keras config. Make a second policy, and "
            f"give its network to the agent as target_actor_network. The cause: {error}"
        ) from error
    return clone
