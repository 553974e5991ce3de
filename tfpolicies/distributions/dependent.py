"""One distribution over a nest of parts, some of which depend on others."""

from __future__ import annotations

import dataclasses
import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import calls, choices, substitution
from tfpolicies._core.layout import Layout, working_dtype
from tfpolicies._core.legality.dependencies import topological_order
from tfpolicies._core.rows import rebatch, shape_of
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    batch_sizes,
    declare,
    is_reparameterized,
    needs_broadcast,
    require_same_spec,
    reshape,
    set_untracked,
)
from tfpolicies.distributions.joint import Joint, total
from tfpolicies.specs import Array, Nest, Spec

# Each row's children are evaluated for at most this many values of their parents.
_MOST_POINTS = 1024
_SAMPLES = 128
# Named tensors that share their batch axes.
Context = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Factory:
    """All of a `Conditional` that does not vary from call to call.

    Attributes:
        make: From a context `[N, ...]`, which of its rows to use `[M]` and the parents' values
            `[M, ...]`, makes the distribution, with batch shape `[M]`.
        parents: The spec of each parent, by its index among the action's leaves.
        example: One of its results, which has the specs and the noise of them all.
    """

    make: substitution.Stateless
    parents: Mapping[int, Spec]
    example: Distribution


class Conditional(Distribution):
    """A part of a `Dependent`. `given_parents` makes it a distribution that can draw and score.

    Like every distribution it is a snapshot: it reads the weights once, when it is made.

    Args:
        factory: How to make the distribution.
        context: The tensors that the factory needs, `[*batch_shape, ...]`.
        ranks: How many axes each has after the batch axes. Default: all but one.
        weights: Values for the factory's weights. Default: their own.
        record: See `with_record`.
    """

    _parameter_properties = declare(
        context=lambda self: self.ranks,
        weights=None,
        record=lambda self: tree.map_structure(lambda spec: len(spec.shape), self.record_spec),
    )

    def __init__(
        self,
        factory: Factory,
        context: Context,
        ranks: Mapping[str, int] | None = None,
        weights: Sequence[tf.Tensor] | None = None,
        record: Nest = None,
    ) -> None:
        ranks = ranks or {name: leaf.shape.rank - 1 for name, leaf in context.items()}
        weights = tuple(
            map(tf.convert_to_tensor, factory.make.weights if weights is None else weights)
        )
        given = dict(factory=factory, context=context, ranks=ranks, weights=weights, record=record)
        example = factory.example
        set_untracked(self, **given, record_spec=example.record_spec, noise_size=example.noise_size)
        super().__init__(example.spec, given, is_reparameterized(example))

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.factory.example.base_noise

    def given_parents(self, values: Mapping[int, tf.Tensor]) -> Distribution:
        """The distribution for these values of the parents, whose batch axes broadcast with ours.

        Rows are named by their index, so that the context is not copied for each sample.
        """
        sizes, parents = batch_sizes(self), self.factory.parents
        count = math.prod(sizes)
        rows = tf.reshape(tf.range(count), tf.cast(sizes, tf.int32))
        for index, spec in parents.items():
            rank = values[index].shape.rank - len(spec.shape)
            if needs_broadcast(rows.shape, values[index].shape[:rank]):
                rows += tf.zeros(tf.cast(shape_of(values[index])[:rank], tf.int32), tf.int32)
        batch = shape_of(rows)

        def as_rows(value: tf.Tensor, spec: Spec) -> tf.Tensor:
            if needs_broadcast(value.shape, rows.shape + spec.shape):
                value = tf.broadcast_to(value, [*batch, *spec.shape])
            return rebatch(value, len(batch), [math.prod(batch)])

        flat = {index: as_rows(values[index], spec) for index, spec in parents.items()}
        context = rebatch(self.context, len(sizes), [count])
        made = self.factory.make(self.weights, context, tf.reshape(rows, [-1]), flat)
        made = made if len(batch) == 1 else reshape(made, batch)
        return made if self.record is None else made.with_record(self.record)

    def with_record(self, record: Nest) -> Distribution:
        layout = Layout(self.record_spec, "record")
        return self.copy(record=layout.map(lambda _, leaf: tf.stop_gradient(leaf), record))

    def standard(self) -> Distribution | None:
        if self.factory.example.standard() is None:
            return None
        return self.copy(record=None).then(lambda made: made.standard())

    def then(self, function: Callable[[Distribution], Distribution]) -> Conditional:
        """The part that is `function(made)` wherever this one is `made`."""
        old = self.factory.make
        make = substitution.Stateless(lambda *given: function(old.function(*given)), old.weights)
        return self.copy(
            factory=Factory(make, self.factory.parents, function(self.factory.example))
        )

    def _needs_parents(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "This part of the action depends on others, so it has no distribution of its own. "
            "Use the whole distribution's log_prob_parts, entropy_parts or given(action)."
        )

    draw = score = _entropy = _mean = _variance = _needs_parents

    def _batch_shape(self) -> tf.TensorShape:
        name, leaf = next(iter(self.context.items()))
        return leaf.shape[: leaf.shape.rank - self.ranks[name]]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(next(iter(self.context.values())))[: self.batch_shape.rank]


