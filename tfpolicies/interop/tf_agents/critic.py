"""A critic as the critic, Q or value `Network` of a TF-Agents agent."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
import tree
from tf_agents.networks import Network
from tf_agents.trajectories import StepType

from tfpolicies._core import choices, tensors
from tfpolicies._core.graphs import no_autograph
from tfpolicies._core.layers import clone
from tfpolicies._core.layout import Layout
from tfpolicies._core.rows import example_rows
from tfpolicies.interop.tf_agents import agent_checks
from tfpolicies.interop.tf_agents.bridge import fill_empty_mask
from tfpolicies.interop.tf_agents.shared_weights import ActivityLoss, SharedWeights
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec, conform
from tfpolicies.specs import Nest
from tfpolicies.values import ActionValue, DiscreteActionValues, StateValue

AnyCritic = ActionValue | DiscreteActionValues | StateValue


def as_critic_network(critic: AnyCritic, *, name: str | None = None) -> Network:
    """A critic as a `Network` that shares its weights, for an agent to train.

    Its `critic` attribute is the critic. Its `copy()` has fresh weights, as a twin critic needs;
    an agent's `initialize()` gives its target networks their values.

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


class CriticNetwork(SharedWeights):
    """What `as_critic_network` returns."""

    def __init__(self, critic: AnyCritic, name: str) -> None:
        spec = critic.observation_spec
        spec = (spec, critic.action_spec) if isinstance(critic, ActionValue) else spec
        layout = Layout(spec, f"the inputs of this {type(critic).__name__}")
        state_spec = as_tensor_spec(critic.state_spec, "state")
        super().__init__(critic, checked_spec(None, layout), state_spec, name)
        self._layout = layout
        example = example_rows(layout.nest).observation, None, None, 1
        self._activity = ActivityLoss(critic, functools.partial(_values, critic), *example)

    @property
    def critic(self) -> AnyCritic:
        """The critic whose weights this network trains."""
        return self._model()

    def copy(self, name: str | None = None) -> Network:
        """A network around a copy of the critic, with fresh trainable weights."""
        return CriticNetwork(clone(self.critic, reinitialize=True), name or self.name)

    def create_variables(self, input_tensor_spec: Nest = None, **kwargs: Any) -> tf.TensorSpec:
        """The output's spec. The inherited way draws a random input, maybe an empty mask."""
        checked_spec(input_tensor_spec, self._layout, "critic")
        is_discrete = isinstance(self.critic, DiscreteActionValues)
        return tf.TensorSpec([int(choices.counts(self.critic.action_spec))] if is_discrete else [])

    @no_autograph
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> tuple[tf.Tensor, Nest]:
        leaves, _ = tensors.read(self._layout, inputs)
        return super().__call__(conform(self.input_tensor_spec, leaves), *args, **kwargs)

    def call(
        self,
        inputs: Nest,
        step_type: tf.Tensor | None = None,
        network_state: Nest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        return self._forward(inputs, step_type, network_state)

    @no_autograph
    def _forward(
        self, inputs: Nest, step_type: tf.Tensor | None, state: Nest
    ) -> tuple[tf.Tensor, Nest]:
        critic, layout, first = self.critic, self._layout, None
        leaves, batch_shape = tensors.read(layout, inputs)
        if step_type is not None and not isinstance(step_type, tuple):
            first, is_last = (tf.equal(step_type, x) for x in (StepType.FIRST, StepType.LAST))
            masks = critic.mask_paths if isinstance(critic, DiscreteActionValues) else ()
            leaves = [
                fill_empty_mask(leaf, len(batch_shape), is_last) if path in masks else leaf
                for leaf, path in zip(leaves, layout.paths, strict=True)
            ]
        state = state if state is not None and tree.flatten(state) else None
        given = layout.unflatten(leaves), state, first, len(batch_shape)
        if self._activity.is_needed:
            self.add_loss(self._activity.compute(*given))
        values, state = _values(critic, *given)
        return values, conform(self.state_spec, state)


def _values(
    critic: Any, inputs: Nest, state: Nest, first: tf.Tensor | None, batch_rank: int
) -> tuple[tf.Tensor, Nest]:
    given = inputs if isinstance(critic, ActionValue) else (inputs,)
    if critic.state_spec == ():
        return critic(*given), ()
    if batch_rank == 2:
        return critic.unroll(*given, state, first=first)
    # Only `unroll` returns the state, so a single step goes as a sequence of one.
    given, first = tree.map_structure(lambda x: x if x is None else x[:, None], (given, first))
    values, state = critic.unroll(*given, state, first=first)
    return values[:, 0], state
