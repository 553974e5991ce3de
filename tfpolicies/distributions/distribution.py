"""The base of our distributions, and the one map over their tensors that re-batches them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import calls
from tfpolicies._core.calls import no_autograph
from tfpolicies._core.layout import Layout
from tfpolicies._core.rows import Size, rebatch, require, shape_of
from tfpolicies._math import seeds
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.distributions.type_spec import Traceable
from tfpolicies.specs import Nest, Seed, Spec, TensorLike

tfd = tfp.distributions
# Takes the number of axes after the batch axes (None: there are no batch axes), and tensors.
ParameterFunction = Callable[..., tf.Tensor]
MOMENT_SAMPLES = 1024
_Index: TypeAlias = "TensorLike | slice | tuple[object, ...]"


class Draw(NamedTuple):
    """A sample and its log-prob, computed in one pass.

    Attributes:
        value: `[..., *spec.shape]` for each leaf, in its working dtype, such as float32.
        log_prob: `[...]`, summed over the value's elements.
        record: What the value alone does not tell, such as the sample before squashing.
            `Distribution.with_record` takes it, to score the value again later.
    """

    value: Nest
    log_prob: tf.Tensor
    record: Nest = ()


class Distribution(tfp.distributions.Distribution, Traceable):
    """A `tfd.Distribution` whose samples are a pure function of standard normal noise.

    That is what makes one seed give one sample in every runtime. A subclass sets
    `noise_size` and implements `draw`, `score`, `_entropy` and TFP's
    `_parameter_properties`. `log_prob`, `entropy` and `kl_divergence` have exactly the
    batch shape. `mode()` is the greedy action. Where a subclass has no `_mean` or `_variance`,
    they are estimated from 1,024 fixed draws. A `tf.function` takes and returns a distribution
    as the tensors that its `map_parameters` visits.

    Args:
        spec: The nest of specs of one value.
        parameters: The constructor's arguments, from which copies are made.
        reparameterized: Whether gradients flow through samples.
    """

    noise_size: int = 0
    # The spec of `Draw.record`.
    record_spec: Nest = ()

    def __init__(self, spec: Nest, parameters: dict[str, Any], reparameterized: bool) -> None:
        self._layout = Layout(spec, "value")
        if parameters.get("name") is None:  # Copies must suit a subclass that takes no name.
            parameters = {key: value for key, value in parameters.items() if key != "name"}
        super().__init__(
            dtype=self._layout.map(lambda leaf: tf.as_dtype(leaf.dtype)),
            reparameterization_type=(
                tfd.FULLY_REPARAMETERIZED if reparameterized else tfd.NOT_REPARAMETERIZED
            ),
            validate_args=False,
            allow_nan_stats=True,
            parameters=parameters,
            name=parameters.get("name") or type(self).__name__,
        )

    @property
    def spec(self) -> Nest:
        """The nest of specs of one value."""
        return self._layout.nest

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        """Which columns of the noise are the base noise of a Gaussian or a flow."""
        return np.zeros(self.noise_size, bool)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        """Turns noise into a sample and its log-prob, with no randomness of its own.

        `noise` is standard normal `[..., *batch_shape, noise_size]`; `None` means greedy.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement draw.")

    def score(self, value: Nest) -> tf.Tensor:
        """The log-prob `[...]` of tensors `[..., *spec.shape]`, summed over their elements.

        `log_prob` checks and converts its argument, and then calls this, which does neither.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement score.")

    def with_record(self, record: Nest) -> Distribution:
        """A copy that scores the value drawn with `record`, a `Draw.record`, exactly.

        In float32, `tanh` rounds every large sample to the bound, so the action alone no
        longer gives its log-prob. Ratios such as PPO's need the sample before squashing.
        """
        return self

    def standard(self) -> Distribution | None:
        """A fixed prior: N(0, I) through the same bounds, or uniform; a point mass has none."""
        return None

    def leaves(self) -> list[Distribution]:
        """One distribution for each array of the value, in the specs' order.

        Each is given any latent, and the greedy values of any arrays that it depends on.
        """
        return [self]

    def given(self, value: Nest) -> Distribution:
        """The distribution whose arrays are independent, each given its parents in `value`."""
        return self

    def prior_kl(self) -> tf.Tensor:
        """The KL from a latent's posterior to its prior, with the batch shape; 0 without one."""
        return tf.zeros(self.batch_shape_tensor())

    def diagnostics(self) -> dict[str, tf.Tensor]:
        """Named statistics, each with the batch shape."""
        return {"entropy": self.entropy()}

    @no_autograph
    def sample_and_log_prob(
        self, sample_shape: TensorLike = (), seed: Seed = None
    ) -> tuple[Nest, tf.Tensor]:
        """Samples `[*sample_shape, *batch_shape, ...]` and their exact log-probs."""
        draw = self.draw(self._noise(sample_shape, seed))
        return self._layout.map(calls.to_space, draw.value), draw.log_prob

    def sample(
        self, sample_shape: TensorLike = (), seed: Seed = None, name: str | None = None
    ) -> Nest:
        """Samples `[*sample_shape, *batch_shape, ...]`; the same seed gives the same ones."""
        return self.sample_and_log_prob(sample_shape, seed)[0]

    @no_autograph
    def log_prob(self, value: Nest, name: str | None = None) -> tf.Tensor:
        """The log-density or log-mass: finite on the bounds, `-inf` outside the support."""
        leaves, _ = calls.read_leaves(self._layout, value)
        return self.score(self._layout.unflatten(map(tf.convert_to_tensor, leaves)))

    def prob(self, value: Nest, name: str | None = None) -> tf.Tensor:
        """`exp(log_prob(value))`."""
        return tf.exp(self.log_prob(value))

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        """A copy with `function(event_rank, tensor, *others' tensors)` for each tensor."""
        for other in others:
            if type(other) is not type(self):
                raise TypeError(f"Expected another {self.name}, got a {type(other).__name__}.")
            require_same_spec(self.spec, other.spec)
        changed = {}
        for name, properties in self.parameter_properties().items():
            values = [each._field(name) for each in (self, *others)]
            if len({each is None for each in values}) > 1:
                raise ValueError(f"{name}: expected it in every {self.name} or in none, got some.")
            if values[0] is not None:
                changed[name] = map_field(function, properties.instance_event_ndims(self), *values)
        return self.copy(**changed)

    def copy(self, **changed: Any) -> Distribution:
        """A distribution of the same kind with some arguments replaced."""
        return type(self)(**{**self.parameters, **changed})

    def __getitem__(self, index: _Index) -> Distribution:
        """Indexes the batch axes with ints, slices, or one array of integers or booleans."""
        batch = batch_sizes(self)
        count = math.prod(batch)
        rows = _index(tf.reshape(tf.range(count), tf.cast(batch, tf.int32)), index)
        return map_rows(lambda leaf: tf.gather(rebatch(leaf, len(batch), [count]), rows), self)

    def _field(self, name: str) -> Nest:
        """The value of an argument that `_parameter_properties` declares."""
        return getattr(self, name)

    def _noise(self, sample_shape: TensorLike, seed: Seed) -> tf.Tensor:
        known = tf.get_static_value(sample_shape)
        if known is None:
            samples = tf.unstack(tf.reshape(tf.cast(sample_shape, tf.int32), [-1]))
        else:
            samples = [int(size) for size in np.reshape(known, -1)]
        batch = batch_sizes(self)
        if seed is None:
            return seeds.fresh_normal([*samples, *batch, self.noise_size])
        row_seeds = seeds.row_seed_tensor(seed, tf.cast(batch, tf.int32), self.batch_shape)
        count = math.prod(samples)
        noise = seeds.normal(tf.reshape(row_seeds, [-1, 2]), count * self.noise_size)
        noise = tf.reshape(noise, [math.prod(batch), count, self.noise_size])
        return tf.reshape(tf.transpose(noise, [1, 0, 2]), [*samples, *batch, self.noise_size])

    def _broadcast_parameters_with_batch_shape(self, batch_shape: TensorLike) -> Distribution:
        """TFP's wrappers call this before they index us."""
        batch = tf.broadcast_dynamic_shape(self.batch_shape_tensor(), batch_shape)
        return broadcast(self, tf.unstack(batch))

    def _sample_and_log_prob(self, sample_shape: TensorLike, seed: Seed) -> tuple[Nest, tf.Tensor]:
        return self.sample_and_log_prob(sample_shape, seed)

    def _unnormalized_log_prob(self, value: Nest) -> tf.Tensor:
        return self.log_prob(value)

    def _mode(self) -> Nest:
        return self._layout.map(calls.to_space, self.draw(None).value)

    def _mean(self) -> Nest:
        return self._estimate(tf.reduce_mean)

    def _variance(self) -> Nest:
        if type(self)._stddev is not Distribution._stddev:
            return tree.map_structure(tf.square, self._stddev())
        return self._estimate(tf.math.reduce_variance)

    def _stddev(self) -> Nest:
        return tree.map_structure(tf.sqrt, self._variance())

    def _estimate(self, statistic: Callable[..., tf.Tensor]) -> Nest:
        noise = stratified_noise(MOMENT_SAMPLES, self.noise_size, self.batch_shape.rank)
        noise = tf.constant(noise, tf.float32)
        noise = tf.broadcast_to(noise, [MOMENT_SAMPLES, *batch_sizes(self), self.noise_size])
        return self._layout.map(
            lambda _, values: statistic(as_parameters(values)[0], axis=0), self.draw(noise).value
        )

    def _event_shape(self) -> Nest:
        return self._layout.map(lambda leaf: tf.TensorShape(leaf.shape))

    def _event_shape_tensor(self) -> Nest:
        return self._layout.map(lambda leaf: tf.constant(leaf.shape, tf.int32))