class Dependent(Joint):
    """`p(a) = prod_i p(a_i | parents of a_i)`, for parts that form no cycle.

    The mode takes each part's mode in turn, given its parents' modes. Entropy, KL and moments
    sum over the discrete parents if they have at most 1,024 combinations. Other parents take 128
    fixed, stratified samples, which gives an estimate.

    Args:
        parts: Dicts and tuples of distributions and `Conditional`s, over single arrays.
    """

    def given(self, value: Nest) -> Joint:
        leaves, _ = calls.read_leaves(self._layout, value)
        values = dict(enumerate(map(tf.convert_to_tensor, leaves)))
        return Joint(self._layout.unflatten(_given(leaf, values) for leaf in self._leaves))

    def leaves(self) -> list[Distribution]:
        return self.given(self.draw(None).value).leaves()

    def log_prob_parts(self, value: Nest) -> Nest:
        return self.given(value).log_prob_parts(value)

    def entropy_parts(self) -> Nest:
        """Each part's entropy given its parents, averaged over them."""
        points = _Points.of(self)
        return self._layout.unflatten(points.mean(part.entropy()) for part in points.parts)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        leaves = self._aligned() if noise is None else self._leaves
        starts = np.cumsum([0, *(leaf.noise_size for leaf in leaves)]).tolist()
        draws: dict[int, Draw] = {}
        values: dict[int, tf.Tensor] = {}
        for index in topological_order(list(map(_parents, leaves))):
            own = None if noise is None else noise[..., starts[index] : starts[index + 1]]
            draws[index] = _given(leaves[index], values).draw(own)
            values[index] = draws[index].value
        actions, log_probs, records = zip(*(draws[i] for i in range(len(leaves))), strict=True)
        unflatten = self._layout.unflatten
        return Draw(unflatten(actions), total(log_probs), unflatten(records))

    def score(self, value: Nest) -> tf.Tensor:
        values = dict(enumerate(self._layout.flatten(value)))
        return total(_given(leaf, values).score(values[i]) for i, leaf in enumerate(self._leaves))

    def diagnostics(self) -> dict[str, tf.Tensor]:
        points = _Points.of(self)
        independent = Joint(self._layout.unflatten(points.parts))
        return {name: points.mean(each) for name, each in independent.diagnostics().items()}

    def _entropy(self) -> tf.Tensor:
        points = _Points.of(self)
        return total(points.mean(part.entropy()) for part in points.parts)

    def _mean(self) -> Nest:
        points = _Points.of(self)
        return self._layout.unflatten(
            points.mean(part.mean(), len(part.spec.shape)) for part in points.parts
        )

    def _variance(self) -> Nest:
        points = _Points.of(self)

        def total_variance(part: Distribution) -> tf.Tensor:
            means, rank = part.mean(), len(part.spec.shape)
            return points.mean(part.variance() + tf.square(means - points.mean(means, rank)), rank)

        return self._layout.unflatten(map(total_variance, points.parts))


