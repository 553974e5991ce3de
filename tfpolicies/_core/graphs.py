"""Traces functions into graphs, and calls those with little overhead."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfpolicies._core import validity
from tfpolicies._core.layout import Builder, builder
from tfpolicies._system import compat, forks
from tfpolicies.specs import Nest, TensorLike

Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
no_autograph = tf.autograph.experimental.do_not_convert


def trace(
    function: Callable[..., Nest], inputs: Sequence[tf.TensorSpec], jit_compile: bool = False
) -> Concrete:
    """The graph of a function of tensors."""
    forks.use_tensorflow()
    traced = tf.function(function, autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*inputs)


class Graph:
    """A traced function, whose calls take arrays or tensors that are known to fit its inputs.

    Args:
        function: From tensors to tensors and distributions, in dicts, tuples and lists.
        inputs: The specs of its arguments.
        jit_compile: Whether XLA compiles it.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        inputs: Sequence[tf.TensorSpec],
        jit_compile: bool = False,
    ) -> None:
        def flat_function(*leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs: list[tf.Tensor] = []
            self._build = builder(function(*leaves), lambda leaf: _take_apart(leaf, outputs))
            return outputs

        concrete = trace(flat_function, inputs, jit_compile)
        self._call = compat.DirectCall(concrete)
        has_gpu = bool(tf.config.get_visible_devices("GPU"))
        self._can_inline = not has_gpu and not concrete.graph.as_graph_def().library.function

    def __call__(self, leaves: Sequence[TensorLike], is_small: bool = False) -> Nest:
        """Small work stays in this thread, since handing it to another would take longer."""
        forks.use_tensorflow()
        inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
        try:
            return self._build(iter(self._call(inputs, is_small and self._can_inline)))
        except tf.errors.InvalidArgumentError as error:
            raise validity.as_value_error(error) from None


def _take_apart(value: Any, outputs: list[tf.Tensor]) -> Builder:
    """Appends the tensors in a value, and returns how to put others in their place."""

    def collect(part: Any) -> Any:
        outputs.append(tf.convert_to_tensor(part))
        return part

    if value is None or isinstance(value, tf.Operation):
        return lambda _: None
    if hasattr(value, "map_parameters"):  # A distribution.
        value.map_parameters(lambda _, parameter: collect(parameter))
        return lambda new: value.map_parameters(lambda *_: next(new))
    if tf.nest.is_nested(value):  # Such as a `TensorDict`.
        build = builder(tf.nest.flatten(value), lambda part: _take_apart(part, outputs))
        return lambda new: tf.nest.pack_sequence_as(value, build(new))
    collect(value)
    return next


def run(concrete: Concrete, leaves: Sequence[TensorLike]) -> Nest:
    """Calls a graph on arrays or tensors that are known to fit it."""
    forks.use_tensorflow()
    inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
    try:
        return compat.call_concrete(concrete, inputs)
    except tf.errors.InvalidArgumentError as error:
        raise validity.as_value_error(error) from None


class Cache:
    """A dict that Keras and `tf.Module` neither wrap, walk nor save."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The item for `key`, made on first use."""
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]


without_new_traces = contextlib.nullcontext
