"""Calls a policy or a critic with TF-Agents' step types and states."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import tensorflow as tf
import tree
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType

from tfpolicies._core import calls, rows
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality import bounds, masks
from tfpolicies._core.rows import valid_row
from tfpolicies.distributions import Distribution
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest, Path, Spec, TensorLike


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


@dataclasses.dataclass(frozen=True)
class Reader:
    """Checks a model's calls, and fills in what an episode's end may leave empty.

    Drivers ask for an action after the end, when the masks or the bounds may allow none.

    Attributes:
        layout: The observation's; for a critic of actions, that of both.
        is_stateful: Whether the model has a state.
        masks: The paths of the masks.
        bounded: The path of each leaf that holds bounds, and the spec of their action.
    """

    layout: Layout
    is_stateful: bool
    masks: Collection[Path]
    bounded: Mapping[Path, Spec]

    def __call__(
        self, observation: Nest, step_type: TensorLike | None, state: Nest, idle: TensorLike = False
    ) -> Inputs:
        """`idle` marks rows, besides LAST steps, whose action nobody takes."""
        leaves, batch_shape = calls.read_leaves(self.layout, observation)
        leaves, first = list(map(tf.convert_to_tensor, leaves)), None
        if step_type is not None and not isinstance(step_type, tuple):
            first = tf.equal(step_type, StepType.FIRST)
            idle = tf.equal(step_type, StepType.LAST) | idle
            for index, path in enumerate(self.layout.paths):
                if path in self.masks or path in self.bounded:
                    leaves[index] = self._filled(leaves[index], index, idle)
        return Inputs(
            self.layout.unflatten(leaves),
            state if state is not None and tree.flatten(state) else None,
            first if self.is_stateful else None,
            self.is_stateful and len(batch_shape) == 2,
        )

    def example(self) -> Inputs:
        """One valid row."""
        return Inputs(valid_row(self.layout, self.bounded), None, None, sequence=False)

    def _filled(self, leaf: tf.Tensor, index: int, idle: tf.Tensor) -> tf.Tensor:
        """A mask or bounds that allow something in each idle row."""
        spec, path = self.layout.specs[index], self.layout.paths[index]
        rank = leaf.shape.rank - len(spec.shape)
        if path in self.bounded:
            pairs = bounds.read_pairs(leaf, spec, self.bounded[path])
            has_room = tf.reduce_any(bounds.hold_a_value(pairs), axis=1)
            has_room = tf.reshape(has_room, tf.shape(leaf)[:rank])
            valid = tf.cast(self.layout.flatten(self.example().observation)[index][0], leaf.dtype)
        else:
            has_room = tf.reduce_any(tf.cast(leaf, tf.bool), list(range(rank, leaf.shape.rank)))
            valid = tf.ones_like(leaf)
        is_empty = (idle & ~has_room)[(..., *[None] * len(spec.shape))]
        return tf.ensure_shape(tf.where(is_empty, valid, leaf), leaf.shape)


class Bridge:
    """What the TF-Agents policy and network have in common.

    Being a plain object, it also hides the Keras 3 layers from checkpoints and SavedModels,
    which must track only the variables inside them.
    """

    def __init__(self, policy: Policy, action_spec: Nest) -> None:
        require_policy(policy, "policy")
        self.policy, caller = policy, policy.caller
        self.observation, self.action = caller.spaces["observation"], caller.spaces["action"]
        self.action_spec = tensor_spec.from_spec(checked_spec(action_spec, self.action))
        self.state_spec = as_tensor_spec(policy.state_spec, "state")
        is_stateful = bool(caller.spaces["state"].specs)
        self.read = Reader(self.observation, is_stateful, policy.mask_paths, caller.bounded)

    def split_mask(self, observation: Nest) -> tuple[Nest, tf.Tensor]:
        """The observation, and int32 `[..., K]` that is 1 for each legal action.

        This is TF-Agents' `observation_and_action_constraint_splitter`, which its random and
        epsilon-greedy policies call. It can describe only an action that is one choice.
        """
        if self.read.bounded:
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
        leaves, batch_shape = calls.read_leaves(self.observation, observation)
        paths, masked = self.observation.paths, self.policy.mask_paths
        found = [index for index, path in enumerate(paths) if masked.get(path) == ()]
        read = masks.reader(self.observation, found, spec, self.observation.names[found[0]])
        sizes = rows.shape_of(leaves[0])[: len(batch_shape)]
        legal = read(rows.rebatch(leaves, len(batch_shape), [math.prod(sizes)]))
        return observation, tf.reshape(tf.cast(legal, tf.int32), [*sizes, legal.shape[-1]])

    def distribution(self, inputs: Inputs, info: Nest = None) -> tuple[Distribution, Nest]:
        """The distribution of the action, and the state after a greedy step."""
        observation, state, first, sequence = inputs
        if sequence:
            return self.policy.unroll(observation, state, first=first, info=info)
        distribution = self.policy.distribution(observation, state, first=first, info=info)
        if not self.read.is_stateful:
            return distribution, ()
        greedy = self.policy.act(observation, state, first=first, deterministic=True)
        return distribution, greedy.state