class _Points(NamedTuple):
    """`P` weighted values of the parents, over which a sum stands for an expectation.

    Attributes:
        values: Each parent's values, which broadcast to `[P, *batch_shape, *spec.shape]`.
        weights: `[P, *batch_shape]`, summing to 1 over the first axis.
        parts: Each part's distribution given them.
    """

    values: dict[int, tf.Tensor]
    weights: tf.Tensor
    parts: list[Distribution]

    @classmethod
    def of(cls, joint: Joint, other: Joint | None = None) -> _Points:
        """The points for `joint`, which also cover the parents that `other` has."""
        leaves, pair = tree.flatten(joint.parts), (joint, joint if other is None else other)
        edges = [[*_parents(a), *_parents(b)] for a, b in zip(leaves, tree.flatten(pair[1].parts))]
        try:
            order = topological_order(edges)
        except graphlib.CycleError:
            raise ValueError("KL: the two policies draw their parts in opposite orders.") from None
        parents = {parent: leaves[parent] for each in edges for parent in each}
        listed, noise = _design({index: parents[index] for index in order if index in parents})
        ones = [1] * max(each.batch_shape.rank for each in pair)
        count = len(next(iter({**listed, **noise}.values())))
        weights = tf.ones([count, *ones])
        values: dict[int, tf.Tensor] = {}
        parts = {}
        for index in order:
            part = parts[index] = _given(leaves[index], values)
            if index in listed:
                values[index] = tf.constant(listed[index].reshape(count, *ones, *part.spec.shape))
                weights *= tf.exp(tf.cast(part.score(values[index]), tf.float32))
            elif index in noise:
                shaped = noise[index].reshape(count, *ones, part.noise_size)
                values[index], log_prob, record = part.draw(tf.constant(shaped, tf.float32))
                if not is_reparameterized(part):
                    # A factor of 1 whose gradient is the score function's (Foerster et al., 2018).
                    values[index] = tf.stop_gradient(values[index])
                    log_prob = tf.cast(part.with_record(record).score(values[index]), tf.float32)
                    weights *= tf.exp(log_prob - tf.stop_gradient(log_prob))
        # This averages over the samples, and takes a baseline off the score function's gradient.
        weights /= tf.reduce_sum(weights, axis=0)
        return cls(values, weights, [parts[index] for index in range(len(leaves))])

    def mean(self, quantity: tf.Tensor, event_rank: int = 0) -> tf.Tensor:
        """The expectation of a quantity that broadcasts to `[P, *batch_shape, *event_shape]`."""
        weights = tf.cast(self.weights[(..., *[None] * event_rank)], quantity.dtype)
        # Parents that cannot happen may have an infinite KL.
        possible = tf.where(tf.equal(weights, 0), tf.zeros_like(quantity), quantity)
        return tf.reduce_sum(weights * possible, axis=0)


@tfp.distributions.RegisterKL(Dependent, Dependent)
@tfp.distributions.RegisterKL(Dependent, Joint)
@tfp.distributions.RegisterKL(Joint, Dependent)
def _kl(p: Joint, q: Joint, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    points = _Points.of(p, q)
    return total(
        points.mean(part.kl_divergence(_given(leaf, points.values)))
        for part, leaf in zip(points.parts, tree.flatten(q.parts), strict=True)
    )


def _parents(part: Distribution) -> list[int]:
    return list(part.factory.parents) if isinstance(part, Conditional) else []


def _given(part: Distribution, values: Mapping[int, tf.Tensor]) -> Distribution:
    return part.given_parents(values) if isinstance(part, Conditional) else part


def _count(spec: Spec) -> float:
    """How many values the spec has."""
    return math.inf if spec.is_continuous else math.prod(choices.counts(spec).ravel().tolist())


def _design(parents: Mapping[int, Distribution]) -> tuple[dict[int, Array], dict[int, Array]]:
    """The values `[P, size]` of the parents that are listed, and noise `[P, ...]` for the rest."""
    counts = {index: _count(part.spec) for index, part in parents.items()}
    samples = 1 if math.prod(counts.values()) <= _MOST_POINTS else _SAMPLES
    listed: list[int] = []
    for index, count in counts.items():
        if samples * count * math.prod(counts[each] for each in listed) <= _MOST_POINTS:
            listed.append(index)
    # A grid with an axis for each element of a listed parent, and a last one for the samples.
    sizes = [size for index in listed for size in choices.counts(parents[index].spec).ravel()]
    *digits, sample = np.indices([*sizes, samples]).reshape(len(sizes) + 1, -1)
    width = sum(part.noise_size for index, part in parents.items() if index not in listed)
    columns = stratified_noise(samples, width, 0)[sample]
    values, noise = {}, {}
    for index, part in parents.items():
        if index in listed:
            own, digits = np.stack(digits[: part.spec.size], axis=1), digits[part.spec.size :]
            value = own + part.spec.low.astype(np.int64).ravel()
            values[index] = value.astype(working_dtype(part.spec))
        else:
            noise[index], columns = np.split(columns, [part.noise_size], axis=1)
    return values, noise
