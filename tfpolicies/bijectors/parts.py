"""Finds the tensors that a bijector depends on, and how to run it with others in their place."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tree

from tfpolicies._core import graphs, substitution, tensors
from tfpolicies.bijectors import steps
from tfpolicies.specs import Nest

Free = npt.NDArray[np.bool_]
Result = tuple[tf.Tensor, tf.Tensor]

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
        kind: Equal for parts that differ only in their tensors.
        is_traced: Whether it runs code of the user's, which may close over anything.
        variables: Those that it has read through layers, modules or closures.
    """

    run: Callable[[Sequence[tf.Tensor], tf.Tensor, bool], Result]
    tensors: tuple[tf.Tensor, ...]
    ranks: tuple[int | None, ...]
    kind: Hashable
    is_traced: bool = False
    variables: tuple[tf.Variable, ...] = ()


def part_of(step: steps.Step, free: Free, dtype: tf.DType) -> Part:
    """The part for one step: rebuilt from its parameters if they say all, else traced."""
    steps.require_fit(step, free, dtype)
    bijector = step.bijector
    declared = None if step.keywords else _declared_tensors(bijector, dtype)
    if declared is None:
        return traced(lambda given: [step._replace(keywords=given)], step.keywords, free, dtype)
    # A NaN parameter, such as a bad row's, is no fault of the bijector.
    if all(tf.executing_eagerly() and np.isfinite(each).all() for each in declared.values()):
        with tf.init_scope():
            steps.require_onto(step._replace(bijector=bijector.copy()), free.size, dtype)

    constants = {name: each for name, each in bijector.parameters.items() if name not in declared}
    kind: Callable[..., Any] = type(bijector)
    make = functools.partial(kind, **constants)
    run = functools.partial(_run_anew, make, tuple(declared), step.inverted, free)
    ranks = []
    for name, value in declared.items():
        rank = bijector.parameter_properties()[name].instance_event_ndims(bijector)
        # For an elementwise bijector, the action's axis is one of the parameter's batch axes.
        rank = None if rank is None else rank + 1 - bijector.forward_min_event_ndims
        ranks.append(rank if rank is not None and value.shape.rank > rank else None)
    return Part(run, tuple(declared.values()), tuple(ranks), _kind(step, declared))


def traced(
    make: Callable[[Nest], list[steps.Step]], context: Nest, free: Free, dtype: tf.DType
) -> Part:
    """The part for steps that may run any code. A trace shows which variables they read."""
    given = [_as_context(leaf, dtype) for leaf in tree.flatten(context)]
    structure = tree.map_structure(lambda _: 0, context)
    specs = [tf.TensorSpec([None, free.size], dtype)]
    specs += [tf.TensorSpec([None, each.shape[-1]], each.dtype) for each in given]

    def make_steps(rows: Sequence[tf.Tensor]) -> list[steps.Step]:
        return make(tree.unflatten_as(structure, rows))

    if tf.executing_eagerly():  # This also builds the layers.
        for step in make_steps([tf.ones([1, spec.shape[1]], spec.dtype) for spec in specs[1:]]):
            steps.require_fit(step, free, dtype)
            _require_onto_for_one_row(step, free.size, dtype)
    variables, kind = _inspect(make_steps, specs, free)

    def on_rows(inverse: bool, x: tf.Tensor, *values: tf.Tensor) -> Result:
        # The empty scope makes Keras read the variables, whatever scope the caller is in.
        with keras.StatelessScope(), substitution.reading(variables, values[len(given) :]):
            y, log_det = steps.run(make_steps(values[: len(given)]), x, free, inverse)
        return y, log_det + tf.zeros_like(x[:, 0])

    weight_specs = [tf.TensorSpec(each.shape, each.dtype) for each in variables]
    cache = graphs.Cache()

    def run(values: Sequence[tf.Tensor], x: tf.Tensor, inverse: bool) -> Result:
        for each in values[: len(given)]:
            x += tf.zeros_like(each[..., :1], dtype)
        rows = [x, *(each + tf.zeros_like(x[..., :1], each.dtype) for each in values[: len(given)])]
        inputs = [*(tf.reshape(each, [-1, each.shape[-1]]) for each in rows), *values[len(given) :]]
        if tf.executing_eagerly():  # Only a graph can read substitutes.
            graph = cache.get(
                inverse, lambda: graphs.trace(lambda *a: on_rows(inverse, *a), specs + weight_specs)
            )
            y, log_det = graph(*inputs)
        else:
            y, log_det = on_rows(inverse, *inputs)
        shape = tensors.shape(x)
        return tf.reshape(y, shape), tf.reshape(log_det, tf.cast(shape[:-1], tf.int32))

    ranks = (1,) * len(given) + (None,) * len(variables)
    return Part(run, (*given, *map(_read, variables)), ranks, kind, True, variables)


def _run_anew(
    make: Callable[..., Any],
    names: Sequence[str],
    inverted: bool,
    free: Free,
    values: Sequence[tf.Tensor],
    x: tf.Tensor,
    inverse: bool,
) -> Result:
    bijector = make(**dict(zip(names, values, strict=True)))
    return steps.run([steps.Step(bijector, inverted)], x, free, inverse)


def _inspect(
    make_steps: Callable[[Sequence[tf.Tensor]], list[steps.Step]],
    specs: Sequence[tf.TensorSpec],
    free: Free,
) -> tuple[tuple[tf.Variable, ...], Hashable]:
    """The variables that the steps read, and their kind. Refuses any other outside input."""
    kinds = []

    def probe(x: tf.Tensor, *rows: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope():
            for step in make_steps(rows):
                steps.require_fit(step, free, x.dtype)
                kinds.append(_kind(step, {}))
                x = step.bijector.inverse(x, **step.keywords)
        return x

    graph = graphs.trace(probe, specs)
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


def _require_onto_for_one_row(step: steps.Step, size: int, dtype: tf.DType) -> None:
    try:
        steps.require_onto(step, size, dtype)
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(f"{_CLOSURE} Or else it fails on one row: {error.message}") from error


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


def _kind(step: steps.Step, declared: dict[str, tf.Tensor]) -> tuple[object, ...]:
    settings = [
        (name, repr(np.asarray(value, object).tolist()))
        for name, value in (step.bijector.parameters or {}).items()
        if name != "name" and name not in declared and _is_constant(value)
    ]
    return type(step.bijector), step.inverted, tuple(settings)