def declare(**ranks: int | Callable[[Any], Nest] | None) -> Any:
    """A class's `_parameter_properties`: the arguments that hold tensors, with their event ranks.

    A rank counts the axes after the batch axes; `None` means that all rows share the tensor. It
    may be a function of the distribution, which may return a rank for each leaf of a nest. An
    argument may also hold distributions, or whatever else has `map_parameters`. Then its rank
    says how many of their batch axes are no batch axes of ours.
    """
    properties = {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}
    return classmethod(lambda cls, dtype, num_classes=None: dict(properties))


def value_rank(distribution: Distribution) -> int:
    """The event rank of an argument that has the shape of a value."""
    return len(distribution.spec.shape)


def map_field(function: ParameterFunction, rank: Nest, value: Nest, *others: Nest) -> Nest:
    """`map_parameters` for one declared argument."""
    if tree.is_nested(value):
        ranks = rank if tree.is_nested(rank) else tree.map_structure(lambda _: rank, value)
        one = functools.partial(map_field, function)
        return tree.map_structure(one, ranks, value, *others, check_types=False)
    if not hasattr(value, "map_parameters"):
        return function(rank, value, *others)

    def deeper(own: int | None, *leaves: tf.Tensor) -> tf.Tensor:
        return function(None if own is None else own + rank, *leaves)

    return value.map_parameters(deeper if rank else function, *others)


