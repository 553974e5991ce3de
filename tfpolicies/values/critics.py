"""Keras critics: V(s), Q(s, a), and Q(s, .) for discrete actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import choices, models
from tfpolicies._core.calls import Unpacked, no_autograph
from tfpolicies._core.layers import has_moved, register, saved_arguments
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality.masks import DEFAULT_KEY, Masks
from tfpolicies._core.rows import Rows, expectation
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Distribution
from tfpolicies.networks.encodings import Encodings, record
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.networks.inputs import Preprocessors
from tfpolicies.networks.normalizer import DEFAULT_CLIP, Normalize, read_options
from tfpolicies.networks.trunk import Trunk
from tfpolicies.specs import Key, Nest, Path, Space, Spec, TensorLike
from tfpolicies.values import functions


class _Outputs(NamedTuple):
    """What a critic computes for rows `[N, ...]`."""

    values: Nest
    embedding: tf.Tensor
    state: Nest


class Critic(models.Model):
    """A trunk and one linear layer. The options are those of `ActorPolicy`."""

    embedding: str | None = None

    def __init__(
        self,
        observation_space: Space,
        action: Layout,
        torso: keras.Layer | None,
        *,
        normalize: Normalize,
        encodings: Encodings,
        outputs: int = 1,
        action_size: int = 0,
        mask_key: Key | None = DEFAULT_KEY,
        observation_keys: Sequence[Key] | None = None,
        preprocessors: Preprocessors = None,
        magnify_sparse: bool = True,
        clip_normalized: float = DEFAULT_CLIP,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        observation = Layout(observation_space, "observation")
        # A critic that is given its action only hides the masks, so they may also be tables.
        masked = action if action.specs and not action_size else None
        self._masks = Masks(observation, masked, mask_key)
        normalizing = read_options(normalize, magnify_sparse, clip_normalized)
        self._trunk = Trunk(
            observation, torso, observation_keys, self._masks.paths, preprocessors, normalizing,
            action_size, encodings,
        )  # fmt: skip
        self._dense = output_layer(outputs, self._trunk.embedding_size(None, "critic"), gain=1.0)
        saved_arguments(self).update(observation_space=observation.nest, torso=self._trunk.torso)
        if action.specs:
            saved_arguments(self).update(action_space=action.nest)
        record(self)
        self.set_layouts(observation.nest, action.nest, self._trunk.state_spec)

    def update_normalizer(self, observations: Nest) -> None:
        """Adds observations to the statistics that `normalize` keeps, if there are any."""
        self._trunk.feed(observations, lambda: has_moved(self))

    def _forward(self, rows: Rows, action: Nest) -> _Outputs:
        outputs = self._linear(rows)
        return outputs._replace(values=outputs.values[:, 0])

    def _linear(self, rows: Rows, action: tf.Tensor | None = None) -> _Outputs:
        """With the last layer's outputs `[N, outputs]` as the values. `action` is encoded."""
        embeddings, state = self._trunk.embed(rows.observation, rows.state, rows.timeline, action)
        return _Outputs(self._dense(embeddings[self.embedding]), embeddings[self.embedding], state)

    @no_autograph
    def _evaluate(
        self, observations: Nest, sequence: bool, second: str = "state", **given: Nest
    ) -> tuple[tf.Tensor, Nest]:
        """The values, and the last `"state"`, the `"states"` of all steps, or the `"embedding"`."""

        def evaluate(given: Unpacked) -> tuple[tf.Tensor, Nest]:
            rows = given.rows
            if second == "states" and rows.timeline is not None:
                rows = rows._replace(timeline=rows.timeline._replace(every_state=True))
            values, embedding, state = self._forward(rows, given.arguments.get("action"))
            mark_invalid = given._replace(is_valid=given.checks.passed()).mark_invalid
            values = tree.map_structure(mark_invalid, values)
            if second == "state":
                return given.unflatten(values), state
            return given.unflatten((values, embedding if second == "embedding" else state))

        call = self.caller.read(observations, sequence, **given)
        return self.caller.run((sequence, second), evaluate, call)


class ObservationCritic(Critic):
    """A critic that takes no action."""

    def __call__(
        self, observations: Nest, state: Nest = None, *, first: TensorLike | None = None
    ) -> tf.Tensor:
        """The values of single steps, for any batch shape."""
        return self._evaluate(observations, False, state=state, first=first)[0]

    def unroll(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        valid: TensorLike | None = None,
    ) -> tuple[tf.Tensor, Nest]:
        """The values along sequences `[B, T]` and the last state; see `Policy.unroll`."""
        return self._evaluate(observations, True, state=state, first=first, valid=valid)


