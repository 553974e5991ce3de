"""Runs functions of checked calls as graphs, traced once for all batch sizes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfpolicies._core import errors
from tfpolicies._core.arguments import Call
from tfpolicies._core.layout import Builder, builder
from tfpolicies._system import compat, forks
from tfpolicies.specs import Nest, TensorLike

Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
no_autograph = tf.autograph.experimental.do_not_convert
_may_trace = contextvars.ContextVar("may_trace", default=True)


class Graph:
    """One trace of `function`, for calls with the arguments and batch rank of `example`.

    The function may return tensors and distributions, in dicts and tuples.
    """

    def __init__(self, function: Callable[[Call], Nest], example: Call) -> None:
        def flat_function(*leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs: list[tf.Tensor] = []
            result = function(example.with_flat(list(leaves)))
            self._build = builder(result, lambda leaf: _take_apart(leaf, outputs))
            return outputs

        self._concrete = trace(flat_function, example.signature())

    def __call__(self, call: Call) -> Nest:
        return self._build(iter(run(self._concrete, call.flat)))


def trace(
    function: Callable[..., Nest], inputs: Sequence[tf.TensorSpec], jit_compile: bool = False
) -> Concrete:
    """The graph of a function of tensors."""
    forks.use_tensorflow()
    traced = tf.function(function, autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*inputs)


def run(concrete: Concrete, leaves: Sequence[TensorLike]) -> Nest:
    """Calls a graph on arrays or tensors that are known to fit it."""
    forks.use_tensorflow()
    inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
    try:
        return compat.call_concrete(concrete, inputs)
    except tf.errors.InvalidArgumentError as error:
        raise errors.as_value_error(error) from None


def _take_apart(value: Any, outputs: list[tf.Tensor]) -> Builder:
    """Appends a tensor, or a distribution's tensors; returns how to put others in their place."""
    if not hasattr(value, "map_parameters"):
        outputs.append(value)
        return next

    def collect(_: int | None, parameter: tf.Tensor) -> tf.Tensor:
        outputs.append(tf.convert_to_tensor(parameter))
        return parameter

    value.map_parameters(collect)
    return lambda new: value.map_parameters(lambda *_: next(new))


class Cache:
    """A dict that Keras and `tf.Module` neither wrap, walk nor save."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The item for `key`, made on first use."""
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]

    def has(self, key: Hashable) -> bool:
        """Whether the item for `key` has been made."""
        return key in self._items


@contextlib.contextmanager
def without_new_traces() -> Iterator[None]:
    """A model's calls that have no graph yet run op by op, which is quicker for a single call."""
    token = _may_trace.set(False)
    try:
        yield
    finally:
        _may_trace.reset(token)


def may_trace() -> bool:
    """False under `without_new_traces`."""
    return _may_trace.get()


def should_trace() -> bool:
    """False inside the caller's own graph, and while they debug with eager functions."""
    return tf.executing_eagerly() and not tf.config.functions_run_eagerly()
