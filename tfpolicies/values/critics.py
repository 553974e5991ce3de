"""Keras critics: V(s), Q(s, a), and Q(s, .) for discrete actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import choices, errors, models, tensors
from tfpolicies._core.arguments import Arguments
from tfpolicies._core.graphs import no_autograph
from tfpolicies._core.layers import has_moved, register, saved_arguments
from tfpolicies._core.layout import Layout
from tfpolicies._core.masks import DEFAULT_KEY, Masks
from tfpolicies._core.rows import Rows, Unpacked
from tfpolicies._system import compat
from tfpolicies.bijectors import Bounds
from tfpolicies.networks.branches import Preprocessors
from tfpolicies.networks.encodings import Encodings, record
from tfpolicies.networks.feedforward import output_layer
from tfpolicies.networks.normalizer import DEFAULT_CLIP, Normalize, read_options
from tfpolicies.networks.trunk import Trunk
from tfpolicies.specs import Key, Nest, Path, Space, Spec, TensorLike
from tfpolicies.values import functions


class Critic(models.Model):
    """A trunk and one linear layer. The options are those of `ActorPolicy`."""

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
        checker = Arguments(observation.nest, action.nest, self._trunk.state_spec, ())
        record(self)
        models.set_arguments(self, checker)

    def update_normalizer(self, observations: Nest) -> None:
        """Adds observations to the statistics that `normalize` keeps, if there are any."""
        self._trunk.feed(observations, lambda: has_moved(self))

    def _values(self, given: Unpacked) -> tuple[tf.Tensor, Nest]:
        """The values of the rows, and the state after them."""
        embedding, state = self._embed(given)
        return self._dense(embedding)[:, 0], state

    def _embed(self, given: Unpacked) -> tuple[tf.Tensor, Nest]:
        return self._embed_rows(given.rows)

    def _embed_rows(self, rows: Rows, extra: tf.Tensor | None = None) -> tuple[tf.Tensor, Nest]:
        embeddings, state = self._trunk.embed(rows.observation, rows.state, rows.timeline, extra)
        return embeddings[None], state

    @no_autograph
    def _evaluate(
        self, observations: Nest, sequence: bool, **given: Nest
    ) -> tuple[tf.Tensor, Nest]:
        def evaluate(given: Unpacked) -> tuple[tf.Tensor, Nest]:
            values, state = self._values(given)
            return given.unflatten(given.mark_invalid(values)), state

        call = models.arguments(self).read(observations, sequence, **given)
        return models.run(self, sequence, evaluate, call)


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
class DiscreteActionValues(ObservationCritic):
    """`Q(s, .)`: `critic(observations)` is `[..., K]`, with index 0 for the lowest action.

    Args:
        observation_space: As for `ActorPolicy`.
        action_space: One Discrete space.
        torso: As for `ActorPolicy`; it may be recurrent.
        dueling: Whether to predict a value, and advantages centred over the legal actions.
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
        if not isinstance(action.nest, Spec) or action.nest.shape or action.nest.is_continuous:
            raise ValueError(f"action: expected one Discrete space, got {action.nest}.")
        outputs = int(choices.counts(action.nest)) + dueling
        options.update(normalize=normalize, encodings=encodings)
        super().__init__(observation_space, action, torso, outputs=outputs, **options)
        self.dueling = dueling

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        """As `Policy.mask_paths`."""
        return dict(self._masks.paths)

    def pure_values(self, rows: Rows) -> tuple[tf.Tensor, tf.Tensor | None, Nest]:
        """For a policy's `forward`: the values `[N, K]`, the mask if any, and the next state."""
        values, state = self._values_of(rows)
        return values, self._masks(rows.observation)[0], state

    def _values(self, given: Unpacked) -> tuple[tf.Tensor, Nest]:
        return self._values_of(given.rows)

    def _values_of(self, rows: Rows) -> tuple[tf.Tensor, Nest]:
        embedding, state = self._embed_rows(rows)
        outputs = self._dense(embedding)
        if self.dueling:
            (mask,) = self._masks(rows.observation)
            outputs = functions.dueling(outputs[:, 0], outputs[:, 1:], mask)
        return outputs, state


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

    @no_autograph
    def values_and_embeddings(
        self, observations: Nest, actions: Nest, state: Nest = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The values, and the torso's output `[..., F]` that they came from, for a second loss."""

        def evaluate(given: Unpacked) -> tuple[tf.Tensor, tf.Tensor]:
            embedding, _ = self._embed(given)
            return given.unflatten((given.mark_invalid(self._dense(embedding)[:, 0]), embedding))

        call = models.arguments(self).read(observations, action=actions, state=state)
        return models.run(self, "embeddings", evaluate, call)

    def _embed(self, given: Unpacked) -> tuple[tf.Tensor, Nest]:
        layout = models.arguments(self).spaces["action"]
        leaves, encoded, checks = layout.flatten(given.arguments["action"]), [], []
        for spec, leaf, name in zip(layout.specs, leaves, layout.names, strict=True):
            if spec.size:
                encoded.append(_encode_action(spec, leaf))
            if spec.size and not spec.is_continuous:
                checks.append(_require_choices(spec, leaf, name))
        embedding, state = self._embed_rows(given.rows, tf.concat(encoded, axis=-1))
        for is_valid in checks if compat.under_xla() else ():
            embedding = tensors.select(is_valid, embedding, tf.constant(np.nan))
        return embedding, state


@no_autograph
def states_after(
    critic: Critic, observations: Nest, actions: Nest, state: Nest, valid: tf.Tensor
) -> Nest:
    """As `unroll`, but gives the state after each step, `[B, T, ...]`. `actions` may be `None`."""

    def evaluate(given: Unpacked) -> Nest:
        assert given.rows.timeline is not None
        rows = given.rows._replace(timeline=given.rows.timeline._replace(every_state=True))
        return given.unflatten(critic._embed(given._replace(rows=rows))[1])

    given = {} if actions is None else {"action": actions}
    call = models.arguments(critic).read(observations, True, state=state, valid=valid, **given)
    return models.run(critic, "states", evaluate, call)


def _require_choices(spec: Spec, action: tf.Tensor, name: str) -> tf.Tensor:
    """Asserts that the choices are in the space, and returns for each row whether they are."""
    index = tf.reshape(choices.indices(action, spec), [-1, spec.size])
    is_valid = tf.reduce_all((index >= 0) & (index < choices.counts(spec).ravel()), axis=1)
    errors.require(is_valid, f"{name}: expected values from {spec.low.min()} to {spec.high.max()}.")
    return is_valid


def _encode_action(spec: Spec, action: tf.Tensor) -> tf.Tensor:
    if not spec.is_continuous:
        return choices.one_hot(action, spec)
    bounds = Bounds(spec.low.reshape(-1), spec.high.reshape(-1))
    return (tf.reshape(action, [-1, spec.size]) - bounds.middle) / bounds.half_width