@register
class StateValue(ObservationCritic):
    """`V(s)`: `critic(observations)` has exactly the batch shape.

    Args:
        observation_space: As for `ActorPolicy`.
        torso: As for `ActorPolicy`; it may be recurrent.
        normalize: As for `ActorPolicy`.
        encodings: As for `ActorPolicy`.
        **options: `mask_key`, `observation_keys`, `preprocessors`, `magnify_sparse` and
            `clip_normalized`, likewise.
    """

    def __init__(
        self,
        observation_space: Space,
        torso: keras.Layer | None = None,
        *,
        normalize: Normalize = "auto",
        encodings: Encodings = "default",
        **options: Any,
    ) -> None:
        options.update(normalize=normalize, encodings=encodings)
        super().__init__(observation_space, Layout((), "action"), torso, **options)


@register
class SharedValue(StateValue):
    """`V(s)` as one linear layer on a policy's own embedding. PPO runs the torso once for both.

    Its weights, its state and its file include the policy's.

    Args:
        policy: An `ActorPolicy`.
        embedding: Which of the torso's named embeddings to read.
        **kwargs: For `keras.Layer`.

    Attributes:
        policy: The policy.
    """

    def __init__(self, policy: keras.Layer, embedding: str | None = None, **kwargs: Any) -> None:
        models.Model.__init__(self, **kwargs)  # Unlike other critics, it makes no trunk.
        if (trunk := shared_trunk(policy)) is None:
            raise TypeError(
                "policy: expected an ActorPolicy that is neither wrapped nor subclassed, got "
                f"{type(policy).__name__}. Give a StateValue the same torso instead."
            )
        self.policy, self.embedding, self._trunk = policy, embedding, trunk
        # As small as a head's, or the values' gradient would drown the policy's in the torso.
        self._dense = output_layer(1, trunk.embedding_size(embedding, "critic"))
        self.set_layouts(policy.observation_spec, (), policy.state_spec)

    def update_normalizer(self, observations: Nest) -> None:
        """Does nothing, since the statistics are the policy's."""

    @no_autograph
    def distribution_and_values(
        self, observations: Nest, state: Nest = None, *, unroll: bool = False, **options: Any
    ) -> tuple[Distribution, tf.Tensor]:
        """The policy's distribution and the values, from one pass.

        It takes the arguments of `Policy.distribution`, or with `unroll` those of `Policy.unroll`.
        """
        call = self.policy.caller.read(observations, unroll, state=state, **options)

        def both(given: Unpacked) -> tuple[Distribution, tf.Tensor]:
            distribution, embeddings = self.policy.distribution_and_embeddings(given)
            values = self._dense(embeddings[self.embedding])[:, 0]
            return distribution, given.unflatten(given.mark_invalid(values))

        return self.policy.caller.run((self, unroll), both, call)


@register
class DiscreteActionValues(ObservationCritic):
    """`Q(s, .)`: `critic(observations)` is `[..., K]`, with index 0 for the lowest action.

    For other discrete actions it is a nest like the action, of `[..., *shape, K]`: each element has
    values of its own (Tavakoli et al., 2018). One with fewer choices is padded with `-inf`.

    Args:
        observation_space: As for `ActorPolicy`.
        action_space: Discrete, MultiDiscrete or MultiBinary spaces, nested freely.
        torso: As for `ActorPolicy`; it may be recurrent.
        dueling: Whether to predict one value, and advantages centred over the legal choices.
        normalize: As for `ActorPolicy`.
        encodings: As for `ActorPolicy`.
        **options: As for `StateValue`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        torso: keras.Layer | None = None,
        *,
        dueling: bool = False,
        normalize: Normalize = "auto",
        encodings: Encodings = "default",
        **options: Any,
    ) -> None:
        action = Layout(action_space, "action")
        if not action.specs or any(spec.is_continuous or not spec.size for spec in action.specs):
            raise ValueError(f"action: expected only discrete spaces, got {action.nest}.")
        outputs = sum(int(choices.counts(spec).sum()) for spec in action.specs) + dueling
        options.update(normalize=normalize, encodings=encodings)
        super().__init__(observation_space, action, torso, outputs=outputs, **options)
        self.dueling = dueling

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        """As `Policy.mask_paths`."""
        return dict(self._masks.paths)

    def pure_values(self, rows: Rows) -> tuple[Nest, Nest, Nest]:
        """For a policy's `forward`: each leaf's values, its mask or `None`, and the next state.

        The values are `[N, *shape, K]`, and their padding is finite.
        """
        outputs, _, state = self._linear(rows)
        masks, action = self._masks(rows.observation, rows.checks), self.caller.spaces["action"]
        return action.unflatten(self._by_leaf(outputs, masks)), action.unflatten(masks), state

    def _forward(self, rows: Rows, action: Nest) -> _Outputs:
        outputs, layout = self._linear(rows), self.caller.spaces["action"]
        # Without dueling the masks are not read, so a final observation's may allow nothing.
        masks = self._masks(rows.observation, rows.checks) if self.dueling else []
        leaves = [
            values if exists.all() else tf.where(exists, values, -np.inf)
            for values, exists in zip(
                self._by_leaf(outputs.values, masks), map(choices.exists, layout.specs)
            )
        ]
        return outputs._replace(values=layout.unflatten(leaves))

    def _by_leaf(self, outputs: tf.Tensor, masks: list[tf.Tensor | None]) -> list[tf.Tensor]:
        """The last layer's outputs are a dueling critic's value, and then each leaf's choices."""
        leaves, start = [], int(self.dueling)
        for index, spec in enumerate(self.caller.spaces["action"].specs):
            exists = choices.exists(spec)
            stop = start + int(exists.sum())
            is_all = stop - start == outputs.shape[1]
            values = choices.pad(outputs if is_all else outputs[:, start:stop], spec)
            if self.dueling:
                legal = (
                    tf.ones_like(values, tf.bool) & exists if masks[index] is None else masks[index]
                )
                value = tf.reshape(outputs[:, 0], [-1, *[1] * len(spec.shape)])
                values = functions.combine_dueling(value, values, legal)
            leaves.append(values)
            start = stop
        return leaves


