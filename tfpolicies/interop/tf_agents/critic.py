"""A critic as the critic, Q or value `Network` of a TF-Agents agent."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tree
from tf_agents.networks import Network

from tfpolicies._core import choices
from tfpolicies._core.layers import clone
from tfpolicies._core.layout import Layout
from tfpolicies.interop.tf_agents.bridge import Inputs, Reader
from tfpolicies.interop.tf_agents.shared_weights import SharedWeights, refuse_constraints
from tfpolicies.interop.tf_agents.tensor_specs import checked_spec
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
    refuse_constraints(critic, "critic")
    return CriticNetwork(critic, name or "tfpolicies_critic")


class CriticNetwork(SharedWeights):
    """What `as_critic_network` returns."""

    def __init__(self, critic: AnyCritic, name: str) -> None:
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
