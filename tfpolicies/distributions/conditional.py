"""One part of an action whose distribution is known only once its parents are."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, cast

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import substitution, tensors
from tfpolicies._core.layout import Layout
from tfpolicies.distributions.batching import reshape
from tfpolicies.distributions.distribution import (
    Distribution,
    ParameterFunction,
    needs_broadcast,
    require_same_kind,
    set_untracked,
)
from tfpolicies.specs import Nest, Spec

# Named tensors that share their batch axes.
Context = dict[str, tf.Tensor]
# Takes a context `[N, ...]`, which of its rows to use `[M]`, and the parents' values `[M, ...]`.
Maker = Callable[[Context, tf.Tensor, Mapping[int, tf.Tensor]], Distribution]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All of a `Conditional` that does not vary from call to call.

    Attributes:
        make: Makes the distribution, with batch shape `[M]`.
        parents: The spec of each parent, by its index among the action's leaves.
        variables: The weights that `make` reads.
        example: One of its results, which has the specs and the noise of them all.
    """

    make: Maker
    parents: Mapping[int, Spec]
    variables: Sequence[keras.Variable | tf.Variable]
    example: Distribution

    def make_with(self, weights: Sequence[tf.Tensor], *arguments: Nest) -> Distribution:
        """`make(*arguments)`, reading `weights` in place of the variables."""

        def make(weights: Sequence[tf.Tensor], arguments: Nest) -> Distribution:
            with substitution.with_weights(self.variables, weights):
                return self.make(*arguments)

        # A tf.Module's variables can be replaced only in a graph.
        if tf.executing_eagerly() and any(isinstance(each, tf.Variable) for each in self.variables):
            return tf.function(make, autograph=False)(weights, arguments)
        return make(weights, arguments)


class Conditional(Distribution):
    """A part of a `Dependent`. `given_parents` makes it a distribution that can draw and score.

    Like every distribution it is a snapshot: it reads the weights once, when it is made.

    Args:
        recipe: How to make the distribution.
        context: The tensors that the recipe needs, `[*batch_shape, ...]`.
        batch_rank: How many of their axes are batch axes.
        weights: Values for the recipe's variables. Default: their own.
        record: See `with_record`.
    """

    recipe: Recipe
    context: Context
    weights: tuple[tf.Tensor, ...]
    record: Nest

    def __init__(
        self,
        recipe: Recipe,
        context: Context,
        batch_rank: int = 1,
        weights: Sequence[tf.Tensor] | None = None,
        record: Nest = None,
    ) -> None:
        weights = tuple(map(tf.convert_to_tensor, recipe.variables if weights is None else weights))
        parameters = dict(
            recipe=recipe, context=context, batch_rank=batch_rank, weights=weights, record=record
        )
        example, self.batch_rank = recipe.example, batch_rank
        set_untracked(self, recipe=recipe, context=context, weights=weights, record=record)
        set_untracked(self, record_spec=example.record_spec, noise_size=example.noise_size)
        reparameterized = example.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        super().__init__(example.spec, parameters, reparameterized)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: None = None) -> dict[str, object]:
        return {}

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.recipe.example.base_noise

    def given_parents(self, values: Mapping[int, tf.Tensor]) -> Distribution:
        """The distribution for these values of the parents, whose batch axes broadcast with ours.

        Rows are named by their index, so that the context is not copied for each sample.
        """
        sizes, parents = self._batch_sizes(), self.recipe.parents
        count = math.prod(sizes)
        rows = tf.reshape(tf.range(count), tf.cast(sizes, tf.int32))
        for index, spec in parents.items():
            rank = values[index].shape.rank - len(spec.shape)
            if needs_broadcast(rows.shape, values[index].shape[:rank]):
                rows += tf.zeros(tf.cast(tensors.shape(values[index])[:rank], tf.int32), tf.int32)
        batch = tensors.shape(rows)

        def as_rows(value: tf.Tensor, spec: Spec) -> tf.Tensor:
            if needs_broadcast(value.shape, rows.shape + spec.shape):
                value = tf.broadcast_to(value, [*batch, *spec.shape])
            return tensors.rebatch(value, len(batch), [math.prod(batch)])

        flat = {index: as_rows(values[index], spec) for index, spec in parents.items()}
        context = tensors.rebatch(self.context, len(sizes), [count])
        made = self.recipe.make_with(self.weights, context, tf.reshape(rows, [-1]), flat)
        made = made if len(batch) == 1 else reshape(made, batch)
        return made if self.record is None else made.with_record(self.record)

    def with_record(self, record: Nest) -> Distribution:
        layout = Layout(self.record_spec, "record")
        return self.copy(record=layout.map(lambda _, leaf: tf.stop_gradient(leaf), record))

    def standard(self) -> Distribution | None:
        recipe, example = self.recipe, self.recipe.example.standard()
        if example is None:
            return None

        def make(*arguments: Nest) -> Distribution:
            return cast(Distribution, recipe.make(*arguments).standard())

        return self.copy(
            recipe=dataclasses.replace(recipe, make=make, example=example), record=None
        )

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)
        every = (self, *others)
        if len({(each.record is None, *each.context) for each in every}) > 1:
            raise ValueError("Expected distributions that were all made with the same arguments.")
        ranks = {name: leaf.shape.rank - self.batch_rank for name, leaf in self.context.items()}
        context = {
            name: function(rank, *(each.context[name] for each in every))
            for name, rank in ranks.items()
        }
        weights = [function(None, *same) for same in zip(*(e.weights for e in every), strict=True)]
        record = self.record
        if record is not None:
            record = Layout(self.record_spec, "record").map(
                lambda spec, *leaves: function(len(spec.shape), *leaves),
                *(each.record for each in every),
            )
        name = next(iter(ranks))
        batch_rank = len(context[name].shape) - ranks[name]
        return Conditional(self.recipe, context, batch_rank, weights, record)

    def _needs_parents(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "This part of the action depends on others, so it has no distribution of its own. "
            "Use the whole distribution's log_prob_parts, entropy_parts or given(action)."
        )

    draw = score = _entropy = _mean = _variance = _needs_parents

    def _batch_shape(self) -> tf.TensorShape:
        return next(iter(self.context.values())).shape[: self.batch_rank]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(next(iter(self.context.values())))[: self.batch_rank]
