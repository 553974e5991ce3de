"""The policy made of an encoder, a torso and heads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import distributions, heads
from tfpolicies._core import choices, module_weights, substitution, training
from tfpolicies._core.calls import Unpacked
from tfpolicies._core.layers import has_moved, register, saved_arguments
from tfpolicies._core.legality.bounds import ActionBounds
from tfpolicies._core.legality.dependencies import Dependencies, DependsOn, Table
from tfpolicies._core.legality.masks import DEFAULT_KEY, Masks
from tfpolicies._core.rows import Rows, example_rows
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.adapter import adapt
from tfpolicies.distributions.dependent import Conditional, Context, Dependent, Factory
from tfpolicies.distributions.wrappers import WithinBounds, unit_spec
from tfpolicies.heads.head import Head, attach, bijector_variables, distribute, require_masking
from tfpolicies.networks.encodings import Encodings, record
from tfpolicies.networks.feedforward import MLP
from tfpolicies.networks.inputs import Preprocessors
from tfpolicies.networks.normalizer import DEFAULT_CLIP, Normalize, read_options
from tfpolicies.networks.trunk import Trunk
from tfpolicies.policies.leafwise import LeafwisePolicy, point_mass
from tfpolicies.policies.restrictions import Inputs, Restrictions, chosen, find_set
from tfpolicies.policies.summary import Network
from tfpolicies.specs import Key, Nest, Path, Space, Spec

Embeddings = Mapping[Any, Any]  # As `Trunk.embed` gives them.

_MIXER_SIZES = (64, 64)


@register
class ActorPolicy(LeafwisePolicy):
    """A trainable policy for any spaces of fixed shape.

    Args:
        observation_space: A Gymnasium or `gym` space, or a nest of specs.
        action_space: Likewise.
        torso: Any Keras 3 model from the encoded observation `[N, F]` to an embedding or a
            dict of named ones; or a `networks.Recurrent`. One with named inputs, or with
            `input_keys`, gets the observation's parts by key. An embedding may be a map
            `[N, *cells, C]` with the action's first axes. Default: `networks.MLP()`.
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
        # The masks come later, since their shapes depend on the heads.
        super().__init__(observation_space, action_space, None, depends_on, **kwargs)
        specs, names = self._action.specs, self._action.names
        given = _choose_heads(self._action.nest, head, "action")
        chosen = {index: each for index, each in enumerate(given) if specs[index].size}
        pointers = {i for i, each in chosen.items() if isinstance(each, heads.Pointer)}
        ranked = {i for i, each in chosen.items() if isinstance(each, heads.Ranking)}
        self.mask_key = mask_key
        self._masks = Masks(self._observation, self._action, mask_key, self._dependencies, ranked)
        bounds = ActionBounds(self._observation, self._dependencies, bounds_key)
        # Read as one vector, a table over entities would make their order matter.
        unseen = [
            path
            for path, bounded in bounds.paths.items()
            if pointers.intersection(bounds.parents[self._action.paths.index(bounded)])
        ]
        normalizing = read_options(normalize, magnify_sparse, clip_normalized)
        self._trunk = Trunk(
            self._observation, torso, observation_keys, [*self._masks.paths, *unseen],
            preprocessors, normalizing, encodings=encodings,
        )  # fmt: skip
        cells: dict[int, int] = {}
        sets: dict[int, Path] = {}
        for index, each in chosen.items():
            shape = self._trunk.embedding_shape(each.embedding, names[index])
            cells[index] = _count_cells(shape, specs[index], names[index], index in ranked)
            path = find_set(each, specs[index], names[index], self._trunk.entity_shapes)
            if path is not None:
                sets[index] = path
        self._embeddings = [(index, each.embedding) for index, each in chosen.items()]
        self._restrictions = Restrictions(self._dependencies, self._masks, bounds, sets, ranked)
        self._is_restricted = bool(self._masks.names or bounds.paths or sets)
        bounded = {path: specs[self._action.paths.index(at)] for path, at in bounds.paths.items()}
        row = example_rows(observation_space, self._trunk.state_spec, bounded)
        example = self._head_inputs(row, self._trunk.embed(row.observation, row.state)[0])
        self._parts = [
            ActionPart.set_up(index, self._dependencies, each, example[index], cells[index])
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
        for index, path in self._restrictions.sets.items():
            action, (slots, _) = self._action.paths[index], self._trunk.entity_shapes[path]
            count = choices.counts(self._action.specs[index]).max()
            if count == slots:  # Else the set may be empty.
                paths.setdefault((*path, "valid"), None if action in paths.values() else action)
        return paths

    @property
    def bounds_paths(self) -> dict[Path, Path]:
        return dict(self._restrictions.bounds.paths)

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
        embeddings, state = self._trunk.embed(rows.observation, rows.state, rows.timeline)
        return self._distributions(rows, embeddings), state

    def distribution_and_embeddings(self, given: Unpacked) -> tuple[Distribution, Embeddings]:
        """For a critic that shares the trunk: a call's distribution, and its rows' embeddings."""
        rows = given.rows
        embeddings, _ = self._trunk.embed(rows.observation, rows.state, rows.timeline)
        joint = self._joint(self._distributions(rows, embeddings), rows)
        return self._batched(joint, given), embeddings

    def _distributions(self, rows: Rows, embeddings: Embeddings) -> Nest:
        inputs = self._head_inputs(rows, embeddings)
        made = {part.index: part.distribution(inputs[part.index]) for part in self._parts}
        parts = self._action.unflatten(
            made[index] if spec.size else point_mass(np.zeros(0), spec, rows)
            for index, spec in enumerate(self._action.specs)
        )
        return Dependent(parts) if any(self._dependencies.parents) else parts

    def _network(self) -> Network:
        layers = {x.index: [x.head] if x.mixer is None else [x.head, x.mixer] for x in self._parts}
        return super()._network()._replace(trunk=self._trunk, heads=layers)

    def _head_inputs(self, rows: Rows, embeddings: Embeddings) -> dict[int, Inputs]:
        inputs = {i: {"features": Table((), _flat(embeddings[key]))} for i, key in self._embeddings}
        if rows.temperature is not None:
            is_nest = isinstance(rows.temperature, (dict, tuple))
            temperatures = self._action.flatten(rows.temperature) if is_nest else None
            for index, own in inputs.items():
                temperature = rows.temperature if temperatures is None else temperatures[index]
                own["temperature"] = Table((), temperature[:, None])
        if self._is_restricted:
            self._restrictions.add_to(inputs, rows, embeddings)
        return inputs


@dataclasses.dataclass(eq=False)
class ActionPart:
    """One leaf of an `ActorPolicy`'s action. Being no layer, it leaves the weights to the policy.

    Attributes:
        index: The leaf's place in the action's layout.
        dependencies: Those of the whole action.
        table_parents: The parents that index each of the leaf's inputs.
        head: The leaf's head.
        mixer: If the leaf has parents, the network that joins their values to the features, since
            a head's linear layer could only add their effects.
        factory: If the leaf has parents, or a table, how to make its distribution later.
        adds_losses: Whether a head with a factory has an activity regulariser or calls `add_loss`.
    """

    index: int
    dependencies: Dependencies
    table_parents: dict[str, tuple[int, ...]]
    head: Head
    mixer: keras.Layer | None = None
    factory: Factory | None = None
    adds_losses: bool = False

    @classmethod
    def set_up(
        cls, index: int, dependencies: Dependencies, head: Head, example: Inputs, cells: int
    ) -> ActionPart:
        """Makes the weights, from the inputs for one valid row and its embedding's cells."""
        action, seen = dependencies.action, dependencies.parents[index]
        spec, name = action.specs[index], action.names[index]
        table_parents = {key: table.parents for key, table in example.items()}
        mixer = MLP(_MIXER_SIZES, dtype="float32") if seen else None
        part = cls(index, dependencies, table_parents, head, mixer)
        indices = {*seen, *(parent for each in table_parents.values() for parent in each)}
        parents = {parent: action.specs[parent] for parent in sorted(indices)}
        values = {parent: tf.zeros([1, *each.shape]) for parent, each in parents.items()}
        context = {key: table.entries for key, table in example.items()}
        rows = tf.zeros(1, tf.int32)

        size = part._features(part._look_up(context, rows, values), values).shape[-1]
        subject = f"{name}, whose features include its parents'" if seen else name
        is_ranking = isinstance(head, heads.Ranking)
        sizes = {"cells": 1 if seen else cells}  # The parents' values belong to no cell.
        if is_ranking and "candidates" in example:
            sizes["entity_size"] = example["candidates"].entries.shape[-1]
        head_spec = unit_spec(spec) if "bounds" in example else spec
        part.head = attach(head, head_spec, size, subject, **sizes)
        if "mask" in example and not is_ranking:
            require_masking(part.head, size, name)
        if "bounds" in example:
            _require_density_alone(distribute(part.head, tf.ones([1, size])), name)
        if parents:
            weights = [*part.head.weights, *(mixer.weights if mixer else ())]
            weights += [variable for variable, _ in module_weights.unlisted_variables(part.head)]
            made = part._make(context, rows, values)
            # A bijector reads even a Keras weight as the `tf.Variable` inside it.
            make = substitution.Stateless(part._make, [*weights, *bijector_variables(made)])
            part.factory = Factory(make, parents, made)
            with keras.StatelessScope(collect_losses=True) as scope:
                part._make(context, rows, values)
            part.adds_losses = bool(scope.losses)
        return part

    def distribution(self, inputs: Inputs) -> Distribution:
        """The leaf's distribution for `N` rows; a `Conditional` if it has parents."""
        context = {name: table.entries for name, table in inputs.items()}
        if self.factory is None:
            return self._distribute(context, {})
        if self.adds_losses and self.head.trainable and training.in_pass():
            raise ValueError(
                f"{self.dependencies.action.names[self.index]}: its head runs anew for each value "
                "of its parents, so its activity regularisers and add_loss calls cannot be "
                "applied. Put them in the torso, or use a weight regulariser."
            )
        return Conditional(self.factory, context)

    def _make(
        self, context: Context, rows: tf.Tensor, values: Mapping[int, tf.Tensor]
    ) -> Distribution:
        return self._distribute(self._look_up(context, rows, values), values)

    def _look_up(
        self, context: Context, rows: tf.Tensor, values: Mapping[int, tf.Tensor]
    ) -> Context:
        return {
            name: self.dependencies.look_up(
                Table(self.table_parents.get(name, ()), entries), rows, values
            )
            for name, entries in context.items()
        }

    def _distribute(self, inputs: Context, values: Mapping[int, tf.Tensor]) -> Distribution:
        features, mask = self._features(inputs, values), inputs.get("mask")
        made = self.head.distribution(features, inputs.get("temperature"), mask)
        if not isinstance(made, Distribution):
            made = adapt(made, self.head.spec, type(self.head).__name__, mask)
        if "bounds" not in inputs:
            return made
        spec = self.dependencies.action.specs[self.index]
        return WithinBounds(made, *self._low_and_high(inputs), spec)

    def _features(self, inputs: Context, values: Mapping[int, tf.Tensor]) -> tf.Tensor:
        features, specs = inputs["features"], self.dependencies.action.specs
        if self.mixer is not None:
            seen = [
                inputs[chosen(parent)]
                if chosen(parent) in inputs
                else _encode(values[parent], specs[parent])
                for parent in self.dependencies.parents[self.index]
            ]
            if "bounds" in inputs:
                seen += [_squeeze(each) for each in self._low_and_high(inputs)]
            joined = tf.concat([features, *seen], axis=-1)
            features = tf.concat([joined, self.mixer(joined)], axis=-1)
        if "candidates" not in inputs:
            return features
        candidates = inputs["candidates"]
        if isinstance(self.head, heads.Ranking):
            return tf.concat([features, _flat(candidates)], axis=-1)
        count, width = candidates.shape[1], candidates.shape[2] + features.shape[1]
        beside_each = tf.concat([candidates, tf.tile(features[:, None], [1, count, 1])], axis=-1)
        return tf.reshape(beside_each, [-1, count * width])

    def _low_and_high(self, inputs: Context) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = tf.unstack(inputs["bounds"], num=2, axis=1)
        # A table's empty entry has a forbidden parent, so it must score -inf, and not NaN.
        return low, tf.maximum(low, high) if self.table_parents["bounds"] else high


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


def _count_cells(shape: tuple[int, ...], spec: Spec, name: str, is_ranking: bool) -> int:
    """How many cells an embedding of this shape has. Each must have a like share of the action."""
    cells = shape if shape == spec.shape and len(shape) > 1 else shape[:-1]
    count = math.prod(cells)
    if not cells or is_ranking or (spec.size == 1 and not spec.is_continuous):
        return count  # The head shares its choices among the cells.
    fits = cells == spec.shape[: len(cells)] or (len(spec.shape) == 1 and not spec.size % count)
    if fits and not spec.is_continuous:
        fits = not np.ptp(choices.counts(spec).reshape(count, -1), axis=0).any()
    if not fits:
        raise ValueError(
            f"{name}: expected an embedding (N, F), or a map (N, *cells, C) whose cells have like "
            f"parts of {spec}, got rows of shape {shape}. Flatten it in the torso."
        )
    return count


def _flat(rows: tf.Tensor) -> tf.Tensor:
    return rows if rows.shape.rank == 2 else tf.reshape(rows, [-1, math.prod(rows.shape[1:])])


def _encode(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """A parent's values as features `[M, F]`: one-hot if discrete, else near [-1, 1]."""
    if not spec.is_continuous:
        return choices.one_hot(value, spec)
    value = tf.reshape(tf.cast(value, tf.float32), [-1, spec.size])
    space = bounds_of(spec)
    return _squeeze((value - space.middle) / space.half_width)


def _squeeze(value: tf.Tensor) -> tf.Tensor:
    """Leaves [-1, 1] as it is, and grows only logarithmically beyond it."""
    inside = tf.minimum(tf.maximum(value, -1.0), 1.0)
    return inside * (1.0 + tf.math.log(tf.maximum(tf.abs(value), 1.0)))


def _require_density_alone(example: Distribution, name: str) -> None:
    if isinstance(example, (distributions.ClippedNormal, distributions.Clamped)):
        raise ValueError(
            f"{name}: a {example.name} has mass on its bounds, so bounds_key cannot stretch it. "
            "Use a squashed head, such as heads.Gaussian()."
        )
