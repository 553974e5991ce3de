"""A user's bijector as a pure function of listed tensors, to be copied and re-batched."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import calls, substitution
from tfpolicies._core.rows import shape_of
from tfpolicies.bijectors import chains
from tfpolicies.bijectors.chains import Free, Link, Result
from tfpolicies.specs import Nest

_CLOSURE = (
    "bijector: it holds a tensor that cannot follow the distribution's rows, such as the features "
    "in a closure. Return tfpolicies.distributions.Transformed(loc, scale, make_bijector, "
    "context=features, spec=self.spec), where make_bijector is a function of the features. "
    "If the tensor is a constant, make the bijector once, in set_up."
)


class Part(NamedTuple):
    """Some steps of a bijector, as a pure function.

    Attributes:
        run: Takes `tensors`, `x` and whether to invert; gives the image and the log-determinant.
        tensors: All that it depends on.
        ranks: How many axes each has after its batch axes; `None` if all rows share it.
        kind: The steps' classes and constants.
        code: The user's function or bijector, if `kind` does not say all that it does.
        variables: Those that `code` reads through layers, modules or closures.
    """

    run: Callable[[Sequence[tf.Tensor], tf.Tensor, bool], Result]
    tensors: tuple[tf.Tensor, ...]
    ranks: tuple[int | None, ...]
    kind: Hashable
    code: object = None
    variables: tuple[tf.Variable, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A bijector on vectors with the values that its parameters and weights had when it was taken.

    Attributes:
        parts: What it runs, in order.
    """

    parts: tuple[Part, ...]

    @classmethod
    @calls.no_autograph
    def take(cls, bijector: Any, context: Nest, free: Free, dtype: tf.DType) -> Snapshot:
        """Checks and reads the `bijector` and `context` of a `distributions.Transformed`."""
        if isinstance(bijector, Snapshot):
            return bijector
        if not isinstance(bijector, tfp.bijectors.Bijector) and callable(bijector):
            if context is None or isinstance(bijector, type):
                raise TypeError(
                    f"bijector: expected a TFP bijector, or a function together with the context "
                    f"that it takes, got {bijector}."
                )
            make = lambda given: chains.unchain(bijector(given))
            return cls((_traced(make, bijector, context, free, dtype),))
        if not (context is None or isinstance(context, Mapping)):
            raise TypeError(
                "context: expected a dict of keyword arguments for the bijector. To use a lone "
                "tensor, pass as bijector a function that takes it and returns the bijector."
            )
        return cls(tuple(_part(step, free, dtype) for step in chains.unchain(bijector, context)))

    @property
    def parameters(self) -> dict[str, object]:
        """What two snapshots must have in common to share a trace."""
        return {"parts": [(part.kind, part.ranks, part.code) for part in self.parts]}

    def map_parameters(self, function: Callable[..., tf.Tensor], *others: Snapshot) -> Snapshot:
        """As `Distribution.map_parameters`."""
        if len({tuple((x.kind, x.ranks) for x in each.parts) for each in (self, *others)}) > 1:
            raise ValueError("Expected distributions with the same bijectors, got different ones.")
        mapped = []
        for part, *rest in zip(self.parts, *(other.parts for other in others), strict=True):
            columns = zip(part.ranks, part.tensors, *(each.tensors for each in rest), strict=True)
            mapped.append(part._replace(tensors=tuple(function(*each) for each in columns)))
        return Snapshot(tuple(mapped))

    @calls.no_autograph
    def run(self, x: tf.Tensor, inverse: bool = False) -> Result:
        """The image of `x` `[..., D]` and the log-determinant `[...]`, in one pass."""
        total = tf.zeros_like(x[..., 0])
        for part in reversed(self.parts) if inverse else self.parts:
            x, log_det = part.run(part.tensors, x, inverse)
            total += log_det
        return x, total

    def as_bijector(self) -> tfp.bijectors.Bijector:
        return tfp.bijectors.Inline(
            forward_fn=lambda x: self.run(x)[0],
            inverse_fn=lambda y: self.run(y, inverse=True)[0],
            forward_log_det_jacobian_fn=lambda x: self.run(x)[1],
            inverse_log_det_jacobian_fn=lambda y: self.run(y, inverse=True)[1],
            forward_min_event_ndims=1,
            name="snapshot",
        )