def map_rows(
    function: Callable[..., tf.Tensor], first: Distribution, *others: Distribution
) -> Distribution:
    """Applies `function` to the parameters that have batch axes, broadcast to the batch."""
    batches = [batch_sizes(each) for each in (first, *others)]

    def apply(event_rank: int | None, *leaves: tf.Tensor) -> tf.Tensor:
        if event_rank is None:
            return leaves[0]
        event = np.broadcast_shapes(*(_event_shape(leaf, event_rank) for leaf in leaves))
        return function(*(_broadcast(*pair, event) for pair in zip(leaves, batches, strict=True)))

    return first.map_parameters(apply, *others)


@no_autograph
def detach(distribution: Distribution) -> Distribution:
    """A snapshot that passes no gradient and that later training does not change."""
    return distribution.map_parameters(lambda _, leaf: tf.stop_gradient(leaf))


@no_autograph
def reshape(distribution: Distribution, batch_shape: Sequence[Size]) -> Distribution:
    """The same rows with another batch shape, in which one size may be -1."""
    old, new = batch_sizes(distribution), list(batch_shape)
    open_axes = [axis for axis, size in enumerate(new) if not tf.is_tensor(size) and size < 0]
    if len(open_axes) == 1:
        # Worked out here, since TensorFlow cannot do it for a parameter of zero width.
        rest = math.prod(size for axis, size in enumerate(new) if axis not in open_axes)
        new[open_axes[0]] = math.prod(old) // (rest if tf.is_tensor(rest) else max(rest, 1))
    known = not any(tf.is_tensor(size) for size in (*old, *new))
    if len(open_axes) > 1 or (known and math.prod(old) != math.prod(new)):
        raise ValueError(
            f"reshape: expected as many rows as in {distribution.batch_shape}, got {batch_shape}."
        )
    return map_rows(lambda leaf: rebatch(leaf, len(old), new), distribution)


