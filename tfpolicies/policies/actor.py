"""The policy made of an encoder, a torso and heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfpolicies import heads
from tfpolicies._core.action_bounds import ActionBounds
from tfpolicies._core.dependencies import DependsOn
from tfpolicies._core.layers import has_moved, register, saved_arguments
from tfpolicies._core.masks import DEFAULT_KEY
from tfpolicies._core.rows import Rows, example_rows
from tfpolicies.distributions.dependent import Dependent
from tfpolicies.networks.branches import Preprocessors
from tfpolicies.networks.encodings import Encodings, record
from tfpolicies.networks.normalizer import DEFAULT_CLIP, Normalize, read_options
from tfpolicies.networks.trunk import Trunk
from tfpolicies.policies import pointing
from tfpolicies.policies.action_parts import ActionPart
from tfpolicies.policies.head_inputs import HeadInputs, Inputs
from tfpolicies.policies.leafwise import LeafwisePolicy, point_mass
from tfpolicies.policies.summary import Network
from tfpolicies.specs import Key, Nest, Path, Space, Spec


@register
class ActorPolicy(LeafwisePolicy):
    """A trainable policy for any spaces of fixed shape.

    Args:
        observation_space: A Gymnasium or `gym` space, or a nest of specs.
        action_space: Likewise.
        torso: Any Keras 3 model from the encoded observation `[N, F]` to an embedding or a
            dict of named ones; or a `networks.Recurrent`. One with named inputs, or with
            `input_keys`, gets the observation's parts by key. Default: `networks.MLP()`.
        head: One head for every action leaf, or a nest of heads like the action, in which
            any part may be left out. Default: Gaussian, Categorical or Bernoulli, by leaf.
        mask_key: Where the observation holds the action mask; `None` for nowhere. The
            default is used only if the observation has it.
        observation_keys: The leaves that the torso sees, as keys or paths such as
            `"arm/angle"`. Default: all but the mask, and any table of bounds over a set's entities.
        preprocessors: A Keras model for each leaf or branch that has one, such as a
            `networks.SetEncoder`, or one model for the whole observation.
        normalize: Whether to standardise numeric observations with running statistics, which
            learners and `update_normalizer` feed, and which are saved and exported. Until then
            they change nothing. `"auto"` does, but not for a torso or preprocessor that may
            expect raw units: one that is pretrained, scales its input, or holds your own code.
        encodings: How to read Box leaves: a name for each key that has one, or one name for all.
            `"image"` is scaled by its bounds and goes through a `ConvNet`; `"numbers"` are
            flattened, and standardised under `normalize`; `"raw"` is only flattened; with
            `"dtype"` or `None`, only uint8 means pixels; `"auto"` picks by shape and bounds. So
            does `"default"`, but it leaves float pixels raw for a torso that may scale them.
        depends_on: For each part of the action that has any, a list of its parents, such as
            `{"amount": ["target"]}`. Its head sees their values, and its mask or bounds may
            gain a leading axis for each parent that is one Discrete.
        bounds_key: Where the observation holds bounds for continuous actions: a nest like the
            action, in which any leaf may be left out, each `[2, *shape]` for low and high.
        magnify_sparse: Whether `normalize` also magnifies numbers that are often exactly zero, such
            as contact forces. Many of those, at unit variance, drown the other numbers.
        clip_normalized: The most standard deviations that `normalize` lets through.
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
        normalize: Normalize = "auto",
        encodings: Encodings = "default",
        depends_on: DependsOn = None,
        bounds_key: Key | None = None,
        magnify_sparse: bool = True,
        clip_normalized: float = DEFAULT_CLIP,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, mask_key, depends_on, **kwargs)
        specs, names = self._action.specs, self._action.names
        chosen = dict(enumerate(_choose_heads(self._action.nest, head, "action")))
        chosen = {index: each for index, each in chosen.items() if specs[index].size}
        pointers = {i: each for i, each in chosen.items() if isinstance(each, heads.Pointer)}
        bounds = ActionBounds(self._observation, self._dependencies, bounds_key)
        # Read as one vector, a table over entities would make their order matter.
        unseen = [
            path
            for path, bounded in bounds.paths.items()
            if pointers.keys() & bounds.parents[self._action.paths.index(bounded)]
        ]
        normalizing = read_options(normalize, magnify_sparse, clip_normalized)
        self._trunk = Trunk(
            self._observation, torso, observation_keys, [*self._masks.paths, *unseen],
            preprocessors, normalizing, encodings=encodings,
        )  # fmt: skip
        for index, each in chosen.items():
            self._trunk.embedding_size(each.embedding, names[index])  # Checks the name.
        sets = {
            index: pointing.find_set(each, specs[index], names[index], self._trunk.entity_shapes)
            for index, each in pointers.items()
        }
        embeddings = {index: each.embedding for index, each in chosen.items()}
        self._inputs = HeadInputs(self._dependencies, self._masks, bounds, embeddings, sets)
        bounded = {path: specs[self._action.paths.index(at)] for path, at in bounds.paths.items()}
        row = example_rows(observation_space, self._trunk.state_spec, bounded)
        example, _ = self._head_inputs(row)
        self._parts = [
            ActionPart.set_up(index, self._dependencies, each, example[index])
            for index, each in chosen.items()
        ]
        # Keras tracks and stores the layers through these two, since a part is no layer.
        self._heads = {str(part.index): part.head for part in self._parts}
        self._mixers = {str(part.index): part.mixer for part in self._parts if part.mixer}
        saved_arguments(self).update(torso=self.torso, head=self.head)
        record(self)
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

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        paths = super().mask_paths
        for index, path in self._inputs.sets.items():
            action, (slots, _) = self._action.paths[index], self._trunk.entity_shapes[path]
            if self._dependencies.sizes([index]) == (slots,):  # Else the set may be empty.
                paths.setdefault((*path, "valid"), None if action in paths.values() else action)
        return paths

    @property
    def bounds_paths(self) -> dict[Path, Path]:
        return dict(self._inputs.bounds.paths)

    @property
    def parent_paths(self) -> dict[Path, tuple[Path, ...]]:
        paths = self._action.paths
        return {
            path: tuple(paths[parent] for parent in parents)
            for path, parents in zip(paths, self._dependencies.parents, strict=True)
            if parents
        }

    def update_normalizer(self, observations: Nest) -> None:
        self._trunk.feed(observations, lambda: has_moved(self))

    def forward(self, rows: Rows) -> tuple[Nest, Nest]:
        inputs, state = self._head_inputs(rows)
        made = {part.index: part.distribution(inputs[part.index]) for part in self._parts}
        parts = self._action.unflatten(
            made[index] if spec.size else point_mass(np.zeros(0), spec, rows)
            for index, spec in enumerate(self._action.specs)
        )
        return Dependent(parts) if any(self._dependencies.parents) else parts, state

    def _network(self) -> Network:
        layers = {x.index: [x.head] if x.mixer is None else [x.head, x.mixer] for x in self._parts}
        return super()._network()._replace(trunk=self._trunk, heads=layers)

    def _head_inputs(self, rows: Rows) -> tuple[dict[int, Inputs], Nest]:
        embeddings, state = self._trunk.embed(rows.observation, rows.state, rows.timeline)
        return self._inputs(rows, embeddings), state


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