def _part(step: Link, free: Free, dtype: tf.DType) -> Part:
    """The part for one step: rebuilt from its parameters if they say all, else traced."""
    chains.require_fit(step, free, dtype)
    bijector = step.bijector
    declared = None if step.keywords else _declared_tensors(bijector, dtype)
    if declared is None:
        make = lambda given: [step._replace(keywords=given)]
        return _traced(make, bijector, step.keywords, free, dtype)
    # A NaN parameter, such as a bad row's, is no fault of the bijector.
    if all(tf.executing_eagerly() and np.isfinite(each).all() for each in declared.values()):
        with tf.init_scope():
            chains.require_onto(step._replace(bijector=bijector.copy()), free.size, dtype)
    kind: Callable[..., Any] = type(bijector)
    constants = {name: each for name, each in bijector.parameters.items() if name not in declared}

    def run(values: Sequence[tf.Tensor], x: tf.Tensor, inverse: bool) -> Result:
        again = kind(**constants, **dict(zip(declared, values, strict=True)))
        return chains.run([Link(again, step.inverted)], x, free, inverse)

    ranks = []
    for name, value in declared.items():
        rank = bijector.parameter_properties()[name].instance_event_ndims(bijector)
        # For an elementwise bijector, the action's axis is one of the parameter's batch axes.
        rank = None if rank is None else rank + 1 - bijector.forward_min_event_ndims
        ranks.append(rank if rank is not None and value.shape.rank > rank else None)
    return Part(run, tuple(declared.values()), tuple(ranks), _kind(step, declared))


def _traced(
    make: Callable[[Nest], list[Link]], code: object, context: Nest, free: Free, dtype: tf.DType
) -> Part:
    """The part for steps that may run any code. A trace shows which variables they read."""
    given = [_as_context(leaf, dtype) for leaf in tree.flatten(context)]
    structure, count = tree.map_structure(lambda _: 0, context), len(given)

    def make_steps(rows: Sequence[tf.Tensor]) -> list[Link]:
        return make(tree.unflatten_as(structure, rows))

    if tf.executing_eagerly():  # This also builds the layers.
        for step in make_steps([tf.ones([1, each.shape[-1]], each.dtype) for each in given]):
            chains.require_fit(step, free, dtype)
            try:
                chains.require_onto(step, free.size, dtype)
            except tf.errors.InvalidArgumentError as error:
                raise ValueError(
                    f"{_CLOSURE} Or else it fails on one row: {error.message}"
                ) from error
    specs = [tf.TensorSpec([None, each.shape[-1]], each.dtype) for each in given]
    variables, kind = _inspect(make_steps, [tf.TensorSpec([None, free.size], dtype), *specs], free)

    def on_rows(inverse: bool, x: tf.Tensor, *rows: tf.Tensor) -> Result:
        y, log_det = chains.run(make_steps(rows), x, free, inverse)
        return y, log_det + tf.zeros_like(x[:, 0])

    stateless = substitution.Stateless(on_rows, variables)

    def run(values: Sequence[tf.Tensor], x: tf.Tensor, inverse: bool) -> Result:
        for each in values[:count]:
            x += tf.zeros_like(each[..., :1], dtype)
        full = [x, *(each + tf.zeros_like(x[..., :1], each.dtype) for each in values[:count])]
        rows = [tf.reshape(each, [-1, each.shape[-1]]) for each in full]
        y, log_det = stateless(values[count:], inverse, *rows)
        shape = shape_of(x)
        return tf.reshape(y, shape), tf.reshape(log_det, tf.cast(shape[:-1], tf.int32))

    ranks = (1,) * count + (None,) * len(variables)
    return Part(run, (*given, *map(_read, variables)), ranks, kind, (code, structure), variables)