@no_autograph
def split(
    distribution: Distribution, sizes: int | Sequence[int], axis: int = 0
) -> list[Distribution]:
    """Cuts a batch axis into `sizes` equal parts, or into parts of the given sizes."""
    axis = _batch_axis(distribution, axis)
    rows = distribution.batch_shape[axis]
    if isinstance(sizes, (int, np.integer)):
        count = sizes = int(sizes)
        fits = count > 0 and (rows is None or rows % count == 0)
    else:
        count = len(sizes)
        fits = all(size >= 0 for size in sizes) and rows in (None, sum(sizes))
    if not fits:
        raise ValueError(f"split: expected parts that make up {rows} rows, got {sizes}.")
    return [
        map_rows(lambda leaf, part=part: tf.split(leaf, sizes, axis)[part], distribution)
        for part in range(count)
    ]


@no_autograph
def concat(distributions: Sequence[Distribution], axis: int = 0) -> Distribution:
    """Joins distributions of one kind along a batch axis.

    A flow's coupling weights serve all of its rows, so flows must share them.
    """
    if not distributions:
        raise ValueError("concat: expected at least one distribution.")
    first, *others = distributions

    def check_shared(event_rank: int | None, leaf: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        if event_rank is not None:  # It has batch axes, so it may differ.
            return leaf
        for each in rest:
            same = tf.equal(leaf, each) if leaf.shape == each.shape else tf.constant(False)
            require(same, "concat: the distributions have different weights.")
        return leaf

    first.map_parameters(check_shared, *others)
    axis = _batch_axis(first, axis)
    wanted = tuple(None if at == axis else size for at, size in enumerate(first.batch_shape))
    for other in others:
        if not other.batch_shape.is_compatible_with(wanted):
            raise ValueError(f"concat: expected batch shape {wanted}, got {other.batch_shape}.")
    return map_rows(lambda *leaves: tf.concat(leaves, axis), first, *others)


def broadcast(distribution: Distribution, batch: Sequence[Size]) -> Distribution:
    """The same distribution, repeated to a larger batch shape."""
    return distribution.map_parameters(
        lambda rank, leaf: (
            leaf if rank is None else _broadcast(leaf, batch, _event_shape(leaf, rank))
        )
    )


def batch_sizes(distribution: tfp.distributions.Distribution) -> list[Size]:
    """The batch shape: ints where they are known, else scalar tensors."""
    sizes = enumerate(distribution.batch_shape)
    return [distribution.batch_shape_tensor()[at] if size is None else size for at, size in sizes]


def needs_broadcast(shape: tf.TensorShape, full: tf.TensorShape) -> bool:
    """Whether `shape` lacks an axis of `full`, or has a 1 where `full` may have more."""
    pairs = zip(reversed(list(shape)), reversed(list(full)))
    return shape.rank < full.rank or any(size == 1 and wanted != 1 for size, wanted in pairs)


def _batch_axis(distribution: Distribution, axis: int) -> int:
    rank = distribution.batch_shape.rank
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is not in the batch shape {distribution.batch_shape}.")
    return axis % rank


def _broadcast(leaf: tf.Tensor, batch: Sequence[Size], event: Sequence[int]) -> tf.Tensor:
    return tf.broadcast_to(leaf, tf.cast([*batch, *event], tf.int32))


def _event_shape(leaf: tf.Tensor, event_rank: int) -> list[int]:
    padded = [1] * event_rank + list(leaf.shape)
    return padded[len(padded) - event_rank :]


def _index(rows: tf.Tensor, index: _Index) -> TensorLike:
    if tf.executing_eagerly():  # NumPy says what is wrong with a bad index.
        return rows.numpy()[np.asarray(index) if tf.is_tensor(index) else index]
    if not (isinstance(index, (list, np.ndarray)) or tf.is_tensor(index)):
        return rows[index]
    index = tf.convert_to_tensor(index, dtype_hint=tf.int32)
    if index.dtype.is_bool:
        return tf.boolean_mask(rows, index)
    return tf.gather(rows, tf.where(index < 0, index + tf.shape(rows, index.dtype)[0], index))


def is_reparameterized(distribution: Distribution) -> bool:
    """Whether gradients flow through its samples."""
    return distribution.reparameterization_type == tfd.FULLY_REPARAMETERIZED


def set_untracked(distribution: Distribution, **attributes: object) -> None:
    """Sets attributes as they are. `tf.Module` would wrap their lists, dicts and tuples."""
    for name, value in attributes.items():
        object.__setattr__(distribution, name, value)


def as_parameters(*values: Any) -> list[tf.Tensor]:
    """Tensors of one float dtype. Variables stay variables, so later tapes see them."""
    values = tuple(each.value if isinstance(each, keras.Variable) else each for each in values)
    typed = [each for each in values if tf.is_tensor(each)] or values
    wide = any(getattr(each, "dtype", np.dtype("f")) == np.float64 for each in typed)
    dtype = tf.float64 if wide else tf.float32
    return [
        each
        if tf.is_tensor(each) and each.dtype == dtype
        else tf.cast(tf.convert_to_tensor(each, dtype_hint=dtype), dtype)
        for each in values
    ]


def require_same_spec(first: Nest, second: Nest) -> None:
    """Refuses to compare or join distributions over different spaces."""
    if first != second:
        raise ValueError(
            "Expected distributions with the same shape, dtype and bounds, "
            f"got {first} and {second}."
        )


def tolerance(spec: Spec, flat_value: tf.Tensor) -> tf.Tensor:
    """How far rounding, in any runtime or dtype, may have moved each dimension."""
    single = np.finfo(np.float32)
    ends = np.stack([spec.low, spec.high]).reshape(2, spec.size).astype(np.float64)
    finite = np.abs(ends) < single.max
    ends = np.where(finite, ends, 1.0)
    size = np.abs(ends).max(axis=0)
    # An interval that is narrow beside its distance from zero must not vanish in the slack.
    share = np.where(finite.all(axis=0), (ends[1] - ends[0]) / np.maximum(size, single.tiny), 1.0)
    rounding = max(4 * float(single.eps), 2 * float(np.finfo(spec.dtype).eps))
    relative = np.maximum(1e-5 * np.minimum(share, 1.0), rounding)
    return tf.maximum(tf.minimum(tf.abs(flat_value), 1e30), size) * relative


def flatten_event(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`[..., *spec.shape]` as `[..., spec.size]`."""
    if len(spec.shape) == 1:
        return value
    batch = shape_of(value)[: value.shape.rank - len(spec.shape)]
    return tf.reshape(value, [*batch, spec.size])


def unflatten_event(value: tf.Tensor, spec: Spec) -> tf.Tensor:
    """`[..., spec.size]` as `[..., *spec.shape]`."""
    if len(spec.shape) == 1:
        return value
    return tf.reshape(value, tf.cast([*shape_of(value)[:-1], *spec.shape], tf.int32))
