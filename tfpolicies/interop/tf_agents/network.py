"""Our policies and critics as the `Network`s of a TF-Agents agent, which share their weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import tree
from tf_agents.agents import TFAgent
from tf_agents.distributions import utils as distribution_utils
from tf_agents.networks import Network

from tfpolicies import distributions
from tfpolicies._core import calls, choices, training
from tfpolicies._core.calls import no_autograph
from tfpolicies._core.layers import clone, tf_variables
from tfpolicies._core.layout import Layout
from tfpolicies._core.models import Model
from tfpolicies._system.compat import StrictRestore
from tfpolicies.distributions import Distribution
from tfpolicies.interop.tf_agents import agent_checks
from tfpolicies.interop.tf_agents.bridge import Bridge, Inputs, Reader
from tfpolicies.interop.tf_agents.storable import Family, StorableDistribution
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec, conform
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest
from tfpolicies.values import ActionValue, DiscreteActionValues, StateValue

AnyCritic = ActionValue | DiscreteActionValues | StateValue


def as_actor_network(
    policy: Policy, *, action_spec: Nest = None, name: str | None = None
) -> Network:
    """A policy as a `Network` that shares its weights, for an agent to train.

    The network returns a distribution for each action leaf, or the actions themselves if all
    heads are `Deterministic`. Its `policy` attribute is the policy. Its `copy()` has equal
    but independent weights. Pass the agent to `check_agent` once it is made.

    It runs in inference mode, so dropout and batch statistics must be frozen, and it takes no
    constraints. Its `losses` are Keras's regularisers and `add_loss`. A fresh sample scores
    exactly, and a stored action on a bound finitely. A mask may be empty on a LAST step.

    Args:
        policy: The policy.
        action_spec: The environment's, if its containers or dtypes are not those of
            `as_tensor_spec(policy.action_spec)`.
        name: The network's name.
    """
    agent_checks.check_policy(policy)
    agent_checks.refuse_constraints(policy, "policy")
    return ActorNetwork(Bridge(policy, action_spec), name)


def as_critic_network(critic: AnyCritic, *, name: str | None = None) -> Network:
    """A critic as a `Network` that shares its weights, for an agent to train.

    Its `critic` attribute is the critic. Its `copy()` has fresh weights, as a twin critic needs;
    an agent's `initialize()` gives its target networks their values. To scale the twin's
    observations too, pass a `critic_network_2` of your own, and call `update_normalizer` on both.

    Args:
        critic: An `ActionValue` as a `critic_network`, a `DiscreteActionValues` as a `q_network`,
            or a `StateValue` as a `value_net`.
        name: The network's name.
    """
    if not isinstance(critic, AnyCritic):
        hint = " Pass its `critic`." if hasattr(critic, "critic") else ""
        raise TypeError(
            f"critic: expected one of tfpolicies.values, got {type(critic).__name__}.{hint}"
        )
    agent_checks.refuse_constraints(critic, "critic")
    return CriticNetwork(critic, name or "tfpolicies_critic")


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


class SharedWeights(StrictRestore, Network):
    """A `Network` whose weights and losses are those of a Keras 3 model.

    Args:
        model: The policy or critic.
        read: Checks its calls.
        run: `run(model, inputs)` passes once through each of its layers.
        name: The network's name.
    """

    def __init__(
        self, model: Model, read: Reader, run: Callable[[Any, Inputs], object], name: str
    ) -> None:
        state_spec = as_tensor_spec(model.state_spec, "state")
        super().__init__(checked_spec(None, read.layout), state_spec, name)
        # Checkpoints and SavedModels must track the variables alone, so a function hides the model.
        self._model, self._read = lambda: model, read
        self._weights = tf_variables(model.variables)
        for variable in model.variables:
            if variable.regularizer is not None:
                self.add_loss(functools.partial(_weight_loss, variable))
        self._activity = _ActivityLoss(model, run, read.example())
        self.built = True

    @property
    def has_losses(self) -> bool:
        """Whether the model has anything to add to an agent's loss."""
        variables = self._model().trainable_variables
        return self._activity.is_needed or any(each.regularizer is not None for each in variables)

    # Keras 3 knows what is frozen; the variables inside it do not.
    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return tf_variables(self._model().trainable_variables) if self.trainable else []

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        trainable = set(map(id, self.trainable_weights))
        return [each for each in self._weights if id(each) not in trainable]

    @property
    def weights(self) -> list[tf.Variable]:
        return list(self._weights)

    @no_autograph
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        # Our reader takes any containers and dtypes, and its errors name the leaf.
        leaves, _ = calls.read_leaves(self._read.layout, inputs)
        return super().__call__(conform(self.input_tensor_spec, leaves), *args, **kwargs)

    def call(
        self,
        inputs: Nest,
        step_type: tf.Tensor | None = None,
        network_state: Nest = (),
        training: bool = False,
    ) -> tuple[Nest, Nest]:
        return self._forward(inputs, step_type, network_state)

    @no_autograph
    def _forward(self, given: Nest, step_type: tf.Tensor | None, state: Nest) -> tuple[Nest, Nest]:
        inputs = self._read(given, step_type, state)
        if self._activity.is_needed:
            self.add_loss(self._activity.compute(inputs))
        outputs, state = self._outputs(inputs)
        return outputs, conform(self.state_spec, state)

    def _outputs(self, inputs: Inputs) -> tuple[Nest, Nest]:
        """What the network returns, and the next state."""
        raise NotImplementedError