def _inspect(
    make_steps: Callable[[Sequence[tf.Tensor]], list[Link]],
    specs: Sequence[tf.TensorSpec],
    free: Free,
) -> tuple[tuple[tf.Variable, ...], Hashable]:
    """The variables that the steps read, and their kind. Refuses any other outside input."""
    kinds = []

    def probe(x: tf.Tensor, *rows: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope():
            for step in make_steps(rows):
                chains.require_fit(step, free, x.dtype)
                kinds.append(_kind(step, {}))
                x = step.bijector.inverse(x, **step.keywords)
        return x

    graph = calls.trace(probe, specs)
    by_handle = {id(each.handle): each for each in graph.variables}
    outside = [each for each in graph.captured_inputs if id(each) not in by_handle]
    if any(map(tf.is_symbolic_tensor, outside)) or graph.outputs[0].shape[:-1].as_list() != [None]:
        raise ValueError(_CLOSURE)
    for operation in graph.graph.get_operations():
        if operation.type == "StatefulPartitionedCall" and tf.resource in operation.get_attr("Tin"):
            raise ValueError(
                "bijector: it reads variables inside a tf.function of its own, where they cannot "
                "be held still. Remove that decorator: the policy is traced as a whole."
            )
    found = [by_handle[id(each)] for each in graph.captured_inputs if id(each) in by_handle]
    return tuple(found), tuple(kinds)


def _read(variable: tf.Variable) -> tf.Tensor:
    # An AutoregressiveNetwork's masks are constraints, which only Keras 2's optimisers apply.
    value = tf.convert_to_tensor(variable)
    return value if variable.constraint is None else variable.constraint(value)


def _as_context(leaf: Any, dtype: tf.DType) -> tf.Tensor:
    leaf = tf.convert_to_tensor(leaf, dtype_hint=dtype)
    if not leaf.shape.rank or leaf.shape[-1] is None or leaf.dtype.is_bool:
        raise ValueError(f"context: expected numbers of shape (..., C), got {leaf}.")
    return leaf


def _declared_tensors(bijector: Any, dtype: tf.DType) -> dict[str, tf.Tensor] | None:
    """The tensors among its arguments; `None` unless the others are plain constants."""
    try:
        properties = bijector.parameter_properties()
    except NotImplementedError:
        return None
    try:
        inspect.signature(type(bijector).__init__).bind(bijector, **bijector.parameters)
    except TypeError:  # It has none, or they are its base class's.
        return None
    found = {}
    for name, value in bijector.parameters.items():
        is_declared = name in properties and properties[name].is_tensor
        if is_declared and (tf.is_tensor(value) or isinstance(value, keras.Variable)):
            found[name] = tf.convert_to_tensor(value)
        elif not _is_constant(value) and name != "parameters":
            return None
        elif is_declared and np.asarray(value).dtype.kind == "f":
            found[name] = tf.convert_to_tensor(value, dtype)
    if type(bijector).__module__.startswith("tensorflow_probability."):
        return found if found or not bijector.variables else None
    # A copy of a user's own class would make its weights anew.
    held = tree.flatten([vars(bijector)[name] for name in vars(bijector) if name != "_parameters"])
    owns = any(isinstance(each, (keras.Layer, keras.Variable)) for each in held)
    return found if found and not owns and not bijector.variables else None


def _is_constant(value: object) -> bool:
    plain = (type(None), str, numbers.Number, np.ndarray, np.generic, tf.DType)
    return all(isinstance(leaf, plain) for leaf in tree.flatten(value))


def _kind(step: Link, declared: dict[str, tf.Tensor]) -> tuple[object, ...]:
    settings = [
        (name, repr(np.asarray(value, object).tolist()))
        for name, value in (step.bijector.parameters or {}).items()
        if name != "name" and name not in declared and _is_constant(value)
    ]
    return type(step.bijector), step.inverted, tuple(settings)
