"""The policy made of an encoder, a torso and heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfpolicies import heads
from tfpolicies._core.layers import register, saved_arguments
from tfpolicies._core.masks import DEFAULT_KEY
from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.heads.head import attach, distribute, require_masking
from tfpolicies.networks.encoder import Preprocessors
from tfpolicies.networks.encodings import Encodings
from tfpolicies.networks.trunk import Trunk
from tfpolicies.policies.leafwise import LeafwisePolicy
from tfpolicies.specs import Key, Nest, Space, Spec


@register
class ActorPolicy(LeafwisePolicy):
    """A trainable policy for any spaces of fixed shape.

    Args:
        observation_space: A Gymnasium or `gym` space, or a nest of specs.
        action_space: Likewise.
        torso: Any Keras 3 model from the encoded observation `[N, F]` to an embedding or a
            dict of named ones; or a `networks.Recurrent`. Default: `networks.MLP()`.
        head: One head for every action leaf, or a nest of heads like the action, in which
            any part may be left out. Default: Gaussian, Categorical or Bernoulli, by leaf.
        mask_key: Where the observation holds the action mask; `None` for nowhere. The
            default is used only if the observation has it.
        observation_keys: The leaves that the torso sees, as keys or paths such as
            `"arm/angle"`. Default: all but the mask.
        preprocessors: A Keras model for each key that has one, or one model if the
            observation is a single array.
        normalize: Whether to standardise numeric observations with running statistics,
            which `update_normalizer` changes and which are saved and exported.
        encodings: How to read Box leaves, where their dtype misleads: a name for each key that
            has one, or one name for all. `"image"` is scaled by its bounds and goes through a
            `ConvNet`; `"numbers"` are flattened, and standardised under `normalize`; `"raw"` is
            only flattened; `"auto"` picks by shape and bounds. Default: uint8 means pixels.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        torso: keras.Layer | None = None,
        head: Nest = None,
        mask_key: Key | None = DEFAULT_KEY,
        *,
        observation_keys: Sequence[Key] | None = None,
        preprocessors: Preprocessors = None,
        normalize: bool = False,
        encodings: Encodings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, mask_key, **kwargs)
        chosen = _choose_heads(self._action.nest, head, "action")
        self._trunk = Trunk(
            self._observation, torso, observation_keys, self._masks.paths, preprocessors, normalize,
            encodings=encodings,
        )  # fmt: skip
        self._heads = {
            str(index): attach(each, spec, self._trunk.embedding_size(each.embedding, name), name)
            for index, (each, spec, name) in enumerate(
                zip(chosen, self._action.specs, self._action.names, strict=True)
            )
            if spec.size
        }
        for key, each in self._heads.items():
            if self._action.paths[int(key)] in self._masks.paths.values():
                name = self._action.names[int(key)]
                require_masking(each, self._trunk.embedding_size(each.embedding, name), name)
        saved_arguments(self).update(torso=self.torso, head=self.head)
        self.set_specs(observation_space, action_space, self._trunk.state_spec)

    @property
    def torso(self) -> keras.Layer:
        """The Keras model between the encoded observation and the heads."""
        return self._trunk.torso

    @property
    def head(self) -> Nest:
        """The heads, in the action's structure."""
        return self._action.unflatten(
            map(self._heads.get, map(str, range(len(self._action.specs))))
        )

    def update_normalizer(self, observations: Nest) -> None:
        self._trunk.encoder.update(observations)

    def _leaf_distributions(self, rows: Rows) -> tuple[list[Distribution | None], Nest]:
        embeddings, state = self._trunk.embed(rows.observation, rows.state, rows.timeline)
        masks = self._masks(rows.observation)
        if isinstance(rows.temperature, (dict, tuple)):
            temperatures = self._action.flatten(rows.temperature)
        else:
            temperatures = [rows.temperature] * len(masks)
        parts: list[Distribution | None] = [None] * len(masks)
        for key, head in self._heads.items():
            index = int(key)
            temperature = None if temperatures[index] is None else temperatures[index][:, None]
            parts[index] = distribute(head, embeddings[head.embedding], temperature, masks[index])
        return parts, state


def _choose_heads(action: Nest, head: Nest, name: str) -> list[heads.Head]:
    if isinstance(action, Spec) and head is None:
        if action.is_continuous:
            return [heads.Gaussian()]
        return [heads.Bernoulli() if action.kind == "binary" else heads.Categorical()]
    if isinstance(action, Spec):
        if not isinstance(head, heads.Head):
            raise TypeError(f"{name}: expected a head, such as heads.Gaussian(), got {head!r}.")
        return [head]
    parts = action if isinstance(action, dict) else dict(enumerate(action))
    if head is None or isinstance(head, heads.Head):
        head = dict.fromkeys(parts, head)
    elif isinstance(head, (tuple, list)) and isinstance(action, tuple) and len(head) == len(parts):
        head = dict(enumerate(head))
    if not isinstance(head, Mapping) or not head.keys() <= parts.keys():
        raise ValueError(f"{name}: expected heads for the parts {list(parts)}, got {head!r}.")
    return [
        each
        for key, part in parts.items()
        for each in _choose_heads(part, head.get(key), f"{name}/{key}")
    ]