class ActorNetwork(SharedWeights):
    """What `as_actor_network` returns."""

    def __init__(self, bridge: Bridge, name: str | None) -> None:
        super().__init__(bridge.policy, bridge.read, _run, name or "tfpolicies_actor")
        self._bridge = bridge
        self._families = [
            Family(functools.partial(_example, bridge.policy, index), spec.dtype)
            for index, spec in enumerate(tree.flatten(bridge.action_spec))
        ]
        self._returns_actions = all(
            isinstance(family.template, distributions.Deterministic) for family in self._families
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
        leaves = list(map(_distribution_spec, self._families))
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
        leaves = list(map(StorableDistribution, self._families, distribution.leaves()))
        outputs = [leaf.mode() for leaf in leaves] if self._returns_actions else leaves
        return tree.unflatten_as(self._bridge.action_spec, outputs), state


class CriticNetwork(SharedWeights):
    """What `as_critic_network` returns."""

    def __init__(self, critic: AnyCritic, name: str) -> None:
        if isinstance(critic, DiscreteActionValues) and getattr(critic.action_spec, "shape", True):
            raise ValueError(
                f"critic: a q_network has one Discrete action, got {critic.action_spec}."
            )
        spec = critic.observation_spec
        spec = (spec, critic.action_spec) if isinstance(critic, ActionValue) else spec
        layout = Layout(spec, f"the inputs of this {type(critic).__name__}")
        masks = critic.mask_paths if isinstance(critic, DiscreteActionValues) else ()
        super().__init__(critic, Reader(layout, critic.state_spec != (), masks, {}), _values, name)

    @property
    def critic(self) -> AnyCritic:
        """The critic whose weights this network trains."""
        return self._model()

    def copy(self, name: str | None = None) -> Network:
        """A network around a copy of the critic, with fresh trainable weights."""
        return CriticNetwork(clone(self.critic, reinitialize=True), name or self.name)

    def create_variables(self, input_tensor_spec: Nest = None, **kwargs: Any) -> tf.TensorSpec:
        """The output's spec. The inherited way draws a random input, maybe an empty mask."""
        checked_spec(input_tensor_spec, self._read.layout, "critic")
        is_discrete = isinstance(self.critic, DiscreteActionValues)
        return tf.TensorSpec([int(choices.counts(self.critic.action_spec))] if is_discrete else [])

    def _outputs(self, inputs: Inputs) -> tuple[tf.Tensor, Nest]:
        return _values(self.critic, inputs)


class _ActivityLoss:
    """The losses that a model's layers add, from a pass of its own if there are any."""

    def __init__(self, model: Model, run: Callable[[Any, Inputs], object], example: Inputs) -> None:
        def total(inputs: Inputs) -> tf.Tensor:
            with keras.StatelessScope(collect_losses=True) as scope:
                run(model, inputs)
            return sum(scope.losses, tf.constant(0.0))

        agent_checks.refuse_training_mode(model, lambda: run(model, example))
        with training.training_pass() as losses:
            run(model, example)
        self.is_needed = bool(losses)
        # Called eagerly, the model would replay a graph, which reports no losses.
        self.compute = tf.function(total, autograph=False, reduce_retracing=True)


def _weight_loss(variable: keras.Variable) -> tf.Tensor | None:
    return variable.regularizer(variable.value) if variable.trainable else None


def _values(critic: Any, inputs: Inputs) -> tuple[tf.Tensor, Nest]:
    given, state, first, sequence = inputs
    given = given if isinstance(critic, ActionValue) else (given,)
    if critic.state_spec == ():
        return critic(*given), ()
    if sequence:
        return critic.unroll(*given, state, first=first)
    # Only `unroll` returns the state, so a single step goes as a sequence of one.
    given, first = tree.map_structure(lambda x: x if x is None else x[:, None], (given, first))
    values, state = critic.unroll(*given, state, first=first)
    return values[:, 0], state


def _run(policy: Policy, inputs: Inputs) -> None:
    method = policy.unroll if inputs.sequence else policy.distribution
    method(inputs.observation, inputs.state, first=inputs.first)


def _example(policy: Policy, index: int) -> Distribution:
    """One action leaf's distribution for one valid row, under the weights as they are now."""
    return policy.pure_distribution(policy.traits().example_rows)[0].leaves()[index]


def _distribution_spec(family: Family) -> distribution_utils.DistributionSpecV2:
    example = StorableDistribution(family, family.template)
    parameters = {
        name: tf.TensorSpec(value.shape[1:], value.dtype) if tf.is_tensor(value) else value
        for name, value in example.parameters.items()
    }
    return distribution_utils.DistributionSpecV2(
        example.event_shape, example.dtype, distribution_utils.Params(type(example), parameters)
    )