@register
class ActionValue(Critic):
    """`Q(s, a)`: `critic(observations, actions)` has exactly the batch shape.

    Continuous actions are joined to the encoded observation, scaled to [-1, 1] where they
    are bounded; discrete ones are joined one-hot. A choice outside the space is refused, or under
    XLA has the value NaN.

    Args:
        observation_space: As for `ActorPolicy`.
        action_space: As for `ActorPolicy`.
        torso: As for `ActorPolicy`; it may be recurrent. If it takes named inputs, the encoded
            action is the one called `"action"`.
        normalize: As for `ActorPolicy`.
        encodings: As for `ActorPolicy`.
        **options: As for `StateValue`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        torso: keras.Layer | None = None,
        *,
        normalize: Normalize = "auto",
        encodings: Encodings = "default",
        **options: Any,
    ) -> None:
        action = Layout(action_space, "action")
        size = sum(s.size if s.is_continuous else choices.counts(s).sum() for s in action.specs)
        options.update(normalize=normalize, encodings=encodings)
        super().__init__(observation_space, action, torso, action_size=int(size), **options)

    def __call__(
        self,
        observations: Nest,
        actions: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
    ) -> tf.Tensor:
        """The values of single steps, for any batch shape."""
        return self._evaluate(observations, False, action=actions, state=state, first=first)[0]

    def unroll(
        self,
        observations: Nest,
        actions: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        valid: TensorLike | None = None,
    ) -> tuple[tf.Tensor, Nest]:
        """The values along sequences `[B, T]` and the last state; see `Policy.unroll`."""
        given = {"action": actions, "state": state, "first": first, "valid": valid}
        return self._evaluate(observations, True, **given)

    @property
    def embedding_size(self) -> int:
        """`F`, the width of the torso's output."""
        return self._trunk.embedding_size(None, "critic")

    def values_and_embeddings(
        self, observations: Nest, actions: Nest, state: Nest = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The values, and the torso's output `[..., F]` that they came from, for a second loss."""
        return self._evaluate(observations, False, "embedding", action=actions, state=state)

    def _forward(self, rows: Rows, action: Nest) -> _Outputs:
        layout = self.caller.spaces["action"]
        leaves = zip(layout.flatten(action), layout.specs, layout.names, strict=True)
        encoded = [_encode(leaf, spec, name, rows) for leaf, spec, name in leaves if spec.size]
        outputs = self._linear(rows, tf.concat(encoded, axis=-1))
        return outputs._replace(values=outputs.values[:, 0])


def shared_trunk(policy: keras.Layer) -> Trunk | None:
    """The policy's trunk, if the policy is nothing but heads on that."""
    network = policy.traits().network if hasattr(policy, "traits") else None
    return network.trunk if network and network.is_complete else None


def states_after(
    critic: Critic, observations: Nest, actions: Nest, state: Nest, valid: tf.Tensor
) -> Nest:
    """As `unroll`, but gives the state after each step, `[B, T, ...]`. `actions` may be `None`."""
    given = {"action": actions, "state": state, "valid": valid}
    return critic._evaluate(observations, True, "states", **given)[1]


def _encode(action: tf.Tensor, spec: Spec, name: str, rows: Rows) -> tf.Tensor:
    """One leaf of an action as `[N, F]`. It refuses the rows whose choice is not in the space."""
    if spec.is_continuous:
        bounds = bounds_of(spec)
        return (tf.reshape(action, [-1, spec.size]) - bounds.middle) / bounds.half_width
    index = tf.reshape(choices.indices(action, spec), [-1, spec.size])
    is_valid = tf.reduce_all((index >= 0) & (index < choices.counts(spec).ravel()), axis=1)
    rows.checks.add(is_valid, expectation(name, spec))
    return choices.one_hot(action, spec)
