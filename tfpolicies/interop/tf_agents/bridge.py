"""Calls a policy with TF-Agents' step types and states."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf
import tree
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType

from tfpolicies._core import action_bounds, masks, models, tensors
from tfpolicies._core.layout import Layout
from tfpolicies.distributions import Distribution
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.probing import example_row
from tfpolicies.specs import Nest, Spec, TensorLike


class Inputs(NamedTuple):
    """A call's arguments in our terms.

    Attributes:
        observation: The observations.
        state: The state, or `None` for the initial one.
        first: The rows that start an episode, or `None`.
        sequence: Whether the batch is `[B, T]` with a state `[B]` to carry along it.
    """

    observation: Nest
    state: Nest
    first: tf.Tensor | None
    sequence: bool


class Bridge:
    """What the TF-Agents policy and network have in common.

    Being a plain object, it also hides the Keras 3 layers from checkpoints and SavedModels,
    which must track only the variables inside them.
    """

    def __init__(self, policy: Policy, action_spec: Nest) -> None:
        require_policy(policy, "policy")
        self.policy = policy
        self.observation = Layout(policy.observation_spec, "observation")
        self.action = Layout(policy.action_spec, "action")
        self.action_spec = tensor_spec.from_spec(checked_spec(action_spec, self.action))
        self.state_spec = as_tensor_spec(policy.state_spec, "state")
        self.stateful = bool(tree.flatten(self.state_spec))
        self.mask_paths = policy.mask_paths
        self._bounded = models.arguments(policy).bounded

    def read(
        self, observation: Nest, step_type: TensorLike | None, state: Nest, idle: TensorLike = False
    ) -> Inputs:
        """Checks a call. `idle` marks rows, besides LAST steps, whose action nobody takes."""
        leaves, batch_shape = tensors.read(self.observation, observation)
        first = None
        if step_type is not None and not isinstance(step_type, tuple):
            first = tf.equal(step_type, StepType.FIRST)
            idle = tf.equal(step_type, StepType.LAST) | idle
            leaves = [
                fill_empty_mask(leaf, len(batch_shape), idle) if path in self.mask_paths else leaf
                for leaf, path in zip(leaves, self.observation.paths, strict=True)
            ]
            for path, action in self._bounded.items():
                index = self.observation.paths.index(path)
                leaves[index] = self._fill_empty_bounds(leaves[index], index, action, idle)
        given = state is not None and tree.flatten(state)
        return Inputs(
            self.observation.unflatten(map(tf.convert_to_tensor, leaves)),
            state if given else None,
            first if self.stateful else None,
            self.stateful and len(batch_shape) == 2,
        )

    def split_mask(self, observation: Nest) -> tuple[Nest, tf.Tensor]:
        """The observation, and int32 `[..., K]` that is 1 for each legal action.

        This is TF-Agents' `observation_and_action_constraint_splitter`, which its random and
        epsilon-greedy policies call. It can describe only an action that is one choice.
        """
        if self._bounded:
            raise ValueError(
                "TF-Agents draws random actions from the whole space, which would break the bounds "
                "in the observation. Explore with the policy's own samples."
            )
        spec = self.action.nest
        if not isinstance(spec, Spec) or spec.shape not in ((), (1,)):
            raise ValueError(
                f"TF-Agents can mask only one Discrete action, not {spec}. For random legal "
                "actions, use as_tf_policy(tfpolicies.UniformPolicy(...))."
            )
        leaves, batch_shape = tensors.read(self.observation, observation)
        paths = self.observation.paths
        found = [index for index, path in enumerate(paths) if self.mask_paths.get(path) == ()]
        read = masks.reader(self.observation, found, spec, self.observation.names[found[0]])
        sizes = tensors.shape(leaves[0])[: len(batch_shape)]
        legal = read(tensors.rebatch(leaves, len(batch_shape), [math.prod(sizes)]))
        return observation, tf.reshape(tf.cast(legal, tf.int32), [*sizes, legal.shape[-1]])

    def distribution(self, inputs: Inputs, info: Nest = None) -> tuple[Distribution, Nest]:
        """The distribution of the action, and the state after a greedy step."""
        observation, state, first, sequence = inputs
        if sequence:
            return self.policy.unroll(observation, state, first=first, info=info)
        distribution = self.policy.distribution(observation, state, first=first, info=info)
        if not self.stateful:
            return distribution, ()
        greedy = self.policy.act(observation, state, first=first, deterministic=True)
        return distribution, greedy.state

    def _fill_empty_bounds(
        self, bounds: TensorLike, index: int, action: Spec, idle: tf.Tensor
    ) -> tf.Tensor:
        """As `fill_empty_mask`, for the observation's leaf at `index`."""
        bounds, spec = tf.convert_to_tensor(bounds), self.observation.specs[index]
        has_room = action_bounds.hold_a_value(action_bounds.read_pairs(bounds, spec, action))
        batch = tf.shape(bounds)[: bounds.shape.rank - len(spec.shape)]
        empty = idle & ~tf.reshape(tf.reduce_any(has_room, axis=1), batch)
        example = self.observation.flatten(example_row(self.policy).observation)[index]
        valid = tf.cast(example[0], bounds.dtype)
        filled = tf.where(empty[(..., *[None] * len(spec.shape))], valid, bounds)
        return tf.ensure_shape(filled, bounds.shape)


def fill_empty_mask(mask: TensorLike, batch_rank: int, idle: tf.Tensor) -> tf.Tensor:
    """Drivers ask for an action after an episode's end, when there may be no legal one."""
    mask = tf.convert_to_tensor(mask)
    axes = list(range(batch_rank, mask.shape.rank))
    empty = idle & ~tf.reduce_any(tf.cast(mask, tf.bool), axis=axes)
    return tf.where(empty[(..., *[None] * len(axes))], tf.ones_like(mask), mask)
