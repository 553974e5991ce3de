"""How each leaf of an action gets its distribution: from its head, its limits and its parents."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import keras
import tensorflow as tf

from tfpolicies import distributions
from tfpolicies._core import choices, foreign, substitution, training
from tfpolicies._core.dependencies import Dependencies, Table
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.adapter import adapt
from tfpolicies.distributions.dependent import Conditional, Context, Factory
from tfpolicies.distributions.wrappers import WithinBounds, unit_spec
from tfpolicies.heads.head import Head, attach, bijector_variables, distribute, require_masking
from tfpolicies.networks.feedforward import MLP
from tfpolicies.policies.head_inputs import Inputs, chosen
from tfpolicies.specs import Spec

_MIXER_SIZES = (64, 64)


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
        cls, index: int, dependencies: Dependencies, head: Head, example: Inputs
    ) -> ActionPart:
        """Makes the weights, from the inputs for one valid row."""
        action, seen = dependencies.action, dependencies.parents[index]
        spec, name = action.specs[index], action.names[index]
        table_parents = {key: table.parents for key, table in example.items()}
        mixer = MLP(_MIXER_SIZES, dtype="float32") if seen else None
        part = cls(index, dependencies, table_parents, head, mixer)
        indices = {*seen, *(parent for each in table_parents.values() for parent in each)}
        parents = {parent: action.specs[parent] for parent in sorted(indices)}
        values = {parent: tf.zeros([1, *each.shape]) for parent, each in parents.items()}
        context, rows = (
            {key: table.entries for key, table in example.items()},
            tf.zeros(1, tf.int32),
        )

        size = part._features(part._look_up(context, rows, values), values).shape[-1]
        subject = f"{name}, whose features include its parents'" if seen else name
        part.head = attach(head, unit_spec(spec) if "bounds" in example else spec, size, subject)
        if "mask" in example:
            require_masking(part.head, size, name)
        if "bounds" in example:
            _require_density_alone(distribute(part.head, tf.ones([1, size])), name)
        if parents:
            weights = [*part.head.weights, *(mixer.weights if mixer else ())]
            weights += [variable for variable, _ in foreign.unlisted_variables(part.head)]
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
        count, width = candidates.shape[1], candidates.shape[2] + features.shape[1]
        beside_each = tf.concat([candidates, tf.tile(features[:, None], [1, count, 1])], axis=-1)
        return tf.reshape(beside_each, [-1, count * width])

    def _low_and_high(self, inputs: Context) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = tf.unstack(inputs["bounds"], num=2, axis=1)
        # A table's empty entry has a forbidden parent, so it must score -inf, and not NaN.
        return low, tf.maximum(low, high) if self.table_parents["bounds"] else high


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
